"""Ports the CPU's code for NumPy's ufuncs to libdevice, which is the GPU's math library."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

from ...numerics.intrinsics import fmod, like
from ...numerics.operators import complex_power

Emitter = Callable[[Any, Any, Any, Any], Any]  # of a context, a builder, a signature and the arguments

_NAMES = (
    "acos|acosh|asin|asinh|atan|atan2|atanh|cbrt|ceil|copysign|cos|cosh|exp|exp2|expm1|fabs|floor|hypot|"
    "ldexp|log|log10|log1p|log2|nextafter|pow|rint|sin|sinh|sqrt|tan|tanh|trunc"
)
_MATH = re.compile(rf"(?:llvm\.|numba_)?({_NAMES})(?:f|\.f32|\.f64)?")


def _complex_log1p(a: Any) -> Any:
    real = a.real + like(a.real, 1)
    return complex(math.log(math.hypot(real, a.imag)), math.atan2(a.imag, real))


# By ufunc and kind of dtype: the loops whose code for a CPU is inexact on a GPU, or calls Numba's C helpers.
_OWN = {
    (np.fmod, "f"): lambda a, b: fmod(a, b),
    (np.power, "c"): lambda a, b: complex_power(a, b),
    (np.float_power, "c"): lambda a, b: complex_power(a, b),
    (np.log1p, "c"): _complex_log1p,
}


def _redirect_calls(function: ir.Function) -> None:
    for block in function.blocks:
        for call in block.instructions:
            if isinstance(call, ir.CallInstr) and (
                found := _MATH.fullmatch(getattr(call.callee, "name", ""))
            ):
                name = f"__nv_{found[1]}{'f' * (call.type == ir.FloatType())}"
                call.replace_callee(get_or_insert_function(function.module, call.callee.function_type, name))


def ported(ufunc: np.ufunc, loop: str, emit: Emitter) -> Emitter:
    """Give what emits one of a ufunc's loops, such as "ff->f", for the GPU. `emit` may be the CPU's."""
    own = _OWN.get((ufunc, np.dtype(loop[0]).kind))

    def emit_for_gpu(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if own:
            return context.compile_internal(builder, own, signature, args)
        result = emit(context, builder, signature, args)
        _redirect_calls(builder.function)
        return result

    return emit_for_gpu
