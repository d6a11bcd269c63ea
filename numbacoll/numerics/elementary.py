"""`exp` and `tanh` of float32, in plain arithmetic. So they vectorise on a CPU, and a GPU gives its bits."""

from typing import Any

from numpy import float32, int32, uint32

from .elements import inlined
from .intrinsics import bits_float, float_bits, fma, is_negative, quotient

_ROUNDER = float32(1.5 * 2**23)  # adding it leaves a whole number, in the last bits
_LOG2_E = float32(1.44269504)
_LN_2_HIGH, _LN_2_LOW = float32(0.693359375), float32(-2.12194440e-4)  # the first's multiples are exact
_LEAST, _GREATEST = float32(-104), float32(89)  # past these, exp is 0 or infinite

# Chebyshev interpolants, highest power first: of (exp(r) - 1 - r) / r^2 for |r| up to ln(2) / 2, and of
# (tanh(x) - x) / x^3, as a polynomial in x^2, for |x| up to _TANH_LIMIT.
_EXP = tuple(map(float32, (1.98910173e-4, 1.39336742e-3, 8.33331048e-3, 4.1666463e-2, 0.166666672, 0.5)))
_TANH = tuple(map(float32, (-6.09671418e-3, 2.09971797e-2, -5.38509078e-2, 0.133327693, -0.333333284)))
_TANH_LIMIT = float32(0.625)


@inlined
def _quartic(c: Any, x: Any) -> Any:
    return fma(fma(fma(fma(c[0], x, c[1]), x, c[2]), x, c[3]), x, c[4])


@inlined
def _two_to_the(power: Any) -> Any:
    return bits_float(uint32(uint32(power + 127) << uint32(23)))


@inlined
def exp(x: Any) -> Any:
    """Compute `2^n * exp(r)`. The power comes in two factors, so that a subnormal result is rounded once."""
    x = _LEAST if x < _LEAST else _GREATEST if x > _GREATEST else x
    shifted = fma(x, _LOG2_E, _ROUNDER)
    n, power = shifted - _ROUNDER, int32(float_bits(shifted) - float_bits(_ROUNDER))
    r = fma(-n, _LN_2_LOW, fma(-n, _LN_2_HIGH, x))
    near_one = fma(fma(_quartic(_EXP, r), r, _EXP[5]), r * r, r) + float32(1)
    return near_one * _two_to_the(power >> 1) * _two_to_the(power - (power >> 1))


@inlined
def tanh(x: Any) -> Any:
    size, square = abs(x), x * x
    small = fma(_quartic(_TANH, square) * square, size, size)
    large = float32(1) - quotient(float32(2), exp(size + size) + float32(1))
    result = small if size < _TANH_LIMIT else large
    return -result if is_negative(x) else result
