"""Python's operators on numbers as NumPy defines them, where Numba's own differ or are undefined."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype
from numpy import float64, int64, uint64

from . import elementary, scalar
from .dtypes import SHORT
from .elements import inlined
from .intrinsics import fmod, is_negative, like, power, quotient

MOST_FACTORS = 8  # a whole power up to this one is multiplied out, as `pow` is 20 times slower


class Rules(NamedTuple):
    """What the operands of a user's function decide about the Python numbers in it."""

    single: bool  # they are float32
    has_uint64: bool
    has_signed: bool  # otherwise a signed integer can only be a Python one, which adapts to uint64


# Integers, which are 64-bit


@inlined
def _signed_remainder(a: Any, b: Any) -> Any:
    return int64(uint64(a) - uint64(scalar.floor_divide_int64(a, b)) * uint64(b)) if b != 0 else int64(0)


@inlined
def _unsigned_remainder(a: Any, b: Any) -> Any:
    return a - quotient(a, b) * b if b != 0 else uint64(0)


@inlined
def _whole_power(a: Any, b: Any) -> Any:
    if b < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    result, factor, rest = uint64(1), uint64(a), uint64(b)
    while rest:
        result *= factor if rest & uint64(1) else uint64(1)
        factor *= factor
        rest >>= uint64(1)
    return like(a, result)


@inlined
def _shift_left(a: Any, b: Any) -> Any:
    return like(a, uint64(a) << uint64(b) if uint64(b) < uint64(64) else uint64(0))


@inlined
def _signed_shift_right(a: Any, b: Any) -> Any:
    return a >> (b if uint64(b) < uint64(64) else int64(63))


@inlined
def _unsigned_shift_right(a: Any, b: Any) -> Any:
    return a >> b if b < uint64(64) else uint64(0)


@inlined
def _never_negative(a: Any) -> Any:
    if a < 0:
        raise OverflowError("a negative integer is out of bounds for uint64")
    return uint64(a)


# Floats and complex numbers


@inlined
def _float_remainder(a: Any, b: Any) -> Any:
    remainder, zero = fmod(a, b), like(a, 0)
    if remainder == zero:
        return -zero if is_negative(b) else zero
    return remainder + b if (b < zero) != (remainder < zero) else remainder


