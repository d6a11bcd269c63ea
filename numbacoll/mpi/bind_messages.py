"""Binds MPI's messages, which match by bytes. Any thread may make these calls, and all of it needs the GIL.

The arguments are a buffer, the peer, the tag, the address of the communicator's `PeerRange`, and for a
receive or a probe, the status. A `Sendrecv` has the receive's, and then the send's first three.
"""

import operator
from typing import Any, NoReturn

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.overlap import bounds_overlap
from ..calls.bind import posted
from ..calls.bind.addressing import make_room
from ..calls.bind.messages import add_message
from ..calls.call import OUTSIDE, REQUEST, Call, operation
from ..jit.functions import callback, compiled, constant, inline, text
from ..jit.intrinsics import address_of, on_stack
from ..jit.structs import PyObject
from ..p2p import protocol
from ..p2p.blocking import NO_PEER, MessageStep
from ..p2p.protocol import AWAITS, BYTES, MAX_TAG, RECEIVES
from ..p2p.requests import ProbeStep, probe
from ..pyobjects import capi as py
from ..pyobjects.arena import adopt
from ..pyobjects.work import add_step
from ..system.linux import free
from ..transport import steps
from .constants import ANY_SOURCE, ANY_TAG, ERR_RANK, ERR_TAG, PROC_NULL
from .contexts import PeerRange
from .exceptions import MPIError
from .plain_buffers import plain_buffer
from .spans import buffer_of_span, span_of
from .status import Status

_STATUS = constant("MPI status", Status)
_SOURCE, _TAG, _COUNT, _CANCELLED = text("source"), text("tag"), text("count"), text("cancelled")
_NOT_A_WORD = -1000
_MAKES_ROOM = _WAITS = 1  # as an operation's kind


class OwnTag(int):
    """A tag that is negative, so that no receive of the program's takes its message."""


@callback
def _checked_peer(given: Any, count: int, receives: int) -> int:
    rank = operator.index(given)
    if not (0 <= rank < count or rank == PROC_NULL or (receives and rank == ANY_SOURCE)):
        which = "source" if receives else "dest"
        raise MPIError(ERR_RANK, f"{which}={rank} is out of range; the ranks are 0 to {count - 1}")
    return rank


@callback
def _checked_tag(given: Any, receives: int) -> int:
    tag = operator.index(given)
    if not (0 <= tag <= MAX_TAG or isinstance(given, OwnTag) or (receives and tag == ANY_TAG)):
        raise MPIError(ERR_TAG, f"tag={tag} is out of range; tags are 0 to {MAX_TAG}")
    return tag


@callback
def _span(spec: Any, writes: int) -> Any:
    return span_of(spec, bool(writes))


@callback
def _not_a_status(given: Any) -> NoReturn:
    raise TypeError(f"status must be an MPI.Status or None, not {type(given).__name__}")


@inline
def _word(given: PyObject) -> int:
    overflow = on_stack(py.Int32s, 1)
    if py.type_of(given) != py.INT:
        return _NOT_A_WORD
    word = py.as_checked_word(given, overflow)
    return _NOT_A_WORD if overflow[0] else word


@inline
def _peers(call: Call) -> PeerRange:
    return PeerRange(py.as_word(call.args[3]))


@inline
def _peer(call: Call, given: PyObject, receives: bool) -> int:
    """Give the engine's word for a peer."""
    peers, rank = _peers(call), _word(given)
    if not (0 <= rank < peers.count or rank == PROC_NULL or (receives and rank == ANY_SOURCE)):
        rank = _checked_peer(given, peers.count, receives)
    return peers.first + rank if rank >= 0 else NO_PEER if rank == PROC_NULL else protocol.ANY_SOURCE


@inline
def _tag(given: PyObject, receives: bool) -> int:
    tag = _word(given)
    return tag if 0 <= tag <= MAX_TAG or (receives and tag == ANY_TAG) else _checked_tag(given, receives)


@inline
def _buffer(call: Call, spec: PyObject, peer: int, writes: bool) -> Buffer:
    if peer == NO_PEER:
        return NO_BUFFER
    buffer = plain_buffer(call.arena, spec, writes, 1)
    return buffer if buffer else buffer_of_span(call.arena, adopt(call.arena, _span(spec, writes)))


@inline
def _check_status(call: Call) -> None:
    status = call.args[4]
    if status != py.NONE and py.type_of(status) != _STATUS and not py.is_subtype(py.type_of(status), _STATUS):
        _not_a_status(status)


@inline
def _set_number(status: PyObject, name: PyObject, value: int) -> None:
    number = py.new_int(value)
    py.set_attribute(status, name, number)
    py.decref(number)


@compiled
def _tell(call: Call, peer: int, tag: int, length: int) -> None:
    status = call.args[4]
    _set_number(status, _SOURCE, PROC_NULL if peer == NO_PEER else peer - _peers(call).first)
    _set_number(status, _TAG, ANY_TAG if peer == NO_PEER else tag)
    _set_number(status, _COUNT, length)
    py.set_attribute(status, _CANCELLED, py.FALSE)


