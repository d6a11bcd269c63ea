"""Reading records from a peer, and taking each payload to where it belongs."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import consume, wants_non_temporal
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes
from ..system.linux import SECOND, now
from ..transport.link import Preamble
from ..transport.shm import rings
from . import matching
from .matching import NO_REQUEST
from .peers import allocate, expect_header, fit
from .sender import finish_part, is_whole, move
from .state import (
    AWAITS,
    CLEAR_TO_SEND,
    CREDIT,
    DATA,
    DEADLOCK_PROBE,
    EAGER,
    ENVELOPE,
    READY_TO_RECEIVE,
    UNDECIDED,
    Header,
    Matcher,
    PeerState,
    Request,
    Unexpected,
    header_bytes,
)

HEADER, REST_OF_HEADER, AWAITING_SEND, PAYLOAD = range(4)

_HELD_AT_ONCE = 4 << 10  # copying that twice costs less than a look at the clock and another pass
_HELD_SOON = 4 << 20


@inline
def _read_into(peer_state: PeerState, buffer: Buffer, offset: int, length: int, frame: Preamble) -> None:
    transfer = peer_state.inflow
    transfer.buffer, transfer.offset, transfer.left, transfer.frame = buffer, offset, length, frame
    transfer.non_temporal = wants_non_temporal(buffer)


@inline
def _hear_envelope(matcher: Matcher, peer_state: PeerState, header: Header) -> None:
    request, peer_state.peer_awaits = (
        matching.receive_for(matcher, peer_state, header.tag),
        header.flags & AWAITS != 0,
    )
    if request:
        peer_state.arrived += 1
        peer_state.receiver = request if header.flags & EAGER else NO_REQUEST
        matching.accept(matcher, peer_state, request, header)
        return
    size = header_bytes(header.ndim, header.text_bytes)
    unexpected = peer_state.coming = Unexpected(allocate(Unexpected.BYTES + matching.bytes_with(header)))
    unexpected.payload = unexpected.address + Unexpected.BYTES + size
    copy_bytes(unexpected.address + Unexpected.BYTES, header.address, size)
    _read_into(peer_state, NO_BUFFER, unexpected.payload, matching.bytes_with(header) - size, header)


@inline
def _hear(matcher: Matcher, peer_state: PeerState, header: Header) -> None:
    if header.kind == ENVELOPE:
        _hear_envelope(matcher, peer_state, header)
    elif header.kind == DATA:
        peer_state.receiver = matching.numbered(peer_state.expecting, header.number)
        lists.remove(peer_state.expecting, peer_state.receiver)
    elif header.kind == CREDIT:
        peer_state.credited = header.number
        matching.admit(matcher, peer_state)
    elif header.kind >= DEADLOCK_PROBE:
        matching.on_deadlock_probe(matcher, peer_state, header)
    else:
        matching.on_clear_to_send(matcher, peer_state, header)


@inline
def _should_await_paired_send(peer_state: PeerState, length: int) -> bool:
    """As long as a few copies take. After that the sender must go on, since the gate may depend on it."""
    if (
        length <= _HELD_AT_ONCE or peer_state.receiver.paired_send.peer == peer_state.peer
    ):  # then the verdict is behind it
        return False
    peer_state.deadline = (
        peer_state.deadline if peer_state.deadline else now() + max(length, SECOND * (length > _HELD_SOON))
    )
    return now() < peer_state.deadline


@inline
def _place_payload(matcher: Matcher, peer_state: PeerState, header: Header) -> bool:
    """False if it is to stay in the link for now."""
    request = peer_state.receiver
    if matching.awaits_paired_send(request) and header.length:
        if _should_await_paired_send(peer_state, header.length):
            return False
        request.held = matcher.held = allocate(header.length)
    target = request.buffer if matching.may_write(request) else NO_BUFFER
    _read_into(peer_state, target, request.held, header.length, header)
    peer_state.deadline = 0
    return True


@inline
def _end_record(matcher: Matcher, peer_state: PeerState) -> None:
    request, unexpected = peer_state.receiver, peer_state.coming
    peer_state.heard += peer_state.read.header.kind < DEADLOCK_PROBE
    peer_state.receiver, peer_state.coming, peer_state.stage = NO_REQUEST, Unexpected(0), HEADER
    expect_header(peer_state)
    if request:
        finish_part(matcher, request)
    elif unexpected:
        peer_state.arrived += 1
        matching.list_unexpected(matcher, peer_state, unexpected)


@compiled
def _read_in_stages(matcher: Matcher, peer_state: PeerState) -> int:
    moved = 0
    while True:
        moved += move(matcher, peer_state.inflow)
        header = peer_state.read.header
        if not is_whole(peer_state.inflow):
            return moved
        size = header_bytes(header.ndim, header.text_bytes)
        if peer_state.stage == HEADER and size > Header.BYTES:
            peer_state.stage, rest = REST_OF_HEADER, fit(peer_state.read, size).address + Header.BYTES
            _read_into(peer_state, NO_BUFFER, rest, size - Header.BYTES, Preamble(0))
        elif peer_state.stage <= REST_OF_HEADER:
            _hear(matcher, peer_state, header)
            peer_state.stage = AWAITING_SEND if peer_state.receiver else PAYLOAD
        elif peer_state.stage == PAYLOAD:
            _end_record(matcher, peer_state)
            return moved
        elif _place_payload(matcher, peer_state, header):
            peer_state.stage = PAYLOAD
        else:
            return moved


@inline
def _is_ready_for(matcher: Matcher, request: Request, header: Header) -> bool:
    """Whether the first of a box's posted receives takes that envelope, and need not wait for its gate."""
    if not request or matcher.wildcards.first or not matching.tags_match(request.tag, header.tag):
        return False
    return not request.paired_send or request.paired_send.match != UNDECIDED