@inlined
def _complex_quotient(a: Any, b: Any) -> Any:
    """Smith's method."""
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
def _multiplied_out(factors: int) -> Callable[..., Any]:
    if factors < 2:
        return inlined((lambda a, b: a) if factors else (lambda a, b: like(a, 1)))
    half = _multiplied_out(factors // 2)
    return inlined((lambda a, b: a * half(a * a, b)) if factors & 1 else (lambda a, b: half(a * a, b)))


# For each kind of dtype, or each dtype: what replaces Numba's operator. A string names LLVM's instruction.
_OWN: dict[Any, dict[str, Any]] = {
    operator.add: {"b": "or_", "i": "add", "u": "add"},
    operator.sub: {"i": "sub", "u": "sub"},
    operator.mul: {"b": "and_", "i": "mul", "u": "mul"},
    operator.truediv: {"f": "fdiv", "c": _complex_quotient},
    operator.floordiv: {
        "i": scalar.floor_divide_int64,
        "u": scalar.floor_divide_uint64,
        "float32": scalar.floor_divide_float32,
        "float64": scalar.floor_divide_float64,
    },
    operator.mod: {"i": _signed_remainder, "u": _unsigned_remainder, "f": _float_remainder},
    operator.pow: {"i": _whole_power, "u": _whole_power, "f": power, "c": complex_power},
    operator.lshift: {"i": _shift_left, "u": _shift_left},
    operator.rshift: {"i": _signed_shift_right, "u": _unsigned_shift_right},
}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_WRAPPING = (operator.add, operator.sub, operator.mul, *_BITWISE)
_ON_BOOLS = (operator.add, operator.mul, *_BITWISE)
_ON_INTEGERS = (operator.lshift, operator.rshift, *_BITWISE)
BINARY = (*_OWN, *_BITWISE, *_COMPARISONS)


def _common_dtype(
    op: Any, rules: Rules, given: list[np.dtype[Any]], literals: tuple[Any, Any]
) -> np.dtype[Any]:
    """The one that both operands are converted to."""
    adapts = [n is not None and (not isinstance(n, int) or -SHORT <= n < SHORT) for n in literals]
    if all(dtype.kind in "biu" for dtype in given):
        has_uint64 = any(dtype == uint64 for dtype in given)
        signed = any(dtype == int64 and n is None for dtype, n in zip(given, literals)) and rules.has_signed
        if op is operator.truediv or (has_uint64 and signed and op not in (*_ON_INTEGERS, *_COMPARISONS)):
            return np.dtype(np.float64)
        on_bools = op in _ON_BOOLS and all(dtype.kind == "b" for dtype in given)
        return np.dtype(bool if on_bools else uint64 if has_uint64 else int64)
    operands = [n if weak else dtype for dtype, n, weak in zip(given, literals, adapts)]
    is_short = all(
        weak or (dtype.kind in "biu" and dtype.itemsize <= 2) for dtype, weak in zip(given, adapts)
    )
    return np.result_type(*operands, *[np.float32] * (rules.single and is_short))


def _call(context: Any, builder: Any, function: Any, kinds: list[Any], args: list[Any], result: Any) -> Any:
    kind = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(kind, tuple(kinds), {})
    args = [context.cast(builder, *conversion) for conversion in zip(args, kinds, signature.args)]
    return context.cast(
        builder, context.get_function(kind, signature)(builder, args), signature.return_type, result
    )


def _numbas_own(typing: Any, function: Any, kinds: list[Any]) -> Any:
    """What an intrinsic gives in order to stand for that function."""
    found = typing.resolve_function_type(typing.resolve_value_type(function), tuple(kinds), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(context, builder, function, kinds, args, found.return_type)

    return found and (found.return_type(*kinds), emit)


def _is_signed(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and kind.signed


def _compare_across_signs(builder: Any, op: Any, kinds: Any, args: list[Any], as_unsigned: Any) -> Any:
    """Right even if the signed one of the two is negative."""
    place = _is_signed(kinds[1])
    negative = builder.icmp_signed("<", args[place], args[place].type(0))
    return builder.select(negative, as_unsigned.type(op(0, -1) if place else op(-1, 0)), as_unsigned)


@functools.lru_cache(1024, typed=True)
def binary(op: Any, spelt: Any, rules: Rules, left_literal: Any, right_literal: Any) -> Any:
    """An intrinsic for `op`, given each operand's value if it is a known Python number, or else None.

    For anything but numbers it is Numba's `spelt`, which may be the operator's form in place.
    """
    literals = left_literal, right_literal

    def typed(typing: Any, a: Any, b: Any) -> Any:
        kinds = [types.unliteral(a), types.unliteral(b)]
        if not all(isinstance(kind, types.Number | types.Boolean) for kind in kinds):
            return _numbas_own(typing, spelt, [a, b])
        dtype = _common_dtype(op, rules, list(map(as_dtype, kinds)), literals)
        common = numba.from_dtype(dtype)
        own = _OWN.get(op, {})
        function = own.get(dtype.name) or own.get(dtype.kind) or op
        if op is operator.pow and dtype.kind in "fc" and right_literal in range(MOST_FACTORS + 1):
            function = _multiplied_out(int(right_literal))
        if function is op and not _numbas_own(typing, op, [common, common]):
            return None
        result = types.boolean if op in _COMPARISONS else common
        mixes_signs = dtype == uint64 and any(map(_is_signed, kinds))

        def convert(context: Any, builder: Any, value: Any, kind: Any) -> Any:
            if mixes_signs and _is_signed(kind) and op not in (*_WRAPPING, *_COMPARISONS):
                return _call(context, builder, _never_negative, [kind], [value], common)
            return context.cast(builder, value, kind, common)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [convert(context, builder, *operand) for operand in zip(args, kinds)]
            if isinstance(function, str):
                return getattr(builder, function)(*values)
            value = _call(context, builder, function, [common] * 2, values, result)
            if mixes_signs and op in _COMPARISONS:
                return _compare_across_signs(builder, op, kinds, args, value)
            return value

        return result(*kinds), emit

    typed.__name__ = op.__name__.rstrip("_")
    return intrinsic(typed)


@functools.lru_cache(256, typed=True)
def divide_with_remainder(rules: Rules, left_literal: Any, right_literal: Any) -> Callable[..., Any]:
    whole, rest = (
        binary(op, op, rules, left_literal, right_literal) for op in (operator.floordiv, operator.mod)
    )
    return inlined(lambda a, b: (whole(a, b), rest(a, b)))


@intrinsic
def absolute(typing: Any, a: Any) -> Any:
    """A bool stays one."""
    if isinstance(a, types.Boolean):
        return types.boolean(types.boolean), lambda context, builder, signature, args: args[0]
    return _numbas_own(typing, abs, [a])


def _own_for_float32(function: Any, own: Any) -> Any:
    def typed(typing: Any, a: Any) -> Any:
        return _numbas_own(typing, own if a == types.float32 else function, [a])

    typed.__name__ = function.__name__
    return intrinsic(typed)


# In a user's function, calls of these become calls of our own functions, or operators.
UNARY: dict[Any, Any] = {
    abs: absolute,
    **{
        f: _own_for_float32(f, getattr(elementary, f.__name__))
        for f in (math.exp, math.tanh, np.exp, np.tanh)
    },
}
AS_OPERATORS: dict[Any, Any] = {
    pow: operator.pow,
    divmod: divmod,
    np.power: operator.pow,
    np.divmod: divmod,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
}
