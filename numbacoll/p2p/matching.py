"""Pairs sends with receives. It needs the matcher's lock, never waits, and only queues what it has to say.

The receiver pairs them, and clears a send that awaits it. Each end compares the two signatures, so both come
to the same result. Every envelope goes at once, but its payload only as far as the peer has room. So a link
can always be read to its end, and no message is ever stuck behind others that nobody wants yet.
"""

from ..buffers.copies import write
from ..jit import lists
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import atomic_store, call_at, copy_bytes
from ..jit.lists import LinkedList
from ..system.linux import free
from .protocol import (
    ANY_SOURCE,
    AWAITS,
    BY_BYTES,
    CLEAR_TO_SEND,
    CREDIT,
    DATA,
    DEADLOCK_PROBE,
    DEADLOCK_REPLY,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    OBJECT,
    READY_TO_RECEIVE,
    RECEIVES,
    TWO_WAY,
    VIA_BACKEND,
    Header,
    record_bytes,
    tags_match,
)
from .sender import finish_part, header_bytes_of, note_event, queue
from .state import (
    CANCELLED,
    MATCHED,
    MISMATCHED,
    NO_REQUEST,
    UNDECIDED,
    Matcher,
    PeerState,
    Request,
    Unexpected,
    header_of,
    peer_state_of,
)

_OVERHEAD = 64  # of an unexpected message: its struct, and what malloc adds


@callback
def _note_mismatch(matcher: Matcher, request: Request, header: Header) -> None:
    matcher.transport.owner.value.on_mismatch(request, header)


@inline
def _tick(matcher: Matcher) -> int:
    matcher.clock += 1
    return matcher.clock


@inline
def _decide(matcher: Matcher, request: Request, header: Header, agrees: bool) -> None:
    request.matched_peer, request.matched_tag = request.peer_state.peer, header.tag
    request.matched_length = header.length
    if not agrees:
        _note_mismatch(matcher, request, header)
    is_two_way = request.flags & header.flags & TWO_WAY != 0
    request.is_symmetric = is_two_way and (request.balance + header.balance) & 0xFFFF == 0
    request.stamp, request.match = _tick(matcher), MATCHED if agrees else MISMATCHED
    note_event(matcher)


@inline
def _make_room(request: Request, header: Header) -> None:
    request.via_backend = request.flags & header.flags & VIA_BACKEND != 0
    if request.make_room:
        call_at(request.make_room, request, header)


@inline
def numbered(requests: LinkedList, number: int) -> Request:
    """Find the request of that number, or give null."""
    request = Request(requests.first.address)
    while request and request.number != number:
        request = Request(request.next.address)
    return request


@inline
def _bind(request: Request, state: PeerState) -> None:
    request.peer_state = state
    state.interest += 1


# The sender's side


@compiled
def on_clear_to_send(matcher: Matcher, state: PeerState, header: Header) -> None:
    """Handle a CLEAR_TO_SEND, or a READY_TO_RECEIVE, which is kept if its send is yet to be posted.

    Bytes that do not fit are dropped, which is an error only for the receiver.
    """
    request = numbered(state.uncleared, header.number)
    agrees = bool(request) and request.signature == header.signature
    fits = agrees and (not request.flags & BY_BYTES or request.buffer.size <= header.length)
    if header.kind == READY_TO_RECEIVE and header.number == state.numbered:
        copy_bytes(state.ready.address, header.address, Header.BYTES)
    elif header.kind == CLEAR_TO_SEND or (fits and tags_match(header.tag, request.tag)):
        assert request
        lists.remove(state.uncleared, request)
        state.last_through = max(state.last_through, request.number)
        _make_room(request, header)
        _decide(matcher, request, header, agrees)
        if fits and not request.flags & EAGER and not request.via_backend:
            queue(state, request.closing, request, DATA, request.number)
        finish_part(matcher, request)


@inline
def has_credit(matcher: Matcher, state: PeerState) -> bool:
    return state.spent - state.credited < matcher.allowance


@inline
def charge(state: PeerState, request: Request) -> None:
    """Give a send its number, and count what it may cost the peer."""
    request.number, state.numbered = state.numbered, state.numbered + 1
    state.last_through = request.number if request.flags & EAGER else state.last_through
    payload = request.buffer.size if request.flags & EAGER and request.buffer else 0
    state.spent += _OVERHEAD + header_bytes_of(request) + payload


