"""The memory of messages: a `Box` for each peer, made on first use, and what comes early."""

from typing import NoReturn

from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, atomic_add, atomic_load, atomic_store, zero_bytes
from ..system.linux import free, realloc
from ..transport.link import MESSAGES, UNOPENED, Link, Transfer
from .state import Box, Header, Office, Room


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
def expect_header(box: Box) -> None:
    transfer = box.inflow
    transfer.frame, transfer.frame_left = box.read.header, Header.BYTES
    transfer.frame_end = box.read.header.address + Header.BYTES


@inline
def _link_to(office: Office, peer: int) -> Link:
    return office.transport.links[MESSAGES * office.transport.size + peer]


@inline
def _attach(transfer: Transfer, link: Link, peer: int, sends: bool) -> None:
    transfer.peer, transfer.purpose, transfer.sends, transfer.link = peer, MESSAGES, sends, link
    transfer.queue = link.outgoing if sends else link.incoming


@compiled
def _open(office: Office, peer: int) -> Box:
    address_of(clear)  # the close must work with no descriptor to spare
    box, link = Box(allocate(Box.BYTES)), _link_to(office, peer)
    zero_bytes(box.address, Box.BYTES)
    office.by_rank[peer] = office.boxes[office.box_count] = box
    office.box_count += 1
    box.peer = peer
    _attach(box.outflow, link, peer, True)
    _attach(box.inflow, link, peer, False)
    fit(box.read, Header.BYTES)
    expect_header(box)
    if link.outgoing.ring:
        atomic_store(link.outgoing.ring.is_used, 1)  # first, so that whoever sees the count finds it
        atomic_add(link.seat.correspondents, 1)
    return box


@inline
def box_for(office: Office, peer: int) -> Box:
    return office.by_rank[peer] if office.by_rank[peer] else _open(office, peer)


@compiled
def meet_correspondents(office: Office, count: int) -> None:
    """Open a box for each peer that has one for this rank."""
    office.correspondents = count
    for peer in range(office.transport.size):
        link = _link_to(office, peer)
        if atomic_load(link.incoming.ring.is_used if link.incoming.ring else link.socket) > UNOPENED:
            box_for(office, peer)


@compiled
def clear(office: Office) -> int:
    """At the close. It gives the count of messages that came and were never received."""
    unreceived = 0
    for i in range(office.box_count):
        box = office.boxes[i]
        while box.early.first:
            early, box.early.first = box.early.first, box.early.first.next
            free(early.address)
            unreceived += 1
        free(box.coming.address)
        free(box.read.header.address)
        free(box.written.header.address)
        free(box.address)
    free(office.held)
    office.box_count = office.held = 0
    return unreceived
