"""Reads records from a peer, and takes each payload to where it belongs. It needs the matcher's lock."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import wants_non_temporal
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes
from ..system.linux import SECOND, now
from ..transport.link import Preamble, is_finished, lead_with
from ..transport.shm import rings
from . import matching
from .protocol import (
    AWAITS,
    CLEAR_TO_SEND,
    CREDIT,
    DATA,
    DEADLOCK_PROBE,
    EAGER,
    ENVELOPE,
    READY_TO_RECEIVE,
    Header,
    header_bytes,
    record_bytes,
    tags_match,
)
from .sender import finish_part, move
from .state import (
    NO_REQUEST,
    UNDECIDED,
    Matcher,
    PeerState,
    Request,
    Unexpected,
    allocate,
    fit,
)

HEADER, REST_OF_HEADER, AWAITING_SEND, PAYLOAD = range(4)  # the stages of a record

_HELD_AT_ONCE = 4 << 10  # copying that twice costs less than a look at the clock and another pass
_HELD_SOON = 4 << 20


@inline
def _read_into(state: PeerState, buffer: Buffer, offset: int, length: int, preamble: Preamble) -> None:
    transfer = state.inflow
    transfer.buffer, transfer.offset, transfer.left, transfer.preamble = buffer, offset, length, preamble
    transfer.non_temporal = wants_non_temporal(buffer)


@inline
def _on_envelope(matcher: Matcher, state: PeerState, header: Header) -> None:
    request, state.peer_awaits = matching.receive_for(matcher, state, header.tag), header.flags & AWAITS != 0
    if request:
        state.arrived += 1
        state.receiver = request if header.flags & EAGER else NO_REQUEST
        matching.accept(matcher, state, request, header)
        return
    size = header_bytes(header.ndim, header.text_bytes)
    unexpected = state.coming = Unexpected(allocate(Unexpected.BYTES + record_bytes(header)))
    unexpected.payload = unexpected.address + Unexpected.BYTES + size
    copy_bytes(unexpected.address + Unexpected.BYTES, header.address, size)
    _read_into(state, NO_BUFFER, unexpected.payload, record_bytes(header) - size, header)


@inline
def _on_header(matcher: Matcher, state: PeerState, header: Header) -> None:
    if header.kind == ENVELOPE:
        _on_envelope(matcher, state, header)
    elif header.kind == DATA:
        state.receiver = matching.numbered(state.expecting, header.number)
        lists.remove(state.expecting, state.receiver)
    elif header.kind == CREDIT:
        state.credited = header.number
    elif header.kind >= DEADLOCK_PROBE:
        matching.on_deadlock_probe(matcher, state, header)
    else:
        matching.on_clear_to_send(matcher, state, header)


@inline
def _should_await_paired_send(state: PeerState, length: int) -> bool:
    """Tell whether to leave a payload in the link. After a while its sender must be let go on."""
    if length <= _HELD_AT_ONCE or state.receiver.paired_send.peer == state.peer:  # the match is behind it
        return False
    state.deadline = state.deadline if state.deadline else now() + max(length, SECOND * (length > _HELD_SOON))
    return now() < state.deadline


@inline
def _place_payload(state: PeerState, header: Header) -> bool:
    """Decide where a payload goes, or give False if it is to stay in the link for now."""
    request = state.receiver
    if matching.awaits_paired_send(request) and header.length:
        if _should_await_paired_send(state, header.length):
            return False
        request.held = request.held_block = allocate(header.length)
    _read_into(
        state,
        request.buffer if matching.may_write(request) else NO_BUFFER,
        request.held,
        header.length,
        header,
    )
    state.deadline = 0
    return True


@inline
def _end_record(matcher: Matcher, state: PeerState) -> None:
    request, unexpected = state.receiver, state.coming
    state.heard += state.read.header.kind < DEADLOCK_PROBE
    state.receiver, state.coming, state.stage = NO_REQUEST, Unexpected(0), HEADER
    lead_with(state.inflow, state.read.header, Header.BYTES)
    if request:
        finish_part(matcher, request)
    elif unexpected:
        state.arrived += 1
        matching.list_unexpected(matcher, state, unexpected)


@compiled
def _read_in_stages(matcher: Matcher, state: PeerState) -> int:
    moved = 0
    while True:
        moved += move(matcher, state.inflow)
        header = state.read.header
        if not is_finished(state.inflow):
            return moved
        size = header_bytes(header.ndim, header.text_bytes)
        if state.stage == HEADER and size > Header.BYTES:
            state.stage, rest = REST_OF_HEADER, fit(state.read, size).address + Header.BYTES
            _read_into(state, NO_BUFFER, rest, size - Header.BYTES, Preamble(0))
        elif state.stage <= REST_OF_HEADER:
            _on_header(matcher, state, header)
            state.stage = AWAITING_SEND if state.receiver else PAYLOAD
        elif state.stage == PAYLOAD:
            _end_record(matcher, state)
            return moved
        elif _place_payload(state, header):
            state.stage = PAYLOAD
        else:
            return moved


@inline
def _is_ready_for(request: Request, header: Header) -> bool:
    """Tell whether a receive takes that envelope, and need not wait for a paired send."""
    if not request or not tags_match(request.tag, header.tag):
        return False
    return not request.paired_send or request.paired_send.match != UNDECIDED


@inline
def _read_in_place(matcher: Matcher, state: PeerState, header: Header) -> int:
    """Handle a common record where it lies in a ring. Give the count of its bytes, or 0 for any other."""
    is_envelope, posted = header.kind == ENVELOPE, state.posted if state.posted.first else matcher.wildcards
    request = NO_REQUEST if state.posted.first and matcher.wildcards.first else Request(posted.first.address)
    size = header_bytes(header.ndim, header.text_bytes)
    whole = record_bytes(header) if is_envelope else size
    if header.source_address or whole > rings.RING_STEP or rings.passable(state.inflow, whole) < whole:
        return 0
    if header.kind == READY_TO_RECEIVE or header.kind == CLEAR_TO_SEND:
        matching.on_clear_to_send(matcher, state, header)
        request = NO_REQUEST
    elif is_envelope and header.flags & EAGER and _is_ready_for(request, header):
        lists.remove(posted, request)
        state.arrived, state.peer_awaits = state.arrived + 1, header.flags & AWAITS != 0
        matching.accept(matcher, state, request, header)
        if matching.may_write(request):
            rings.take_short(state.inflow, request.buffer, header.address + size, header.length)
    else:
        return 0
    rings.pass_over(state.inflow, whole)  # only now may the peer overwrite it
    state.heard += 1
    if request:
        finish_part(matcher, request)
    return whole


@inline
def read_record(matcher: Matcher, state: PeerState) -> int:
    """Go on with the next record as far as that needs no waiting, and give the count of bytes."""
    if (
        state.stage == HEADER
        and state.inflow.preamble_left == Header.BYTES
        and state.inflow.link.kind.in_place
    ):
        ready = rings.passable(state.inflow, Header.BYTES)
        if not ready:
            return 0
        header = Header(rings.next_byte(state.inflow))
        count = _read_in_place(matcher, state, header) if ready == Header.BYTES else 0
        if count:
            return count
    return _read_in_stages(matcher, state)
