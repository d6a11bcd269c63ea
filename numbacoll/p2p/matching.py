"""Pairing sends with receives. Nothing here waits, and what it has to say it only queues.

The receiver pairs them, and answers a send that awaits it. Each end compares the two signatures, so both
reach the same verdict. A sender keeps back what its peer would have no room for, so a link can always be
read to its end, and no answer is ever stuck behind messages that nobody wants yet.
"""

from ..buffers.copies import write
from ..jit import lists
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import call_at, copy_bytes
from ..jit.lists import LinkedList
from ..system.linux import free
from .peers import peer_state_of
from .sender import finish_part, header_bytes_of, queue
from .state import (
    ANY_SOURCE,
    ANY_TAG,
    AWAITS,
    CLEAR_TO_SEND,
    CREDIT,
    DATA,
    DEADLOCK_PROBE,
    DEADLOCK_REPLY,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    MATCHED,
    MISMATCHED,
    OBJECT,
    READY_TO_RECEIVE,
    RECEIVES,
    TWO_WAY,
    UNDECIDED,
    VIA_BACKEND,
    Header,
    Matcher,
    PeerState,
    Request,
    Unexpected,
    header_bytes,
    header_of,
)

_OVERHEAD = 64  # of an early message: its `Unexpected`, and what malloc adds
NO_REQUEST = Request(0)


@inline
def tags_match(wanted: int, tag: int) -> bool:
    return wanted == tag or (wanted == ANY_TAG and tag >= 0)


@callback
def _note_mismatch(matcher: Matcher, request: Request, header: Header) -> None:
    matcher.transport.owner.value.diagnostics.note_mismatch(request, header)


@inline
def _tick(matcher: Matcher) -> int:
    matcher.clock += 1
    return matcher.clock


@inline
def _judge(matcher: Matcher, request: Request, header: Header, agrees: bool) -> None:
    if not agrees:
        _note_mismatch(matcher, request, header)
    request.match, request.stamp = MATCHED if agrees else MISMATCHED, _tick(matcher)
    is_two_way = request.flags & header.flags & TWO_WAY != 0
    request.is_symmetric = is_two_way and (request.balance + header.balance) & 0xFFFF == 0
    matcher.events.value += 1


@inline
def _make_room(request: Request, header: Header) -> None:
    request.via_backend = request.flags & header.flags & VIA_BACKEND != 0
    if request.make_room:
        call_at(request.make_room, request, header)


@inline
def numbered(line: LinkedList, number: int) -> Request:
    request = Request(line.first.address)
    while request and request.number != number:
        request = Request(request.next.address)
    return request


# The sender's side


@compiled
def on_clear_to_send(matcher: Matcher, peer_state: PeerState, header: Header) -> None:
    """Or a promise."""
    request = numbered(peer_state.unanswered, header.number)
    agrees = bool(request) and request.signature == header.signature
    if header.kind == READY_TO_RECEIVE and header.number == peer_state.numbered:
        copy_bytes(peer_state.ready.address, header.address, Header.BYTES)
    elif header.kind == CLEAR_TO_SEND or (agrees and tags_match(header.tag, request.tag)):
        lists.remove(peer_state.unanswered, request)
        _make_room(request, header)
        _judge(matcher, request, header, agrees)
        if agrees and not request.flags & EAGER and not request.via_backend:
            queue(peer_state, request.closing, request, DATA, request.number)
        finish_part(matcher, request)


@inline
def charge(peer_state: PeerState, request: Request) -> None:
    """Give a send its number, and count what it may cost the peer."""
    request.number, peer_state.numbered = peer_state.numbered, peer_state.numbered + 1
    payload = request.buffer.size if request.flags & EAGER and request.buffer else 0
    peer_state.spent += _OVERHEAD + header_bytes_of(request) + payload


@inline
def admit(matcher: Matcher, peer_state: PeerState) -> None:
    """Let sends go, as far as the peer has room for them."""
    while peer_state.backlog.first and peer_state.spent - peer_state.credited < matcher.allowance:
        request = Request(peer_state.backlog.first.address)
        lists.remove(peer_state.backlog, request)
        charge(peer_state, request)
        queue(peer_state, request.opening, request, ENVELOPE, request.number)
        if request.flags & AWAITS:
            lists.append(peer_state.unanswered, request)
            if peer_state.ready.kind == READY_TO_RECEIVE and peer_state.ready.number == request.number:
                on_clear_to_send(matcher, peer_state, peer_state.ready)
        else:
            request.match = MATCHED
            finish_part(matcher, request)


