"""Moving a transfer on through shared memory: by copying it into a ring, or by lending it where it lies.

Each counter of a ring has one writer. Its store releases the bytes written or the room made, and the
other end's load acquires them.
"""

import errno

from ...buffers.copies import PAGE, address_in, consume, copy_non_temporal, is_just_past, read, write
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
from ..link import TIMED, Direction, Transfer
from ..state import Transport
from . import abort_flag, protocols
from .event_count import notify
from .layout import Ring

RING_STEP = 128 << 10  # published at a time, so that the reader works while the writer does
SHORT_STEP = 16 << 10  # the least; a message of 64 KiB took a quarter less time
_AHEAD_BYTES = 2 << 10  # lines of a small transfer, that cross between the cores together and early
_SINGLE_COPY_STEP = 4 << 20
_STAGED_STEP = 128 << 10  # it stays in the L2 cache


@inline
def _is_single_copy(transfer: Transfer) -> bool:
    return bool(transfer.frame) and transfer.frame.source_address & ~TIMED != 0


@inline
def _address(transport: Transport, queue: Direction, position: int) -> int:
    return queue.ring.address + Ring.BYTES + (position & (transport.ring_bytes - 1))


@inline
def passable(transport: Transport, transfer: Transfer, wanted: int) -> int:
    """How many of them can pass now. The other end's counter is read only if the last look was too short."""
    queue = transfer.queue
    if queue.limit - queue.position < wanted:
        if transfer.sends:
            queue.limit = atomic_load(queue.ring.taken) + transport.ring_bytes
        else:
            queue.limit = atomic_load(queue.ring.written)
            for place in range(queue.position, min(queue.limit, queue.position + _AHEAD_BYTES), CACHE_LINE):
                prefetch(_address(transport, queue, place))
    until_wrap = transport.ring_bytes - (queue.position & (transport.ring_bytes - 1))
    return min(min(wanted, queue.limit - queue.position), until_wrap)


@inline
def next_byte(transport: Transport, transfer: Transfer) -> int:
    """The address of those that are `passable`."""
    return _address(transport, transfer.queue, transfer.queue.position)


@inline
def pass_over(transport: Transport, transfer: Transfer, count: int) -> None:
    """Once that many have been written or read."""
    queue = transfer.queue
    assert 0 <= count <= queue.limit - queue.position
    queue.position += count
    has_more = transfer.sends and transfer.left > 0 and queue.position < queue.limit
    if (
        has_more and not transfer.non_temporal and not _is_single_copy(transfer)
    ):  # streaming needs the full fence
        # This does not wait for the line, so it may miss a reader that is falling asleep. But a further
        # step is sure to follow before this rank waits, and the last one misses none.
        atomic_release(queue.ring.written, queue.position)
        notify(transfer.link.rank_header.event)
    # A writer waits only once the ring seems full, so it need not hear of every few bytes.
    elif transfer.sends or queue.position - queue.told >= transport.ring_bytes >> 3:
        queue.told = queue.position
        atomic_store(queue.ring.written if transfer.sends else queue.ring.taken, queue.position)
        notify(transfer.link.rank_header.event)
    if transfer.sends and count <= _AHEAD_BYTES:
        for place in range(queue.position + CACHE_LINE, queue.position + count + 2 * CACHE_LINE, CACHE_LINE):
            prefetch_to_write(_address(transport, queue, place))


@inline
def step_for(length: int, is_busy: bool) -> int:
    """The receiver of a busy sender has a copy of its own to make first, so short steps would only cost."""
    return RING_STEP if is_busy else min(max(length >> 5 & -SHORT_STEP, SHORT_STEP), RING_STEP)


@inline
def _finish_single_copy(transfer: Transfer) -> None:
    atomic_add(transfer.queue.ring.single_copies_done, 1)  # which releases `unread`
    notify(transfer.link.rank_header.event)


@inline
def _fall_back_to_ring(transport: Transport, transfer: Transfer) -> None:
    """Go on through the ring, at either end of a loan that Linux has refused.

    It is inline, since a rank that has become another user may not be able to load more code.
    """
    transfer.frame.source_address &= TIMED
    transport.cross_memory = False
    callbacks.single_copy_refused(transport)


