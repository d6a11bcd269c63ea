"""What users write inside `@elementwise` and `@reducer` functions."""

import collections
import math

import numba
import numpy as np
import pytest

import expressions
import model
import numbacoll as nc
from numbacoll.numerics import dtypes

X = np.float32([0.1, -2.5, 3.25, 1e6])
TABLE, HALVES = np.array([1.0, 2.0]), np.ones(2, "f2")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_functions_give_what_numpy_gives(first):
    for seed in range(first, first + 30):
        expressions.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float32", "uint8"])
def test_every_ufunc_gives_what_numpy_gives(name):
    for seed, form in enumerate(expressions.OF_UFUNCS):
        expressions.check(seed, form=form, names=[name])


def _assert_as_numpy(function, *operands):
    with np.errstate(all="ignore"):
        model.assert_same(nc.elementwise(function)(*operands), function(*operands))


def test_rounding_keeps_nan_and_still_serves_as_an_integer():
    x, finite = np.float32([1.3, -2.5, np.nan, np.inf]), np.float32([0.2, 1.7])
    model.assert_same(nc.elementwise(lambda x: round(x / 0.5) * 0.5)(x), np.round(x / 0.5) * 0.5)
    model.assert_same(nc.elementwise(lambda x: math.floor(x) % 2)(x), np.float32([1, 1, np.nan, np.nan]))
    model.assert_same(nc.elementwise(lambda x: TABLE[math.floor(x)])(finite), TABLE)
    hashed = nc.elementwise(lambda x: (math.ceil(x) * 73856093) ^ 5)
    assert hashed(finite).tolist() == [73856093 ^ 5, (2 * 73856093) ^ 5]
    for function in (hashed, nc.elementwise(lambda x: int(x))):
        with pytest.raises(RuntimeError, match=r"OverflowError: .*out of bounds"):
            function(x)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_python_number_is_rounded_to_the_half_that_it_is_compared_with(name):
    x = np.array([0.05, 0.1, 0.2]).astype(dtypes.named(name))
    assert nc.elementwise(lambda x: x == 0.1)(x).tolist() == [False, True, False]
    assert nc.elementwise(lambda x, limit: max(x, limit) <= 0.1)(x, 0.1).tolist() == [True, True, False]
    assert nc.elementwise(lambda x: np.where(x > 0, np.sqrt(x), 0.5))(x).dtype == x.dtype


