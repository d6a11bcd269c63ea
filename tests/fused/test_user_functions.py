"""What users write inside `@elementwise` and `@reducer` functions."""

import types

import numba
import numpy as np
import pytest

import expressions
import model
import numbacoll as nc

X = np.float32([0.1, -2.5, 3.25, 1e6])
SCALE, TABLE = 2, np.array([1.0, 2.0])
settings = types.ModuleType("settings")


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_expressions_give_what_numpy_gives(first):
    for seed in range(first, first + 20):
        expressions.check(seed)


def test_bools_are_numbers_beside_numbers():
    mask = np.array([True, False])
    model.assert_same(nc.elementwise(lambda m: 2 * m - 1)(mask), 2 * mask - 1)
    model.assert_same(nc.elementwise(lambda a, b: a + b)(mask, mask), mask + mask)
    model.assert_same(nc.elementwise(lambda m: abs(m))(mask), mask)
    model.assert_same(nc.elementwise(lambda x: (x > 0) * 0.1 + x)(X), (X > 0) * np.float32(0.1) + X)


def test_uint64_keeps_every_bit():
    def mixed(z):
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z += 1
        return z % 1000003 + (z << 3) // 7

    z = np.uint64([1, 2**63 + 5, 2**64 - 1])
    model.assert_same(nc.elementwise(mixed)(z), mixed(z))
    model.assert_same(nc.elementwise(lambda a, b: a > b)(z, np.int64([-1, 2**63 - 1, -1])), [True] * 3)


def test_what_numpy_refuses_is_not_given_a_value():
    with pytest.raises(RuntimeError, match="raised an exception"):
        nc.elementwise(lambda a, b: a**b)(np.array([2]), np.array([-1]))


def test_divmod_and_pow_are_the_operators():
    def both(a, b):
        whole, rest = divmod(a, b)
        return whole * 100 + rest + pow(a, 2)

    a, b = np.array([7, -7, 7, 5]), np.array([2, 2, -2, 0])
    with np.errstate(all="ignore"):
        model.assert_same(nc.elementwise(both)(a, b), both(a, b))


def test_ufuncs_that_are_operators_follow_numpy_too():
    def shifted(a, b):
        return np.left_shift(a, b) + np.right_shift(a, b) + np.remainder(a, b) + np.power(a, np.minimum(b, 3))

    a, b = np.array([7, -7, 7, 5]), np.array([2, 64, 2**40, 0])
    with np.errstate(all="ignore"):
        model.assert_same(nc.elementwise(shifted)(a, b), shifted(a, b))


@pytest.mark.parametrize(("function", "places"), [(lambda x: np.exp(x), 1), (lambda x: np.tanh(x), 1.5)])
def test_exp_and_tanh_of_float32_are_right_to_the_last_places(function, places):
    x = np.append(np.arange(0, 2**32, 4099).astype("u4").view("f4"), np.float32([np.inf, -np.inf, -0.0]))
    with np.errstate(all="ignore"):
        result, exact = nc.elementwise(function)(x), function(x.astype("f8"))
        is_finite = np.isfinite(rounded := exact.astype("f4"))
        assert (abs(result - exact) <= places * np.spacing(abs(rounded)))[is_finite].all()
    model.assert_same(result[~is_finite], rounded[~is_finite])
    model.assert_same(result[-3:], rounded[-3:])


def test_defaults_and_keywords():
    @nc.elementwise
    def leaky(x, slope=0.1, *, shift=0):
        return (x if x > 0 else slope * x) + shift

    model.assert_same(leaky(X), np.where(X > 0, X, 0.1 * X))
    model.assert_same(leaky(shift=X, x=X, slope=0.3), np.where(X > 0, X, 0.3 * X) + X)
    with pytest.raises(TypeError, match="x was given twice"):
        leaky(X, x=X)
    with pytest.raises(TypeError, match="x, slope, shift; slop is not"):
        leaky(X, slop=1)
    with pytest.raises(TypeError, match="takes 3 operands, not 2"):
        leaky(slope=1)


def test_constants_in_tuples_take_the_operands_precision():
    pair = (0.3, 7)

    def polynomial(x, coefficients=(0.1, 2, -0.7)):
        total = x * pair[0] + pair[1]
        for c in pair:
            total = total * x + c
        low, high = 0.1, 0.7
        return total * coefficients[0] + coefficients[2] + low * high

    model.assert_same(nc.elementwise(polynomial)(X), polynomial(X))


def test_functions_call_each_other():
    @nc.elementwise
    def scaled(x, by=0.1):
        return x * by + 0.7

    @nc.reducer
    def larger(a, b):
        return max(a, b)

    twice = numba.njit(lambda x: x + x)
    outer = nc.elementwise(lambda x: larger(scaled(x), scaled(x, by=0.3)) + twice(x))
    model.assert_same(outer(X), np.maximum(X * 0.1 + 0.7, X * 0.3 + 0.7) + (X + X))


def test_what_is_captured_is_frozen_at_first_use_for_every_dtype(monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    settings.offset, enclosed = 10, 100
    function = nc.elementwise(lambda x: x * SCALE + TABLE[1] + settings.offset + enclosed)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert function(np.float64([1])) == 115
    monkeypatch.setitem(globals(), "SCALE", 4)
    TABLE[1], settings.offset, enclosed = 0, 0, 0
    assert [function(np.ones(1, name)) for name in ("float64", "float32", "int32")] == [115] * 3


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


def test_what_a_reducer_captures_is_part_of_the_check(run_ranks):
    run_ranks(_reduce_with_captures, 2)