@inline
def _ask_for_the_rest(transport: Transport, transfer: Transfer) -> int:
    _fall_back_to_ring(transport, transfer)
    transfer.queue.ring.unread = transfer.left
    _finish_single_copy(transfer)
    return 1


@compiled
def _read_from_sender(transport: Transport, transfer: Transfer) -> int:
    """Read the next part of a payload from the sender's memory."""
    here, there, count = on_stack(IoVector), on_stack(IoVector), transfer.left
    if transfer.buffer or transfer.offset:
        target, source = address_in(transfer.buffer, transfer.offset), transfer.frame.source_address & ~TIMED
        staged = not target or is_just_past(target, source)  # the kernel uses the string copy too
        here.start = transport.staging + ((source + PAGE // 2) & (PAGE - 1)) if staged else target
        there.start = source
        here.length = there.length = min(count, _STAGED_STEP if staged else _SINGLE_COPY_STEP)
        count = read_process(transfer.link.rank_header.pid, here, 1, there, 1, 0)
        error = last_error() if count < 0 else 0
        if error == errno.EPERM or error == errno.EACCES or error == errno.ENOSYS:
            return _ask_for_the_rest(transport, transfer)
        if count <= 0 or abort_flag.is_declared(transport):
            callbacks.broken(transport, transfer.peer, error)
        if staged:
            write(transfer.buffer, transfer.offset, here.start, count)
        transfer.offset += count
        transfer.frame.source_address += count
    transfer.left -= count
    if not transfer.left:
        _finish_single_copy(transfer)
    return count


@inline
def _fill(transport: Transport, transfer: Transfer, flat: int, count: int) -> None:
    if transfer.non_temporal:
        copy_non_temporal(flat, address_in(transfer.buffer, transfer.offset), count, 0)
    else:
        read(transfer.buffer, transfer.offset, flat, count)
    transport.next_to_send = (
        address_in(transfer.buffer, transfer.offset + count) if transfer.left > count else 0
    )


@inline
def _drain(transport: Transport, transfer: Transfer, flat: int, count: int) -> None:
    """Memory is read for the next send while it is written for this: a tenth less time at 16 MiB."""
    consume(transfer.buffer, transfer.offset, flat, count, transfer.non_temporal, transport.next_to_send)
    transport.next_to_send = 0


@inline
def _advance(transport: Transport, transfer: Transfer) -> int:
    queue, frame_left = transfer.queue, transfer.frame_left
    if not frame_left and _is_single_copy(transfer):
        if not transfer.sends:
            return _read_from_sender(transport, transfer)
        if atomic_load(queue.ring.single_copies_done) < queue.single_copies:
            return 0
        unread = queue.ring.unread
        transfer.offset, transfer.left = transfer.offset + transfer.left - unread, unread
        if unread:
            queue.ring.unread = 0  # the bytes that follow release that
            _fall_back_to_ring(transport, transfer)
        return 1

    # A receiver cannot tell what follows a frame until it has all of it.
    payload = 0 if frame_left and (_is_single_copy(transfer) or not transfer.sends) else transfer.left
    count = passable(
        transport, transfer, frame_left + min(payload, transfer.step if transfer.sends else RING_STEP)
    )
    if not count:
        return 0
    flat = next_byte(transport, transfer)
    framed = min(count, frame_left)
    if framed:
        frame = transfer.frame_end - frame_left
        copy_bytes(flat if transfer.sends else frame, frame if transfer.sends else flat, framed)
        transfer.frame_left -= framed
        queue.single_copies += not transfer.frame_left and _is_single_copy(transfer)
    if count > framed and (transfer.buffer or transfer.offset):
        if transfer.sends:
            _fill(transport, transfer, flat + framed, count - framed)
        else:
            _drain(transport, transfer, flat + framed, count - framed)
        transfer.offset += count - framed
    transfer.left -= count - framed
    pass_over(transport, transfer, count)
    return count


@compiled
def advance(transport: Transport, transfer: Transfer) -> int:
    """Move what can be moved without waiting, and give the count of bytes."""
    has_frame = bool(transfer.frame) and (transfer.sends or not transfer.frame_left)
    began = now() if has_frame and transfer.frame.source_address & TIMED else 0
    count = _advance(transport, transfer)
    if began and count:
        protocols.note_copy(transfer, now() - began)
    return count