@compiled
def post_send(matcher: Matcher, request: Request) -> None:
    state = peer_state_of(matcher, request.peer)
    _bind(request, state)
    matcher.transport.unfinished.value += 1
    may_go = has_credit(matcher, state) or request.flags & BY_BYTES != 0  # MPI programs rely on that
    fits = not request.buffer or (request.buffer.size <= EAGER_BYTES and may_go)
    request.flags |= EAGER if fits and not request.flags & VIA_BACKEND else AWAITS
    request.parts = 1
    may_wait = not request.flags & OBJECT or request.flags & (BY_BYTES | EAGER) == BY_BYTES
    request.is_busy = matcher.transport.unfinished.value > 1 and may_wait
    charge(state, request)
    queue(state, request.opening, request, ENVELOPE, request.number)
    if request.flags & AWAITS:
        lists.append(state.uncleared, request)
        if state.ready.kind == READY_TO_RECEIVE and state.ready.number == request.number:
            on_clear_to_send(matcher, state, state.ready)
    else:
        request.match = MATCHED
        finish_part(matcher, request)


# The receiver's side


@inline
def _give_credit(matcher: Matcher, state: PeerState, header: Header) -> None:
    state.taken += _OVERHEAD + record_bytes(header)
    if state.credit.is_queued:
        state.credit.number = state.told = state.taken
    elif 4 * (state.taken - state.told) >= matcher.allowance:
        state.told = state.taken
        queue(state, state.credit, NO_REQUEST, CREDIT, state.taken)


@compiled
def accept(matcher: Matcher, state: PeerState, request: Request, header: Header) -> None:
    """Let a receive take an envelope. It is for the caller to finish an eager one."""
    if not request.peer_state:
        _bind(request, state)
    _make_room(request, header)
    agrees, request.number = request.signature == header.signature, header.number
    agrees = agrees and (not request.flags & BY_BYTES or header.length <= request.buffer.size)
    _decide(matcher, request, header, agrees)
    state.served = request.stamp
    _give_credit(matcher, state, header)
    if header.flags & AWAITS and not (agrees and request.ready_for == header.number + 1):
        queue(state, request.closing, request, CLEAR_TO_SEND, header.number)
    if agrees and not header.flags & EAGER and not request.via_backend:
        lists.append(state.expecting, request)
    elif not header.flags & EAGER:
        finish_part(matcher, request)


@inline
def awaits_paired_send(request: Request) -> bool:
    return request.match == MATCHED and bool(request.paired_send) and request.paired_send.match == UNDECIDED


@inline
def may_write(request: Request) -> bool:
    return request.match == MATCHED and (not request.paired_send or request.paired_send.match == MATCHED)


@compiled
def _take_unexpected(matcher: Matcher, state: PeerState, request: Request, unexpected: Unexpected) -> None:
    """Let a receive take a listed message, which stays listed until that has worked, so that none leaks."""
    header = header_of(unexpected)
    accept(matcher, state, request, header)
    lists.remove(state.unexpected, unexpected)
    if header.flags & EAGER:
        if may_write(request):
            write(request.buffer, 0, unexpected.payload, header.length)
        elif awaits_paired_send(request):
            request.held_block, request.held, unexpected = (
                unexpected.address,
                unexpected.payload,
                Unexpected(0),
            )
        finish_part(matcher, request)
    free(unexpected.address)


@inline
def _first_for(requests: LinkedList, tag: int) -> Request:
    request = Request(requests.first.address)
    while request and not tags_match(request.tag, tag):
        request = Request(request.next.address)
    return request


@inline
def receive_for(matcher: Matcher, state: PeerState, tag: int) -> Request:
    """Take the oldest posted receive that matches off its list, or give null."""
    named, wild = _first_for(state.posted, tag), _first_for(matcher.wildcards, tag)
    if wild and (not named or wild.stamp < named.stamp):
        lists.remove(matcher.wildcards, wild)
        return wild
    if named:
        lists.remove(state.posted, named)
    return named


@inline
def unexpected_in(state: PeerState, tag: int) -> Unexpected:
    unexpected = Unexpected(state.unexpected.first.address)
    while unexpected and not tags_match(tag, header_of(unexpected).tag):
        unexpected = Unexpected(unexpected.next.address)
    return unexpected


