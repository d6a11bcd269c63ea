"""What each end keeps of messages, and its memory, which needs no GIL.

The matcher's lock guards all of it.
"""

from typing import NoReturn

from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, atomic_load, atomic_store, fails, unwind, zero_bytes
from ..jit.lists import LinkedList, ListItem
from ..jit.structs import Array, Atomic, Inline, Struct
from ..system import gil, locks
from ..system.linux import free, realloc
from ..transport.link import MESSAGES, Transfer, lead_with
from ..transport.state import Transport
from ..transport.transfers import link_for
from .protocol import Header

UNDECIDED, MATCHED, MISMATCHED, CANCELLED = range(4)  # a request's `match`


class Record(ListItem):
    """A record that waits to be written. Its header is made only when its turn comes."""

    request: "Request"
    kind: int
    number: int
    is_queued: bool


class Request(ListItem):
    """A send or a receive. All but its first fields are zeros when it is posted."""

    peer: int
    tag: int
    flags: int
    buffer: Buffer
    signature: int  # two requests match if theirs are equal
    text: int
    text_bytes: int
    balance: int  # of a call via a back end: the sends to this peer before it, less the receives
    paired_send: "Request"  # of a sendrecv, whose match the target must wait for
    make_room: int  # the address of `make_room(request, header)`, if the other end decides the buffer
    owner: int  # for that function
    is_probe: bool  # it only stands for one, and is never posted

    peer_state: "PeerState"  # null while its source may be any
    stamp: int  # when it was posted, and then when it was matched
    number: int
    ready_for: int  # 1 more than the number in its READY_TO_RECEIVE
    probed_at: int  # 1 more than the number in its last DEADLOCK_PROBE
    is_busy: bool
    is_on_stack: bool  # it must finish as it is posted
    match: int
    matched_peer: int
    matched_tag: int
    matched_length: int
    via_backend: bool  # both requests are VIA_BACKEND
    is_symmetric: bool  # both of its call's requests meet one call of the peer's
    held: int  # where the payload waits for the paired send
    held_block: int  # the allocation that this is in
    parts: int  # still to finish: its payload or its match, and each of its records
    done: Inline[Atomic]
    opening: Inline[Record]
    closing: Inline[Record]
    deadlock_probe: Inline[Record]


Requests = Array[Request]
NO_REQUEST = Request(0)


class Unexpected(ListItem):
    """A message that no receive has taken yet. Its header follows, and then any payload."""

    payload: int


class HeaderRoom(Struct):
    """Memory that grows to fit a header."""

    header: Header
    size: int


class PeerState(Struct):
    """All that passes between this rank and one peer."""

    peer: int
    interest: int  # unfinished requests and probes
    moved: int  # bytes, either way
    sent: int  # records
    heard: int
    prober: Request  # the one that has sent a DEADLOCK_PROBE, while its call lasts
    balance: int

    # Sending
    uncleared: Inline[LinkedList]  # sends that wait for a CLEAR_TO_SEND
    numbered: int
    last_through: int  # the highest number of a send that has gone eagerly, or been cleared
    spent: int
    credited: int
    ready: Inline[Header]  # the last READY_TO_RECEIVE; its kind is 0 while there is none
    records: Inline[LinkedList]
    writing: Record
    written: Inline[HeaderRoom]
    outflow: Inline[Transfer]

    # Receiving
    posted: Inline[LinkedList]
    expecting: Inline[LinkedList]  # receives that wait for DATA
    unexpected: Inline[LinkedList]
    arrived: int  # envelopes that have been taken or listed
    peer_awaits: bool  # the last did, so a READY_TO_RECEIVE will be read
    served: int  # when a receive last took one
    taken: int
    told: int
    credit: Inline[Record]
    stage: int
    receiver: Request  # of the payload that is coming
    coming: Unexpected
    deadline: int  # until which that payload may wait in the link for a paired send
    read: Inline[HeaderRoom]
    inflow: Inline[Transfer]


class Registry(Struct):
    """The matchers of all communicators that came from one `init`."""

    lock: Inline[Atomic]
    matchers: Inline[LinkedList]
    has_messages: Inline[Atomic]
    rounds: int


