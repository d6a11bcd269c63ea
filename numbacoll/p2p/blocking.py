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
from .peers import peer_state_of
from .requests import flush_for, is_over, set_awaited
from .state import (
    ANY_SOURCE,
    AWAITS,
    MATCHED,
    MISMATCHED,
    OBJECT,
    PICKLED,
    RECEIVES,
    TWO_WAY,
    UNDECIDED,
    VIA_BACKEND,
    Matcher,
    Request,
    Requests,
    matcher_of,
)

NO_PEER = -1
_FIRST_PROBE = SECOND // 100


class MessageStep(Step):
    """A half with a peer and no buffer is a refusal, or a receive that makes its own room."""

    dst: int
    src: int
    tag: int
    flags: int
    text: int  # of a refusal
    text_bytes: int
    make_room: int
    owner: int
    transfer: PyObject  # if another library moves the data: a `BackendTransfer`
    by_host: bool  # it has a carrier, but its payloads take our own links all the same
    sender: int  # once it has run: the rank that it received from
    received: Buffer


class MessageDisagreement(Exception):
    """Its argument has what this rank, and each peer that it did not match, was doing."""


def text_of(step: MessageStep) -> str:
    requests = [f"sends {views.text_of(step.source)} to rank {step.dst}"] if step.source else []
    requests += [f"receives {views.text_of(step.target)} from rank {step.src}"] if step.target else []
    return " and ".join(requests) + f" with tag {step.tag}" * (step.tag > 0)


@inline
def fill(request: Request, buffer: Buffer, peer: int, tag: int, flags: int) -> None:
    """With no array, the signature matches nothing; a receive gets one when it makes room."""
    request.buffer, request.peer, request.tag, request.flags = buffer, peer, tag, flags
    if flags & OBJECT and (buffer or flags & RECEIVES):
        request.signature = flags & (OBJECT | PICKLED)
    else:
        request.signature = signature_of(buffer) << 1 | 1 if buffer else flags & RECEIVES | 2


@inline
def _request_for(matcher: Matcher, step: MessageStep, request: Request, receives: bool) -> Request:
    peer, flags = step.src if receives else step.dst, step.flags
    if peer == NO_PEER:
        return NO_REQUEST
    if step.transfer and not step.by_host:
        flags |= VIA_BACKEND | (TWO_WAY if step.src == step.dst else 0)
        request.balance = peer_state_of(matcher, peer).balance if peer != ANY_SOURCE else 0
    if receives:
        fill(request, step.target, peer, step.tag, flags & ~AWAITS | RECEIVES)
    else:
        fill(request, step.source, peer, step.tag, flags)
    if receives or step.transfer:
        request.make_room, request.owner = step.make_room, step.owner
    if step.by_host and request.make_room and not receives:  # its payload may go with its envelope
        call_at(request.make_room, request, 0)
    request.text, request.text_bytes = step.text, step.text_bytes
    return request


@inline
def _is_undecided(request: Request) -> bool:
    return bool(request) and request.match == UNDECIDED and request.peer != ANY_SOURCE


@compiled
def _send_deadlock_probes(matcher: Matcher, send: Request, receive: Request) -> None:
    if _is_undecided(send) and _is_undecided(receive) and send.peer == receive.peer:
        return
    if _is_undecided(send) and send.peer != matcher.transport.rank:
        matching.send_deadlock_probe(send)
    if _is_undecided(receive) and receive.peer != matcher.transport.rank:
        matching.send_deadlock_probe(receive)


@compiled
def _await_requests(
    transport: Transport, send: Request, receive: Request, either: bool, hasty: bool = False
) -> None:
    """If it is `hasty`, it returns once nothing has happened for over a second."""
    matcher, requests, probes = matcher_of(transport), on_stack(Requests, 2), 0
    requests[0], requests[1] = send if send else receive, receive
    set_awaited(transport, requests, bool(send) + bool(receive), False)
    while not (is_over(send) or is_over(receive) if either else is_over(send) and is_over(receive)):
        if wait_until(transport, matcher.events, matcher.events.value + 1, timeout=_FIRST_PROBE << probes):
            probes = 0
        elif not hasty or _FIRST_PROBE << probes < SECOND:
            _send_deadlock_probes(matcher, send, receive)
            probes += _FIRST_PROBE << probes < SECOND
        else:
            break
    matcher.awaited_count = 0


