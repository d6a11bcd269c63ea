"""The memory of messages: a `PeerState` for each peer, made on first use, and what comes early."""

from typing import NoReturn

from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, atomic_add, atomic_load, atomic_store, zero_bytes
from ..system.linux import free, realloc
from ..transport.link import MESSAGES, UNOPENED, Link, Transfer
from .state import Header, Matcher, PeerState, Room


@callback
def _no_memory(size: int) -> NoReturn:
    raise MemoryError(f"cannot allocate {size} bytes for a message")


@inline
def allocate(size: int, start: int = 0) -> int:
    """Memory that needs no GIL. With a `start`, that block is resized."""
    start = realloc(start, size)
    if not start:
        _no_memory(size)
    return start


@inline
def fit(room: Room, size: int) -> Header:
    if size > room.size:
        room.header, room.size = Header(allocate(size, room.header.address)), size
    return room.header


@inline
def expect_header(peer_state: PeerState) -> None:
    transfer = peer_state.inflow
    transfer.frame, transfer.frame_left = peer_state.read.header, Header.BYTES
    transfer.frame_end = peer_state.read.header.address + Header.BYTES


@inline
def _link_to(matcher: Matcher, peer: int) -> Link:
    return matcher.transport.links[MESSAGES * matcher.transport.size + peer]


@inline
def _attach(transfer: Transfer, link: Link, peer: int, sends: bool) -> None:
    transfer.peer, transfer.purpose, transfer.sends, transfer.link = peer, MESSAGES, sends, link
    transfer.queue = link.outgoing if sends else link.incoming


@compiled
def _open(matcher: Matcher, peer: int) -> PeerState:
    address_of(clear)  # the close must work with no descriptor to spare
    peer_state, link = PeerState(allocate(PeerState.BYTES)), _link_to(matcher, peer)
    zero_bytes(peer_state.address, PeerState.BYTES)
    matcher.by_rank[peer] = matcher.peer_states[matcher.peer_count] = peer_state
    matcher.peer_count += 1
    peer_state.peer = peer
    _attach(peer_state.outflow, link, peer, True)
    _attach(peer_state.inflow, link, peer, False)
    fit(peer_state.read, Header.BYTES)
    expect_header(peer_state)
    if link.outgoing.ring:
        atomic_store(link.outgoing.ring.is_used, 1)  # first, so that whoever sees the count finds it
        atomic_add(link.rank_header.active_peers, 1)
    return peer_state


@inline
def peer_state_of(matcher: Matcher, peer: int) -> PeerState:
    return matcher.by_rank[peer] if matcher.by_rank[peer] else _open(matcher, peer)


@compiled
def open_active_peers(matcher: Matcher, count: int) -> None:
    """Open a box for each peer that has one for this rank."""
    matcher.active_peers = count
    for peer in range(matcher.transport.size):
        link = _link_to(matcher, peer)
        if atomic_load(link.incoming.ring.is_used if link.incoming.ring else link.socket) > UNOPENED:
            peer_state_of(matcher, peer)


@compiled
def clear(matcher: Matcher) -> int:
    """At the close. It gives the count of messages that came and were never received."""
    unreceived = 0
    for i in range(matcher.peer_count):
        peer_state = matcher.peer_states[i]
        while peer_state.unexpected.first:
            unexpected, peer_state.unexpected.first = (
                peer_state.unexpected.first,
                peer_state.unexpected.first.next,
            )
            free(unexpected.address)
            unreceived += 1
        free(peer_state.coming.address)
        free(peer_state.read.header.address)
        free(peer_state.written.header.address)
        free(peer_state.address)
    free(matcher.held)
    matcher.peer_count = matcher.held = 0
    return unreceived
