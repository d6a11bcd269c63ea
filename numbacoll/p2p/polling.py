"""Posting a request, and the round of all boxes that every wait makes while any is unfinished."""

from ..buffers.buffer import Buffer
from ..buffers.copies import address_in
from ..jit import lists
from ..jit.functions import compiled, inline
from ..jit.intrinsics import atomic_load, atomic_release, atomic_store
from ..system.linux import lock
from ..transport.callbacks import let_go_of_gil
from ..transport.shm import protocols, rings
from ..transport.state import Transport
from ..transport.transfers import note_wait
from . import matching
from .peers import meet_correspondents
from .receiver import AT_THE_GATE, HEADER, read_record
from .sender import flush, write_in_place
from .state import (
    ANY_SOURCE,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    RECEIVES,
    Box,
    Office,
    Request,
    header_bytes,
    office_of,
)


@compiled
def _match(office: Office, request: Request, is_blocking: bool) -> None:
    office.transport.unfinished += 1
    if request.traits & RECEIVES:
        matching.post_receive(office, request, is_blocking)
    else:
        matching.post_send(office, request)


@compiled
def _post_deferred(office: Office) -> None:
    lock(office.lock)
    request, office.deferred.first = Request(office.deferred.first.address), lists.Item(0)
    atomic_store(office.transport.deferred, 0)
    atomic_release(office.lock, 0)
    while request:
        after = Request(request.next.address)
        _match(office, request, False)
        request = after


@inline
def catch_up(office: Office) -> None:
    if atomic_load(office.transport.deferred):
        _post_deferred(office)


@compiled
def defer(office: Office, request: Request) -> None:
    """Post it while another thread runs the engine, which the caller should then wake."""
    lock(office.lock)
    lists.append(office.deferred, request)
    atomic_store(office.transport.deferred, 1)
    atomic_release(office.lock, 0)


@inline
def post(office: Office, request: Request, is_blocking: bool) -> None:
    """Its records are only queued, so that those of two halves can be flushed together."""
    catch_up(office)
    _match(office, request, is_blocking)


@inline
def goes_at_once(office: Office, peer: int, buffer: Buffer) -> bool:
    """Whether that send would finish as it is posted, so that nothing of it need last."""
    box = office.by_rank[peer]
    if not box or buffer.size > EAGER_BYTES or not box.outflow.queue.ring or office.deferred.first:
        return False
    if box.writing or box.records.first or box.backlog.first or box.spent - box.credited >= office.allowance:
        return False
    if office.transport.unfinished and protocols.would_lend(
        office.transport, box.outflow, address_in(buffer, 0), buffer.size
    ):
        return False
    size = header_bytes(buffer.ndim, buffer.element.text_bytes) + buffer.size
    return rings.passable(office.transport, box.outflow, size) == size


@inline
def send_in_place(office: Office, request: Request) -> None:
    """One that `goes_at_once`, and is too short to be published in steps. It joins no line."""
    box = office.by_rank[request.peer]
    request.traits |= EAGER
    matching.charge(box, request)
    box.sent += 1
    office.transport.progress += write_in_place(office, box, request, ENVELOPE, request.number)


@inline
def correspondents_of(transport: Transport) -> int:
    """It grows when a peer first has anything to do with this rank's messages."""
    return atomic_load(transport.seat.correspondents) + atomic_load(transport.message_sockets)


@inline
def _is_open_to_all(office: Office) -> bool:
    return bool(office.wildcards.first) or (bool(office.probe) and office.probe.peer == ANY_SOURCE)


@inline
def _is_wanted(office: Office, box: Box) -> bool:
    """Otherwise its messages stay in the link, which saves them a copy."""
    return (
        box.interest != 0 or _is_open_to_all(office) or (bool(office.probe) and office.probe.peer == box.peer)
    )


@compiled
def advance(transport: Transport, reads_all: bool) -> bool:
    """One round. It says whether anything moved, and notes what the unfinished requests wait for."""
    office, moved = office_of(transport), 0
    catch_up(office)
    if (reads_all or _is_open_to_all(office)) and correspondents_of(transport) != office.correspondents:
        meet_correspondents(office, correspondents_of(transport))
    place = office.next_box
    for _ in range(office.box_count):
        box, place = office.boxes[place], place + 1 if place + 1 < office.box_count else 0
        count = 1
        while count and (reads_all or _is_wanted(office, box)):
            count = read_record(office, box)
            if count:
                moved, office.next_box = moved + count, place
            count = count if box.stage == HEADER and not box.records.first else 0  # the peer may be idle
        if box.writing or box.records.first:
            moved += flush(office, box)
        if moved > EAGER_BYTES:
            let_go_of_gil(transport)
        if box.stage == AT_THE_GATE:
            transport.must_nap = True
        elif _is_wanted(office, box):
            note_wait(transport, box.inflow)
        if box.writing:
            note_wait(transport, box.outflow)
    if _is_open_to_all(office):  # to peers that have no box yet, too
        transport.awaits_ring |= transport.local_size > 1
        transport.must_nap |= office.box_count < transport.size - 1 and transport.host_count > 1
    transport.progress += moved
    return moved != 0
