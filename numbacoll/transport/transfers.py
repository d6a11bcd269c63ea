"""The interface to shared memory and TCP alike: post sends and receives, and advance all that are pending.

Posting never waits. Transfers to or from one peer, for one purpose, move in the order of their posting.
Their buffers, frames and batch must last until the batch has been waited for.
"""

from ..arrays.buffers import Buffer
from ..jit.functions import compiled
from ..jit.intrinsics import zero_bytes
from ..kernels.cpu.copies import address_in
from .shm import lending, rings
from .state import COLLECTIVES, Batch, Frame, Transfer, Transport
from .tcp import streams

NO_FRAME = Frame(0)


@compiled
def _post(transport: Transport, batch: Batch, purpose: int, peer: int, sends: bool) -> Transfer:
    transfer = transport.free
    if transfer:
        transport.free = transfer.next
        zero_bytes(transfer.address, Transfer.BYTES)
    else:
        transfer = transport.unused
        transport.unused = Transfer(transfer.address + Transfer.BYTES)
    link = transport.links[purpose * transport.size + peer]
    queue = link.outgoing if sends else link.incoming
    transfer.batch, transfer.peer, transfer.purpose, transfer.sends = batch, peer, purpose, sends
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
    frame: Frame = NO_FRAME,
    purpose: int = COLLECTIVES,
    meanwhile: int = lending.IDLES,
) -> None:
    """With a `frame`, which this completes, the peer must `receive_frame` first."""
    if not length and not frame:
        return
    transfer = _post(transport, batch, purpose, peer, True)
    transfer.buffer, transfer.offset, transfer.left, transfer.frame = buffer, offset, length, frame
    if lending.is_possible(transport, transfer):
        transfer.frame = frame if frame else transfer.own_frame
        start = address_in(buffer, offset)
        transfer.frame.loan = start if start and lending.pays(transport, start, length, meanwhile) else 0
    elif frame:
        frame.loan = 0
    if transfer.frame:
        transfer.frame.length, transfer.frame_left = length, Frame.BYTES


@compiled
def receive_frame(
    transport: Transport, batch: Batch, peer: int, frame: Frame, purpose: int = COLLECTIVES
) -> None:
    transfer = _post(transport, batch, purpose, peer, False)
    transfer.frame, transfer.frame_left = frame, Frame.BYTES


@compiled
def receive(
    transport: Transport,
    batch: Batch,
    peer: int,
    buffer: Buffer,
    offset: int,
    length: int,
    streams: bool = False,
    frame: Frame = NO_FRAME,
    purpose: int = COLLECTIVES,
) -> None:
    """`frame` is the one that came ahead, if any. With neither a buffer nor an address, bytes are dropped."""
    if not length:
        return
    transfer = _post(transport, batch, purpose, peer, False)
    transfer.buffer, transfer.offset, transfer.left = buffer, offset, length
    transfer.frame, transfer.streams = frame, streams
    if not frame and lending.is_possible(transport, transfer):
        transfer.frame, transfer.frame_left = transfer.own_frame, Frame.BYTES


@compiled
def advance(transport: Transport) -> bool:
    """One pass over the pending transfers. It says whether any moved, and notes what the rest wait for."""
    transport.poll_count, transport.awaits_ring, transport.awaits_connection = 0, False, False
    moved, before, transfer = 0, Transfer(0), transport.pending
    while transfer:
        after, queue = transfer.next, transfer.queue
        if transfer.ticket == queue.finished:
            moved += (
                rings.advance(transport, transfer) if queue.ring else streams.advance(transport, transfer)
            )
        if transfer.left or transfer.frame_left:
            transport.awaits_ring |= bool(queue.ring)
            if not before:
                transport.awaited = transfer.peer
            before = transfer
        else:
            queue.finished += 1
            transfer.batch.finished.value += 1
            transport.completed.value += 1
            if before:
                before.next = after
            else:
                transport.pending = after
            transfer.next, transport.free = transport.free, transfer
        transfer = after
    transport.last_pending = before
    transport.progress += moved
    return moved != 0
