"""Binds allreduce, reduce, scan, reduce_scatter and allreduce_scaled_add."""

from typing import Any, NoReturn

from ...buffers import scales, views
from ...buffers.buffer import (
    MAX_DIMENSIONS,
    NO_BUFFER,
    Buffer,
    ElementType,
    element_of,
    has_shape,
    signature_of,
)
from ...collectives import reduce_scatter
from ...collectives.tree_reduce import ReduceStep
from ...jit.functions import callback, compiled, constant, early, inline, text
from ...jit.intrinsics import address_of, copy_bytes, on_stack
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
from ...pyobjects.results import result_for
from ...transport import steps
from ..call import Call, flag, method, sign, take_op, take_root
from . import pytrees
from .steps import add_reduce, is_one_array, needs_first_axis, protected, receives

_EXCLUSIVE = text("exclusive")


@early
@compiled
def _bind_reduction(call: Call, x: PyObject, out: PyObject) -> None:
    out = out if receives(call) else py.NONE
    if not is_one_array(x) or (out != py.NONE and not is_one_array(out)):
        return pytrees.bind_reduction(call, x, out)
    source = describe(call.arena, x, X)
    if source.is_immutable and out == py.NONE:
        return pytrees.bind_reduction(call, x, out)
    call.first_buffer = source
    if not receives(call):
        target = NO_BUFFER
    elif out == py.NONE:
        target, call.result = writeable(source), x
    else:
        target, call.result = result_for(call.arena, source, out, source.ndim, source.shape), out
        source = protected(call, source, target, in_place=True)
    sign(call, signature_of(source))
    add_reduce(call, source, target)
    return None


@early
@compiled
def _allreduce(call: Call) -> None:
    take_op(call, call.args[1])
    _bind_reduction(call, call.args[0], call.args[2])


@compiled
def _reduce(call: Call) -> None:
    take_op(call, call.args[1])
    take_root(call, call.args[2])
    _bind_reduction(call, call.args[0], call.args[3])


@compiled
def _reduce_again(call: Call) -> None:
    call.trusts_sharing = True
    _reduce(call)


@callback
def _no_identity(op: Any) -> NoReturn:
    raise TypeError(f"an exclusive scan gives rank 0 the op's identity, and {op} has none")


@inline
def take_exclusive(call: Call, exclusive: bool) -> None:
    if exclusive and not call.op.has_identity:
        _no_identity(call.op.given)
    call.scans, call.ranks = True, call.engine.rank + 1 - exclusive
    sign(call, exclusive)


@compiled
def _scan(call: Call) -> None:
    take_op(call, call.args[1])
    take_exclusive(call, flag(call.args[3], _EXCLUSIVE))
    _bind_reduction(call, call.args[0], call.args[2])


@inline
def own_rows(call: Call, rows: int) -> int:
    return rows // call.engine.size + (call.engine.rank < rows % call.engine.size)


@inline
def add_reduce_scatter(call: Call, source: Buffer, target: Buffer) -> None:
    sign(call, signature_of(source))
    step = add_reduce(call, source, target)
    step.kind, step.run = steps.REDUCE_SCATTER, address_of(reduce_scatter.reduce_scatter)
    step.rows = source.shape[0]


@compiled
def _reduce_scatter(call: Call) -> None:
    source = call.first_buffer = describe(call.arena, call.args[0], X)
    take_op(call, call.args[1])
    reduction_of(call.op, source.element)
    rows, shape = needs_first_axis(source), on_stack(Words, MAX_DIMENSIONS)
    copy_bytes(shape.address, source.shape.address, 8 * source.ndim)
    shape[0] = own_rows(call, rows)
    target = result_for(call.arena, source, call.args[2], source.ndim, shape)
    add_reduce_scatter(call, protected(call, source, target), target)
    call.result = target.given


# allreduce_scaled_add

_Y, _A, _B = text("y"), text("a"), text("b")
_Doubles = Array[float]
_carriers: dict[int, int] = {}
_updates: dict[int, int] = {}
_CARRIERS, _UPDATES = constant("scale carriers", _carriers), constant("update kernels", _updates)
_INT64 = dtypes.NAMES.index("int64")


def _work_dtype(x: Buffer, y: Buffer) -> Any:
    return formulas.scale_dtype(x.element.dtype.value, y.element.dtype.value)


@callback
def _learn_carrier(key: int, x: Buffer, y: Buffer) -> int:
    """The element in which a scale that is a number reaches the kernel."""
    _carriers[key] = element_of(dtypes.FLOAT64 if _work_dtype(x, y).kind == "f" else dtypes.INT64).address
    return _carriers[key]


@callback
def _as_number(value: Any, label: Any, x: Buffer, y: Buffer) -> Any:
    return scales.converted(value, label, _work_dtype(x, y)).item()


@compiled
def _scale(call: Call, value: PyObject, label: PyObject, x: Buffer, y: Buffer) -> Buffer:
    key = x.element.index << 8 | y.element.index
    carrier = py.recall_by_number(_CARRIERS, key)
    number = constant_of(call.arena, ElementType(carrier if carrier else _learn_carrier(key, x, y)))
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
def _allreduce_scaled_add(call: Call) -> None:
    x, y = writeable(describe(call.arena, call.args[0], X)), describe(call.arena, call.args[1], _Y)
    call.first_buffer, call.result, call.has_scalars = y, x.given, y.is_scalar
    take_op(call, call.args[4])
    reduction_of(call.op, y.element)
    if not has_shape(x, y.ndim, y.shape):
        _shapes_differ(x, y)
    a, b = _scale(call, call.args[2], _A, x, y), _scale(call, call.args[3], _B, x, y)
    require_one_device(x, y)
    sign(call, signature_of(y))
    step = add_reduce(call, protected(call, y, x), x)
    step.a, step.b = a, b
    key = ((x.element.index << 8 | y.element.index) << 8 | a.element.index) << 8 | b.element.index
    update = py.recall_by_number(_UPDATES, key)
    step.update = update if update else _learn_update(key, step)


ALLREDUCE = method("allreduce", _allreduce)
REDUCE = method("reduce", _reduce)
REDUCE_AGAIN = method("reduce", _reduce_again)  # after `OnlyInputsDiffer`
SCAN = method("scan", _scan)
REDUCE_SCATTER = method("reduce_scatter", _reduce_scatter)
ALLREDUCE_SCALED_ADD = method("allreduce_scaled_add", _allreduce_scaled_add)
