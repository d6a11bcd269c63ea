"""Pairing sends with receives. Nothing here waits, and what it has to say it only queues.

The receiver pairs them, and answers a send that awaits it. Each end compares the two signatures, so both
reach the same verdict. A sender keeps back what its peer would have no room for, so a link can always be
read to its end, and no answer is ever stuck behind messages that nobody wants yet.
"""

from ..buffers.copies import write
from ..jit import lists
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import call_at, copy_bytes
from ..jit.lists import Line
from ..system.linux import free
from .peers import box_for
from .sender import finish_part, header_bytes_of, queue
from .state import (
    ANSWER,
    ANY_SOURCE,
    ANY_TAG,
    AWAITS,
    CARRIED,
    CREDIT,
    DATA,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    FACING,
    MATCHED,
    MISMATCHED,
    OBJECT,
    PROMISE,
    RECEIVES,
    STUCK,
    TWO_WAY,
    UNDECIDED,
    Box,
    Early,
    Header,
    Office,
    Request,
    header_bytes,
    header_of,
)

_OVERHEAD = 64  # of an early message: its `Early`, and what malloc adds
NO_REQUEST = Request(0)


@inline
def tags_match(wanted: int, tag: int) -> bool:
    return wanted == tag or (wanted == ANY_TAG and tag >= 0)


@callback
def _note_mismatch(office: Office, request: Request, header: Header) -> None:
    office.transport.owner.value.post.note_mismatch(request, header)


@inline
def _tick(office: Office) -> int:
    office.clock += 1
    return office.clock


@inline
def _judge(office: Office, request: Request, header: Header, agrees: bool) -> None:
    if not agrees:
        _note_mismatch(office, request, header)
    request.verdict, request.stamp = MATCHED if agrees else MISMATCHED, _tick(office)
    is_two_way = request.traits & header.traits & TWO_WAY != 0
    request.is_twin = is_two_way and (request.balance + header.balance) & 0xFFFF == 0
    office.events.value += 1


@inline
def _make_room(request: Request, header: Header) -> None:
    request.is_carried = request.traits & header.traits & CARRIED != 0
    if request.make_room:
        call_at(request.make_room, request, header)


@inline
def numbered(line: Line, number: int) -> Request:
    request = Request(line.first.address)
    while request and request.number != number:
        request = Request(request.next.address)
    return request


# The sender's side


@compiled
def hear_answer(office: Office, box: Box, header: Header) -> None:
    """Or a promise."""
    request = numbered(box.unanswered, header.number)
    agrees = bool(request) and request.signature == header.signature
    if header.kind == PROMISE and header.number == box.numbered:
        copy_bytes(box.promise.address, header.address, Header.BYTES)
    elif header.kind == ANSWER or (agrees and tags_match(header.tag, request.tag)):
        lists.remove(box.unanswered, request)
        _make_room(request, header)
        _judge(office, request, header, agrees)
        if agrees and not request.traits & EAGER and not request.is_carried:
            queue(box, request.closing, request, DATA, request.number)
        finish_part(office, request)


@inline
def charge(box: Box, request: Request) -> None:
    """Give a send its number, and count what it may cost the peer."""
    request.number, box.numbered = box.numbered, box.numbered + 1
    payload = request.buffer.size if request.traits & EAGER and request.buffer else 0
    box.spent += _OVERHEAD + header_bytes_of(request) + payload


@inline
def admit(office: Office, box: Box) -> None:
    """Let sends go, as far as the peer has room for them."""
    while box.backlog.first and box.spent - box.credited < office.allowance:
        request = Request(box.backlog.first.address)
        lists.remove(box.backlog, request)
        charge(box, request)
        queue(box, request.opening, request, ENVELOPE, request.number)
        if request.traits & AWAITS:
            lists.append(box.unanswered, request)
            if box.promise.kind == PROMISE and box.promise.number == request.number:
                hear_answer(office, box, box.promise)
        else:
            request.verdict = MATCHED
            finish_part(office, request)


@inline
def _bind(request: Request, box: Box) -> None:
    request.box = box
    box.interest += 1


@inline
def post_send(office: Office, request: Request) -> None:
    _bind(request, box_for(office, request.peer))
    is_small = not request.buffer or request.buffer.size <= EAGER_BYTES
    request.traits |= EAGER if is_small and not request.traits & CARRIED else AWAITS
    request.parts = 1
    request.is_busy = office.transport.unfinished > 1 and not request.traits & OBJECT
    lists.append(request.box.backlog, request)
    admit(office, request.box)


# The receiver's side


@inline
def bytes_with(header: Header) -> int:
    """Of an envelope, with the payload if that comes along."""
    return header_bytes(header.ndim, header.text_bytes) + (header.length if header.traits & EAGER else 0)


@inline
def _give_credit(office: Office, box: Box, header: Header) -> None:
    box.taken += _OVERHEAD + bytes_with(header)
    if box.credit.is_queued:
        box.credit.number = box.told = box.taken
    elif 4 * (box.taken - box.told) >= office.allowance:
        box.told = box.taken
        queue(box, box.credit, NO_REQUEST, CREDIT, box.taken)


