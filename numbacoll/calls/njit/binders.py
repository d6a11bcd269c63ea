"""Binds a compiled caller's arguments without Python, to the steps and signature that Python's call has.

A binder says False if an argument is bad, or needs what only Python can do. Python then makes the call.
"""

from ...buffers.buffer import MAX_DIMENSIONS, NO_BUFFER, OPAQUE, Buffer, ElementType, has_shape, signature_of
from ...buffers.overlap import coincide, overlap
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import copy_bytes
from ...jit.structs import Array, Inline, PyObject, Struct, Words
from ...kernels.cpu.reductions import Op, record_of
from ...numerics import ops
from ...p2p.blocking import NO_PEER
from ...p2p.state import ANY_SOURCE, ANY_TAG, MAX_TAG, Request
from ...pyobjects.arena import GUARD_BYTES, Arena, allocate, lay_out
from ...pyobjects.describe import OUT, X
from ...pyobjects.work import add_check
from ...transport import steps
from ..bind.messages import add_message, has_requests_for_itself
from ..bind.moves import add_gather, is_own_row
from ..bind.reductions import add_reduce_scatter, own_rows, take_exclusive
from ..bind.steps import add_broadcast, add_reduce, receives
from ..call import Call, CommState, Method, sign
from . import abi, numbers
from .abi import ABSENT, ANY, NOBODY, NUMBER, SCALAR, Arguments, CommHandle, Operand

MAX_SLOTS = 1 << 16
BUFFER_BYTES = (
    Buffer.BYTES + 16 * MAX_DIMENSIONS + 32 + 4 * GUARD_BYTES
)  # with its layout, and a scalar's value


class PostedMessage(Struct):
    """A message that compiled code has posted. Room for its buffer follows."""

    request: Inline[Request]
    index: int
    number: int  # the handle's, which says that index; 0 while the slot is free
    next_free: "PostedMessage"
    owner: int  # of its array


class Context(CommHandle):
    owner: PyObject  # its `ContextOwner`
    comm_state: CommState
    transact: int  # its address, so that `enter` has nothing to load, and cannot raise
    methods: Array[Method]
    op_words: Words
    ops: Array[Op]
    elements: Array[ElementType]  # the numeric ones by their index, and then those that have been met
    element_count: int
    scratch: int  # a call's arena, which is large enough never to need Python
    scratch_bytes: int
    last_poll: int  # for signals

    slots: Array[PostedMessage]
    slot_count: int
    free_slot: PostedMessage
    handles: int  # given out so far
    release: int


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
    """Python's first such call finds that out."""
    return element.index != OPAQUE and bool(call.op.reductions[element.index])


@inline
def _in_place(context: Context, call: Call, given: Arguments) -> Buffer:
    """`x`; or for a scalar, a copy of it where its result goes."""
    if given.x.form != SCALAR:
        return describe(context, call.arena, given.x, X)
    buffer = describe(context, call.arena, given.result, X)
    copy_bytes(buffer.data, given.x.data, buffer.size)
    return buffer


@inline
def _has_rows(target: Buffer, source: Buffer, rows: int, first_axis: int) -> bool:
    """Whether it is fit for that many, each like the source from that axis on."""
    fits = (
        target.writeable and target.element == source.element and target.ndim == source.ndim + 1 - first_axis
    )
    for axis in range(1, target.ndim if fits else 0):
        fits = fits and target.shape[axis] == source.shape[axis - 1 + first_axis]
    return fits and target.shape[0] == rows


@compiled
def reduction(context: Context, call: Call, given: Arguments) -> bool:
    if not _has_good_op(context, call, given) or (
        given.method == abi.REDUCE and not _has_good_root(call, given)
    ):
        return False
    if given.method == abi.SCAN:
        if given.tag and not call.op.has_identity:
            return False
        take_exclusive(call, given.tag != 0)
    has_out = given.out.form != ABSENT and receives(call)
    if given.x.form == NUMBER and not has_out:
        element = _element_of(context, given.x)
        if element.index >= numbers.FLOAT64 and not _combines(call, element):
            return False
        numbers.add_allgather(call, given)
        return True
    is_in_place = given.out.form == ABSENT
    source = call.first_buffer = (
        _in_place(context, call, given) if is_in_place else describe(context, call.arena, given.x, X)
    )
    target = (
        describe(context, call.arena, given.out, OUT) if has_out else source if receives(call) else NO_BUFFER
    )
    if not _combines(call, source.element) or (target and not target.writeable):
        return False
    if has_out and (target.element != source.element or not has_shape(target, source.ndim, source.shape)):
        return False
    if has_out and overlap(source, target) and not coincide(source, target):
        return False
    sign(call, signature_of(source))
    add_reduce(call, source, target)
    return True


@compiled
def reduce_scatter(context: Context, call: Call, given: Arguments) -> bool:
    source = call.first_buffer = describe(context, call.arena, given.x, X)
    target = describe(context, call.arena, given.out, OUT)
    if not _has_good_op(context, call, given) or not _combines(call, source.element):
        return False
    if not _has_rows(target, source, own_rows(call, source.shape[0]), 1) or overlap(source, target):
        return False
    add_reduce_scatter(call, source, target)
    return True


@compiled
def barrier(context: Context, call: Call, given: Arguments) -> bool:
    add_check(call)
    return True


@compiled
def broadcast(context: Context, call: Call, given: Arguments) -> bool:
    if not _has_good_root(call, given):
        return False
    if given.x.form == NUMBER:
        add_broadcast(call, numbers.mine(call, given))
        return True
    buffer = call.first_buffer = _in_place(context, call, given)
    sign(call, signature_of(buffer))
    add_broadcast(call, buffer)
    return call.engine.rank == call.root or (buffer.writeable and not buffer.element.has_gaps)


@compiled
def gather(context: Context, call: Call, given: Arguments) -> bool:
    """And allgather and alltoall."""
    if given.method == abi.GATHER and not _has_good_root(call, given):
        return False
    source, is_alltoall = describe(context, call.arena, given.x, X), given.method == abi.ALLTOALL
    target = describe(context, call.arena, given.out, OUT) if receives(call) else NO_BUFFER
    if target and (not _has_rows(target, source, call.engine.size, is_alltoall) or target.element.has_gaps):
        return False
    if given.x.form == NUMBER:
        numbers.add_allgather(call, given)
        return True
    if target and overlap(source, target) and (is_alltoall or not is_own_row(call, source, target)):
        return False
    call.first_buffer = source
    sign(call, signature_of(source))
    add_gather(call, steps.ALLTOALL if is_alltoall else steps.GATHER, source, target)
    return not is_alltoall or source.shape[0] == call.engine.size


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
    if target and (not target.writeable or target.element.has_gaps or (source and overlap(source, target))):
        return False
    add_message(call, source, dst, target, src, tag)
    return True
