"""The step of a blocking message, which sees its two halves through."""

from typing import NoReturn

from ..buffers import views
from ..buffers.buffer import NO_BUFFER, Buffer, signature_of
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import call_at, on_stack
from ..jit.structs import PyObject
from ..system.linux import SECOND, free
from ..transport.progress import wait_until
from ..transport.state import Transport
from ..transport.steps import Step, long_copy
from . import matching, polling
from .matching import NO_REQUEST
from .peers import box_for
from .requests import flush_for, is_over, set_awaited
from .state import (
    ANY_SOURCE,
    AWAITS,
    CARRIED,
    MATCHED,
    MISMATCHED,
    OBJECT,
    PICKLED,
    RECEIVES,
    TWO_WAY,
    UNDECIDED,
    Office,
    Request,
    Requests,
    office_of,
)

NO_PEER = -1
_FIRST_COMPLAINT = SECOND // 100


class MessageStep(Step):
    """A half with a peer and no buffer is a refusal, or a receive that makes its own room."""

    dst: int
    src: int
    tag: int
    traits: int
    text: int  # of a refusal
    text_bytes: int
    make_room: int
    owner: int
    carrier: PyObject  # if another library moves the data: a `Carrier`
    by_host: bool  # it has a carrier, but its payloads take our own links all the same
    sender: int  # once it has run: the rank that it received from
    received: Buffer


class MessageDisagreement(Exception):
    """Its argument has what this rank, and each peer that it did not match, was doing."""


def text_of(step: MessageStep) -> str:
    halves = [f"sends {views.text_of(step.source)} to rank {step.dst}"] if step.source else []
    halves += [f"receives {views.text_of(step.target)} from rank {step.src}"] if step.target else []
    return " and ".join(halves) + f" with tag {step.tag}" * (step.tag > 0)


@inline
def fill(request: Request, buffer: Buffer, peer: int, tag: int, traits: int) -> None:
    """With no array, the signature matches nothing; a receive gets one when it makes room."""
    request.buffer, request.peer, request.tag, request.traits = buffer, peer, tag, traits
    if traits & OBJECT and (buffer or traits & RECEIVES):
        request.signature = traits & (OBJECT | PICKLED)
    else:
        request.signature = signature_of(buffer) << 1 | 1 if buffer else traits & RECEIVES | 2


@inline
def _half(office: Office, step: MessageStep, request: Request, receives: bool) -> Request:
    peer, traits = step.src if receives else step.dst, step.traits
    if peer == NO_PEER:
        return NO_REQUEST
    if step.carrier and not step.by_host:
        traits |= CARRIED | (TWO_WAY if step.src == step.dst else 0)
        request.balance = box_for(office, peer).balance if peer != ANY_SOURCE else 0
    if receives:
        fill(request, step.target, peer, step.tag, traits & ~AWAITS | RECEIVES)
    else:
        fill(request, step.source, peer, step.tag, traits)
    if receives or step.carrier:
        request.make_room, request.owner = step.make_room, step.owner
    if step.by_host and request.make_room and not receives:  # its payload may go with its envelope
        call_at(request.make_room, request, 0)
    request.text, request.text_bytes = step.text, step.text_bytes
    return request


@inline
def _is_undecided(request: Request) -> bool:
    return bool(request) and request.verdict == UNDECIDED and request.peer != ANY_SOURCE


@compiled
def _complain(office: Office, send: Request, receive: Request) -> None:
    if _is_undecided(send) and _is_undecided(receive) and send.peer == receive.peer:
        return
    if _is_undecided(send) and send.peer != office.transport.rank:
        matching.complain(send)
    if _is_undecided(receive) and receive.peer != office.transport.rank:
        matching.complain(receive)


