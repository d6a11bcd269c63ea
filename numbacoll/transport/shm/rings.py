"""The link within a host: a ring buffer in shared memory, or for a large block, a single copy.

Each counter of a ring has one writer. Its store releases the bytes written or the room made, and the
other end's load acquires them.
"""

import errno

from ...buffers.buffer import Buffer
from ...buffers.copies import PAGE, address_in, copy_non_temporal, is_just_past, read, write, write_evicting
from ...jit.functions import compiled, inline
from ...jit.intrinsics import (
    CACHE_LINE,
    atomic_add,
    atomic_load,
    atomic_release,
    atomic_store,
    copy_bytes,
    on_stack,
    prefetch,
    prefetch_to_write,
)
from ...system.linux import IoVector, last_error, now, read_process
from .. import callbacks
from ..link import ADDRESS, EVICT, LINK_BYTES, MESSAGES, TIMED, Link, LinkKind, Transfer, count_off, lead_with
from ..state import STAGING_BYTES, Transport, Waiter
from . import abort_flag, protocols
from .event_count import notify
from .layout import COSTS_BYTES, EVICTING, CostsBySize, Ring
from .protocols import LEAST_BYTES, RingLink

RING_STEP = 128 << 10  # published at a time, so that the reader works while the writer does
SHORT_STEP = 16 << 10  # the least, which lets the two copies of 64 KiB overlap
_AHEAD_BYTES = 2 << 10  # the lines of a small transfer, which cross between the cores together and early
_SINGLE_COPY_STEP = 4 << 20
_STAGED_STEP = 128 << 10  # it stays in the L2 cache
assert RingLink.BYTES <= LINK_BYTES


@inline
def _ring_between(transport: Transport, purpose: int, source: int, target: int) -> Ring:
    """Find a ring by two indices within the host. The pair's costs follow the first of its two rings."""
    place = (purpose * transport.local_size + source) * transport.local_size + target
    return Ring(transport.rings + place * (Ring.BYTES + transport.ring_bytes + COSTS_BYTES))


@compiled
def _open(transport: Transport, given: Link) -> None:
    link, mine, theirs = RingLink(given.address), transport.index, transport.index_of[given.peer]
    link.ring = _ring_between(
        transport, link.purpose, mine if link.sends else theirs, theirs if link.sends else mine
    )
    first = _ring_between(transport, link.purpose, min(mine, theirs), max(mine, theirs))
    link.costs = CostsBySize(first.address + Ring.BYTES + transport.ring_bytes)
    link.ring_bytes, link.peer_header = transport.ring_bytes, transport.world_headers[theirs]
    if link.sends and link.purpose == MESSAGES:
        atomic_store(link.ring.is_used, 1)  # first, so that whoever sees the count finds it
        atomic_add(transport.rank_headers[theirs].callers, 1)
        atomic_add(link.peer_header.world_callers, 1)


@compiled
def _has_caller(transport: Transport, peer: int) -> bool:
    return (
        atomic_load(_ring_between(transport, MESSAGES, transport.index_of[peer], transport.index).is_used)
        != 0
    )


@compiled
def _watch(waiter: Waiter, transfer: Transfer) -> None:
    waiter.awaits_ring = True


# Writing and reading in place


@inline
def _address(link: RingLink, position: int) -> int:
    return link.ring.address + Ring.BYTES + (position & (link.ring_bytes - 1))


@inline
def passable(transfer: Transfer, wanted: int) -> int:
    """Count those of the wanted bytes that can pass now, reading the other end's counter only if need be."""
    link = RingLink(transfer.link.address)
    if link.limit - link.position < wanted:
        if link.sends:
            link.limit = atomic_load(link.ring.taken) + link.ring_bytes
        else:
            link.limit = atomic_load(link.ring.written)
            for place in range(link.position, min(link.limit, link.position + _AHEAD_BYTES), CACHE_LINE):
                prefetch(_address(link, place))
    until_wrap = link.ring_bytes - (link.position & (link.ring_bytes - 1))
    return min(min(wanted, link.limit - link.position), until_wrap)


@inline
def next_byte(transfer: Transfer) -> int:
    """Give the address of the bytes that are `passable`."""
    link = RingLink(transfer.link.address)
    return _address(link, link.position)


@inline
def _is_single_copy(transfer: Transfer) -> bool:
    return bool(transfer.preamble) and transfer.preamble.source_address & ADDRESS != 0


@inline
def take_short(transfer: Transfer, buffer: Buffer, flat: int, count: int) -> None:
    """Copy a payload out of the ring. One that is too short to be timed goes as the shortest that are."""
    if RingLink(transfer.link.address).costs[0].protocol == EVICTING:
        write_evicting(buffer, 0, flat, count, False)
    else:
        write(buffer, 0, flat, count)


@inline
def pass_over(transfer: Transfer, count: int) -> None:
    """Publish that so many bytes have been written or read."""
    link = RingLink(transfer.link.address)
    assert 0 <= count <= link.limit - link.position
    link.position += count
    has_more = link.sends and transfer.left > 0 and link.position < link.limit
    if has_more and not transfer.non_temporal and not _is_single_copy(transfer):  # those need the full fence
        # This does not wait for the line, so it may miss a reader that is falling asleep. But a further
        # step is sure to follow before this rank waits, and the last one misses none.
        atomic_release(link.ring.written, link.position)
        notify(link.peer_header.event)
    # A writer waits only once the ring seems full, so it need not hear of every few bytes.
    elif link.sends or link.position - link.told >= link.ring_bytes >> 3:
        link.told = link.position
        atomic_store(link.ring.written if link.sends else link.ring.taken, link.position)
        notify(link.peer_header.event)
    if link.sends and count <= _AHEAD_BYTES:
        for place in range(link.position + CACHE_LINE, link.position + count + 2 * CACHE_LINE, CACHE_LINE):
            prefetch_to_write(_address(link, place))


