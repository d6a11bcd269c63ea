"""What users' functions capture is read at each call."""

import gc
import types
import weakref

import numba
import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.jit import compiler

SCALE, TABLE = 2, np.array([1.0, 2.0])
settings = types.ModuleType("settings")


@pytest.fixture
def compiled(monkeypatch):
    """The list of the kernels that have been compiled."""
    kernels, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *a, **k: kernels.append(a) or compile_kernel(*a, **k)
    )
    return kernels


def test_new_numbers_and_arrays_are_used_without_compiling(monkeypatch, compiled):
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    settings.offset, enclosed, x = 10, 0.5, np.ones(3, np.float32)
    inner = nc.elementwise(lambda x: x * enclosed if enclosed else x)

    def function(x):
        return x * SCALE + TABLE[-1] + settings.offset + inner(x) + len(TABLE)

    fused = nc.elementwise(function)
    for step in range(4):
        model.assert_same(fused(x), function(x))
        del compiled[: None if step == 0 else 0]
        monkeypatch.setitem(globals(), "SCALE", -step * 10**step)
        monkeypatch.setitem(globals(), "TABLE", np.arange(3.0 + step) if step % 2 else TABLE)
        TABLE[-1], settings.offset, enclosed = step, step, step / 4
    assert not compiled


def test_anything_else_that_changes_is_compiled_again_once(compiled):
    x, chosen, weights, is_on, number = np.float32([1, 4]), np.sqrt, (1, 2), True, 1

    def function(x):
        return chosen(x) * weights[1] + (number if is_on else 0)

    fused = nc.elementwise(function)
    cases = [
        (np.sqrt, (1, 2), True, 1),
        (np.square, (1, 2), True, 1),
        (np.square, (1, 0.5), True, 1),
        (np.square, (1, 0.5), False, 1),
        *((np.sqrt, (1, 2), True, n) for n in (0.5, 2**63, np.float64(2), 1j, np.array(3), 2**70)),
    ]
    for _ in range(2):
        compiled.clear()
        for chosen, weights, is_on, number in cases:  # noqa: B007
            weights = tuple(list(weights))
            model.assert_same(fused(x), function(x))
    assert not compiled


def test_a_name_that_is_missing_at_first_may_come_later():
    module = types.ModuleType("late")
    function = nc.elementwise(lambda x: x * module.rate)
    with pytest.raises(TypeError, match="rate"):
        function(1)
    module.rate = 3
    assert function(1) == 3


def test_a_captured_array_may_be_the_output_or_change_its_shape():
    table = np.arange(6)
    lookup = nc.elementwise(lambda i: table[i])
    assert lookup(np.arange(6)[::-1], out=table).tolist() == [5, 4, 3, 2, 1, 0]
    table.resize(100_000, refcheck=False)
    assert lookup(np.array([1, 99_999])).tolist() == [4, 0]
    table = np.float32([[1, 2], [3, 4]])[:, 1]
    model.assert_same(lookup(np.array([1])), np.float32([4]))


def test_a_program_reads_captured_arrays_and_refuses_to_run_with_stale_numbers():
    rate, table, x = 1.0, np.ones(1), np.zeros(2)
    function, reducer = nc.elementwise(lambda x: x + rate * table[0]), nc.reducer(lambda a, b: a + b * rate)
    with nc.init() as comm:
        with comm.record() as program:
            function(x, out=x)
        with comm.record() as reducing:
            comm.allreduce(x, reducer)
        table[0] = 5
        program.run(), reducing.run()
        rate = 2.0
        for stale in (program, reducing):
            with pytest.raises(ValueError, match="captures has changed since the program was recorded"):
                stale.run()
    assert x.tolist() == [5, 5]


def _reduce_with_changing_captures(comm):
    weight, table = 0, np.zeros(1)
    op, x = nc.reducer(lambda a, b: a + b * weight + table[0]), np.ones((4, 3))
    in_njit = numba.njit(lambda comm, x: comm.allreduce(x, op))
    handles = []
    for weight in range(4):
        table[0] = 10 * weight
        handles.append(comm.iallreduce({"x": x[weight], "n": 1}, op))
    expected = [1, 12, 23, 34]
    assert [handle.wait()["n"] for handle in handles] == expected == x[:, 0].tolist()
    for weight in (5, 6):
        assert in_njit(comm, np.ones(2))[0] == comm.allreduce(np.ones(2), op)[0] == 31 + weight
    old, weight = weakref.ref(op.bound()), 7
    in_njit(comm, np.ones(2)), gc.collect()
    return old() is None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "gloo"])
def test_a_reducer_has_the_values_that_it_captured_when_its_call_began(run_ranks, backend):
    assert run_ranks(_reduce_with_changing_captures, 2, backend=backend, limit=120)[0] or backend == "gloo"


@nc.elementwise
def _scaled(x):
    return x * SCALE


def _with_own_scale(comm):
    global SCALE
    SCALE = 10 + comm.rank
    return _scaled(1)


def test_a_function_that_is_sent_to_ranks_reads_their_globals(run_ranks):
    assert run_ranks(_with_own_scale, 2) == [10, 11]


def test_a_reducers_result_is_not_wrapped_to_the_arrays_dtype(run_ranks):
    prices = np.array([5, 1000])
    op = nc.reducer(lambda a, b: prices[a])

    def work(comm):
        assert comm.allreduce(np.zeros(1, "u1"), op) == 5
        with pytest.raises((RuntimeError, nc.AbortedError), match="out of bounds for uint8"):
            comm.allreduce(np.ones(1, "u1"), op)

    run_ranks(work, 2, threads=True)


def _reducers_with(value):
    table, helper = np.full(3, value), numba.njit(lambda a: a * value)
    number, inner = np.float32(value), nc.elementwise(lambda a: a * value)
    return [
        nc.reducer(lambda a, b: a + b * number),
        nc.reducer(lambda a, b: a + b * table[0]),
        nc.reducer(lambda a, b, k=value: a + b * k),
        nc.reducer(lambda a, b, *, k=(value,): a + b * k[0]),
        nc.reducer(lambda a, b: a + helper(b)),
        nc.reducer(lambda a, b: a + inner(b)),
    ]


def _reduce_with_captures(comm):
    for same, different in zip(_reducers_with(2.0), _reducers_with(2.0 + comm.rank)):
        with pytest.raises(nc.MismatchError):
            comm.allreduce(np.ones(3), different)
        assert comm.allreduce(np.ones(3), same).tolist() == [3] * 3


@pytest.mark.slow
def test_what_a_reducer_captures_is_part_of_the_check(run_ranks):
    run_ranks(_reduce_with_captures, 2)
