"""The scaled forms and floor division."""

import itertools

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.kernels.cpu import catalogue
from numbacoll.numerics import dtypes

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [name for name in dtypes.NAMES if "int" in name]


@pytest.mark.parametrize(("x_name", "y_name"), list(itertools.product(FLOATS, FLOATS)))
def test_every_mix_of_floats_is_one_fused_multiply_add(x_name, y_name):
    x, y = model.values(0, 301, x_name), model.values(1, 301, y_name)
    work = np.dtype("f8" if "float64" in (x_name, y_name) else "f4")
    a, b, wide = work.type(0.9), work.type(-0.013), x.astype(work)
    for form, exact in (
        (nc.scaled_add, model.fma(b, y, a * wide, work)),
        (nc.scaled_subtract, model.fma(-b, y, a * wide, work)),
        (nc.decay_add, model.fma(b, y, model.fma(-a, wide, wide, work), work)),
    ):
        model.assert_same(form(x, y, a=0.9, b=-0.013, out=np.empty_like(x)), exact.astype(x.dtype))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact_and_wrap(name):
    x, y, bits = model.values(0, 99, name), model.values(1, 99, name), 8 * np.dtype(name).itemsize
    for a, b in ((3, -7), (2.0, 2**63 + 12345), (-5, 9)):
        expected = [(int(a) * p + b * q) % 2**bits for p, q in zip(x.tolist(), y.tolist())]
        assert nc.scaled_add(x.copy(), y, a=a, b=b).view(f"u{bits // 8}").tolist() == expected


def test_a_new_scale_never_recompiles():
    x, scale = np.zeros(5, np.float32), np.float32([[0]])
    nc.scaled_add(x, x, b=0.5), nc.scaled_add(x, x, b=scale)
    compiled = catalogue.kernel.cache_info().misses
    for b in (
        1,
        2.5,
        3.5,
        True,
        10**6,
        np.float32(4),
        np.float32(5),
        np.float64(6),
        np.int8(7),
        np.float16(8),
        nc.bfloat16(9),
    ):
        scale[...] = b
        assert (
            nc.scaled_add(x, x + 1, a=0, b=b, out=x.copy())[0]
            == nc.scaled_add(x, x + 1, a=0, b=scale, out=x.copy())[0]
            == b
        )
    assert catalogue.kernel.cache_info().misses == compiled


def test_a_scale_that_lies_in_the_output_is_read_first():
    x = np.arange(2.0, 1002)
    model.assert_same(nc.scaled_add(x, 0.0, a=x[:1]), 2 * np.arange(2.0, 1002))


@pytest.mark.parametrize(
    ("name", "base", "step"), [("bfloat16", -1, 2.0**-7), ("float16", 1, 2.0**-10), ("float16", 0, 2.0**-24)]
)
def test_stochastic_rounding_is_unbiased(name, base, step):
    count, sign = 400_000, -1 if base < 0 else 1
    for fraction in (0, 0.03125, 0.5, 0.875):
        x = np.full(count, base, model.dtype_of(name))
        nc.scaled_add(x, np.ones(count, np.float32), b=sign * fraction * step, rounding="stochastic", seed=5)
        ups = (x.astype(float) - base) / step * sign
        assert set(np.unique(ups)) <= {0, 1}
        assert abs(ups.mean() - fraction) <= 4 * (fraction * (1 - fraction) / count) ** 0.5


def test_stochastic_noise_depends_on_the_seed_and_index_alone(monkeypatch):
    x, y = model.values(0, (2000, 1500), "bfloat16", special=True), model.values(1, (2000, 1500), "float32")

    def result(x, seed, threads=1):
        monkeypatch.setenv("NUMBACOLL_NUM_THREADS", str(threads))
        return nc.decay_add(x, y, a=0.01, b=0.01, rounding="stochastic", seed=seed)

    first = result(x.copy(), 7)
    model.assert_same(result(x.copy(), np.array([7]), threads=3), first)
    model.assert_same(result(x[::-1].copy("F")[::-1], 7, threads=2), first)
    assert (np.isnan(first) == ~np.isfinite(x)).all()
    for other in (8, 7 + 2**32):
        assert 0.2 < (result(x.copy(), other).view("u2") != first.view("u2")).mean() < 0.4


def test_small_updates_survive_only_with_stochastic_rounding():
    nearest, chance = np.ones(2000, nc.bfloat16), np.ones(2000, nc.bfloat16)
    for step in range(500):
        nc.scaled_add(nearest, 1.0, b=0.001)
        nc.scaled_add(chance, 1.0, b=0.001, rounding="stochastic", seed=step)
    assert (
        (nearest == 1).all()
        and abs(chance.astype(float).mean() - 1.5) < 0.01
        and chance.astype(float).std() < 0.07
    )