@inline
def _read_in_place(matcher: Matcher, peer_state: PeerState, header: Header) -> int:
    """The common records, where they lie in a ring. It gives the count of bytes, or 0 for any other."""
    is_envelope, request = header.kind == ENVELOPE, Request(peer_state.posted.first.address)
    size = header_bytes(header.ndim, header.text_bytes)
    whole = matching.bytes_with(header) if is_envelope else size
    if (
        header.source_address
        or whole > rings.RING_STEP
        or rings.passable(matcher.transport, peer_state.inflow, whole) < whole
    ):
        return 0
    if header.kind == READY_TO_RECEIVE or header.kind == CLEAR_TO_SEND:
        matching.on_clear_to_send(matcher, peer_state, header)
        request = NO_REQUEST
    elif is_envelope and header.flags & EAGER and _is_ready_for(matcher, request, header):
        lists.remove(peer_state.posted, request)
        peer_state.arrived, peer_state.peer_awaits = peer_state.arrived + 1, header.flags & AWAITS != 0
        matching.accept(matcher, peer_state, request, header)
        if matching.may_write(request):
            consume(request.buffer, 0, header.address + size, header.length, False)
    else:
        return 0
    rings.pass_over(matcher.transport, peer_state.inflow, whole)  # only now may the peer overwrite it
    peer_state.heard += 1
    if request:
        finish_part(matcher, request)
    return whole


@inline
def read_record(matcher: Matcher, peer_state: PeerState) -> int:
    """Go on with the next one as far as that needs no waiting, and give the count of bytes."""
    if (
        peer_state.stage == HEADER
        and peer_state.inflow.frame_left == Header.BYTES
        and peer_state.inflow.queue.ring
    ):
        ready = rings.passable(matcher.transport, peer_state.inflow, Header.BYTES)
        if not ready:
            return 0
        header = Header(rings.next_byte(matcher.transport, peer_state.inflow))
        count = _read_in_place(matcher, peer_state, header) if ready == Header.BYTES else 0
        if count:
            return count
    return _read_in_stages(matcher, peer_state)
