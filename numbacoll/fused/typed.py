"""What an elementwise operation makes of operands of given types. Python works that out once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays.intake import NUMBERS
from ..buffers.buffer import ElementType, element_of
from ..jit.structs import Array, Inline, PyObject, Struct
from ..numerics import dtypes
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula

# How an operand becomes a buffer. Compiled code converts the common numbers itself.
AS_GIVEN, AS_FLOAT, AS_INTEGER, BY_CONVERTER = range(4)


class Input(NamedTuple):
    dtype: DType
    convert: Callable[[Any], np.generic] | None = None  # for a number; it raises for one that is out of range


class Typed(NamedTuple):
    """An operation's `typed` function makes this, given the dtype of each array, and each scalar itself."""

    inputs: list[Input]
    shaping: int  # how many of them give the shape; the rest are scales
    result: DType
    formula: Callable[[DType], Formula]  # given the output's dtype
    indexed: bool = False  # the formula also takes the element's index
    captured: DType | None = None  # or one more input of this dtype: the words that its function captures


def strong(x: Any, label: str) -> Input:
    """Give the kernel's input for an operand that is not a Python number."""
    if isinstance(x, np.dtype):
        return Input(x)
    dtype = np.asarray(x).dtype
    dtypes.check(dtype, label)
    return Input(dtype, dtype.type)


def weak_type(x: Any) -> type | None:
    """Give the type of a Python number, which does not widen the arrays beside it."""
    return None if isinstance(x, np.generic) else next((t for t in NUMBERS if isinstance(x, t)), None)


class Conversion(Struct):
    way: int
    element: ElementType
    converter: PyObject


class KernelPlan(Struct):
    """A `Typed` for compiled code."""

    typed: PyObject
    conversions: Array[Inline[Conversion]]
    shaping: int
    result: ElementType
    indexed: bool
    captured: ElementType
    kernels: PyObject  # a table, by the output's dtype and the operands' modes
    launches: PyObject  # and one for a GPU, by layout


def _way(given: Input, sample: Any) -> int:
    """Choose the conversion that is right for every number of the sample's type and, if it is an `int`, its
    range.
    """
    if given.convert is None:
        return AS_GIVEN
    if isinstance(sample, np.integer):
        bits = 8 * sample.itemsize + (sample.dtype.kind == "u")
    elif isinstance(sample, int):
        bits = 64 if -(2**63) <= sample < 2**63 else 128
    else:
        is_float = isinstance(sample, float | np.float32 | np.float16)
        return AS_FLOAT if is_float and given.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) else BY_CONVERTER
    if given.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and bits <= 64:
        return AS_FLOAT
    return AS_INTEGER if given.dtype.kind == "i" and bits <= 8 * given.dtype.itemsize else BY_CONVERTER


def plan_of(typed: Typed, samples: list[Any]) -> tuple[KernelPlan, object]:
    """Make a kernel's plan, and give it with what it points to, which the caller must keep."""
    plan, conversions = KernelPlan.new(), Array[Inline[Conversion]].of_length(len(samples))
    for conversion, given, sample in zip(conversions.first(len(samples)), typed.inputs, samples):
        conversion.way, conversion.element = _way(given, sample), element_of(given.dtype)
        conversion.converter = PyObject(id(given.convert))
    kernels: dict[int, int] = {}
    launches: dict[int, Any] = {}
    plan.typed, plan.kernels, plan.launches = (PyObject(id(thing)) for thing in (typed, kernels, launches))
    plan.conversions, plan.shaping, plan.indexed = conversions, typed.shaping, typed.indexed
    plan.result = element_of(typed.result)
    plan.captured = ElementType(0) if typed.captured is None else element_of(typed.captured)
    return plan, (typed, conversions, kernels, launches)


def formula_for(plan: KernelPlan, out: DType, label: object) -> Formula:
    typed = plan.typed.value
    if not dtypes.casts_same_kind(typed.result, out):
        raise TypeError(f"{label} is {out}, which cannot hold a result of {typed.result}")
    return typed.formula(out)
