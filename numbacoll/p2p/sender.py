"""Writing records to a peer, in the order of their queueing, and counting off a request's parts."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import address_in, read
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import atomic_release, copy_bytes
from ..transport.link import Transfer
from ..transport.shm import protocols, rings
from ..transport.transfers import step
from .peers import fit
from .state import (
    DATA,
    DEADLOCK_PROBE,
    EAGER,
    ENVELOPE,
    NO_ELEMENT,
    OBJECT,
    Header,
    Matcher,
    PeerState,
    Record,
    Request,
    header_bytes,
    shape_in,
)


@inline
def finish_part(matcher: Matcher, request: Request) -> None:
    request.parts -= 1
    if not request.parts:
        request.peer_state.interest -= 1
        matcher.events.value += 1
        matcher.transport.unfinished -= 1
        atomic_release(request.done, 1)  # last, since its owner may free it from now on


@inline
def queue(peer_state: PeerState, record: Record, request: Request, kind: int, number: int) -> None:
    record.request, record.kind, record.number, record.is_queued = request, kind, number, True
    lists.append(peer_state.records, record)
    peer_state.sent += kind < DEADLOCK_PROBE
    if request:
        request.parts += 1


@inline
def has_array(request: Request) -> bool:
    return bool(request.buffer) and not request.flags & OBJECT


@inline
def header_bytes_of(request: Request) -> int:
    if has_array(request):
        return header_bytes(request.buffer.ndim, request.buffer.element.text_bytes)
    return header_bytes(0, request.text_bytes)


@inline
def _describe(header: Header, request: Request, size: int) -> None:
    """It never reads the header, whose cache line may still be on its way from the peer."""
    buffer, text, text_bytes = request.buffer, request.text, request.text_bytes
    header.signature, header.length = request.signature, buffer.size if buffer else 0
    header.tag, header.flags, header.balance = request.tag, request.flags, request.balance
    if has_array(request):
        header.element, header.ndim, header.device = buffer.element.index, buffer.ndim, buffer.device
        text, text_bytes = buffer.element.text, buffer.element.text_bytes
        for axis in range(buffer.ndim):
            shape_in(header)[axis] = buffer.shape[axis]
    header.text_bytes = text_bytes
    if text_bytes:
        copy_bytes(header.address + size - text_bytes, text, text_bytes)


@inline
def _carries(request: Request, kind: int) -> bool:
    return kind == DATA or (kind == ENVELOPE and request.flags & EAGER != 0)


@inline
def _head(header: Header, kind: int, number: int) -> None:
    header.kind, header.number, header.element = kind, number, NO_ELEMENT
    header.source_address = header.ndim = header.text_bytes = 0


@compiled
def write_in_place(matcher: Matcher, peer_state: PeerState, request: Request, kind: int, number: int) -> int:
    """A request's record and any payload, straight into a ring, if they are short and it has room.

    No other record is waiting. It gives the count of bytes, or 0.
    """
    transport, size = matcher.transport, header_bytes_of(request)
    length = request.buffer.size if request.buffer and _carries(request, kind) else 0
    if (
        length > rings.SHORT_STEP
        or rings.passable(transport, peer_state.outflow, size + length) < size + length
    ):
        return 0
    header = Header(rings.next_byte(transport, peer_state.outflow))
    _head(header, kind, number)
    _describe(header, request, size)
    if length:
        read(request.buffer, 0, header.address + size, length)
    rings.pass_over(transport, peer_state.outflow, size + length)
    return size + length


@inline
def _begin(matcher: Matcher, peer_state: PeerState, record: Record) -> None:
    request, transfer, transport = record.request, peer_state.outflow, matcher.transport
    size = header_bytes_of(request) if request else Header.BYTES
    header = fit(peer_state.written, size)
    _head(header, record.kind, record.number)
    if request:
        _describe(header, request, size)
    carries = _carries(request, record.kind)
    transfer.frame, transfer.frame_end, transfer.frame_left = header, header.address + size, size
    transfer.buffer, transfer.offset = request.buffer if carries else NO_BUFFER, 0
    transfer.left = header.length if carries else 0
    transfer.step, transfer.non_temporal = rings.step_for(transfer.left, carries and request.is_busy), False
    if protocols.has_choice(transfer, transfer.left):
        start = address_in(request.buffer, 0)
        header.source_address = protocols.choose(
            transport, transfer, start, header.length, request.is_busy, not request.is_on_stack
        )


@inline
def is_whole(transfer: Transfer) -> bool:
    return not transfer.left and not transfer.frame_left


@inline
def move(matcher: Matcher, transfer: Transfer) -> int:
    """Give the count of bytes. A large payload takes one step, so that other links get their turn."""
    moved = 0
    while not is_whole(transfer) and not transfer.has_ended:
        count = step(matcher.transport, transfer)
        moved += count
        if not count or transfer.left > rings.RING_STEP:
            break
    return moved


@compiled
def flush(matcher: Matcher, peer_state: PeerState) -> int:
    """Write what can be written without waiting, and give the count of bytes."""
    moved = 0
    while peer_state.writing or peer_state.records.first:
        if not peer_state.writing:
            record = Record(peer_state.records.first.address)
            lists.remove(peer_state.records, record)
            record.is_queued, request = False, record.request
            may_be_short = bool(request) and bool(peer_state.outflow.queue.ring)
            count = (
                write_in_place(matcher, peer_state, request, record.kind, record.number)
                if may_be_short
                else 0
            )
            if count:
                moved += count
                finish_part(matcher, request)
                continue
            peer_state.writing = record
            _begin(matcher, peer_state, record)
        moved += move(matcher, peer_state.outflow)
        kind, request = peer_state.written.header.kind, peer_state.writing.request
        # A peer that has gone needs no answer, and what it sent before can still be received.
        if not is_whole(peer_state.outflow) and (
            kind == ENVELOPE or kind == DATA or not peer_state.outflow.has_ended
        ):
            break
        peer_state.writing = Record(0)
        if request:
            finish_part(matcher, request)
    matcher.transport.progress += moved
    return moved
