"""How an element goes from its stored bits to a value and back, as LLVM code for both targets."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from ..jit.compiler import KERNEL_OPTIONS
from . import dtypes
from .dtypes import BOOL, DType, is_bfloat16, is_half

F = TypeVar("F", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def inlined(function: F) -> F:
    """Let kernels for either target call this plain Python function, at no cost."""
    return register_jitable(forceinline=True, **KERNEL_OPTIONS)(function)


def on_gpu(builder: ir.IRBuilder) -> bool:
    return builder.module.triple.startswith("nvptx")


def _has_half_instructions() -> bool:
    """Tell whether the CPU converts float16.

    Without them, LLVM's `half` calls a library that is not there.
    """
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def value_type(dtype: DType) -> Any:
    """Give Numba's type for one of a formula's values. Captured values are a tuple of words."""
    is_words = dtype.type is np.void
    return numba.types.UniTuple(numba.int64, dtype.itemsize // 8) if is_words else numba.from_dtype(dtype)


def stored_type(dtype: DType) -> ir.Type:
    if dtype.type is np.void:
        return ir.ArrayType(I64, dtype.itemsize // 8)
    if dtype.kind == "c":
        return ir.LiteralStructType([F32 if dtype.itemsize == 8 else F64] * 2)
    return {dtypes.FLOAT32: F32, dtypes.FLOAT64: F64}.get(dtype) or ir.IntType(8 * dtype.itemsize)


def _ptx(builder: ir.IRBuilder, text: str, constraints: str, value: ir.Value, result: ir.Type) -> ir.Value:
    return builder.asm(ir.FunctionType(result, [value.type]), text, constraints, [value], False)


def _widen(b: ir.IRBuilder, dtype: DType, half: ir.Value) -> ir.Value:
    bits = b.zext(half, I32)
    if is_bfloat16(dtype):
        return b.bitcast(b.shl(bits, I32(16)), F32)
    if on_gpu(b):
        return _ptx(b, "cvt.f32.f16 $0, $1;", "=f,h", half, F32)
    if _has_half_instructions():
        return b.fpext(b.bitcast(half, ir.HalfType()), F32)
    size = b.and_(bits, I32(0x7FFF))
    shifted = b.shl(size, I32(13))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, F32), F32(2.0**-24)), I32)
    wide = b.select(b.icmp_unsigned("<", size, I32(0x400)), subnormal, b.add(shifted, I32(112 << 23)))
    wide = b.select(b.icmp_unsigned(">=", size, I32(0x7C00)), b.or_(shifted, I32(0x7F800000)), wide)
    return b.bitcast(b.or_(wide, b.shl(b.and_(bits, I32(0x8000)), I32(16))), F32)


def round_away_bits(b: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Add what makes dropping the low `count` bits a rounding to nearest-even."""
    odd = b.and_(b.lshr(bits, I32(count)), I32(1))
    return b.add(b.add(bits, I32((1 << count - 1) - 1)), odd)


def bfloat16_bits(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round a float32 to bfloat16, in the upper half of 32 bits; the lower half is noise."""
    rounded = round_away_bits(b, b.bitcast(value, I32), 16)
    return b.or_(rounded, b.sext(b.fcmp_unordered("uno", value, value), I32))


def _narrow(b: ir.IRBuilder, dtype: DType, value: ir.Value) -> ir.Value:
    if is_bfloat16(dtype):
        # In integers on the GPU too, where the conversion instruction needs sm_80.
        return b.trunc(b.lshr(bfloat16_bits(b, value), I32(16)), I16)
    if on_gpu(b):
        return _ptx(b, "cvt.rn.f16.f32 $0, $1;", "=h,f", value, I16)
    if _has_half_instructions():
        return b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
    bits = b.bitcast(value, I32)
    size = b.and_(bits, I32(0x7FFFFFFF))
    normal = b.lshr(round_away_bits(b, b.sub(size, I32(112 << 23)), 13), I32(13))
    # Beside 0.5, a float32's last place is float16's smallest step, so the addition does the rounding.
    subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, F32), F32(0.5)), I32), I32(126 << 23))
    half = b.select(b.icmp_unsigned("<", size, I32(113 << 23)), subnormal, normal)
    half = b.select(b.icmp_unsigned(">=", size, I32(143 << 23)), I32(0x7C00), half)
    half = b.select(b.icmp_unsigned(">", size, I32(0x7F800000)), I32(0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, I32(16)), I32(0x8000))), I16)


def _round_to_odd(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """float64 to float32, such that rounding on to a half equals rounding there at once."""
    near = b.fptrunc(value, F32)
    back = b.fpext(near, F64)
    sizes = [b.and_(b.bitcast(v, I64), I64(2**63 - 1)) for v in (back, value)]
    towards_zero = b.sub(b.bitcast(near, I32), b.zext(b.icmp_unsigned(">", *sizes), I32))
    return b.select(b.fcmp_ordered("!=", back, value), b.bitcast(b.or_(towards_zero, I32(1)), F32), near)


def decode(context: Any, b: ir.IRBuilder, dtype: DType, stored: ir.Value, wanted: Any) -> ir.Value:
    """Convert a stored element to a value of the Numba type `wanted`."""
    if dtype.type is np.void:
        return stored
    if is_half(dtype):
        stored = _widen(b, dtype, stored)
    elif dtype == BOOL:
        stored = b.icmp_unsigned("!=", stored, I8(0))
    return context.cast(b, stored, numba.from_dtype(dtypes.widened(dtype)), wanted)


def to_single(context: Any, b: ir.IRBuilder, value: ir.Value, given: Any) -> ir.Value:
    """Convert a value to the float32 from which it is narrowed to a half."""
    if given == numba.float32:
        return value
    return _round_to_odd(b, context.cast(b, value, given, numba.float64))


def encode(context: Any, b: ir.IRBuilder, dtype: DType, value: ir.Value, given: Any) -> ir.Value:
    """Convert a value of the Numba type `given` to a stored element."""
    if is_half(dtype):
        return _narrow(b, dtype, to_single(context, b, value, given))
    value = context.cast(b, value, given, numba.from_dtype(dtype))
    return b.zext(value, I8) if dtype == BOOL else value