def test_integers_stay_wide_but_a_python_integer_that_does_not_fit_never_wraps():
    pixels, weight = np.uint8([0, 100, 255]), 299
    assert nc.elementwise(lambda x: (x * weight + x * 701) // 1000)(pixels).tolist() == pixels.tolist()
    _assert_as_numpy(lambda x: x * 200 + ~x // 2, pixels)
    for function in (lambda x: x + 1000, lambda x: x * weight, lambda x: x if x > 0 else -1):
        with pytest.raises(RuntimeError, match=r"OverflowError: .*out of bounds"):
            nc.elementwise(function)(pixels)
    assert nc.elementwise(lambda x: x + 1000)(pixels, out=np.empty(3, "u2")).tolist() == [1000, 1100, 1255]
    with pytest.raises(TypeError, match="300 is out of bounds for uint8"):
        nc.elementwise(lambda x: x + np.uint8(300))(pixels)


def test_pythons_own_numbers_follow_python_or_raise():
    bits, x = 3, np.float32([1, 2])
    function = nc.elementwise(lambda x: x * 2**-bits + (1 << bits) + (bits < 2**70) + math.pi)
    model.assert_same(function(x), x * 2**-3 + 8 + True + math.pi)
    bits = 64
    with pytest.raises(RuntimeError, match=r"OverflowError: .*out of bounds"):
        function(x)


def test_literals_keep_the_operands_dtype_only_if_it_holds_them():
    pixels, codes = np.uint8([0, 1]), (1000, 2000)
    model.assert_same(nc.elementwise(lambda x: 255 if x else 0)(pixels), np.uint8([0, 255]))
    model.assert_same(nc.elementwise(lambda x: 1.0 if x > 0 else 0.0)(X), np.float32([1, 0, 1, 1]))
    model.assert_same(nc.elementwise(lambda x: codes[x])(pixels), np.int64(codes))
    model.assert_same(nc.elementwise(lambda x: int(x) * 1000)(pixels), np.int64([0, 1000]))
    _assert_as_numpy(lambda x: np.where(x > 0, 1.0, 0.0), X)


@pytest.mark.slow
def test_loops_local_arrays_and_numbas_own_functions():
    knots, heights = np.array([-3.0, 0, 4]), np.array([1.0, 5, 2])
    Point = collections.namedtuple("Point", "x y")
    origin, records = Point(0.5, heights), np.array([(1.5, 7)], "f8, i2").view(np.recarray)

    def escape(c):
        z, count = 0j, 0
        while abs(z) < 2 and count < 1000:
            z, count = z * z + c, count + 1
        return count

    def series(x):
        total, scratch = 0, np.zeros(3)
        for i, height in enumerate(heights):
            scratch[i] = height * x
        for weight, k in zip((0.5, 2), range(len(knots))):
            total += weight * scratch[k]
        return total + scratch[-1] + origin.x * origin.y[1] + records[0].f0 + sum((x, x))

    def nested(x):
        def twice(a):
            return 2 * a

        return twice(x) + math.erf(x) + min(x, 0, 1) + math.atan2(x, 2.0)

    c = np.complex64([0, 1, 0.3 + 0.6j])
    assert nc.elementwise(escape)(c).tolist() == list(map(escape, c))
    model.assert_same(nc.elementwise(series)(X), np.array(list(map(series, X))))
    result = nc.elementwise(nested)(X)
    assert result.dtype == np.float32 and np.allclose(result, list(map(nested, X)))
    _assert_as_numpy(lambda x: np.interp(x, knots, heights) + np.searchsorted(knots, x) + heights.sum(), X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float16", "float32", "int16"])
def test_numpys_other_functions_keep_its_dtypes(name):
    with np.errstate(all="ignore"):
        x = np.array([0, 1, -3, np.inf, -np.inf, np.nan]).astype(name)
    _assert_as_numpy(lambda x: np.nan_to_num(x), x)
    _assert_as_numpy(lambda x: np.nan_to_num(x, nan=1, neginf=-7).clip(-2, 2).round(1), x)
    _assert_as_numpy(lambda x: x * np.arange(3).astype(np.float32)[2] + np.take(TABLE, 1), x)
    for function in (lambda x: np.sinc(x), lambda x: np.angle(x)):
        result, expected = nc.elementwise(function)(x[:3]), function(x[:3])
        assert result.dtype == expected.dtype and np.allclose(result, expected, atol=2e-3)


def test_a_bad_index_raises():
    grid = np.ones((2, 3))

    def local(i):
        scratch = np.zeros(2)
        scratch[i] = 1
        return scratch[0]

    for function in (
        lambda i: TABLE[i],
        lambda i: grid[i, 0],
        lambda i: grid[..., i][0],
        local,
        lambda i: (1, 2)[i],
    ):
        function = nc.elementwise(function)
        assert function(np.array([0, -2])).all()
        for bad in (3, -4, 10**12):
            with pytest.raises(RuntimeError, match="IndexError"):
                function(np.array([0, bad]))
    with pytest.raises(TypeError, match="cannot take that index of float32"):
        nc.elementwise(lambda x: TABLE[x])(X)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x << 1, "NumPy has no left_shift of float16"),
        (lambda x: np.nextafter(x, 1), "nextafter takes no float16"),
        (lambda x: np.float32(x * 1j), "take its .real"),
        (lambda x: np.add(x, x, x), "no out"),
        (lambda x: np.where(x), "where: missing a required argument"),
        (lambda x: HALVES[0] * x, "cannot have the dtype float16"),
    ],
)
def test_what_cannot_follow_numpy_is_refused_with_the_cause(function, text):
    with pytest.raises(TypeError, match=f"cannot compile <lambda>.float16. at .*line .*{text}"):
        nc.elementwise(function)(np.ones(2, "f2"))


def test_bools_are_numbers_beside_numbers():
    mask = np.array([True, False])
    model.assert_same(nc.elementwise(lambda m: 2 * m - 1)(mask), 2 * mask - 1)
    model.assert_same(nc.elementwise(lambda a, b: a + b)(mask, mask), mask + mask)
    model.assert_same(nc.elementwise(lambda m: abs(m))(mask), mask)
    _assert_as_numpy(lambda x: (x > 0) * 0.1 + x, X)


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
