"""The table of kernels for each op and dtype, filled in as they are first used."""

import functools
from typing import Any

import numpy as np

from ...arrays.buffers import Element
from ...jit import cpython as py
from ...jit import linker
from ...jit.functions import callback, constant, inline
from ...jit.structs import Array, PyObject, Struct, Words
from ...numerics import dtypes, formulas, ops
from . import catalogue
from .frames import CONSTANT, CONTIGUOUS, ECHOED

# A kernel's index in its table is a sum of these. Halves are wide between their first and last steps.
LEFT_WIDE, RIGHT_WIDE, RESULT_WIDE, DIVIDES, ECHOES, ALONE = (1 << bit for bit in range(6))


class Reduction(Struct):
    op: "Op"
    element: Element
    is_double: bool  # the divisor of an average is float64, and not float32
    identity: int  # its address, if the op has one
    kernels: Words


class Op(Struct):
    given: PyObject  # its name, or the user's reducer
    signature: int
    averages: bool
    multiplies: bool
    has_identity: bool
    adds_bools: bool  # so a lone bool becomes an integer
    on_numbers: PyObject  # the function that combines two Python numbers
    reductions: Array[Reduction]  # by the dtype's index


_built_in: dict[str, int] = {}
_BUILT_IN = constant("ops", _built_in)


def _lasting(struct: Any) -> Any:
    """As long as the machine code that it leads to, which is never freed."""
    linker.keep_for_ever(struct)
    return struct


@functools.cache
def record_of(op: ops.Op) -> Op:
    record, function = _lasting(Op.new()), ops.on_numbers(op)
    record.given, record.on_numbers = (
        PyObject(linker.keep_for_ever(op)),
        PyObject(linker.keep_for_ever(function)),
    )
    record.signature = ops.signature(str(op))
    record.averages, record.adds_bools = op == "avg", op in ("sum", "prod")
    record.multiplies = op == "prod"
    record.has_identity = ops.identity(op, dtypes.INT64) is not None
    record.reductions = _lasting(Array[Reduction].of_length(len(dtypes.NAMES)))
    return record


@callback
def _learn_op(op: Any) -> Op:
    ops.check_name(op)
    if isinstance(op, str):
        _built_in[op] = record_of(op).address
    return record_of(op)


@inline
def op_of(given: PyObject) -> Op:
    op = Op(
        py.recall(_BUILT_IN, given) if py.is_subtype(py.type_of(given), py.STR) else 0
    )  # a list has no hash
    return op if op else _learn_op(given)


@callback
def _learn_reduction(op: Op, element: Element) -> Reduction:
    ops.check(op.given.value, element.dtype.value)
    reduction = _lasting(Reduction.new())
    reduction.op, reduction.element = op, element
    reduction.is_double = ops.divisor_dtype(element.dtype.value) == dtypes.FLOAT64
    reduction.kernels = _lasting(Words.of_length(2 * ALONE))
    if op.has_identity:
        reduction.identity = _lasting(np.array(ops.identity(op.given.value, element.dtype.value))).ctypes.data
    op.reductions[element.index] = reduction
    return reduction


@inline
def reduction_of(op: Op, element: Element) -> Reduction:
    """It raises if the op does not take the dtype."""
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
        divides = bool(index & DIVIDES)
        formula = ops.combine(reduction.op.given.value, left, right, result, divides)
        output = ECHOED if index & ECHOES else CONTIGUOUS
        kernel = catalogue.kernel(formula, output + 2 * CONTIGUOUS + divides * CONSTANT)
    reduction.kernels[index] = kernel
    return kernel


@inline
def kernel_of(reduction: Reduction, index: int) -> int:
    kernel = reduction.kernels[index]
    return kernel if kernel else _load_kernel(reduction, index)
