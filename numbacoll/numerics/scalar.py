"""The scalar math of every built-in kernel. The CPU and the GPU compile these same functions."""

import functools
from collections.abc import Callable
from typing import Any

from numpy import float32, float64, int32, int64, uint32, uint64

from .elements import inlined
from .formulas import Fold, Formula, Tree
from .intrinsics import bits_float, float_bits, floor, fma, fmod, is_negative, like, quotient, rounder, trunc


@inlined
def identity(a: Any) -> Any:
    return a


# Reductions


@inlined
def add(a: Any, b: Any) -> Any:
    return a + b


@inlined
def multiply(a: Any, b: Any) -> Any:
    return a * b


@inlined
def mean(a: Any, b: Any, count: Any) -> Any:
    return quotient(a + b, count)


@inlined
def complex_mean(a: Any, b: Any, count: Any) -> Any:
    return complex(quotient(a.real + b.real, count), quotient(a.imag + b.imag, count))


@inlined
def least(a: Any, b: Any) -> Any:
    return a if a < b else b


@inlined
def greatest(a: Any, b: Any) -> Any:
    return a if a > b else b


@inlined
def float_least(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) | ((a == b) & is_negative(a)) else b


@inlined
def float_greatest(a: Any, b: Any) -> Any:
    return a if (a > b) | (a != a) | ((a == b) & is_negative(b)) else b


@inlined
def bit_and(a: Any, b: Any) -> Any:
    return a & b


@inlined
def bit_or(a: Any, b: Any) -> Any:
    return a | b


@inlined
def bit_xor(a: Any, b: Any) -> Any:
    return a ^ b


# Scaled forms


@inlined
def scaled_add(x: Any, y: Any, a: Any, b: Any) -> Any:
    return fma(b, y, a * x)


@inlined
def scaled_subtract(x: Any, y: Any, a: Any, b: Any) -> Any:
    return fma(-b, y, a * x)


@inlined
def decay_add(x: Any, y: Any, a: Any, b: Any) -> Any:
    return fma(b, y, fma(-a, x, x))


# Stochastic rounding: add noise below the last place that the half keeps, then cut those bits off.


@inlined
def _scramble(h: Any) -> Any:
    """Chris Wellons's public-domain `lowbias32` integer hash."""
    h = uint32(uint32(h ^ (h >> uint32(16))) * uint32(0x7FEB352D))
    h = uint32(uint32(h ^ (h >> uint32(15))) * uint32(0x846CA68B))
    return uint32(h ^ (h >> uint32(16)))


@inlined
def _noise(seed: Any, index: Any) -> Any:
    low = _scramble(uint32(uint32(seed) + uint32(0x9E3779B9)))
    high = _scramble(uint32(uint32(seed >> uint64(32)) ^ low))
    first = _scramble(uint32(uint32(index) + low))
    return _scramble(uint32(first ^ uint32(high + uint32(index >> uint64(32)))))


@inlined
def _chance_bfloat16(value: Any, noise: Any) -> Any:
    rounded = bits_float(uint32((float_bits(value) + (noise >> uint32(16))) & uint32(0xFFFF0000)))
    return rounded if value == value else value


@inlined
def _chance_float16(value: Any, noise: Any) -> Any:
    # Subnormals are lifted into the first normal binade, where steps have the same size.
    size = abs(value)
    lift = float32(2.0**-14) if size < float32(2.0**-14) else float32(0)
    size = bits_float(uint32((float_bits(size + lift) + (noise >> uint32(19))) & uint32(0xFFFFE000))) - lift
    rounded = -size if is_negative(value) else size
    return rounded if value == value else value


def _stochastic(form: Callable[..., Any], chance: Callable[..., Any]) -> Callable[..., Any]:
    @inlined
    def stochastic(x: Any, y: Any, a: Any, b: Any, seed: Any, index: Any) -> Any:
        return chance(float32(form(x, y, a, b)), _noise(seed, index))

    return stochastic


# Floor division, with NumPy's values. Where the quotient of two integers is not whole, it is
# further from a whole number than a float of twice their width can err, so its floor is exact.


@inlined
def floor_divide_short(a: Any, b: Any) -> Any:
    return int32(floor(quotient(float32(a), float32(b))) if b != 0 else float32(0))


@inlined
def floor_divide_int32(a: Any, b: Any) -> Any:
    whole = floor(quotient(float64(a), float64(b))) if b != 0 else 0.0
    return int32(whole if whole < 2.0**31 else -(2.0**31))


@inlined
def floor_divide_uint32(a: Any, b: Any) -> Any:
    return uint32(quotient(float64(a), float64(b)) if b != 0 else 0.0)


