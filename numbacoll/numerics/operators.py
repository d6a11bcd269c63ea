"""Operations on numbers as NumPy defines them, where Numba's own differ, are undefined or are missing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float64, int64, uint64

from . import scalar
from .elements import inlined
from .intrinsics import fmod, is_negative, like, power, quotient, trunc

_FAR_EXPONENT = 4096  # past every float, and within the int of C

# Integers, which are 64-bit


@inlined
def signed_remainder(a: Any, b: Any) -> Any:
    return int64(uint64(a) - uint64(scalar.floor_divide_int64(a, b)) * uint64(b)) if b != 0 else int64(0)


@inlined
def unsigned_remainder(a: Any, b: Any) -> Any:
    return a - quotient(a, b) * b if b != 0 else uint64(0)


@inlined
def whole_power(a: Any, b: Any) -> Any:
    if b < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    result, factor, rest = uint64(1), uint64(a), uint64(b)
    while rest:
        result *= factor if rest & uint64(1) else uint64(1)
        factor *= factor
        rest >>= uint64(1)
    return like(a, result)


@inlined
def shift_left(a: Any, b: Any) -> Any:
    return like(a, uint64(a) << uint64(b) if uint64(b) < uint64(64) else uint64(0))


@inlined
def signed_shift_right(a: Any, b: Any) -> Any:
    return a >> (b if uint64(b) < uint64(64) else int64(63))


@inlined
def unsigned_shift_right(a: Any, b: Any) -> Any:
    return a >> b if b < uint64(64) else uint64(0)


@inlined
def whole_reciprocal(a: Any) -> Any:
    if a == 0:
        raise ZeroDivisionError("the integer 0 has no reciprocal")
    return a if abs(a) == 1 else like(a, 0)


@inlined
def signed_fmod(a: Any, b: Any) -> Any:
    return a - quotient(a, b) * b if b != 0 and b != -1 else int64(0)


@inlined
def gcd(a: Any, b: Any) -> Any:
    divisor, rest = uint64(abs(a)), uint64(abs(b))
    while rest:
        divisor, rest = rest, unsigned_remainder(divisor, rest)
    return like(a, divisor)


@inlined
def lcm(a: Any, b: Any) -> Any:
    return like(a, scalar.floor_divide_uint64(uint64(abs(a)), uint64(gcd(a, b))) * uint64(abs(b)))


@inlined
def bit_count(a: Any) -> Any:
    count, rest = 0, uint64(abs(a))
    while rest:
        count, rest = count + 1, rest & (rest - uint64(1))
    return count


# Floats and complex numbers


@inlined
def float_remainder(a: Any, b: Any) -> Any:
    remainder, zero = fmod(a, b), like(a, 0)
    if remainder == zero:
        return -zero if is_negative(b) else zero
    return remainder + b if (b < zero) != (remainder < zero) else remainder


@inlined
def complex_quotient(a: Any, b: Any) -> Any:
    """Divide complex numbers by Smith's method."""
    one = like(b.real, 1)
    if b.real == 0 and b.imag == 0:
        return complex(quotient(a.real, abs(b.real)), quotient(a.imag, abs(b.real)))
    if abs(b.real) >= abs(b.imag):
        ratio = quotient(b.imag, b.real)
        scale = quotient(one, b.real + b.imag * ratio)
        return complex((a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale)
    ratio = quotient(b.real, b.imag)
    scale = quotient(one, b.imag + b.real * ratio)
    return complex((a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale)


@inlined
def complex_power(a: Any, b: Any) -> Any:
    if b == 0:
        return like(a, 1)
    if a == 0:
        return like(a, 0) if b.real > 0 else like(a, complex(np.nan, np.nan))
    if abs(a) == np.inf and b.real < 0:
        return like(a, 0)
    if b == 2:
        return a * a
    # In polar form, since numba-cuda's own power is 0 whenever both real parts are.
    radius, phase = math.hypot(float64(a.real), float64(a.imag)), math.atan2(float64(a.imag), float64(a.real))
    length, angle = power(radius, float64(b.real)), phase * b.real
    if b.imag != 0:
        length, angle = quotient(length, math.exp(phase * b.imag)), angle + b.imag * math.log(radius)
    return like(a, complex(length * math.cos(angle), length * math.sin(angle)))


@functools.cache
def multiplied_out(factors: int) -> Callable[..., Any]:
    if factors < 2:
        return inlined((lambda a, b: a) if factors else (lambda a, b: like(a, 1)))
    half = multiplied_out(factors // 2)
    return inlined((lambda a, b: a * half(a * a, b)) if factors & 1 else (lambda a, b: half(a * a, b)))


@inlined
def heaviside(a: Any, at_zero: Any) -> Any:
    return at_zero if a == 0 else like(a, a > 0) if a == a else a


@inlined
def ldexp(a: Any, exponent: Any) -> Any:
    near: Any = np.int32(max(-_FAR_EXPONENT, min(exponent, _FAR_EXPONENT)))
    return math.ldexp(a, near)


@inlined
def fraction(a: Any) -> Any:
    return math.copysign(like(a, 0) if abs(a) == np.inf else a - trunc(a), a)


@inlined
def power_of_number(a: Any, b: Any) -> Any:
    """Raise to an exponent that is the same for all elements, so that the loop is compiled for each case."""
    return a * a if b == 2 else math.sqrt(a) if b == 0.5 else power(a, b)


@inlined
def power_of_ten(exponent: Any) -> Any:
    """Multiply it out as NumPy does, since `pow` need not be exact."""
    result = 1.0
    for _ in range(min(exponent, _FAR_EXPONENT)):
        result *= 10.0
    return result
