"""Posts the transfers of collectives on any kind of link, and advances them. None of it needs the GIL.

Posting never waits. Transfers to or from one peer move in the order of their posting.
Their buffers, preambles and batch must last until the batch has been waited for.
"""

from ..buffers.buffer import Buffer
from ..jit import lists
from ..jit.functions import code_of, compiled, inline
from ..jit.intrinsics import call_at, zero_bytes
from .callbacks import drop_gil, grow_pool
from .link import COLLECTIVES, LINK_BYTES, Batch, Link, LinkKind, Preamble, Transfer, is_finished, lead_with
from .state import Transport, Waiter

NO_PREAMBLE = Preamble(0)


@inline
def kind_for(transport: Transport, peer: int) -> LinkKind:
    return transport.local_kind if transport.host_of[peer] == transport.host else transport.remote_kind


@inline
def _place_of(transport: Transport, peer: int, purpose: int, sends: bool) -> Link:
    assert 0 <= peer < transport.size
    return Link(transport.links + (4 * peer + 2 * purpose + sends) * LINK_BYTES)


@compiled
def _open(transport: Transport, link: Link, peer: int, purpose: int, sends: bool) -> None:
    kind, link.peer, link.purpose, link.sends = kind_for(transport, peer), peer, purpose, sends
    call_at(code_of(kind.open), transport, link)
    link.kind = kind


@inline
def link_for(transport: Transport, peer: int, purpose: int, sends: bool) -> Link:
    link = _place_of(transport, peer, purpose, sends)
    if not link.kind:
        _open(transport, link, peer, purpose, sends)
    return link


@compiled
def detach(transport: Transport, purpose: int) -> None:
    """Make the links let go of the callers' memory, since their transfers will never finish."""
    for peer in range(transport.size):
        link = _place_of(transport, peer, purpose, True)
        if link.kind and link.kind.detach:
            call_at(code_of(link.kind.detach), link)


@compiled
def _post(transport: Transport, batch: Batch, peer: int, sends: bool) -> Transfer:
    drop_gil(transport)
    link, transfer = link_for(transport, peer, COLLECTIVES, sends), transport.free
    if transfer:
        transport.free = Transfer(transfer.next.address)
        zero_bytes(transfer.address, Transfer.BYTES)
    else:
        if transport.unused.address == transport.pool_end:
            grow_pool(transport)
        transfer = transport.unused
        transport.unused = Transfer(transfer.address + Transfer.BYTES)
    transfer.link, transfer.batch, transfer.ticket, transfer.is_new = link, batch, link.posted, True
    link.posted += 1
    batch.posted += 1
    lists.append(transport.pending, transfer)
    return transfer


@compiled
def send(
    transport: Transport,
    batch: Batch,
    peer: int,
    buffer: Buffer,
    offset: int,
    length: int,
    preamble: Preamble = NO_PREAMBLE,
) -> None:
    """Post a send. It completes any `preamble`, for which the peer must call `receive_preamble` first."""
    if not length and not preamble:
        return
    transfer = _post(transport, batch, peer, True)
    transfer.buffer, transfer.offset, transfer.left = buffer, offset, length
    if preamble:
        preamble.length, preamble.source_address = length, 0
        lead_with(transfer, preamble)


@compiled
def receive_preamble(transport: Transport, batch: Batch, peer: int, preamble: Preamble) -> None:
    lead_with(_post(transport, batch, peer, False), preamble)


@compiled
def receive(
    transport: Transport,
    batch: Batch,
    peer: int,
    buffer: Buffer,
    offset: int,
    length: int,
    non_temporal: bool = False,
    preamble: Preamble = NO_PREAMBLE,
) -> None:
    """Post a receive, after any `preamble` that came. With no buffer and no address, it drops the bytes."""
    if length:
        transfer = _post(transport, batch, peer, False)
        transfer.buffer, transfer.offset, transfer.left = buffer, offset, length
        transfer.preamble, transfer.non_temporal = preamble, non_temporal


@inline
def watch(waiter: Waiter, transfer: Transfer) -> None:
    call_at(code_of(transfer.link.kind.watch), waiter, transfer)


@inline
def step(transport: Transport, transfer: Transfer) -> int:
    """Move what can be moved without waiting, and give the count of bytes."""
    link = transfer.link
    return call_at(code_of(link.kind.send if link.sends else link.kind.receive), transport, transfer)


@inline
def _has_receives(transport: Transport) -> bool:
    transfer = Transfer(transport.pending.first.address)
    while transfer and transfer.link.sends:
        transfer = Transfer(transfer.next.address)
    return bool(transfer)


@compiled
def advance(transport: Transport) -> bool:
    """Make one pass over the pending transfers, watch those that are left, and tell whether any moved."""
    moved, transfer = 0, Transfer(transport.pending.first.address)
    while transfer:
        after, link = Transfer(transfer.next.address), transfer.link
        if transfer.ticket == link.finished:
            if transfer.is_new:
                transfer.is_busy = link.sends and _has_receives(transport)
            moved += step(transport, transfer)
            transfer.is_new = False
            if is_finished(transfer):
                link.finished += 1
                transfer.batch.finished.value += 1
                transport.finished.value += 1
                lists.remove(transport.pending, transfer)
                transfer.next, transport.free = transport.free, transfer
            else:
                watch(transport, transfer)
        transfer = after
    if transport.pending.first:
        transport.awaited = Transfer(transport.pending.first.address).link.peer
    transport.progress += moved
    return moved != 0