@compiled
def _await_halves(
    transport: Transport, send: Request, receive: Request, either: bool, hasty: bool = False
) -> None:
    """If it is `hasty`, it returns once nothing has happened for over a second."""
    office, halves, complaints = office_of(transport), on_stack(Requests, 2), 0
    halves[0], halves[1] = send if send else receive, receive
    set_awaited(transport, halves, bool(send) + bool(receive), False)
    while not (is_over(send) or is_over(receive) if either else is_over(send) and is_over(receive)):
        if wait_until(
            transport, office.events, office.events.value + 1, patience=_FIRST_COMPLAINT << complaints
        ):
            complaints = 0
        elif not hasty or _FIRST_COMPLAINT << complaints < SECOND:
            _complain(office, send, receive)
            complaints += _FIRST_COMPLAINT << complaints < SECOND
        else:
            break
    office.awaited_count = 0


@inline
def _has(request: Request, verdict: int) -> bool:
    return bool(request) and request.verdict == verdict


@callback
def _carry(step: MessageStep, sends: bool, receives: bool, holds: bool) -> None:
    step.carrier.value.carry(sends, receives, holds)


@callback
def _deliver_carried(step: MessageStep) -> None:
    step.carrier.value.deliver()


@callback
def _unstage(step: MessageStep) -> None:
    step.carrier.value.unstage()


@inline
def _is_to_carry(request: Request) -> bool:
    return _has(request, MATCHED) and request.is_carried


@inline
def _carry_matched(step: MessageStep, send: Request, receive: Request, holds: bool) -> None:
    sends, receives = _is_to_carry(send), _is_to_carry(receive)
    if sends:
        send.box.balance += 1
    if receives:
        receive.box.balance -= 1
        step.sender = receive.box.peer
    if sends or receives:
        _carry(step, sends, receives, holds)


@compiled
def _see_carried_through(transport: Transport, step: MessageStep, send: Request, receive: Request) -> None:
    """The library must get the halves as the peer gives them: together, or one after the other."""
    if send and receive and send.peer == receive.peer:
        _await_halves(transport, send, receive, True)
        send_is_first = _has(receive, UNDECIDED) or (not _has(send, UNDECIDED) and send.stamp < receive.stamp)
        is_twin = (send if send_is_first else receive).is_twin
        if is_twin:  # then the other verdict is close behind, unless a posted half has come between
            _await_halves(transport, send, receive, False, True)
        if not (is_twin and is_over(send) and is_over(receive)):
            for turn in range(2):
                sends = send_is_first != turn
                _await_halves(
                    transport, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, False
                )
                holds = not send_is_first or _has(send, MISMATCHED)
                _carry_matched(step, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, holds)
            if not send_is_first and _has(send, MATCHED) and _is_to_carry(receive):
                _deliver_carried(step)
            return
    _await_halves(transport, send, receive, False)
    _carry_matched(step, send, receive, _has(send, MISMATCHED))


@callback
def disagree(transport: Transport, send: Request, receive: Request) -> NoReturn:
    raise MessageDisagreement(transport.owner.value.post.notes_on(*filter(None, (send, receive))))


@inline
def _end_complaint(request: Request) -> None:
    if request:
        request.box.stuck = NO_REQUEST


@compiled
def exchange(transport: Transport, step: MessageStep) -> None:
    """The receive goes first, so that a peer with both halves hears of it before the envelope."""
    office = office_of(transport)
    send, receive = (
        _half(office, step, on_stack(Request), False),
        _half(office, step, on_stack(Request), True),
    )
    if receive:
        receive.gate = send
        polling.post(office, receive, True)
    if send:
        polling.post(office, send, True)
    flush_for(office, send)
    flush_for(office, receive)
    if step.carrier:
        _see_carried_through(transport, step, send, receive)
    elif not (is_over(send) and is_over(receive)):
        _await_halves(transport, send, receive, False)
    _end_complaint(send)
    _end_complaint(receive)
    if receive and receive.held:
        if matching.may_write(receive):
            long_copy(transport, receive.buffer, 0, NO_BUFFER, receive.held, receive.buffer.size, False)
        free(office.held)
        office.held = 0
    if step.carrier and receive and receive.buffer != step.target and matching.may_write(receive):
        _unstage(step)
    if _has(send, MISMATCHED) or _has(receive, MISMATCHED):
        disagree(transport, send, receive)
    step.received = receive.buffer if receive else NO_BUFFER
