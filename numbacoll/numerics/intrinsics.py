"""Scalar operations that Python cannot spell, for both targets."""

from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from .dtypes import DType, widened
from .elements import F32, I32, decode, encode, on_gpu


def _math(builder: ir.IRBuilder, name: str, args: list[ir.Value]) -> ir.Value:
    kind = args[0].type
    if on_gpu(builder):
        symbol = f"__nv_{name}{'f' if kind == F32 else ''}"
    else:
        symbol = f"llvm.{name}.{'f32' if kind == F32 else 'f64'}"
    function = get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * len(args)), symbol)
    return builder.call(function, args)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a*b + c`, rounded once for floats and wrapping for integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(a, numba.types.Integer):
            return builder.add(builder.mul(args[0], args[1]), args[2])
        return _math(builder, "fma", args)

    return a(a, a, a), emit


@intrinsic
def floor(typing: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _math(builder, "floor", args)


@intrinsic
def trunc(typing: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _math(builder, "trunc", args)


@intrinsic
def fmod(typing: Any, a: Any, b: Any) -> Any:
    """Give the exact remainder. The GPU's `frem` is only an approximation."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _math(builder, "fmod", args) if on_gpu(builder) else builder.frem(*args)

    return a(a, a), emit


@intrinsic
def power(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda context, builder, signature, args: _math(builder, "pow", args)


@intrinsic
def quotient(typing: Any, a: Any, b: Any) -> Any:
    """Divide as C does, with no check of the divisor: integers truncate."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(a, numba.types.Float):
            return builder.fdiv(*args)
        return builder.sdiv(*args) if a.signed else builder.udiv(*args)

    return a(a, a), emit


@intrinsic
def is_negative(typing: Any, x: Any) -> Any:
    """Give a float's sign bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(x.bitwidth)
        return builder.icmp_signed("<", builder.bitcast(args[0], word), word(0))

    return numba.boolean(x), emit


@intrinsic
def float_bits(typing: Any, x: Any) -> Any:
    return numba.uint32(numba.float32), lambda context, builder, signature, args: builder.bitcast(
        args[0], I32
    )


@intrinsic
def bits_float(typing: Any, x: Any) -> Any:
    return numba.float32(numba.uint32), lambda context, builder, signature, args: builder.bitcast(
        args[0], F32
    )


@intrinsic
def like(typing: Any, model: Any, x: Any) -> Any:
    """Convert `x` to the type of `model`."""
    return model(model, model), lambda context, builder, signature, args: args[1]


def rounder(dtype: DType) -> Any:
    """Make an intrinsic that gives a value as it would read after being stored as `dtype`."""
    result = numba.from_dtype(widened(dtype))

    @intrinsic
    def rounded(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return decode(context, builder, dtype, encode(context, builder, dtype, args[0], x), result)

        return result(x), emit

    return rounded