@inline
def _bind(request: Request, peer_state: PeerState) -> None:
    request.peer_state = peer_state
    peer_state.interest += 1


@inline
def post_send(matcher: Matcher, request: Request) -> None:
    _bind(request, peer_state_of(matcher, request.peer))
    is_small = not request.buffer or request.buffer.size <= EAGER_BYTES
    request.flags |= EAGER if is_small and not request.flags & VIA_BACKEND else AWAITS
    request.parts = 1
    request.is_busy = matcher.transport.unfinished > 1 and not request.flags & OBJECT
    lists.append(request.peer_state.backlog, request)
    admit(matcher, request.peer_state)


# The receiver's side


@inline
def bytes_with(header: Header) -> int:
    """Of an envelope, with the payload if that comes along."""
    return header_bytes(header.ndim, header.text_bytes) + (header.length if header.flags & EAGER else 0)


@inline
def _give_credit(matcher: Matcher, peer_state: PeerState, header: Header) -> None:
    peer_state.taken += _OVERHEAD + bytes_with(header)
    if peer_state.credit.is_queued:
        peer_state.credit.number = peer_state.told = peer_state.taken
    elif 4 * (peer_state.taken - peer_state.told) >= matcher.allowance:
        peer_state.told = peer_state.taken
        queue(peer_state, peer_state.credit, NO_REQUEST, CREDIT, peer_state.taken)


@compiled
def accept(matcher: Matcher, peer_state: PeerState, request: Request, header: Header) -> None:
    """The receive takes that envelope. It is for the caller to finish an eager one."""
    if not request.peer_state:
        _bind(request, peer_state)
    _make_room(request, header)
    agrees, request.number = request.signature == header.signature, header.number
    _judge(matcher, request, header, agrees)
    peer_state.served = request.stamp
    _give_credit(matcher, peer_state, header)
    if header.flags & AWAITS and not (agrees and request.ready_for == header.number + 1):
        queue(peer_state, request.closing, request, CLEAR_TO_SEND, header.number)
    if agrees and not header.flags & EAGER and not request.via_backend:
        lists.append(peer_state.expecting, request)
    elif not header.flags & EAGER:
        finish_part(matcher, request)


@inline
def awaits_paired_send(request: Request) -> bool:
    return request.match == MATCHED and bool(request.paired_send) and request.paired_send.match == UNDECIDED


@inline
def may_write(request: Request) -> bool:
    return request.match == MATCHED and (not request.paired_send or request.paired_send.match == MATCHED)


@compiled
def take_unexpected(
    matcher: Matcher, peer_state: PeerState, request: Request, unexpected: Unexpected
) -> None:
    """The `unexpected` message is in the box's line until this is through, so that nothing can leak."""
    header = header_of(unexpected)
    accept(matcher, peer_state, request, header)
    lists.remove(peer_state.unexpected, unexpected)
    if header.flags & EAGER:
        if may_write(request):
            write(request.buffer, 0, unexpected.payload, header.length)
        elif awaits_paired_send(request):
            matcher.held, request.held, unexpected = unexpected.address, unexpected.payload, Unexpected(0)
        finish_part(matcher, request)
    free(unexpected.address)


@inline
def _first_for(line: LinkedList, tag: int) -> Request:
    request = Request(line.first.address)
    while request and not tags_match(request.tag, tag):
        request = Request(request.next.address)
    return request


@inline
def receive_for(matcher: Matcher, peer_state: PeerState, tag: int) -> Request:
    """Take the first of those posted that matches off its line. Null if there is none."""
    named, wild = _first_for(peer_state.posted, tag), _first_for(matcher.wildcards, tag)
    if wild and (not named or wild.stamp < named.stamp):
        lists.remove(matcher.wildcards, wild)
        return wild
    if named:
        lists.remove(peer_state.posted, named)
    return named


@inline
def unexpected_in(peer_state: PeerState, tag: int) -> Unexpected:
    unexpected = Unexpected(peer_state.unexpected.first.address)
    while unexpected and not tags_match(tag, header_of(unexpected).tag):
        unexpected = Unexpected(unexpected.next.address)
    return unexpected


