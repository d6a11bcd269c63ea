"""Writes records to a peer in the order of their queueing. It needs the matcher's lock, and not the GIL."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import read
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import atomic_release, copy_bytes, zero_bytes
from ..transport import transfers
from ..transport.link import Transfer, is_finished, lead_with
from ..transport.shm import rings
from .protocol import (
    DATA,
    DEADLOCK_PROBE,
    EAGER,
    ENVELOPE,
    NO_ELEMENT,
    OBJECT,
    Header,
    header_bytes,
    shape_in,
)
from .state import Matcher, PeerState, Record, Request, fit


@inline
def note_event(matcher: Matcher) -> None:
    """Tell the waiters to look again, after what they will look at has been stored."""
    atomic_release(matcher.events, matcher.events.value + 1)


@inline
def finish_part(matcher: Matcher, request: Request) -> None:
    request.parts -= 1
    if not request.parts:
        if request.peer_state:
            request.peer_state.interest -= 1
        matcher.transport.unfinished.value -= 1
        atomic_release(request.done, 1)  # its owner may free it from now on
        note_event(matcher)


@inline
def queue(state: PeerState, record: Record, request: Request, kind: int, number: int) -> None:
    record.request, record.kind, record.number, record.is_queued = request, kind, number, True
    lists.append(state.records, record)
    state.sent += kind < DEADLOCK_PROBE
    if request:
        request.parts += 1


@inline
def _has_array(request: Request) -> bool:
    return bool(request.buffer) and not request.flags & OBJECT


@inline
def header_bytes_of(request: Request) -> int:
    if _has_array(request):
        return header_bytes(request.buffer.ndim, request.buffer.element.text_bytes)
    return header_bytes(0, request.text_bytes)


@inline
def _describe(header: Header, request: Request, size: int) -> None:
    """Put a request into a header, without reading that, since its line may be on its way from the peer."""
    buffer, text, text_bytes = request.buffer, request.text, request.text_bytes
    header.signature, header.length = request.signature, buffer.size if buffer else 0
    header.tag, header.flags, header.balance = request.tag, request.flags, request.balance
    if _has_array(request):
        header.element, header.ndim, header.device = buffer.element.index, buffer.ndim, buffer.device
        text, text_bytes = buffer.element.text, buffer.element.text_bytes
        for axis in range(buffer.ndim):
            shape_in(header)[axis] = buffer.shape[axis]
    header.text_bytes = text_bytes
    if text_bytes:
        copy_bytes(header.address + size - text_bytes, text, text_bytes)


@inline
def _has_payload(request: Request, kind: int) -> bool:
    return kind == DATA or (kind == ENVELOPE and request.flags & EAGER != 0)


@inline
def _head(header: Header, kind: int, number: int) -> None:
    header.kind, header.number, header.element = kind, number, NO_ELEMENT
    header.source_address = header.ndim = header.text_bytes = 0


@compiled
def write_in_place(state: PeerState, request: Request, kind: int, number: int) -> int:
    """Write a short record and its payload straight into a ring that has room. Give its bytes, or 0."""
    size = header_bytes_of(request)
    length = request.buffer.size if request.buffer and _has_payload(request, kind) else 0
    if length > rings.SHORT_STEP or rings.passable(state.outflow, size + length) < size + length:
        return 0
    header = Header(rings.next_byte(state.outflow))
    _head(header, kind, number)
    _describe(header, request, size)
    if length:
        read(request.buffer, 0, header.address + size, length)
    rings.pass_over(state.outflow, size + length)
    return size + length


@inline
def _begin(state: PeerState, record: Record) -> None:
    request, transfer = record.request, state.outflow
    size = header_bytes_of(request) if request else Header.BYTES
    header = fit(state.written, size)
    zero_bytes(header.address, Header.BYTES)  # so that its unused fields carry nothing of the heap
    _head(header, record.kind, record.number)
    if request:
        _describe(header, request, size)
    has_payload = _has_payload(request, record.kind)
    lead_with(transfer, header, size)
    transfer.buffer, transfer.offset = request.buffer if has_payload else NO_BUFFER, 0
    transfer.left, transfer.is_new, transfer.non_temporal = header.length if has_payload else 0, True, False
    transfer.is_busy, transfer.is_urgent = (
        has_payload and request.is_busy,
        has_payload and request.is_on_stack,
    )


@inline
def move(matcher: Matcher, transfer: Transfer) -> int:
    """Move a transfer on, and count the bytes. A large payload takes one step, so that others get a turn."""
    moved = 0
    while not is_finished(transfer) and not transfer.has_ended:
        count = transfers.step(matcher.transport, transfer)
        moved += count
        if not count or transfer.left > rings.RING_STEP:
            break
    return moved


@compiled
def flush(matcher: Matcher, state: PeerState) -> int:
    """Write what can be written without waiting, and give the count of bytes."""
    moved = 0
    while state.writing or state.records.first:
        if not state.writing:
            record = Record(state.records.first.address)
            lists.remove(state.records, record)
            record.is_queued, request = False, record.request
            may_be_short = bool(request) and state.outflow.link.kind.in_place
            count = write_in_place(state, request, record.kind, record.number) if may_be_short else 0
            if count:
                moved += count
                finish_part(matcher, request)
                continue
            state.writing = record
            _begin(state, record)
        moved += move(matcher, state.outflow)
        kind, request = state.written.header.kind, state.writing.request
        # A peer that has gone needs no reply, and what it sent before can still be received.
        if not is_finished(state.outflow) and (
            kind == ENVELOPE or kind == DATA or not state.outflow.has_ended
        ):
            break
        state.writing = Record(0)
        if request:
            finish_part(matcher, request)
    state.moved += moved
    return moved
