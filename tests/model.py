"""What the results must be, in plain NumPy, and seeded inputs."""

from fractions import Fraction

import numpy as np

from numbacoll.numerics import dtypes

OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")


def dtype_of(name):
    return dtypes.named(name)


def kind(dtype):
    return "f" if dtype.name == "bfloat16" else dtype.kind


def ops_for(dtype):
    return {"f": OPS[:5], "c": ("sum", "prod", "avg")}.get(kind(dtype), OPS[:4] + OPS[5:])


def _complex(real, imag, dtype):
    result = np.empty(np.shape(real), dtype)
    result.real, result.imag = real, imag
    return result


def _combine(op, a, b):
    if callable(op):
        return op(a, b).astype(a.dtype)
    if op == "prod" and a.dtype.kind == "c":  # NumPy's own product may be fused
        return _complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real, a.dtype)
    if op in ("min", "max") and a.dtype.kind == "f":
        tie = np.where(np.signbit(a) == (op == "min"), a, b)
        return np.where(a == b, tie, (np.minimum if op == "min" else np.maximum)(a, b))
    names = {"sum": "add", "avg": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
    return np.asarray(getattr(np, names.get(op) or f"bitwise_{op[1:]}")(a, b))


def reduced(inputs, op, rounded=True):
    """The defined value."""
    dtype = inputs[0].dtype
    values = [np.asarray(x, np.float32 if dtype.name in ("float16", "bfloat16") else dtype) for x in inputs]
    with np.errstate(all="ignore"):
        while len(values) > 1:
            values = [_combine(op, a, b) for a, b in zip(values[::2], values[1::2])] + values[
                len(values) & ~1 :
            ]
        result, count = values[0], values[0].real.dtype.type(len(inputs))
        if op == "avg":
            result = (
                _complex(result.real / count, result.imag / count, dtype)
                if dtype.kind == "c"
                else result / count
            )
        return np.asarray(result).astype(dtype if rounded else result.dtype)


def round_exactly(value, dtype):
    """A fraction, rounded once to a float dtype (nearest, ties to even)."""
    digits, least = {
        "float16": (11, -24),
        "bfloat16": (8, -133),
        "float32": (24, -149),
        "float64": (53, -1074),
    }[dtype.name]
    if value == 0:
        return 0.0
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** max(exponent - digits + 1, least)
    return float(round(value / step) * step)


def fma(a, b, c, dtype):
    exact = np.vectorize(
        lambda *v: round_exactly(Fraction(v[0]) * Fraction(v[1]) + Fraction(v[2]), dtype), [float]
    )
    return exact(*(np.asarray(v, float) for v in (a, b, c))).astype(dtype)


def values(seed, shape, dtype, special=False):
    rng, dtype = np.random.default_rng(seed), dtype_of(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    x = np.asarray(rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, shape))
    if dtype.kind == "c":
        return np.asarray(x + 1j * rng.standard_normal(shape), dtype)
    if special:
        x = np.where(
            rng.random(shape) < 0.2, rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-7], shape), x
        )
    return x.astype(np.float64 if dtype.itemsize == 8 else np.float32).astype(dtype)


def scattered(x, seed):
    """A writable copy with a random memory order, steps and directions."""
    rng = np.random.default_rng(seed)
    if x.ndim == 0 or rng.random() < 0.3:
        return x.copy()
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 2, -1, -2], x.ndim)
    base = np.zeros([x.shape[axis] * abs(steps[axis]) + 1 for axis in order], x.dtype).transpose(
        np.argsort(order)
    )
    view = base[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, x.shape))]
    view[...] = x
    return view


def assert_same(actual, expected, note=""):
    """The same dtype, shape and bits, except for a NaN's sign and payload."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    a, b = (np.ascontiguousarray(x).reshape(-1) for x in (actual, expected))
    if a.dtype.kind == "c":
        a, b = a.view(a.real.dtype), b.view(b.real.dtype)
    with np.errstate(all="ignore"):
        wrong = (a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")) & ~((a != a) & (b != b))
    assert not wrong.any(), (
        f"{note} {wrong.sum()} differ, first at {wrong.argmax()}: {a[wrong][:3]} != {b[wrong][:3]}"
    )
