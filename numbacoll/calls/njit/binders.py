"""Binds a compiled caller's arguments without Python, to the steps and signature that Python's call has.

A binder says False if an argument is bad, or needs what only Python can do. Python then makes the call.
"""

from ...buffers.buffer import NO_BUFFER, OPAQUE, Buffer, ElementType, has_shape
from ...buffers.overlap import overlap
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import copy_bytes, on_stack
from ...jit.structs import PyObject, Words
from ...kernels.cpu.reductions import Op, record_of
from ...numerics import ops
from ...p2p.blocking import NO_PEER
from ...p2p.protocol import ANY_SOURCE, ANY_TAG, MAX_TAG
from ...pyobjects.arena import Arena, allocate, lay_out
from ...pyobjects.describe import OUT, X
from ...pyobjects.work import add_check
from ...transport import steps
from ..bind import fixed
from ..bind.fixed import MOST_AXES
from ..bind.messages import add_message, has_requests_for_itself
from ..bind.steps import add_broadcast
from ..call import Call, sign
from . import abi, numbers
from .abi import ABSENT, ANY, NOBODY, NUMBER, SCALAR, Arguments, Operand
from .state import Context

BAD = -3  # as a peer or tag
_OP_COUNT = len(ops.TABLE)


@callback
def _learn_element(context: Context, operand: Operand) -> ElementType:
    return context.owner.value.learn_element(operand)


@inline
def _element_of(context: Context, operand: Operand) -> ElementType:
    if operand.signature < OPAQUE and context.elements[operand.signature]:
        return context.elements[operand.signature]
    for i in range(OPAQUE, context.element_count):
        if context.elements[i].signature == operand.signature:
            return context.elements[i]
    return _learn_element(context, operand)


@inline
def describe(context: Context, arena: Arena, operand: Operand, label: PyObject) -> Buffer:
    buffer = Buffer(allocate(arena, Buffer.BYTES))
    buffer.element, buffer.data, buffer.label = _element_of(context, operand), operand.data, label
    lay_out(arena, buffer, operand.ndim, operand.shape, operand.strides, 1)
    buffer.writeable = operand.form != abi.READ_ONLY and not buffer.aliased
    return buffer


@inline
def _has_good_root(call: Call, given: Arguments) -> bool:
    call.root = given.rank
    sign(call, call.root)
    return 0 <= call.root < call.engine.size


@callback
def _bound_now(context: Context, stand_in: Op) -> Op:
    owner = context.owner.value
    owner.reducer = stand_in.given.value.bound()
    return record_of(owner.reducer)


@inline
def _has_good_op(context: Context, call: Call, given: Arguments) -> bool:
    call.op = Op(given.reducer)
    if call.op and not call.op.reductions:
        call.op = _bound_now(context, call.op)
    for i in range(_OP_COUNT):
        if context.op_words[i] == given.op:
            call.op = context.ops[i]
            break
    if call.op:
        sign(call, call.op.signature)
    return bool(call.op)


@inline
def _combines(call: Call, element: ElementType) -> bool:
    """Tell whether the call's op takes this element type. Python's first such call finds that out."""
    return element.index != OPAQUE and bool(call.op.reductions[element.index])


@inline
def _in_place(context: Context, call: Call, given: Arguments) -> Buffer:
    """Give `x`; or for a scalar, a copy of it where its result goes."""
    if given.x.form != SCALAR:
        return describe(context, call.arena, given.x, X)
    buffer = describe(context, call.arena, given.result, X)
    copy_bytes(buffer.data, given.x.data, buffer.size)
    return buffer


@inline
def _has_good_options(context: Context, call: Call, given: Arguments) -> bool:
    operation = call.operation
    if (operation.op and not _has_good_op(context, call, given)) or (
        operation.root and not _has_good_root(call, given)
    ):
        return False
    if operation.exclusive:
        fixed.take_exclusive(call, given.tag != 0)
    return not (operation.exclusive and given.tag) or call.op.has_identity


@inline
def _can_write(target: Buffer) -> bool:
    return target.writeable and not target.element.has_gaps


@inline
def _fits(call: Call, source: Buffer, target: Buffer) -> bool:
    shape = on_stack(Words, MOST_AXES)
    is_alike = target.element == source.element and has_shape(
        target, fixed.result_shape(call, source, shape), shape
    )
    return is_alike and _can_write(target)


@compiled
def collective(context: Context, call: Call, given: Arguments) -> bool:
    kind, has_out = call.operation.kind, given.out.form != ABSENT
    if kind == steps.CHECK:
        add_check(call)
        return True
    if not _has_good_options(context, call, given):
        return False
    source = describe(context, call.arena, given.x, X) if has_out else _in_place(context, call, given)
    if not fixed.has_good_first_axis(call, source):
        return False
    target = NO_BUFFER
    if fixed.has_result(call):
        target = describe(context, call.arena, given.out, OUT) if has_out else source
    is_number = given.x.form == NUMBER and (kind == steps.GATHER or not has_out or not target)
    if target and (has_out or not is_number) and not _fits(call, source, target):
        return False
    if (
        call.op
        and not (is_number and source.element.index < numbers.FLOAT64)
        and not _combines(call, source.element)
    ):
        return False
    if is_number and kind == steps.BROADCAST:
        add_broadcast(call, numbers.mine(call, given))
    elif is_number:
        numbers.add_allgather(call, given)
    elif fixed.needs_copy(call, source, target):
        return False
    else:
        call.first_buffer = source
        fixed.add_steps(call, source, target)
    return True


@inline
def peer_of(call: Call, given: int, may_be_any: bool) -> int:
    if given == NOBODY or (given == ANY and may_be_any):
        return NO_PEER if given == NOBODY else ANY_SOURCE
    return given if 0 <= given < call.engine.size else BAD


@inline
def tag_of(given: int, may_be_any: bool) -> int:
    return ANY_TAG if given == ANY and may_be_any else given if 0 <= given <= MAX_TAG else BAD


@compiled
def message(context: Context, call: Call, given: Arguments) -> bool:
    dst, src, me = peer_of(call, given.rank, False), peer_of(call, given.src, True), call.engine.rank
    tag = tag_of(given.tag, dst == NO_PEER)
    if (
        dst == BAD
        or src == BAD
        or tag == BAD
        or ((dst == me) != (src == me) and not has_requests_for_itself(call))
    ):
        return False
    source = NO_BUFFER if dst == NO_PEER else describe(context, call.arena, given.x, X)
    target = NO_BUFFER if src == NO_PEER else describe(context, call.arena, given.out, OUT)
    if target and (not _can_write(target) or (source and overlap(source, target))):
        return False
    add_message(call, source, dst, target, src, tag)
    return True