@inline
def _has(request: Request, match: int) -> bool:
    return bool(request) and request.match == match


@callback
def _transfer(step: MessageStep, sends: bool, receives: bool, holds: bool) -> None:
    step.transfer.value.carry(sends, receives, holds)


@callback
def _deliver_held(step: MessageStep) -> None:
    step.transfer.value.deliver()


@callback
def _unstage(step: MessageStep) -> None:
    step.transfer.value.unstage()


@inline
def _is_for_backend(request: Request) -> bool:
    return _has(request, MATCHED) and request.via_backend


@inline
def _transfer_matched(step: MessageStep, send: Request, receive: Request, holds: bool) -> None:
    sends, receives = _is_for_backend(send), _is_for_backend(receive)
    if sends:
        send.peer_state.balance += 1
    if receives:
        receive.peer_state.balance -= 1
        step.sender = receive.peer_state.peer
    if sends or receives:
        _transfer(step, sends, receives, holds)


@compiled
def _exchange_via_backend(transport: Transport, step: MessageStep, send: Request, receive: Request) -> None:
    """The library must get the halves as the peer gives them: together, or one after the other."""
    if send and receive and send.peer == receive.peer:
        _await_requests(transport, send, receive, True)
        send_is_first = _has(receive, UNDECIDED) or (not _has(send, UNDECIDED) and send.stamp < receive.stamp)
        is_symmetric = (send if send_is_first else receive).is_symmetric
        if is_symmetric:  # then the other verdict is close behind, unless a posted half has come between
            _await_requests(transport, send, receive, False, True)
        if not (is_symmetric and is_over(send) and is_over(receive)):
            for turn in range(2):
                sends = send_is_first != turn
                _await_requests(
                    transport, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, False
                )
                holds = not send_is_first or _has(send, MISMATCHED)
                _transfer_matched(
                    step, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, holds
                )
            if not send_is_first and _has(send, MATCHED) and _is_for_backend(receive):
                _deliver_held(step)
            return
    _await_requests(transport, send, receive, False)
    _transfer_matched(step, send, receive, _has(send, MISMATCHED))


@callback
def disagree(transport: Transport, send: Request, receive: Request) -> NoReturn:
    raise MessageDisagreement(transport.owner.value.diagnostics.notes_on(*filter(None, (send, receive))))


@inline
def _end_probing(request: Request) -> None:
    if request:
        request.peer_state.prober = NO_REQUEST


@compiled
def exchange(transport: Transport, step: MessageStep) -> None:
    """The receive goes first, so that a peer with both halves hears of it before the envelope."""
    matcher = matcher_of(transport)
    send, receive = (
        _request_for(matcher, step, on_stack(Request), False),
        _request_for(matcher, step, on_stack(Request), True),
    )
    if receive:
        receive.paired_send = send
        polling.post(matcher, receive, True)
    if send:
        polling.post(matcher, send, True)
    flush_for(matcher, send)
    flush_for(matcher, receive)
    if step.transfer:
        _exchange_via_backend(transport, step, send, receive)
    elif not (is_over(send) and is_over(receive)):
        _await_requests(transport, send, receive, False)
    _end_probing(send)
    _end_probing(receive)
    if receive and receive.held:
        if matching.may_write(receive):
            long_copy(transport, receive.buffer, 0, NO_BUFFER, receive.held, receive.buffer.size, False)
        free(matcher.held)
        matcher.held = 0
    if step.transfer and receive and receive.buffer != step.target and matching.may_write(receive):
        _unstage(step)
    if _has(send, MISMATCHED) or _has(receive, MISMATCHED):
        disagree(transport, send, receive)
    step.received = receive.buffer if receive else NO_BUFFER