@inlined
def floor_divide_int64(a: Any, b: Any) -> Any:
    if b == 0:
        return int64(0)
    if b == -1:  # the hardware traps on the smallest integer
        return int64(uint64(0) - uint64(a))
    whole = quotient(a, b)
    return whole - int64((whole * b != a) & ((a < 0) != (b < 0)))


@inlined
def floor_divide_uint64(a: Any, b: Any) -> Any:
    return quotient(a, b) if b != 0 else uint64(0)


@inlined
def _floor_of(a: Any, b: Any, multiple: Any, inexact: Any) -> Any:
    """Follow NumPy's steps from `multiple = a - fmod(a, b)`; `inexact` says that the remainder is not 0."""
    zero, one = like(a, 0), like(a, 1)
    negative = is_negative(a) != is_negative(b)
    ratio = quotient(multiple, b) - (one if inexact & negative else zero)
    whole = floor(ratio)
    whole += one if ratio - whole > like(a, 0.5) else zero
    return whole if ratio != zero else (-zero if negative else zero)


@inlined
def floor_divide_half(a: Any, b: Any) -> Any:
    """Divide two halves in float32 alone. Rounded to a half, the result is NumPy's for every pair."""
    ratio = quotient(a, b)
    if (b != float32(0)) & (a - a != float32(0)):  # an infinity has no remainder
        ratio = a - a
    whole = floor(ratio)
    remainder = a if whole == float32(0) else fma(-whole, b, a)  # its sign is exact
    is_too_high = remainder > float32(0) if is_negative(b) else remainder < float32(0)
    return whole - float32(1) if is_too_high else whole


@inlined
def floor_divide_float32(a: Any, b: Any) -> Any:
    # No fmod, so that it vectorises. Below 2^27, float64 holds the truncated quotient and its
    # product with b exactly. Above, the remainder is too small to change `a - remainder`.
    # That also covers a zero divisor, for which NumPy gives a / b.
    whole = trunc(quotient(float64(a), float64(b)))
    exact = whole * float64(b) if whole != 0.0 else 0.0
    multiple = a if abs(whole) >= 2.0**27 else float32(exact)
    if (b != float32(0)) & (a - a != float32(0)):  # an infinity has no remainder
        multiple = a - a
    return _floor_of(a, b, multiple, exact != float64(a))


@inlined
def floor_divide_float64(a: Any, b: Any) -> Any:
    if b == 0.0:
        return quotient(a, b)
    remainder = fmod(a, b)
    return _floor_of(a, b, a - remainder, remainder != 0.0)


@functools.cache
def _named(name: str) -> Callable[..., Any]:
    form, _, half = name.partition(":")
    return _stochastic(globals()[form], globals()[f"_chance_{half}"]) if half else globals()[form]


def _combined(function: Callable[..., Any], tree: Tree, rounded: Any, captures: bool) -> Callable[[Any], Any]:
    """Make the function that gives a tree's value, before any rounding, from the tuple of all values."""
    if isinstance(tree, int):
        return inlined(lambda values: values[tree])
    left, right = (_combined(function, child, rounded, captures) for child in tree)

    @inlined
    def pair(values: Any) -> Any:
        return like(values[0], rounded(left(values))), like(values[0], rounded(right(values)))

    if captures:
        return inlined(lambda values: function(*(pair(values) + (values[-1],))))
    return inlined(lambda values: function(*pair(values)))


def _divided(total: Callable[[Any], Any], at: int, is_complex: bool) -> Callable[[Any], Any]:
    @inlined
    def by_parts(values: Any) -> Any:
        whole = total(values)
        return complex(quotient(whole.real, values[at]), quotient(whole.imag, values[at]))

    return by_parts if is_complex else inlined(lambda values: quotient(total(values), values[at]))


def _folded(function: Callable[..., Any], fold: Fold, captures: bool) -> Callable[..., Any]:
    rounded = rounder(fold.partial)
    result = _combined(function, fold.tree, rounded, captures)
    if fold.divides:
        result = _divided(result, -4 if fold.updates else -1, fold.partial.kind == "c")
    x, a, b = (place - captures for place in (-3, -2, -1))

    @inlined
    def updated(*values: Any) -> Any:
        return scaled_add(values[x], like(values[x], rounded(result(values))), values[a], values[b])

    return updated if fold.updates else inlined(lambda *values: result(values))


def function_of(formula: Formula) -> Callable[..., Any]:
    """Give the function that a kernel calls with the formula's values. Only binary ones have a `via`."""
    function = _named(formula.function) if isinstance(formula.function, str) else formula.function
    if formula.fold:
        return _folded(function, formula.fold, formula.captured_words > 0)
    if formula.via is None:
        return function
    rounded = rounder(formula.via)

    @inlined
    def through(a: Any, b: Any) -> Any:
        return rounded(function(a, b))

    return through
