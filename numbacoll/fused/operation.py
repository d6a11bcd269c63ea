"""`FusedCall`: the entry point of an elementwise call, which checks its operands and runs its kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays import gpu
from ..buffers import scales, views
from ..buffers.buffer import NO_BUFFER, Buffer, Buffers, count_parts, part_of
from ..buffers.overlap import coincide, overlap
from ..jit.functions import callback, compiled, constant, inline, text
from ..jit.intrinsics import address_of, copy_bytes, fails, mix, on_stack, unwind
from ..jit.structs import Array, Float32, PyObject, Words
from ..kernels import sweeps
from ..kernels.cpu.frames import MAX_OPERANDS
from ..numerics import formulas
from ..numerics.dtypes import DType
from ..pyobjects import autograd, kinds
from ..pyobjects import capi as py
from ..pyobjects.arena import (
    STACK_WORDS,
    Arena,
    adopt,
    allocate,
    begin_with,
    join,
    keep,
    lay_out,
    raw_bytes,
    release,
)
from ..pyobjects.describe import NDARRAY, OUT, describe
from ..pyobjects.numbers import constant_of
from ..pyobjects.results import scalar_in, temporary_like
from ..pyobjects.work import StepList, add_copy
from ..system import gil
from ..transport import steps
from . import on_cpu, on_gpu, outputs, recording
from .typed import AS_FLOAT, AS_GIVEN, AS_INTEGER, Conversion, Input, KernelPlan, Typed, plan_of

_KEEP_GIL = 16 << 10  # bytes of output; below this, letting go of the GIL costs more than the work
_CAPTURED = text("a captured array")
_Singles, _Doubles = Array[Float32], Array[float]
_OPERATION, _LABELS, _PLANS = range(3)  # the entry point's owner is a tuple of these


class FusedCall:
    def __init__(self, labels: Sequence[str], typed: Callable[..., Typed]) -> None:
        self.labels, self.typed = tuple(labels), typed
        self.plans: dict[int, int] = {}  # by a hash of the operands' types
        self.kept: list[object] = []

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        """`run(out, *operands, *captured)`, with one operand for each label; see `UserFunction.now`."""
        return _call.builtin((self, self.labels, self.plans))


@callback
def _learn_plan(operation: Any, key: int, args: py.Objects, operands: Buffers) -> KernelPlan:
    places = range(1, 1 + len(operation.labels))
    samples = [operands[k].element.dtype.value if operands[k] else args[k].value for k in places]
    plan, parts = plan_of(operation.typed(*samples), samples)
    operation.kept.append((plan, parts, list(map(type, samples))))  # a type's address is in the key
    operation.plans[key] = plan.address
    return plan


@inline
def _class_of(scalar: PyObject) -> int:
    """Sum up in a number all that a plan may depend on about a scalar."""
    kind = py.type_of(scalar)
    if kind == py.FLOAT or not py.is_subtype(kind, py.INT):
        return kind.address
    overflow = on_stack(py.Int32s, 1)
    py.as_checked_word(scalar, overflow)
    if overflow[0] > 0:
        py.as_unsigned(scalar)
        overflow[0] += bool(py.exception_is_set())
        py.clear_exception()
    return mix(kind.address, overflow[0])


@inline
def _converted(arena: Arena, conversion: Conversion, scalar: PyObject, label: PyObject) -> Buffer:
    if conversion.way != AS_FLOAT and conversion.way != AS_INTEGER:
        return describe(arena, adopt(arena, py.call_with(conversion.converter, scalar)), label)
    buffer = constant_of(arena, conversion.element)
    if conversion.way == AS_INTEGER:
        Words(buffer.data)[0] = py.as_word(scalar)
    elif buffer.size == 4:
        _Singles(buffer.data)[0] = py.as_float(scalar)
    else:
        _Doubles(buffer.data)[0] = py.as_float(scalar)
    return buffer


@compiled
def _take_inputs(
    arena: Arena, owner: PyObject, args: py.Objects, count: int, operands: Buffers
) -> KernelPlan:
    """Fill in the operands, but for the first, which is the output."""
    labels, key = py.tuple_item(owner, _LABELS), 0
    for k in range(1, count):
        if py.type_of(args[k]) != NDARRAY and kinds.kind_of(args[k]).reader == kinds.SCALAR:
            operands[k], key = NO_BUFFER, mix(key, _class_of(args[k]))
        else:
            operands[k] = describe(arena, args[k], py.tuple_item(labels, k - 1))
            key = mix(key, operands[k].element.index)
    plan = KernelPlan(py.recall_by_number(py.tuple_item(owner, _PLANS), key))
    if not plan:
        plan = _learn_plan(py.tuple_item(owner, _OPERATION), key, args, operands)
    for k in range(1, count):
        if plan.conversions[k - 1].way != AS_GIVEN:
            operands[k] = _converted(arena, plan.conversions[k - 1], args[k], py.tuple_item(labels, k - 1))
        elif k > plan.shaping:
            scales.one_element(operands[k])
    return plan


def _copy_of(x: DType) -> Typed:
    return Typed([Input(x)], 1, x, formulas.identity)


_copy = FusedCall("x", _copy_of)
_COPY = constant("elementwise copy", (_copy, _copy.labels, _copy.plans))


@compiled
def _private_copy(work: StepList, source: Buffer) -> Buffer:
    target, args = temporary_like(work.arena, source), on_stack(py.Objects, 2)
    if not source.device:
        return add_copy(work, target, source)
    args[0], args[1] = target.given, source.given
    _bind(work, _COPY, args, 2, on_stack(Buffers, 2))
    work.last.source = source  # so that a program knows that it is read
    return target


@callback
def _uploaded(array: Any, index: int) -> Any:
    return gpu.upload(array, index)


@compiled
def _take_tables(work: StepList, out: Buffer, arrays: py.Objects, count: int) -> Buffer:
    """Describe the arrays that a function has captured, on the device of `out`. Null if there are none."""
    if not count:
        return NO_BUFFER
    arena, tables = work.arena, Buffers(allocate(work.arena, 8 * count))
    for i in range(count):
        table = tables[i] = describe(arena, arrays[i], _CAPTURED, only_moves=True)
        if out.device:
            temporary_like = describe(arena, adopt(arena, _uploaded(arrays[i], out.device_index)), _CAPTURED)
            temporary_like.element, tables[i] = table.element, temporary_like
            lay_out(arena, temporary_like, table.ndim, table.shape, Words(0), 1)
        elif overlap(table, out):  # as if it were copied first
            tables[i] = _private_copy(work, table)
    return join(arena, tables, count)


@inline
def _captured_words(arena: Arena, plan: KernelPlan, numbers: PyObject, tables: Buffer) -> Buffer:
    buffer = raw_bytes(arena, allocate(arena, plan.captured.size), plan.captured.size)
    buffer.element, buffer.is_scalar, end = plan.captured, True, buffer.data + py.bytes_size(numbers)
    copy_bytes(buffer.data, py.bytes_start(numbers), end - buffer.data)
    for i in range(count_parts(tables)):
        table = part_of(tables, i)
        Words(end)[0] = table.data
        copy_bytes(end + 8, table.shape.address, 8 * table.ndim)
        copy_bytes(end + 8 + 8 * table.ndim, table.strides.address, 8 * table.ndim)
        end += 8 + 16 * table.ndim
    return buffer


@compiled
def _bind(work: StepList, owner: PyObject, args: py.Objects, given: int, operands: Buffers) -> Buffer:
    """Give the captured arrays as a joined buffer, or null."""
    arena, count, tables = work.arena, 1 + py.tuple_size(py.tuple_item(owner, _LABELS)), NO_BUFFER
    plan = _take_inputs(arena, owner, args, count, operands)
    label = py.tuple_item(py.tuple_item(owner, _LABELS), 0) if args[0] == args[1] else OUT
    out = operands[0] = outputs.output_for(arena, plan, args[0], operands, count, label)
    in_place = False
    for k in range(1, count):
        if operands[k] == out or (overlap(operands[k], out) and coincide(operands[k], out)):
            in_place = True
        elif overlap(operands[k], out):  # as if the input were copied first
            operands[k] = _private_copy(work, operands[k])
    if plan.captured:
        tables = _take_tables(work, out, py.Objects(args.address + 8 * (count + 1)), given - count - 1)
        operands[count] = _captured_words(arena, plan, args[count], tables)
        count += 1
    sweep = sweeps.arrange(arena, operands, count, plan.indexed)
    if out.device:
        on_gpu.add_launch(work, plan, sweep, operands, count, tables)
    else:
        on_cpu.add_sweep(work, plan, sweep, operands, count, args[0] != py.NONE and not in_place)
    return tables


@compiled
def _bind_and_run(work: StepList, owner: PyObject, args: py.Objects, count: int, result: py.Objects) -> None:
    operands = on_stack(Buffers, MAX_OPERANDS)
    _bind(work, owner, args, count, operands)
    out = operands[0]
    if work.arena.tensors:
        autograd.note_call(work.arena, work.arena.tensors, True)
    if out.device or out.size <= _KEEP_GIL:
        steps.run(steps.NO_WAITER, work.first)
    else:
        gil.without_gil(address_of(steps.run), 0, work.first.address)
    is_scalar = args[0] == py.NONE and not out.ndim and py.type_of(out.given) == NDARRAY
    result[0] = scalar_in(work.arena, out) if is_scalar else out.given


@callback
def _record(work: StepList, operands: Buffers, labels: Any, tables: Buffer) -> None:
    inputs = [operand for operand in operands.first(1 + len(labels))[1:] if not operand.is_scalar]
    recording.add(work, inputs + views.parts_of(tables))


@compiled
def _bind_and_record(
    work: StepList, owner: PyObject, args: py.Objects, count: int, result: py.Objects
) -> None:
    """Bind a call, and add it to the program that is being recorded.

    The arena outlasts the call, so the record cannot refer to the `work` that the caller has.
    """
    for k in range(count):
        keep(work.arena, args[k])
    keep(work.arena, owner)
    recorded, operands = StepList(allocate(work.arena, StepList.BYTES)), on_stack(Buffers, MAX_OPERANDS)
    tables = _bind(work, owner, args, count, operands)
    copy_bytes(recorded.address, work.address, StepList.BYTES)
    _record(recorded, operands, py.tuple_item(owner, _LABELS), tables)
    result[0] = operands[0].given


@compiled
def _call(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    work, result = on_stack(StepList), on_stack(py.Objects, 1)
    if recording.is_recording():
        body = address_of(_bind_and_record)
    else:
        body = address_of(_bind_and_run)
        begin_with(work.arena, on_stack(Words, STACK_WORDS).address)
    raised = fails(body, work, owner, args, count, result)
    if not raised:
        py.incref(result[0])
    release(work.arena)
    if raised:
        unwind()
    return result[0]
