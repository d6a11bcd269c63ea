"""The table of kernels for each op and dtype, filled in as they are first used."""

import functools
from typing import Any

import numpy as np

from ...buffers.buffer import ElementType, element_of
from ...jit import linker
from ...jit.functions import callback, inline
from ...jit.structs import Array, PyObject, Struct, Words
from ...numerics import dtypes, formulas, ops
from ...numerics.dtypes import DType
from . import catalogue
from .frames import CONSTANT, CONTIGUOUS, ECHOED

# A kernel's index in its table is a sum of these. Halves are wide between their first and last steps.
LEFT_WIDE, RIGHT_WIDE, RESULT_WIDE, DIVIDES, ECHOES, ALONE = (1 << bit for bit in range(6))


class Reduction(Struct):
    op: "Op"
    element: ElementType
    is_double: bool  # the divisor of an average is float64, and not float32
    is_order_free: bool  # any order and grouping of values gives the same bits
    identity: int  # its address, if the op has one
    kernels: Words


class Op(Struct):
    given: PyObject  # its name, or a `BoundReducer`
    captured: int  # the address of the words that a reducer has captured, if any
    signature: int
    averages: bool
    multiplies: bool
    has_identity: bool
    adds_bools: bool  # so a lone bool becomes an integer
    on_numbers: PyObject  # the function that combines two Python numbers
    reductions: Array[Reduction]  # by the dtype's index


OPS_BY_NAME: dict[str, int] = {}


def _owned(op: ops.BoundOp, thing: Any) -> Any:
    """Let it live as long as the op does."""
    if isinstance(op, str):
        linker.keep_for_ever(thing)
    else:
        op.kept[id(thing)] = thing
    return thing


def _new_record(op: ops.BoundOp) -> Op:
    record = Op.new()
    record.given, record.on_numbers = PyObject(id(op)), PyObject(id(ops.on_numbers(op)))
    record.signature = ops.signature(str(op))
    record.averages, record.adds_bools = op == "avg", op in ("sum", "prod")
    record.multiplies = op == "prod"
    record.has_identity = ops.identity(op, dtypes.INT64) is not None
    record.reductions = _owned(op, Array[Reduction].of_length(len(dtypes.NAMES)))
    for words in [] if isinstance(op, str) else op.captured():
        record.captured = _owned(op, np.array(words)).ctypes.data
    return _owned(op, record)


@functools.cache
def _named_record(name: ops.Name) -> Op:
    record = _new_record(_owned(name, name))
    OPS_BY_NAME[name] = record.address
    return record


class _Disguised(str):
    """It equals an op's name, and reads as another."""

    label: str

    def __str__(self) -> str:
        return self.label


@functools.cache
def sum_known_as(label: str) -> str:
    """Give what to pass as `op` for a sum that the caller will finish, and that ranks compare by `label`."""
    name: Any = _Disguised("sum")
    name.label, key = label, f"\0{label}"
    OPS_BY_NAME[key] = _new_record(_owned(name, name)).address
    return key


def record_of(op: ops.BoundOp) -> Op:
    """Give an op's record. A reducer's lives only as long as the `BoundReducer`."""
    if isinstance(op, str):
        return _named_record(op)
    return op.kept.get(Op) or op.kept.setdefault(Op, _new_record(op))


@callback
def _learn_reduction(op: Op, element: ElementType) -> Reduction:
    given, dtype = op.given.value, element.dtype.value
    ops.check(given, dtype)
    reduction = _owned(given, Reduction.new())
    reduction.op, reduction.element = op, element
    reduction.is_double = ops.divisor_dtype(dtype) == dtypes.FLOAT64
    reduction.is_order_free = given in ("min", "max") or (isinstance(given, str) and dtype.kind in "biu")
    reduction.kernels = _owned(given, Words.of_length(2 * ALONE))
    if op.has_identity:
        reduction.identity = _owned(given, np.array(ops.identity(given, dtype))).ctypes.data
    op.reductions[element.index] = reduction
    return reduction


@inline
def reduction_of(op: Op, element: ElementType) -> Reduction:
    """Give the kernels of an op on an element type, or raise if the op does not take it."""
    reduction = op.reductions[element.index]
    return reduction if reduction else _learn_reduction(op, element)


@callback
def _load_kernel(reduction: Reduction, index: int) -> int:
    dtype = reduction.element.dtype.value
    left, right, result = (
        dtypes.widened(dtype) if index & bit else dtype for bit in (LEFT_WIDE, RIGHT_WIDE, RESULT_WIDE)
    )
    if index & ALONE:
        kernel = catalogue.kernel(formulas.cast(left, result), 2 * CONTIGUOUS)
    else:
        formula = ops.combine(reduction.op.given.value, dtype, left, right, result, bool(index & DIVIDES))
        output = ECHOED if index & ECHOES else CONTIGUOUS
        kernel = catalogue.kernel(formula, output + 2 * CONTIGUOUS + (len(formula.inputs) - 2) * CONSTANT)
    reduction.kernels[index] = kernel
    return kernel


@inline
def kernel_of(reduction: Reduction, index: int) -> int:
    kernel = reduction.kernels[index]
    return kernel if kernel else _load_kernel(reduction, index)


def load_kernels(name: ops.Name, dtype: DType) -> None:
    """Load every kernel that a reduction of that dtype may need."""
    reduction, widths = (
        _learn_reduction(record_of(name), element_of(dtype)),
        LEFT_WIDE | RIGHT_WIDE | RESULT_WIDE,
    )
    allowed = ECHOES | DIVIDES * (name == "avg") | widths * dtypes.is_half(dtype)
    casts = [ALONE | RESULT_WIDE, ALONE | LEFT_WIDE] * dtypes.is_half(dtype)
    for index in [i for i in range(ALONE) if not i & ~allowed] + casts:
        _load_kernel(reduction, index)