class Matcher(ListItem):
    """A communicator's messages, which any thread may post and advance."""

    lock: Inline[Atomic]
    transport: Transport
    registry: Registry
    is_stopped: bool  # its requests may be gone, so nothing may touch them
    allowance: int  # what each peer's unexpected payloads may cost
    by_rank: Array[PeerState]
    peer_states: Array[PeerState]  # in the order of their opening
    peer_count: int
    next_peer: int  # the first to be read, so that peers take turns
    callers: int  # as last counted

    wildcards: Inline[LinkedList]
    wildcard_probes: int
    clock: int
    moved: int  # bytes, in the passes of waits
    events: Inline[Atomic]  # it grows after every match, and every request that finishes
    last_poster: int  # the last two threads that have posted
    other_poster: int


@inline
def matcher_of(transport: Transport) -> Matcher:
    return Matcher(transport.matcher)


@inline
def header_of(unexpected: Unexpected) -> Header:
    return Header(unexpected.address + Unexpected.BYTES)


@inline
def is_over(request: Request) -> bool:
    return not request or atomic_load(request.done) != 0


# The lock


@inline
def run_and_release(matcher: Matcher, function: int, first: int, second: int, third: int) -> None:
    """Call `function(matcher, ...)`, whose lock this thread has. An exception fails the communicator."""
    raised = not matcher.is_stopped and fails(function, matcher, first, second, third)
    if raised:
        matcher.is_stopped = True
        atomic_store(matcher.transport.status.failed, 1)
    locks.release(matcher.lock)
    if raised:
        unwind()


@inline
def locked(matcher: Matcher, function: int, first: int = 0, second: int = 0, third: int = 0) -> None:
    """Call `function(matcher, ...)` with the lock, unless the matcher has stopped."""
    locks.acquire(matcher.lock)
    run_and_release(matcher, function, first, second, third)


@inline
def stop(matcher: Matcher) -> None:
    """Keep all threads from the requests for good. An exception may be set."""
    matcher.is_stopped = True
    if atomic_load(matcher.lock) != gil.thread_number():
        locks.acquire(matcher.lock)  # any thread that is at work on them is then through
        locks.release(matcher.lock)


# Memory


@callback
def _no_memory(size: int) -> NoReturn:
    raise MemoryError(f"cannot allocate {size} bytes for a message")


@inline
def allocate(size: int, start: int = 0) -> int:
    """Give the address of memory for `free`. With a `start`, it resizes that block."""
    start = realloc(start, size)
    if not start:
        _no_memory(size)
    return start


@inline
def fit(room: HeaderRoom, size: int) -> Header:
    if size > room.size:
        room.header, room.size = Header(allocate(size, room.header.address)), size
    return room.header


@compiled
def _open(matcher: Matcher, peer: int) -> PeerState:
    address_of(clear)  # the close must work with no descriptor to spare
    outgoing, incoming = (
        link_for(matcher.transport, peer, MESSAGES, True),
        link_for(matcher.transport, peer, MESSAGES, False),
    )
    state = PeerState(allocate(PeerState.BYTES))
    zero_bytes(state.address, PeerState.BYTES)
    matcher.by_rank[peer] = matcher.peer_states[matcher.peer_count] = state
    matcher.peer_count += 1
    state.peer, state.outflow.link, state.inflow.link = peer, outgoing, incoming
    lead_with(state.inflow, fit(state.read, Header.BYTES), Header.BYTES)
    atomic_store(matcher.registry.has_messages, 1)
    return state


@inline
def peer_state_of(matcher: Matcher, peer: int) -> PeerState:
    return matcher.by_rank[peer] if matcher.by_rank[peer] else _open(matcher, peer)


@compiled
def clear(matcher: Matcher) -> int:
    """Free a stopped matcher's memory, and count the messages that came and were never received."""
    unreceived = 0
    for i in range(matcher.peer_count):
        state = matcher.peer_states[i]
        while state.unexpected.first:
            unexpected, state.unexpected.first = state.unexpected.first, state.unexpected.first.next
            free(unexpected.address)
            unreceived += 1
        free(state.coming.address)
        free(state.read.header.address)
        free(state.written.header.address)
        free(state.address)
    matcher.peer_count = 0
    return unreceived
