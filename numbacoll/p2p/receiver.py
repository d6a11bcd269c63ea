"""Reading records from a peer, and taking each payload to where it belongs."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import consume, should_stream
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes
from ..system.linux import SECOND, now
from ..transport.link import Frame
from ..transport.shm import rings
from . import matching
from .matching import NO_REQUEST
from .peers import allocate, expect_header, fit
from .sender import finish_part, is_whole, move
from .state import (
    ANSWER,
    AWAITS,
    CREDIT,
    DATA,
    EAGER,
    ENVELOPE,
    PROMISE,
    STUCK,
    UNDECIDED,
    Box,
    Early,
    Header,
    Office,
    Request,
    header_bytes,
)

HEADER, REST_OF_HEADER, AT_THE_GATE, PAYLOAD = range(4)

_HELD_AT_ONCE = 4 << 10  # copying that twice costs less than a look at the clock and another pass
_HELD_SOON = 4 << 20


@inline
def _read_into(box: Box, buffer: Buffer, offset: int, length: int, frame: Frame) -> None:
    transfer = box.inflow
    transfer.buffer, transfer.offset, transfer.left, transfer.frame = buffer, offset, length, frame
    transfer.streams = should_stream(buffer)


@inline
def _hear_envelope(office: Office, box: Box, header: Header) -> None:
    request, box.peer_awaits = matching.receive_for(office, box, header.tag), header.traits & AWAITS != 0
    if request:
        box.arrived += 1
        box.receiver = request if header.traits & EAGER else NO_REQUEST
        matching.accept(office, box, request, header)
        return
    size = header_bytes(header.ndim, header.text_bytes)
    early = box.coming = Early(allocate(Early.BYTES + matching.bytes_with(header)))
    early.payload = early.address + Early.BYTES + size
    copy_bytes(early.address + Early.BYTES, header.address, size)
    _read_into(box, NO_BUFFER, early.payload, matching.bytes_with(header) - size, header)


@inline
def _hear(office: Office, box: Box, header: Header) -> None:
    if header.kind == ENVELOPE:
        _hear_envelope(office, box, header)
    elif header.kind == DATA:
        box.receiver = matching.numbered(box.expecting, header.number)
        lists.remove(box.expecting, box.receiver)
    elif header.kind == CREDIT:
        box.credited = header.number
        matching.admit(office, box)
    elif header.kind >= STUCK:
        matching.hear_complaint(office, box, header)
    else:
        matching.hear_answer(office, box, header)


@inline
def _should_wait_at_the_gate(box: Box, length: int) -> bool:
    """As long as a few copies take. After that the sender must go on, since the gate may depend on it."""
    if length <= _HELD_AT_ONCE or box.receiver.gate.peer == box.peer:  # then the verdict is behind it
        return False
    box.deadline = box.deadline if box.deadline else now() + max(length, SECOND * (length > _HELD_SOON))
    return now() < box.deadline


@inline
def _place_payload(office: Office, box: Box, header: Header) -> bool:
    """False if it is to stay in the link for now."""
    request = box.receiver
    if matching.is_gated(request) and header.length:
        if _should_wait_at_the_gate(box, header.length):
            return False
        request.held = office.held = allocate(header.length)
    target = request.buffer if matching.may_write(request) else NO_BUFFER
    _read_into(box, target, request.held, header.length, header)
    box.deadline = 0
    return True


@inline
def _end_record(office: Office, box: Box) -> None:
    request, early = box.receiver, box.coming
    box.heard += box.read.header.kind < STUCK
    box.receiver, box.coming, box.stage = NO_REQUEST, Early(0), HEADER
    expect_header(box)
    if request:
        finish_part(office, request)
    elif early:
        box.arrived += 1
        matching.list_early(office, box, early)


@compiled
def _read_in_stages(office: Office, box: Box) -> int:
    moved = 0
    while True:
        moved += move(office, box.inflow)
        header = box.read.header
        if not is_whole(box.inflow):
            return moved
        size = header_bytes(header.ndim, header.text_bytes)
        if box.stage == HEADER and size > Header.BYTES:
            box.stage, rest = REST_OF_HEADER, fit(box.read, size).address + Header.BYTES
            _read_into(box, NO_BUFFER, rest, size - Header.BYTES, Frame(0))
        elif box.stage <= REST_OF_HEADER:
            _hear(office, box, header)
            box.stage = AT_THE_GATE if box.receiver else PAYLOAD
        elif box.stage == PAYLOAD:
            _end_record(office, box)
            return moved
        elif _place_payload(office, box, header):
            box.stage = PAYLOAD
        else:
            return moved


@inline
def _is_ready_for(office: Office, request: Request, header: Header) -> bool:
    """Whether the first of a box's posted receives takes that envelope, and need not wait for its gate."""
    if not request or office.wildcards.first or not matching.tags_match(request.tag, header.tag):
        return False
    return not request.gate or request.gate.verdict != UNDECIDED


@inline
def _read_in_place(office: Office, box: Box, header: Header) -> int:
    """The common records, where they lie in a ring. It gives the count of bytes, or 0 for any other."""
    is_envelope, request = header.kind == ENVELOPE, Request(box.posted.first.address)
    size = header_bytes(header.ndim, header.text_bytes)
    whole = matching.bytes_with(header) if is_envelope else size
    if header.loan or whole > rings.RING_STEP or rings.passable(office.transport, box.inflow, whole) < whole:
        return 0
    if header.kind == PROMISE or header.kind == ANSWER:
        matching.hear_answer(office, box, header)
        request = NO_REQUEST
    elif is_envelope and header.traits & EAGER and _is_ready_for(office, request, header):
        lists.remove(box.posted, request)
        box.arrived, box.peer_awaits = box.arrived + 1, header.traits & AWAITS != 0
        matching.accept(office, box, request, header)
        if matching.may_write(request):
            consume(request.buffer, 0, header.address + size, header.length, False)
    else:
        return 0
    rings.pass_over(office.transport, box.inflow, whole)  # only now may the peer overwrite it
    box.heard += 1
    if request:
        finish_part(office, request)
    return whole


@inline
def read_record(office: Office, box: Box) -> int:
    """Go on with the next one as far as that needs no waiting, and give the count of bytes."""
    if box.stage == HEADER and box.inflow.frame_left == Header.BYTES and box.inflow.queue.ring:
        ready = rings.passable(office.transport, box.inflow, Header.BYTES)
        if not ready:
            return 0
        header = Header(rings.next_byte(office.transport, box.inflow))
        count = _read_in_place(office, box, header) if ready == Header.BYTES else 0
        if count:
            return count
    return _read_in_stages(office, box)
