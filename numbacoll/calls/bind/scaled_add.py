"""Binds allreduce_scaled_add, whose reduction ends in the update of `x`."""

from typing import Any, NoReturn

from ...buffers import scales, views
from ...buffers.buffer import (
    Buffer,
    ElementType,
    element_of,
    has_shape,
    signature_of,
)
from ...collectives.tree_reduce import ReduceStep
from ...jit.functions import callback, compiled, constant, text
from ...jit.intrinsics import on_stack
from ...jit.structs import Array, PyObject, Words
from ...kernels.cpu import catalogue
from ...kernels.cpu.frames import CONSTANT, CONTIGUOUS
from ...kernels.cpu.reductions import reduction_of
from ...numerics import dtypes, formulas
from ...pyobjects import capi as py
from ...pyobjects import kinds
from ...pyobjects.arena import adopt
from ...pyobjects.describe import X, describe, require_one_device, writeable
from ...pyobjects.numbers import constant_of
from ..call import Call, argument, sign, take_op
from .steps import add_reduce, protected

_Y, _A, _B = text("y"), text("a"), text("b")
_Doubles = Array[float]
_scale_types: dict[int, int] = {}
_updates: dict[int, int] = {}
_SCALE_TYPES, _UPDATES = constant("scale types", _scale_types), constant("update kernels", _updates)
_INT64 = dtypes.NAMES.index("int64")


def _work_dtype(x: Buffer, y: Buffer) -> Any:
    return formulas.scale_dtype(x.element.dtype.value, y.element.dtype.value)


@callback
def _learn_scale_type(key: int, x: Buffer, y: Buffer) -> int:
    """Give the element type in which a scale that is a number reaches the kernel."""
    _scale_types[key] = element_of(dtypes.FLOAT64 if _work_dtype(x, y).kind == "f" else dtypes.INT64).address
    return _scale_types[key]


@callback
def _as_number(value: Any, label: Any, x: Buffer, y: Buffer) -> Any:
    return scales.converted(value, label, _work_dtype(x, y)).item()


@compiled
def _scale(call: Call, value: PyObject, label: PyObject, x: Buffer, y: Buffer) -> Buffer:
    key = x.element.index << 8 | y.element.index
    known = py.recall_by_number(_SCALE_TYPES, key)
    number = constant_of(call.arena, ElementType(known if known else _learn_scale_type(key, x, y)))
    kind, is_whole = kinds.kind_of(value), number.element.index == _INT64
    if kind.reader != kinds.SCALAR:
        array = scales.one_element(describe(call.arena, value, label))
        require_one_device(x, array)
        return protected(call, array, x)
    overflow = on_stack(py.Int32s, 1)
    fits = py.type_of(value) == py.INT and (py.as_checked_word(value, overflow) != -1 or not overflow[0])
    if not fits and (is_whole or not kind.is_float):
        value = adopt(call.arena, _as_number(value, label, x, y))
    if is_whole:
        Words(number.data)[0] = py.as_word(value)
    else:
        _Doubles(number.data)[0] = py.as_float(value)
    return number


@callback
def _learn_update(key: int, step: ReduceStep) -> int:
    x, y, a, b = (buffer.element.dtype.value for buffer in (step.target, step.source, step.a, step.b))
    for scale, label in ((a, "a"), (b, "b")):
        scales.check_dtype(scale, label, formulas.scale_dtype(x, y))
    formula = formulas.scaled("scaled_add", x, dtypes.widened(y), a, b, x)
    _updates[key] = catalogue.kernel(formula, 3 * CONTIGUOUS + 2 * CONSTANT)
    return _updates[key]


@callback
def _shapes_differ(x: Buffer, y: Buffer) -> NoReturn:
    raise ValueError(
        f"x has shape {views.shape_of(x)} and y has shape {views.shape_of(y)}; they must be equal"
    )


@compiled
def bind(call: Call) -> None:
    operation = call.operation
    x = writeable(describe(call.arena, argument(call, operation.x), X))
    y = describe(call.arena, argument(call, operation.y), _Y)
    call.first_buffer, call.result, call.has_scalars = y, x.given, y.is_scalar
    take_op(call, argument(call, operation.op))
    reduction_of(call.op, y.element)
    if not has_shape(x, y.ndim, y.shape):
        _shapes_differ(x, y)
    a, b = (
        _scale(call, argument(call, operation.a), _A, x, y),
        _scale(call, argument(call, operation.b), _B, x, y),
    )
    require_one_device(x, y)
    sign(call, signature_of(y))
    step = add_reduce(call, protected(call, y, x), x)
    step.a, step.b = a, b
    key = ((x.element.index << 8 | y.element.index) << 8 | a.element.index) << 8 | b.element.index
    update = py.recall_by_number(_UPDATES, key)
    step.update = update if update else _learn_update(key, step)