# Blocking calls


@compiled
def _bind_send(call: Call) -> None:
    dst, tag = _peer(call, call.args[1], False), _tag(call.args[2], False)
    call.first_buffer, call.keeps_gil = _buffer(call, call.args[0], dst, False), True
    add_message(call, call.first_buffer, dst, NO_BUFFER, NO_PEER, tag).flags = BYTES | call.operation.kind


@compiled
def _finish_receive(call: Call) -> None:
    step = MessageStep(call.argument)
    if step.make_room and step.received:
        call.result = step.received.given
    if call.args[4] != py.NONE:
        _tell(call, step.sender, step.receive_tag, step.length)


@inline
def _add_receive(call: Call, source: Buffer, dst: int, send_tag: int) -> None:
    src, tag, makes_room = _peer(call, call.args[1], True), _tag(call.args[2], True), call.operation.kind
    target = NO_BUFFER if makes_room else _buffer(call, call.args[0], src, True)
    _check_status(call)
    step = add_message(call, source, dst, target, src, send_tag)
    step.flags, step.receive_tag, call.keeps_gil = BYTES, tag, True
    call.first_buffer, call.finish = source if source else target, address_of(_finish_receive)
    if makes_room:
        step.make_room, step.owner = address_of(make_room), call.address


@compiled
def _bind_receive(call: Call) -> None:
    _add_receive(call, NO_BUFFER, NO_PEER, 0)


@callback
def _packed(spec: Any) -> Any:
    return span_of(spec, False).packed()


@compiled
def _bind_exchange(call: Call) -> None:
    dst, tag = _peer(call, call.args[6], False), _tag(call.args[7], False)
    _add_receive(call, _buffer(call, call.args[5], dst, False), dst, tag)
    step = MessageStep(call.argument)
    if step.source and step.target and bounds_overlap(step.source, step.target):
        step.source = buffer_of_span(call.arena, adopt(call.arena, _packed(call.args[5])))


@compiled
def _finish_probe(call: Call) -> None:
    step = ProbeStep(call.first.address)
    call.result = py.TRUE if step.found else py.FALSE
    if step.found:
        tag, length = step.found.tag, step.found.length
        free(step.found.address)
        if call.args[4] != py.NONE:
            _tell(call, step.src, tag, length)


@compiled
def _bind_probe(call: Call) -> None:
    """In a buffer's place, it takes the `OwnTag` that the message is to get, or 0."""
    src, tag, call.result = _peer(call, call.args[1], True), _tag(call.args[2], True), py.TRUE
    _check_status(call)
    if src != NO_PEER:
        run = address_of(probe)
        step = ProbeStep(add_step(call, steps.MESSAGE, run, NO_BUFFER, NO_BUFFER, ProbeStep.BYTES).address)
        step.src, step.tag, step.waits, step.own_tag = (
            src,
            tag,
            call.operation.kind == _WAITS,
            py.as_word(call.args[0]),
        )
        call.finish = address_of(_finish_probe)
    elif call.args[4] != py.NONE:
        _tell(call, NO_PEER, ANY_TAG, 0)


# Posted calls


@compiled
def _bind_isend(call: Call) -> None:
    dst, tag = _peer(call, call.args[1], False), _tag(call.args[2], False)
    if dst != NO_PEER:
        posted.add_request(
            call, _buffer(call, call.args[0], dst, False), dst, tag, BYTES | call.operation.kind
        )


@compiled
def _bind_irecv(call: Call) -> None:
    src, tag = _peer(call, call.args[1], True), _tag(call.args[2], True)
    if src != NO_PEER and call.operation.kind == _MAKES_ROOM:
        request = posted.add_request(call, NO_BUFFER, src, tag, BYTES | RECEIVES)
        request.make_room, request.owner = address_of(make_room), call.address
    elif src != NO_PEER:
        posted.add_request(call, _buffer(call, call.args[0], src, True), src, tag, BYTES | RECEIVES)


def _operation(name: str, binder: compiled[[Call], None], kind: int = 0) -> int:
    return operation(name, binder, REQUEST, OUTSIDE, kind=kind)


SEND, SSEND = _operation("Send", _bind_send), _operation("Ssend", _bind_send, AWAITS)
ISEND, ISSEND = _operation("Isend", _bind_isend), _operation("Issend", _bind_isend, AWAITS)
RECV, RECV_OBJECT = _operation("Recv", _bind_receive), _operation("recv", _bind_receive, _MAKES_ROOM)
IRECV, IRECV_OBJECT = _operation("Irecv", _bind_irecv), _operation("irecv", _bind_irecv, _MAKES_ROOM)
SENDRECV = _operation("Sendrecv", _bind_exchange)
SENDRECV_OBJECT = _operation("sendrecv", _bind_exchange, _MAKES_ROOM)
PROBE, IPROBE = _operation("Probe", _bind_probe, _WAITS), _operation("Iprobe", _bind_probe)