@compiled
def _next_in_turn(matcher: Matcher, tag: int) -> PeerState:
    """Of those that have such a message, the one that has gone unserved the longest."""
    found = PeerState(0)
    for i in range(matcher.peer_count):
        peer_state = matcher.peer_states[i]
        if (not found or peer_state.served < found.served) and unexpected_in(peer_state, tag):
            found = peer_state
    return found


@inline
def peer_with_unexpected(matcher: Matcher, peer: int, tag: int) -> PeerState:
    """Null if no such message has come."""
    peer_state = _next_in_turn(matcher, tag) if peer == ANY_SOURCE else peer_state_of(matcher, peer)
    return peer_state if peer_state and unexpected_in(peer_state, tag) else PeerState(0)


@compiled
def list_unexpected(matcher: Matcher, peer_state: PeerState, unexpected: Unexpected) -> None:
    """Once all of it has come. A receive may have been posted meanwhile."""
    lists.append(peer_state.unexpected, unexpected)
    request = receive_for(matcher, peer_state, header_of(unexpected).tag)
    if request:
        take_unexpected(matcher, peer_state, request, unexpected)
    matcher.events.value += 1  # for a probe


@inline
def post_receive(matcher: Matcher, request: Request, is_blocking: bool) -> None:
    """A blocking one promises, where it can, so that the send need not wait for an answer."""
    request.parts, request.stamp = 1, _tick(matcher)
    peer_state = peer_with_unexpected(matcher, request.peer, request.tag)
    if peer_state:
        take_unexpected(matcher, peer_state, request, unexpected_in(peer_state, request.tag))
    elif request.peer == ANY_SOURCE:
        lists.append(matcher.wildcards, request)
    else:
        peer_state = peer_state_of(matcher, request.peer)
        is_next = not peer_state.posted.first and not matcher.wildcards.first
        is_awaited = bool(request.buffer) and (peer_state.peer_awaits or request.buffer.size > EAGER_BYTES)
        if is_blocking and is_next and is_awaited:
            request.ready_for = peer_state.arrived + 1
            queue(peer_state, request.opening, request, READY_TO_RECEIVE, peer_state.arrived)
        _bind(request, peer_state)
        lists.append(peer_state.posted, request)


# Two blocking sends, or two blocking receives, that face each other


@compiled
def send_deadlock_probe(request: Request) -> None:
    """For a blocking half that has waited a while, and is its call's only one with that peer."""
    peer_state, traffic = request.peer_state, request.peer_state.sent + request.peer_state.heard
    if not peer_state.records.first and not peer_state.backlog.first and request.probed_at != traffic + 1:
        peer_state.prober, request.probed_at = request, traffic + 1
        queue(peer_state, request.deadlock_probe, request, DEADLOCK_PROBE, traffic)


@compiled
def on_deadlock_probe(matcher: Matcher, peer_state: PeerState, header: Header) -> None:
    """If no record is under way, only this rank can end the peer's wait, and the reverse. So both give up.

    The peer hears the same from this rank, before any other record.
    """
    request = peer_state.prober
    if not request or request.match != UNDECIDED or header.number != peer_state.sent + peer_state.heard:
        return
    if request.flags & RECEIVES != header.flags & RECEIVES:
        return
    if request.deadlock_probe.is_queued:  # and the only record that is
        request.deadlock_probe.kind, request.deadlock_probe.number = DEADLOCK_REPLY, header.number
    elif header.kind == DEADLOCK_PROBE:
        queue(peer_state, request.deadlock_probe, request, DEADLOCK_REPLY, header.number)
    if request.flags & RECEIVES:
        lists.remove(peer_state.posted, request)
        peer_state.ready.kind = 0
    else:
        lists.remove(peer_state.unanswered, request)
        theirs = Unexpected(peer_state.unexpected.last.address)
        _give_credit(matcher, peer_state, header_of(theirs))
        lists.remove(peer_state.unexpected, theirs)
        free(theirs.address)
    peer_state.sent, peer_state.heard = (
        peer_state.sent + 1,
        peer_state.heard + 1,
    )  # so that no older complaint holds
    _judge(matcher, request, header, False)
    finish_part(matcher, request)
