"""Users' functions on a GPU: every ufunc that the CPU has, and their exceptions."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numba.np import ufunc_db

import expressions
import numbacoll as nc
from gpu_arrays import down, up
from numbacoll.arrays import gpu
from numbacoll.arrays.device import DeviceArray
from numbacoll.kernels.cuda import compiler, launch, plans

VALUES = {
    "float32": [0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3.5, 7, 100.25, 1e-3, np.inf, -np.inf, np.nan],
    "float64": [0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3.5, 7, 100.25, 1e-3, np.inf, -np.inf, np.nan],
    "int64": [1, 2, 3, 7, 12, 30, 70],
    "complex64": [1, -2 + 0.5j, 0.5j, 0.5 - 2j, 3 + 4j],
}


def _ufuncs_for(name):
    """Give those whose loop for that dtype Numba has on the CPU."""
    from numba import from_dtype
    from numba.np.numpy_support import supported_ufunc_loop, ufunc_find_matching_loop

    kind, found = from_dtype(np.dtype(name)), []
    for ufunc in ufunc_db.get_ufuncs():
        loop = ufunc_find_matching_loop(
            ufunc, [kind, from_dtype(np.dtype("i8")) if ufunc is np.ldexp else kind][: ufunc.nin]
        )
        if loop and supported_ufunc_loop(ufunc, loop) and ufunc is not np.isnat:
            found.append(ufunc)
    return found


def _one_function_of(ufuncs):
    """Its first operand chooses the ufunc, so that one kernel has them all."""
    lines = ["def every_ufunc(which, a, b):"]
    for number, ufunc in enumerate(ufuncs):
        operands = "a, np.int64(which)" if ufunc is np.ldexp else ", ".join("ab"[: ufunc.nin])
        call = f"np.{ufunc.__name__}({operands})" + "[1]" * (ufunc.nout == 2)
        lines.append(f"    if which == {number}: return np.complex128({call})")
    exec("\n".join([*lines, "    return np.complex128(0)"]), names := {"np": np})
    return nc.elementwise(names["every_ufunc"])


def _compile(monkeypatch, call):
    def capture(job):
        raise StopIteration(compiler.assemble(compiler.ptx(plans.plan(job)[0], (9, 0)), (9, 0))[0])

    monkeypatch.setattr(launch, "Launch", capture)
    with pytest.raises(StopIteration) as caught:
        call()
    return caught.value.value


def _array(name, slot):
    return DeviceArray(None, slot << 40, (64,), None, np.dtype(name), ("cuda", 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", VALUES)
def test_every_ufunc_compiles_and_links(monkeypatch, name):
    ufuncs = _ufuncs_for(name)
    function, operands = _one_function_of(ufuncs), (_array("i2", 1), _array(name, 2), _array(name, 3))
    assert len(ufuncs) > 40
    assert _compile(monkeypatch, lambda: function(*operands, out=_array("c16", 4))).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", VALUES)
def test_every_ufunc_gives_what_it_does_on_the_cpu(gpus, run_ranks, name):
    def work(comm):
        ufuncs, values = _ufuncs_for(name), np.array(VALUES[name], name)
        function = _one_function_of(ufuncs)
        operands = np.arange(len(ufuncs), dtype="i2")[:, None, None], values[:, None], values
        results, expected = down(function(*map(up, operands))), function(*operands)
        return [
            ufunc.__name__
            for ufunc, result, right in zip(ufuncs, results, expected)
            if not np.allclose(result, right, 1e-4, 1e-6, equal_nan=True)
        ]

    assert run_ranks(work, 1) == [[]]


@pytest.mark.slow
def test_the_manuals_normalise_and_the_activations_have_the_cpus_bits(on_gpu):
    def work(comm):
        x = np.linspace(-110, 110, 5001, dtype="f4")
        for function in (
            lambda x, mean, variance: (x - mean) / np.sqrt(variance + 1e-5),
            lambda x, scale, shift: 1 / (1 + np.exp(shift - scale * x)) + np.tanh(x / 50),
            lambda x, y, z: np.fmod(np.abs(x - y), z) + np.floor(x) + np.remainder(x, z),
        ):
            fused = nc.elementwise(function)
            assert down(fused(up(x), 3.0, 2.0)).tobytes() == fused(x, 3.0, 2.0).tobytes()

    on_gpu(work)


@pytest.mark.slow
@pytest.mark.parametrize("first", [1000, 1020])
def test_random_functions_give_what_numpy_gives(on_gpu, first):
    def work(comm):
        def run(function, x, y):
            result = down(function(up(x), up(y)))
            comm.synchronize()
            return result

        for seed in range(first, first + 20):
            expressions.check(seed, run)

    on_gpu(work)


@pytest.mark.slow
def test_random_functions_compile_for_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "upload", lambda array, index: _array("u1", 9))

    def run(function, x, y):
        result = function(x, y)
        operands = _array(x.dtype, 1), _array(y.dtype, 2)
        assert _compile(monkeypatch, lambda: function(*operands, out=_array(result.dtype, 3))).startswith(
            b"\x7fELF"
        )
        return result

    for seed in range(2000, 2020):
        expressions.check(seed, run)


def test_captured_values_are_read_at_each_call(on_gpu):
    def work(comm):
        rate, table = 0.0, np.zeros(3, "f4")
        fused = nc.elementwise(lambda i: table[i] * rate)
        op = nc.reducer(lambda a, b: a + b * rate + table[1])
        for step in range(3):
            rate, table[:] = step + 0.5, (1, step, 3)
            assert down(fused(up(np.int8([1, -1])))).tolist() == [step * rate, 3 * rate]
            x = comm.allreduce_scaled_add(up(np.zeros(2, "f4")), up(np.ones(2, "f4")), b=2, op=op)
            assert down(x).tolist() == [2 * (1 + rate + step)] * 2
        down(fused(up(np.int8([3]))))
        with pytest.raises(RuntimeError, match="index"):
            comm.synchronize()

    on_gpu(work, 2)


@pytest.mark.slow
def test_what_only_the_cpu_can_compile_is_a_type_error(monkeypatch):
    function = nc.elementwise(lambda x: np.arange(3.0)[1] + x)
    with pytest.raises(TypeError, match=r"for the GPU, numbacoll cannot compile <lambda>\(float32\)"):
        _compile(monkeypatch, lambda: function(_array("f4", 1), out=_array("f4", 2)))


def _checked(a, b):
    if b < 0:
        raise ValueError("negative")
    return a * a


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "name"), [(_checked, "f2"), (lambda a, b: a**b, "i4"), (lambda a, b: np.power(a, b), "i1")]
)
def test_an_exception_spoils_one_element_and_is_raised_once_by_a_later_call(on_gpu, function, name):
    def work(comm):
        fused, a, b = nc.elementwise(function), up(np.full(64, 3, name)), np.full(64, 2, name)
        b[21], x = -1, up(np.ones(3))
        with nc.record() as program:
            nc.scaled_add(x, x)
        for later in (lambda: nc.scaled_add(x, x), lambda: comm.allreduce(x), comm.synchronize, program.run):
            assert np.delete(down(fused(a, up(b))), 21).tolist() == [9] * 63
            with pytest.raises(RuntimeError, match=f"{function.__name__} raised an exception .* on cuda:0"):
                later()
            later()
        fused(a, up(b)), down(x)
        with pytest.raises(RuntimeError, match="raised an exception"):
            comm.close()
        return down(x)[0]

    assert on_gpu(work) == [4]


def test_an_exception_that_no_call_has_raised_makes_the_exit_status_1(device, script):
    program = "from gpu_arrays import up\nnc.elementwise(lambda a: 2**a)(up([-1]))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, script(program)], env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "<lambda> raised an exception" in result.stderr
