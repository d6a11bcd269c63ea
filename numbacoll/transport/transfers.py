"""Collectives' transfers, over shared memory and TCP alike: post them, and advance all that are pending.

Posting never waits. Transfers to or from one peer move in the order of their posting.
Their buffers, frames and batch must last until the batch has been waited for.
"""

from ..buffers.buffer import Buffer
from ..buffers.copies import address_in
from ..jit.functions import compiled, inline
from ..jit.intrinsics import zero_bytes
from .callbacks import drop_gil
from .link import COLLECTIVES, Batch, Preamble, Transfer
from .shm import protocols, rings
from .state import Transport
from .tcp import link as tcp

NO_FRAME = Preamble(0)


@inline
def _lead_with(transfer: Transfer, frame: Preamble) -> None:
    transfer.frame, transfer.frame_end, transfer.frame_left = (
        frame,
        frame.address + Preamble.BYTES,
        Preamble.BYTES,
    )


@compiled
def _post(transport: Transport, batch: Batch, peer: int, sends: bool) -> Transfer:
    drop_gil(transport)
    transfer = transport.free
    if transfer:
        transport.free = transfer.next
        zero_bytes(transfer.address, Transfer.BYTES)
    else:
        transfer = transport.unused
        assert transfer.address < transport.pool_end
        transport.unused = Transfer(transfer.address + Transfer.BYTES)
    link = transport.links[COLLECTIVES * transport.size + peer]
    queue = link.outgoing if sends else link.incoming
    transfer.batch, transfer.peer, transfer.purpose, transfer.sends = batch, peer, COLLECTIVES, sends
    transfer.link, transfer.queue, transfer.ticket = link, queue, queue.posted
    queue.posted += 1
    batch.posted += 1
    if transport.pending:
        transport.last_pending.next = transfer
    else:
        transport.pending = transfer
    transport.last_pending = transfer
    return transfer


@compiled
def send(
    transport: Transport,
    batch: Batch,
    peer: int,
    buffer: Buffer,
    offset: int,
    length: int,
    frame: Preamble = NO_FRAME,
    is_busy: bool = False,
) -> None:
    """With a `frame`, which this completes, the peer must `receive_frame` first."""
    if not length and not frame:
        return
    transfer = _post(transport, batch, peer, True)
    transfer.buffer, transfer.offset, transfer.left, transfer.frame = buffer, offset, length, frame
    transfer.step = rings.step_for(length, is_busy)
    if protocols.has_choice(transfer, length):
        transfer.frame = frame if frame else transfer.own_frame
        transfer.frame.source_address = protocols.choose(
            transport, transfer, address_in(buffer, offset), length, is_busy, True
        )
    elif frame:
        frame.source_address = 0
    elif not transfer.queue.ring:
        tcp.pad(transport, transfer)
    if transfer.frame:
        transfer.frame.length = length
        _lead_with(transfer, transfer.frame)


@compiled
def receive_frame(transport: Transport, batch: Batch, peer: int, frame: Preamble) -> None:
    _lead_with(_post(transport, batch, peer, False), frame)


@compiled
def receive(
    transport: Transport,
    batch: Batch,
    peer: int,
    buffer: Buffer,
    offset: int,
    length: int,
    non_temporal: bool = False,
    frame: Preamble = NO_FRAME,
) -> None:
    """`frame` is the one that came ahead, if any. With neither a buffer nor an address, bytes are dropped."""
    if not length:
        return
    transfer = _post(transport, batch, peer, False)
    transfer.buffer, transfer.offset, transfer.left = buffer, offset, length
    transfer.frame, transfer.non_temporal = frame, non_temporal
    if not frame and protocols.has_choice(transfer, length):
        _lead_with(transfer, transfer.own_frame)
    elif not frame and not transfer.queue.ring:
        tcp.pad(transport, transfer)


@inline
def forget_waits(transport: Transport) -> None:
    transport.poll_count, transport.awaits_ring, transport.must_poll = 0, False, False


@inline
def note_wait(transport: Transport, transfer: Transfer) -> None:
    if transfer.queue.ring:
        transport.awaits_ring = True
    else:
        tcp.note_wait(transport, transfer)


@inline
def step(transport: Transport, transfer: Transfer) -> int:
    """Move what can be moved without waiting, and give the count of bytes."""
    return rings.advance(transport, transfer) if transfer.queue.ring else tcp.advance(transport, transfer)


@compiled
def advance(transport: Transport) -> bool:
    """One pass over the pending transfers. It says whether any moved, and notes what the rest wait for."""
    forget_waits(transport)
    moved, before, transfer = 0, Transfer(0), transport.pending
    while transfer:
        after, queue = transfer.next, transfer.queue
        is_first = transfer.ticket == queue.finished
        moved += step(transport, transfer) if is_first else 0
        if transfer.left or transfer.frame_left:
            if is_first:
                note_wait(transport, transfer)
            if not before:
                transport.awaited = transfer.peer
            before = transfer
        else:
            queue.finished += 1
            transfer.batch.finished.value += 1
            if before:
                before.next = after
            else:
                transport.pending = after
            transfer.next, transport.free = transport.free, transfer
        transfer = after
    transport.last_pending = before
    transport.progress += moved
    return moved != 0