@compiled
def accept(office: Office, box: Box, request: Request, header: Header) -> None:
    """The receive takes that envelope. It is for the caller to finish an eager one."""
    if not request.box:
        _bind(request, box)
    _make_room(request, header)
    agrees, request.number = request.signature == header.signature, header.number
    _judge(office, request, header, agrees)
    box.served = request.stamp
    _give_credit(office, box, header)
    if header.traits & AWAITS and not (agrees and request.promised == header.number + 1):
        queue(box, request.closing, request, ANSWER, header.number)
    if agrees and not header.traits & EAGER and not request.is_carried:
        lists.append(box.expecting, request)
    elif not header.traits & EAGER:
        finish_part(office, request)


@inline
def is_gated(request: Request) -> bool:
    return request.verdict == MATCHED and bool(request.gate) and request.gate.verdict == UNDECIDED


@inline
def may_write(request: Request) -> bool:
    return request.verdict == MATCHED and (not request.gate or request.gate.verdict == MATCHED)


@compiled
def take_early(office: Office, box: Box, request: Request, early: Early) -> None:
    """The `early` message is in the box's line until this is through, so that nothing can leak."""
    header = header_of(early)
    accept(office, box, request, header)
    lists.remove(box.early, early)
    if header.traits & EAGER:
        if may_write(request):
            write(request.buffer, 0, early.payload, header.length)
        elif is_gated(request):
            office.held, request.held, early = early.address, early.payload, Early(0)
        finish_part(office, request)
    free(early.address)


@inline
def _first_for(line: Line, tag: int) -> Request:
    request = Request(line.first.address)
    while request and not tags_match(request.tag, tag):
        request = Request(request.next.address)
    return request


@inline
def receive_for(office: Office, box: Box, tag: int) -> Request:
    """Take the first of those posted that matches off its line. Null if there is none."""
    named, wild = _first_for(box.posted, tag), _first_for(office.wildcards, tag)
    if wild and (not named or wild.stamp < named.stamp):
        lists.remove(office.wildcards, wild)
        return wild
    if named:
        lists.remove(box.posted, named)
    return named


@inline
def early_in(box: Box, tag: int) -> Early:
    early = Early(box.early.first.address)
    while early and not tags_match(tag, header_of(early).tag):
        early = Early(early.next.address)
    return early


@compiled
def _next_in_turn(office: Office, tag: int) -> Box:
    """Of those that have such a message, the one that has gone unserved the longest."""
    found = Box(0)
    for i in range(office.box_count):
        box = office.boxes[i]
        if (not found or box.served < found.served) and early_in(box, tag):
            found = box
    return found


@inline
def box_with_early(office: Office, peer: int, tag: int) -> Box:
    """Null if no such message has come."""
    box = _next_in_turn(office, tag) if peer == ANY_SOURCE else box_for(office, peer)
    return box if box and early_in(box, tag) else Box(0)


@compiled
def list_early(office: Office, box: Box, early: Early) -> None:
    """Once all of it has come. A receive may have been posted meanwhile."""
    lists.append(box.early, early)
    request = receive_for(office, box, header_of(early).tag)
    if request:
        take_early(office, box, request, early)
    office.events.value += 1  # for a probe


@inline
def post_receive(office: Office, request: Request, is_blocking: bool) -> None:
    """A blocking one promises, where it can, so that the send need not wait for an answer."""
    request.parts, request.stamp = 1, _tick(office)
    box = box_with_early(office, request.peer, request.tag)
    if box:
        take_early(office, box, request, early_in(box, request.tag))
    elif request.peer == ANY_SOURCE:
        lists.append(office.wildcards, request)
    else:
        box = box_for(office, request.peer)
        is_next = not box.posted.first and not office.wildcards.first
        is_awaited = bool(request.buffer) and (box.peer_awaits or request.buffer.size > EAGER_BYTES)
        if is_blocking and is_next and is_awaited:
            request.promised = box.arrived + 1
            queue(box, request.opening, request, PROMISE, box.arrived)
        _bind(request, box)
        lists.append(box.posted, request)


# Two blocking sends, or two blocking receives, that face each other


@compiled
def complain(request: Request) -> None:
    """For a blocking half that has waited a while, and is its call's only one with that peer."""
    box, traffic = request.box, request.box.sent + request.box.heard
    if not box.records.first and not box.backlog.first and request.stuck_at != traffic + 1:
        box.stuck, request.stuck_at = request, traffic + 1
        queue(box, request.complaint, request, STUCK, traffic)


@compiled
def hear_complaint(office: Office, box: Box, header: Header) -> None:
    """If no record is under way, only this rank can end the peer's wait, and the reverse. So both give up.

    The peer hears the same from this rank, before any other record.
    """
    request = box.stuck
    if not request or request.verdict != UNDECIDED or header.number != box.sent + box.heard:
        return
    if request.traits & RECEIVES != header.traits & RECEIVES:
        return
    if request.complaint.is_queued:  # and the only record that is
        request.complaint.kind, request.complaint.number = FACING, header.number
    elif header.kind == STUCK:
        queue(box, request.complaint, request, FACING, header.number)
    if request.traits & RECEIVES:
        lists.remove(box.posted, request)
        box.promise.kind = 0
    else:
        lists.remove(box.unanswered, request)
        theirs = Early(box.early.last.address)
        _give_credit(office, box, header_of(theirs))
        lists.remove(box.early, theirs)
        free(theirs.address)
    box.sent, box.heard = box.sent + 1, box.heard + 1  # so that no older complaint holds
    _judge(office, request, header, False)
    finish_part(office, request)