def test_bad_scales_are_named_and_change_nothing():
    ints, floats = np.ones(3, int), np.ones(3, "f2")
    nc.scaled_add(ints.copy(), ints, b=2.0)
    for call, kind, text in [
        (lambda: nc.scaled_add(ints, ints.copy(), b=0.5), ValueError, "b=0.5 is fractional"),
        (
            lambda: nc.scaled_add(ints, ints, a=np.ones(1)),
            TypeError,
            "a is float64, but it must be an integer",
        ),
        (lambda: nc.scaled_add(ints, floats), TypeError, "y must be an integer too"),
        (
            lambda: nc.scaled_add(floats, floats, b=floats),
            ValueError,
            "b must be a number or an array of one element",
        ),
        (lambda: nc.scaled_add(floats, floats, b=1j), TypeError, "must be real"),
        (lambda: nc.scaled_add(floats, np.ones((2, 3))), ValueError, r"x has shape \(3,\)"),
        (lambda: nc.scaled_add(1.0, floats), TypeError, "x is written in place"),
        (lambda: nc.scaled_add(floats, floats, rounding="stochastic"), TypeError, "needs seed="),
        (lambda: nc.scaled_add(floats, floats, seed=1), ValueError, "only for rounding='stochastic'"),
        (lambda: nc.scaled_add(floats, floats, rounding="up"), ValueError, "'nearest' or 'stochastic'"),
        (lambda: nc.scaled_add(ints, ints, rounding="stochastic", seed=1), TypeError, "float16 and bfloat16"),
        (lambda: nc.floor_divide(floats, 1j), TypeError, "real numbers"),
    ]:
        with pytest.raises(kind, match=text):
            call()
        assert (ints == 1).all() and (floats == 1).all()


def _assert_as_numpy(x, y, **options):
    with np.errstate(all="ignore"):
        expected = np.floor_divide(x, y, **{name: out.copy() for name, out in options.items()})
    for _ in range(2):
        model.assert_same(nc.floor_divide(x, y, **options), expected)


@pytest.mark.parametrize("name", ["bool", *INTEGERS, *FLOATS])
def test_floor_divide_equals_numpy(name):
    dtype, rng = model.dtype_of(name), np.random.default_rng(0)
    if model.kind(dtype) == "f":
        edges = np.array(
            [0, 1, 2, 0.1, 4.4, 3, 7, 1e-7, 1e-40, 5e-324, 60000, 2**24, 2**27, 3e38, 1e308, np.inf, np.nan]
        )
        with np.errstate(all="ignore"):
            edges = np.concatenate([edges, -edges]).astype(dtype)
        bits = [rng.integers(0, 256, 500_000 * dtype.itemsize, np.uint8).view(dtype) for _ in "xy"]
        _assert_as_numpy(*bits)
        if dtype.itemsize >= 4:  # quotients of every size, on and beside whole numbers
            y = rng.uniform(-4, 4, 1_000_000).astype(dtype)
            x = (y * np.floor(2 ** rng.uniform(0, 58 if name == "float64" else 32, y.size))).astype(dtype)
            for shifted in (x, np.nextafter(x, np.inf), np.nextafter(-x, np.inf)):
                _assert_as_numpy(shifted, y)
    else:
        top = 1 if name == "bool" else np.iinfo(dtype).max
        edges = np.array(
            [0, 1, 2, 3, -1, -2, -3, top // 2, top // 2 + 1], "i8" if top < 2**63 else "O"
        ).astype(object)
        edges = np.array([int(v) % 2**64 for v in (*edges, top, top - 1, top + 1)], "u8").astype(dtype)
        x, y = model.values(0, 200_000, dtype), model.values(1, 200_000, dtype)
        _assert_as_numpy(
            x, y if name == "bool" else y >> rng.integers(0, 8 * dtype.itemsize, y.size).astype(dtype)
        )
    _assert_as_numpy(edges[:, None], edges)


def test_floor_divide_promotes_as_numpy_does():
    for x, y in [
        ("int8", "uint8"),
        ("int64", "uint64"),
        ("int32", "float32"),
        ("int8", "float16"),
        ("bool", "int16"),
    ]:
        _assert_as_numpy(model.values(0, 999, x), model.values(1, 999, y))
    for name, numbers in [
        ("float16", (0.1, 0.3, 7)),
        ("float32", (0.1, 0.3, 0)),
        ("int32", (2, -1, 0, 70000, 2.5)),
        ("uint8", (3, 200)),
    ]:
        for number in numbers:
            _assert_as_numpy(model.values(0, 999, name), number)
            _assert_as_numpy(number, model.values(0, 999, name))
    _assert_as_numpy(np.int8([-128, -3]), np.int8([-1, 2]), out=np.zeros(2, np.int32))
    _assert_as_numpy(np.float16([60000]), np.float16([7]), out=np.zeros(1, np.float32))
    assert nc.floor_divide(-3, 2) == -2
    with pytest.raises(OverflowError):
        nc.floor_divide(np.ones(999, np.uint8), 300)