@compiled
def _next_in_turn(matcher: Matcher, tag: int) -> PeerState:
    """Find the peer with such a message that has gone unserved the longest."""
    found = PeerState(0)
    for i in range(matcher.peer_count):
        state = matcher.peer_states[i]
        if (not found or state.served < found.served) and unexpected_in(state, tag):
            found = state
    return found


@inline
def peer_with_unexpected(matcher: Matcher, peer: int, tag: int) -> PeerState:
    """Find the sender of such a message, or give null if none has come."""
    state = _next_in_turn(matcher, tag) if peer == ANY_SOURCE else peer_state_of(matcher, peer)
    return state if state and unexpected_in(state, tag) else PeerState(0)


@compiled
def list_unexpected(matcher: Matcher, state: PeerState, unexpected: Unexpected) -> None:
    """List a message once all of it has come. A receive may have been posted for it meanwhile."""
    lists.append(state.unexpected, unexpected)
    request = receive_for(matcher, state, header_of(unexpected).tag)
    if request:
        _take_unexpected(matcher, state, request, unexpected)
    note_event(matcher)  # for a probe


@compiled
def post_receive(matcher: Matcher, request: Request, is_blocking: bool) -> None:
    """Post a receive. Where it can, a blocking one says that it is ready, which saves the send a trip."""
    matcher.transport.unfinished.value += 1
    request.parts, request.stamp = 1, _tick(matcher)
    state = peer_with_unexpected(matcher, request.peer, request.tag)
    if state:
        _take_unexpected(matcher, state, request, unexpected_in(state, request.tag))
    elif request.peer == ANY_SOURCE:
        lists.append(matcher.wildcards, request)
        atomic_store(matcher.registry.has_messages, 1)
    else:
        state = peer_state_of(matcher, request.peer)
        is_next = not state.posted.first and not matcher.wildcards.first
        is_awaited = bool(request.buffer) and (state.peer_awaits or request.buffer.size > EAGER_BYTES)
        if is_blocking and is_next and is_awaited:
            request.ready_for = state.arrived + 1
            queue(state, request.opening, request, READY_TO_RECEIVE, state.arrived)
        _bind(request, state)
        lists.append(state.posted, request)


@compiled
def cancel(matcher: Matcher, request: Request) -> None:
    """Take a posted receive back, unless it has been matched."""
    if request.flags & RECEIVES and request.match == UNDECIDED:
        lists.remove(request.peer_state.posted if request.peer_state else matcher.wildcards, request)
        request.match = CANCELLED
        finish_part(matcher, request)


# Two blocking sends, or two blocking receives, that face each other


@inline
def send_deadlock_probe(request: Request) -> None:
    """Tell the peer of a blocking request that has waited a while, and is its call's only one with it."""
    state, traffic = request.peer_state, request.peer_state.sent + request.peer_state.heard
    if not state.records.first and not state.writing and request.probed_at != traffic + 1:
        state.prober, request.probed_at = request, traffic + 1
        queue(state, request.deadlock_probe, request, DEADLOCK_PROBE, traffic)


@compiled
def on_deadlock_probe(matcher: Matcher, state: PeerState, header: Header) -> None:
    """End a request that faces the peer's. If no record is under way, neither wait could end otherwise.

    The peer hears the same from this rank, before any other record.
    """
    request = state.prober
    if not request or request.match != UNDECIDED or header.number != state.sent + state.heard:
        return
    if request.flags & RECEIVES != header.flags & RECEIVES:
        return
    if request.deadlock_probe.is_queued:  # and the only record that is
        request.deadlock_probe.kind, request.deadlock_probe.number = DEADLOCK_REPLY, header.number
    elif header.kind == DEADLOCK_PROBE:
        queue(state, request.deadlock_probe, request, DEADLOCK_REPLY, header.number)
    if request.flags & RECEIVES:
        lists.remove(state.posted, request)
        state.ready.kind = 0
    else:
        lists.remove(state.uncleared, request)
        theirs = Unexpected(state.unexpected.last.address)
        _give_credit(matcher, state, header_of(theirs))
        lists.remove(state.unexpected, theirs)
        free(theirs.address)
    state.sent, state.heard = state.sent + 1, state.heard + 1  # so that no older probe holds
    _decide(matcher, request, header, False)
    finish_part(matcher, request)
