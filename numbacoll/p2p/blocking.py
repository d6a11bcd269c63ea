"""The step of a blocking message, which sees its send and its receive through. It needs no GIL."""

from typing import NoReturn

from ..buffers import views
from ..buffers.buffer import NO_BUFFER, Buffer
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, atomic_load, call_at, fails, on_stack, unwind
from ..jit.structs import PyObject
from ..system.linux import SECOND, free
from ..transport.progress import wait_until
from ..transport.state import Waiter
from ..transport.steps import Step, long_copy
from . import matching
from .protocol import (
    ANY_SOURCE,
    AWAITS,
    BY_BYTES,
    RECEIVES,
    TWO_WAY,
    VIA_BACKEND,
)
from .requests import fill, flush_for, set_awaited, wake_sleepers
from .state import (
    MATCHED,
    MISMATCHED,
    NO_REQUEST,
    UNDECIDED,
    Matcher,
    Request,
    Requests,
    is_over,
    locked,
    matcher_of,
    peer_state_of,
    stop,
)

NO_PEER = -1
_FIRST_PROBE = SECOND // 100


class MessageStep(Step):
    """With a peer and no buffer, a request is a refusal, or a receive that makes its own room."""

    dst: int
    src: int
    tag: int
    receive_tag: int  # only if it goes by bytes; once it has run, that of the message
    flags: int
    text: int  # of a refusal
    text_bytes: int
    make_room: int
    owner: int
    transfer: PyObject  # if another library moves the data: a `BackendTransfer`
    by_host: bool  # it has one, but its payloads take our own links all the same
    sender: int  # once it has run: the rank that it received from
    received: Buffer
    length: int  # of what it received, if it goes by bytes


class MessageDisagreement(Exception):
    """Its argument has what this rank, and each peer that it did not match, was doing."""


def text_of(step: MessageStep) -> str:
    parts = [f"sends {views.text_of(step.source)} to rank {step.dst}"] if step.source else []
    parts += [f"receives {views.text_of(step.target)} from rank {step.src}"] if step.target else []
    return " and ".join(parts) + f" with tag {step.tag}" * (step.tag > 0)


@inline
def _request_for(step: MessageStep, request: Request, receives: bool) -> Request:
    peer, flags = step.src if receives else step.dst, step.flags
    if peer == NO_PEER:
        return NO_REQUEST
    if step.transfer and not step.by_host:
        flags |= VIA_BACKEND | (TWO_WAY if step.src == step.dst else 0)
    if receives:
        tag = step.receive_tag if flags & BY_BYTES else step.tag
        fill(request, step.target, peer, tag, flags & ~AWAITS | RECEIVES)
    else:
        fill(request, step.source, peer, step.tag, flags)
    if receives or step.transfer:
        request.make_room, request.owner = step.make_room, step.owner
    if step.by_host and request.make_room and not receives:  # its payload may go with its envelope
        call_at(request.make_room, request, 0)
    request.text, request.text_bytes = step.text, step.text_bytes
    return request


@inline
def _note_balance(matcher: Matcher, request: Request) -> None:
    if request.flags & VIA_BACKEND and request.peer != ANY_SOURCE:
        request.balance = peer_state_of(matcher, request.peer).balance


@compiled
def _post_both(matcher: Matcher, send: Request, receive: Request) -> None:
    """Post the receive first, so that a peer with both requests hears of it before the envelope."""
    if receive:
        _note_balance(matcher, receive)
        receive.paired_send = NO_REQUEST if receive.flags & BY_BYTES else send
        matching.post_receive(matcher, receive, True)
    if send:
        _note_balance(matcher, send)
        matching.post_send(matcher, send)
        flush_for(matcher, send.peer_state)
    if receive:
        flush_for(matcher, receive.peer_state)


# Waiting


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
def _end_probing(matcher: Matcher, request: Request) -> None:
    if request.peer_state.prober == request:
        request.peer_state.prober = NO_REQUEST


@callback
def _is_only_poster(waiter: Waiter) -> bool:
    return waiter.transport.owner.value.is_final(waiter, 0.0)


