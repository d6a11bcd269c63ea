"""The structs of messages: what goes over a link, and what each end keeps."""

from ..buffers.buffer import Buffer
from ..jit.functions import inline
from ..jit.lists import LinkedList, ListItem
from ..jit.structs import Array, Atomic, Inline, Int32, Struct, UInt8, UInt16, Words
from ..transport.link import Preamble, Transfer
from ..transport.state import Transport

ANY_SOURCE = -2
ANY_TAG, OWN_TAG = -1, -2  # the latter is for numbacoll's own messages, which the former does not match
MAX_TAG = 2**31 - 1

EAGER_BYTES = 64 << 10  # up to here, a payload goes with its envelope

# The kinds of record
ENVELOPE = 0  # a message, numbered from 0 on each link
CLEAR_TO_SEND = 1  # the receive that has taken that message
READY_TO_RECEIVE = (
    2  # the receive that will take it if the tags match. If the signatures do too, no answer follows.
)
DATA = 3  # the payload of a message that has been answered, and was too large for its envelope
CREDIT = 4  # what all messages that have been taken so far had cost
DEADLOCK_PROBE = 5  # a blocking half has waited a while, and that many records have passed either way
DEADLOCK_REPLY = 6  # the reply of a half that faces it. These two are not counted among the records.

# What a half is like
AWAITS = 1  # a send that is not finished until it has been answered
EAGER = 2
VIA_BACKEND = 4  # another library can move the payload, and does if the other half says so too
TWO_WAY = 8  # its call has the other half with the same peer
RECEIVES = 16
OBJECT = 32
PICKLED = 64
REFUSED = 128  # its argument was bad, and its text says why

UNDECIDED, MATCHED, MISMATCHED = range(3)


class Header(Preamble):
    """Opens each record. The rest of the shape follows it, then the text, and then any payload."""

    number: int
    tag: Int32
    text_bytes: Int32  # of an opaque dtype, or of a refusal
    kind: UInt8
    flags: UInt8
    element: UInt8  # NO_ELEMENT if the half has no array
    ndim: UInt8
    device: UInt16
    balance: UInt16
    first_length: int
    second_length: int


NO_ELEMENT = 255
_SHAPE = Header.BYTES - 16


@inline
def shape_in(header: Header) -> Words:
    return Words(header.address + _SHAPE)


@inline
def header_bytes(ndim: int, text_bytes: int) -> int:
    return _SHAPE + 8 * max(ndim, 2) + text_bytes


def shape_and_text(header: Header) -> tuple[tuple[int, ...], int]:
    """For Python: the shape, and the text's address."""
    start = header.address + _SHAPE
    return tuple(Words(start).first(header.ndim)), start + 8 * max(header.ndim, 2)


class Record(ListItem):
    """One that waits to be written. Its header is made only when its turn comes."""

    request: "Request"
    kind: int
    number: int
    is_queued: bool


class Request(ListItem):
    """One half of a message. All but its first fields are zeros when it is posted."""

    peer: int
    tag: int
    flags: int
    buffer: Buffer
    signature: int  # the halves match if theirs are equal
    text: int
    text_bytes: int
    balance: int  # of a carried call: the sends to this peer before it, less the receives
    paired_send: "Request"  # the send of a sendrecv, whose verdict the target must wait for
    make_room: int  # the address of `make_room(request, header)`, if the other half decides the buffer
    owner: int  # for that function

    peer_state: "PeerState"  # null while its source may be any
    stamp: int  # when it was posted, and then when it got its verdict
    number: int
    ready_for: int  # 1 more than the number of the envelope that it has promised to take
    probed_at: int  # 1 more than the number in its last STUCK
    is_busy: bool  # for `ways`
    is_on_stack: bool  # it must finish as it is posted
    match: int
    via_backend: bool  # both halves are CARRIED
    is_symmetric: bool  # both of its call's halves meet one call of the peer's
    held: int  # where the payload waits for the gate
    parts: int  # still to finish: its payload or verdict, and each of its records
    done: Inline[Atomic]
    opening: Inline[Record]
    closing: Inline[Record]
    deadlock_probe: Inline[Record]


Requests = Array[Request]


class Unexpected(ListItem):
    """A message that no receive has taken yet. Its header follows, and then any payload."""

    payload: int


class Room(Struct):
    """Memory that grows to fit a header."""

    header: Header
    size: int


class PeerState(Struct):
    """All that passes between this rank and one peer."""

    peer: int
    interest: int  # unfinished requests
    sent: int  # records
    heard: int
    prober: Request  # the half that has said so, while its call lasts
    balance: int

    # Sending
    backlog: Inline[LinkedList]  # sends that wait for credit
    unanswered: Inline[LinkedList]
    numbered: int
    spent: int
    credited: int
    ready: Inline[Header]  # the last; its kind is 0 while there is none
    records: Inline[LinkedList]
    writing: Record
    written: Inline[Room]
    outflow: Inline[Transfer]

    # Receiving
    posted: Inline[LinkedList]
    expecting: Inline[LinkedList]  # receives that wait for DATA
    unexpected: Inline[LinkedList]
    arrived: int  # envelopes that have been taken or listed
    peer_awaits: bool  # the last did, so a promise will be read
    served: int  # when a receive last took one
    taken: int
    told: int
    credit: Inline[Record]
    stage: int
    receiver: Request  # of the payload that is coming
    coming: Unexpected
    deadline: int  # until which that payload may wait in the link for a gate
    read: Inline[Room]
    inflow: Inline[Transfer]


class Matcher(Struct):
    """A communicator's messages. Only the thread that runs the engine touches it, but for `deferred`."""

    transport: Transport
    allowance: int  # what each peer's early messages may cost
    by_rank: Array[PeerState]
    peer_states: Array[PeerState]  # in the order of their opening
    peer_count: int
    next_peer: int  # the first to be read, so that peers take turns
    active_peers: int  # as last counted

    wildcards: Inline[LinkedList]
    probe: Request
    clock: int
    events: Inline[Atomic]  # it grows with every verdict, and every request that finishes
    held: int  # the block that a gated payload is in

    lock: Inline[Atomic]
    deferred: Inline[LinkedList]  # posted while another thread had the engine

    # What the present call is waiting for: all of these, or any
    awaited: Requests
    awaited_count: int
    awaits_any: bool
    interrupters: Inline[Atomic]  # other threads that want the engine; a wait for requests ends for them


@inline
def matcher_of(transport: Transport) -> Matcher:
    return Matcher(transport.matcher)


@inline
def header_of(unexpected: Unexpected) -> Header:
    return Header(unexpected.address + Unexpected.BYTES)
