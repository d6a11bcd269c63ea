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
    EAGER,
    ENVELOPE,
    NO_ELEMENT,
    OBJECT,
    STUCK,
    Box,
    Header,
    Office,
    Record,
    Request,
    header_bytes,
    shape_in,
)


@inline
def finish_part(office: Office, request: Request) -> None:
    request.parts -= 1
    if not request.parts:
        request.box.interest -= 1
        office.events.value += 1
        office.transport.unfinished -= 1
        atomic_release(request.done, 1)  # last, since its owner may free it from now on


@inline
def queue(box: Box, record: Record, request: Request, kind: int, number: int) -> None:
    record.request, record.kind, record.number, record.is_queued = request, kind, number, True
    lists.append(box.records, record)
    box.sent += kind < STUCK
    if request:
        request.parts += 1


@inline
def has_array(request: Request) -> bool:
    return bool(request.buffer) and not request.traits & OBJECT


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
    header.tag, header.traits, header.balance = request.tag, request.traits, request.balance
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
    return kind == DATA or (kind == ENVELOPE and request.traits & EAGER != 0)


@inline
def _head(header: Header, kind: int, number: int) -> None:
    header.kind, header.number, header.element = kind, number, NO_ELEMENT
    header.loan = header.ndim = header.text_bytes = 0


@compiled
def write_in_place(office: Office, box: Box, request: Request, kind: int, number: int) -> int:
    """A request's record and any payload, straight into a ring, if they are short and it has room.

    No other record is waiting. It gives the count of bytes, or 0.
    """
    transport, size = office.transport, header_bytes_of(request)
    length = request.buffer.size if request.buffer and _carries(request, kind) else 0
    if length > rings.SHORT_STEP or rings.passable(transport, box.outflow, size + length) < size + length:
        return 0
    header = Header(rings.next_byte(transport, box.outflow))
    _head(header, kind, number)
    _describe(header, request, size)
    if length:
        read(request.buffer, 0, header.address + size, length)
    rings.pass_over(transport, box.outflow, size + length)
    return size + length


@inline
def _begin(office: Office, box: Box, record: Record) -> None:
    request, transfer, transport = record.request, box.outflow, office.transport
    size = header_bytes_of(request) if request else Header.BYTES
    header = fit(box.written, size)
    _head(header, record.kind, record.number)
    if request:
        _describe(header, request, size)
    carries = _carries(request, record.kind)
    transfer.frame, transfer.frame_end, transfer.frame_left = header, header.address + size, size
    transfer.buffer, transfer.offset = request.buffer if carries else NO_BUFFER, 0
    transfer.left = header.length if carries else 0
    transfer.step, transfer.streams = rings.step_for(transfer.left, carries and request.is_busy), False
    if protocols.has_choice(transfer, transfer.left):
        start = address_in(request.buffer, 0)
        header.loan = protocols.choose(
            transport, transfer, start, header.length, request.is_busy, not request.is_fleeting
        )


@inline
def is_whole(transfer: Transfer) -> bool:
    return not transfer.left and not transfer.frame_left


@inline
def move(office: Office, transfer: Transfer) -> int:
    """Give the count of bytes. A large payload takes one step, so that other links get their turn."""
    moved = 0
    while not is_whole(transfer) and not transfer.has_ended:
        count = step(office.transport, transfer)
        moved += count
        if not count or transfer.left > rings.RING_STEP:
            break
    return moved


@compiled
def flush(office: Office, box: Box) -> int:
    """Write what can be written without waiting, and give the count of bytes."""
    moved = 0
    while box.writing or box.records.first:
        if not box.writing:
            record = Record(box.records.first.address)
            lists.remove(box.records, record)
            record.is_queued, request = False, record.request
            may_be_short = bool(request) and bool(box.outflow.queue.ring)
            count = write_in_place(office, box, request, record.kind, record.number) if may_be_short else 0
            if count:
                moved += count
                finish_part(office, request)
                continue
            box.writing = record
            _begin(office, box, record)
        moved += move(office, box.outflow)
        kind, request = box.written.header.kind, box.writing.request
        # A peer that has gone needs no answer, and what it sent before can still be received.
        if not is_whole(box.outflow) and (kind == ENVELOPE or kind == DATA or not box.outflow.has_ended):
            break
        box.writing = Record(0)
        if request:
            finish_part(office, request)
    office.transport.progress += moved
    return moved