@compiled
def _await_requests(
    waiter: Waiter, send: Request, receive: Request, either: bool, hasty: bool = False
) -> None:
    """Wait for both, or for `either`. If it is `hasty`, give up once nothing has happened for a second."""
    matcher, requests, probes = matcher_of(waiter.transport), on_stack(Requests, 2), 0
    requests[0], requests[1] = send if send else receive, receive
    set_awaited(waiter, requests, bool(send) + bool(receive), False)
    seen = atomic_load(matcher.events)  # first, so that a request which finishes after the test is an event
    while not (is_over(send) or is_over(receive) if either else is_over(send) and is_over(receive)):
        if wait_until(waiter, matcher.events, seen + 1, timeout=_FIRST_PROBE << probes):
            probes = 0
        elif hasty and _FIRST_PROBE << probes >= SECOND:
            break
        else:
            if not requests[0].flags & BY_BYTES and _is_only_poster(waiter):
                locked(matcher, address_of(_send_deadlock_probes), send.address, receive.address)
            probes += _FIRST_PROBE << probes < SECOND
        seen = atomic_load(matcher.events)
    waiter.request_count = 0


@inline
def _has(request: Request, match: int) -> bool:
    return bool(request) and request.match == match


# Payloads that another library moves


@callback
def _transfer(step: MessageStep, sends: bool, receives: bool, holds: bool) -> None:
    step.transfer.value.run(sends, receives, holds)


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
        step.sender = receive.matched_peer
    if sends or receives:
        _transfer(step, sends, receives, holds)


@compiled
def _exchange_via_backend(waiter: Waiter, step: MessageStep, send: Request, receive: Request) -> None:
    """Give the library the two payloads as the peer does: together, or one after the other."""
    if send and receive and send.peer == receive.peer:
        _await_requests(waiter, send, receive, True)
        send_is_first = _has(receive, UNDECIDED) or (not _has(send, UNDECIDED) and send.stamp < receive.stamp)
        is_symmetric = (send if send_is_first else receive).is_symmetric
        if is_symmetric:  # then the other match is close behind, unless a posted request has come between
            _await_requests(waiter, send, receive, False, True)
        if not (is_symmetric and is_over(send) and is_over(receive)):
            for turn in range(2):
                sends = send_is_first != turn
                _await_requests(
                    waiter, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, False
                )
                holds = not send_is_first or _has(send, MISMATCHED)
                _transfer_matched(
                    step, send if sends else NO_REQUEST, NO_REQUEST if sends else receive, holds
                )
            if not send_is_first and _has(send, MATCHED) and _is_for_backend(receive):
                _deliver_held(step)
            return
    _await_requests(waiter, send, receive, False)
    _transfer_matched(step, send, receive, _has(send, MISMATCHED))


# The step


@callback
def disagree(waiter: Waiter, send: Request, receive: Request) -> NoReturn:
    raise MessageDisagreement(waiter.transport.owner.value.describe_mismatch(*filter(None, (send, receive))))


@compiled
def _see_through(waiter: Waiter, step: MessageStep, send: Request, receive: Request) -> None:
    matcher = matcher_of(waiter.transport)
    locked(matcher, address_of(_post_both), send.address, receive.address)
    wake_sleepers(waiter.transport)
    if step.transfer:
        _exchange_via_backend(waiter, step, send, receive)
    elif not (is_over(send) and is_over(receive)):
        _await_requests(waiter, send, receive, False)
    if send and send.probed_at:
        locked(matcher, address_of(_end_probing), send.address)
    if receive and receive.probed_at:
        locked(matcher, address_of(_end_probing), receive.address)
    if receive and receive.held and matching.may_write(receive):
        long_copy(waiter, receive.buffer, 0, NO_BUFFER, receive.held, receive.buffer.size, False)


@compiled
def exchange(waiter: Waiter, step: MessageStep) -> None:
    """Run a `MessageStep`. Its requests are on this stack, so an exception stops the matcher."""
    send, receive = _request_for(step, on_stack(Request), False), _request_for(step, on_stack(Request), True)
    raised = fails(address_of(_see_through), waiter, step, send, receive)
    if raised:
        stop(matcher_of(waiter.transport))
    if receive and receive.held_block:
        free(receive.held_block)
    if raised:
        unwind()
    if step.transfer and receive and receive.buffer != step.target and matching.may_write(receive):
        _unstage(step)
    if _has(send, MISMATCHED) or _has(receive, MISMATCHED):
        disagree(waiter, send, receive)
    step.received = receive.buffer if receive else NO_BUFFER
    if receive and receive.flags & BY_BYTES:
        step.sender, step.receive_tag = receive.matched_peer, receive.matched_tag
        step.length = receive.matched_length
