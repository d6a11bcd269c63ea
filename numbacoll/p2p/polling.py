"""Posting a request, and the round of all boxes that every wait makes while any is unfinished."""

from ..buffers.buffer import Buffer
from ..buffers.copies import address_in
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import atomic_load, atomic_release, atomic_store
from ..system.linux import lock
from ..transport.callbacks import drop_gil
from ..transport.shm import protocols, rings
from ..transport.state import Transport
from ..transport.transfers import note_wait
from . import matching
from .peers import open_active_peers
from .receiver import AWAITING_SEND, HEADER, read_record
from .sender import flush, write_in_place
from .state import (
    ANY_SOURCE,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    RECEIVES,
    Matcher,
    PeerState,
    Request,
    header_bytes,
    matcher_of,
)


@compiled
def _match(matcher: Matcher, request: Request, is_blocking: bool) -> None:
    matcher.transport.unfinished += 1
    if request.flags & RECEIVES:
        matching.post_receive(matcher, request, is_blocking)
    else:
        matching.post_send(matcher, request)


@compiled
def _post_deferred(matcher: Matcher) -> None:
    lock(matcher.lock)
    request, matcher.deferred.first = Request(matcher.deferred.first.address), lists.ListItem(0)
    atomic_store(matcher.transport.deferred, 0)
    atomic_release(matcher.lock, 0)
    while request:
        after = Request(request.next.address)
        _match(matcher, request, False)
        request = after


@inline
def catch_up(matcher: Matcher) -> None:
    if atomic_load(matcher.transport.deferred):
        _post_deferred(matcher)


@compiled
def defer(matcher: Matcher, request: Request) -> None:
    """Post it while another thread runs the engine, which the caller should then wake."""
    lock(matcher.lock)
    lists.append(matcher.deferred, request)
    atomic_store(matcher.transport.deferred, 1)
    atomic_release(matcher.lock, 0)


@inline
def post(matcher: Matcher, request: Request, is_blocking: bool) -> None:
    """Its records are only queued, so that those of two halves can be flushed together."""
    catch_up(matcher)
    _match(matcher, request, is_blocking)


@inline
def goes_at_once(matcher: Matcher, peer: int, buffer: Buffer) -> bool:
    """Whether that send would finish as it is posted, so that nothing of it need last."""
    peer_state = matcher.by_rank[peer]
    if (
        not peer_state
        or buffer.size > EAGER_BYTES
        or not peer_state.outflow.queue.ring
        or matcher.deferred.first
    ):
        return False
    if (
        peer_state.writing
        or peer_state.records.first
        or peer_state.backlog.first
        or peer_state.spent - peer_state.credited >= matcher.allowance
    ):
        return False
    if matcher.transport.unfinished and protocols.would_single_copy(
        matcher.transport, peer_state.outflow, address_in(buffer, 0), buffer.size
    ):
        return False
    size = header_bytes(buffer.ndim, buffer.element.text_bytes) + buffer.size
    return rings.passable(matcher.transport, peer_state.outflow, size) == size


@inline
def send_in_place(matcher: Matcher, request: Request) -> None:
    """One that `goes_at_once`, and is too short to be published in steps. It joins no line."""
    peer_state = matcher.by_rank[request.peer]
    request.flags |= EAGER
    matching.charge(peer_state, request)
    peer_state.sent += 1
    matcher.transport.progress += write_in_place(matcher, peer_state, request, ENVELOPE, request.number)


@inline
def count_active_peers(transport: Transport) -> int:
    """It grows when a peer first has anything to do with this rank's messages."""
    return atomic_load(transport.rank_header.active_peers) + atomic_load(transport.message_sockets)


@inline
def _is_open_to_all(matcher: Matcher) -> bool:
    return bool(matcher.wildcards.first) or (bool(matcher.probe) and matcher.probe.peer == ANY_SOURCE)


@inline
def _is_wanted(matcher: Matcher, peer_state: PeerState) -> bool:
    """Otherwise its messages stay in the link, which saves them a copy."""
    return (
        peer_state.interest != 0
        or _is_open_to_all(matcher)
        or (bool(matcher.probe) and matcher.probe.peer == peer_state.peer)
    )


@compiled
def advance(transport: Transport, reads_all: bool) -> bool:
    """One round. It says whether anything moved, and notes what the unfinished requests wait for."""
    matcher, moved = matcher_of(transport), 0
    catch_up(matcher)
    if (reads_all or _is_open_to_all(matcher)) and count_active_peers(transport) != matcher.active_peers:
        open_active_peers(matcher, count_active_peers(transport))
    place = matcher.next_peer
    for _ in range(matcher.peer_count):
        peer_state, place = matcher.peer_states[place], place + 1 if place + 1 < matcher.peer_count else 0
        count = 1
        while count and (reads_all or _is_wanted(matcher, peer_state)):
            count = read_record(matcher, peer_state)
            if count:
                moved, matcher.next_peer = moved + count, place
            count = (
                count if peer_state.stage == HEADER and not peer_state.records.first else 0
            )  # the peer may be idle
        if peer_state.writing or peer_state.records.first:
            moved += flush(matcher, peer_state)
        if moved > EAGER_BYTES:
            drop_gil(transport)
        if peer_state.stage == AWAITING_SEND:
            transport.must_poll = True
        elif _is_wanted(matcher, peer_state):
            note_wait(transport, peer_state.inflow)
        if peer_state.writing:
            note_wait(transport, peer_state.outflow)
    if _is_open_to_all(matcher):  # to peers that have no box yet, too
        transport.awaits_ring |= transport.local_size > 1
        transport.must_poll |= matcher.peer_count < transport.size - 1 and transport.host_count > 1
    transport.progress += moved
    return moved != 0