# Single copies


@inline
def _finish_single_copy(link: RingLink) -> None:
    atomic_add(link.ring.single_copies_done, 1)  # which releases `unread`
    notify(link.peer_header.event)


@inline
def _fall_back_to_ring(transport: Transport, transfer: Transfer) -> None:
    """Go on through the ring, at either end of a single copy that Linux has refused.

    It is inline, since a rank that has become another user may not be able to load more code.
    """
    transfer.preamble.source_address &= TIMED
    transport.cross_memory = False
    callbacks.single_copy_refused(transport)


@compiled
def _read_from_sender(transport: Transport, transfer: Transfer) -> int:
    """Read the next part of a payload from the sender's memory, and give the count of bytes."""
    here, there, link, count = (
        on_stack(IoVector),
        on_stack(IoVector),
        RingLink(transfer.link.address),
        transfer.left,
    )
    if transfer.buffer or transfer.offset:
        target, source = (
            address_in(transfer.buffer, transfer.offset),
            transfer.preamble.source_address & ADDRESS,
        )
        is_staged = not target or is_just_past(target, source)  # the kernel uses the string copy too
        staging = transport.staging + link.purpose * STAGING_BYTES + ((source + PAGE // 2) & (PAGE - 1))
        here.start, there.start = staging if is_staged else target, source
        here.length = there.length = min(count, _STAGED_STEP if is_staged else _SINGLE_COPY_STEP)
        count = read_process(link.peer_header.pid, here, 1, there, 1, 0)
        error = last_error() if count < 0 else 0
        if error == errno.EPERM or error == errno.EACCES or error == errno.ENOSYS:
            _fall_back_to_ring(transport, transfer)
            link.ring.unread = transfer.left
            _finish_single_copy(link)
            return 1
        if count <= 0 or abort_flag.is_declared(transport):
            callbacks.broken(transport, link.peer, error)
        if is_staged:
            write(transfer.buffer, transfer.offset, here.start, count)
        transfer.preamble.source_address += count
    count_off(transfer, count)
    if not transfer.left:
        _finish_single_copy(link)
    return count


@inline
def _await_single_copy(transport: Transport, transfer: Transfer) -> int:
    link = RingLink(transfer.link.address)
    if atomic_load(link.ring.single_copies_done) < link.single_copies:
        return 0
    count_off(transfer, transfer.left - link.ring.unread)
    if link.ring.unread:
        link.ring.unread = 0  # the bytes that follow release that
        _fall_back_to_ring(transport, transfer)
    return 1


# Moving a transfer on


@inline
def _begin(transport: Transport, transfer: Transfer) -> None:
    """Prepare a new transfer. Both ends know that a large block has a preamble, which says how it travels."""
    length, transfer.is_new = transfer.left, False
    if length >= LEAST_BYTES and not transfer.preamble:
        lead_with(transfer, transfer.own_preamble)
    if transfer.link.sends:
        # The receiver of a busy sender has a copy of its own to make first, so short steps would only cost.
        transfer.step = (
            RING_STEP if transfer.is_busy else min(max(length >> 5 & -SHORT_STEP, SHORT_STEP), RING_STEP)
        )
        start = address_in(transfer.buffer, transfer.offset)
        if length >= LEAST_BYTES and start:
            transfer.preamble.source_address = protocols.choose(transport, transfer, start)


@inline
def _copy_through_ring(transfer: Transfer) -> int:
    link, ahead = RingLink(transfer.link.address), transfer.preamble_left
    # A receiver cannot tell what follows a preamble until it has all of it.
    payload = 0 if ahead and (_is_single_copy(transfer) or not link.sends) else transfer.left
    count = passable(transfer, ahead + min(payload, transfer.step if link.sends else RING_STEP))
    if not count:
        return 0
    flat, preamble, leading = next_byte(transfer), transfer.preamble_end - ahead, min(count, ahead)
    if leading:
        copy_bytes(flat if link.sends else preamble, preamble if link.sends else flat, leading)
        link.single_copies += leading == ahead and _is_single_copy(transfer)
    if count > leading and (transfer.buffer or transfer.offset):
        if not link.sends and transfer.preamble and transfer.preamble.source_address & EVICT:
            write_evicting(
                transfer.buffer, transfer.offset, flat + leading, count - leading, transfer.non_temporal
            )
        elif not link.sends:
            write(transfer.buffer, transfer.offset, flat + leading, count - leading, transfer.non_temporal)
        elif transfer.non_temporal:
            copy_non_temporal(flat + leading, address_in(transfer.buffer, transfer.offset), count - leading)
        else:
            read(transfer.buffer, transfer.offset, flat + leading, count - leading)
    count_off(transfer, count)
    pass_over(transfer, count)
    return count


@compiled
def _advance(transport: Transport, transfer: Transfer) -> int:
    if transfer.is_new:
        _begin(transport, transfer)
    sends = transfer.link.sends
    has_preamble = bool(transfer.preamble) and (sends or not transfer.preamble_left)
    began = now() if has_preamble and transfer.preamble.source_address & TIMED else 0
    if transfer.preamble_left or not _is_single_copy(transfer):
        count = _copy_through_ring(transfer)
    else:
        count = _await_single_copy(transport, transfer) if sends else _read_from_sender(transport, transfer)
    if began and count:
        protocols.note_copy(transfer, now() - began)
    return count


KIND = LinkKind.new()
KIND.open, KIND.send, KIND.receive = _open.pointer, _advance.pointer, _advance.pointer
KIND.watch, KIND.has_caller, KIND.in_place = _watch.pointer, _has_caller.pointer, True
