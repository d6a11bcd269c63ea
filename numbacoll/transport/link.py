"""A link to a peer, and a transfer over it."""

from ..buffers.buffer import Buffer
from ..jit.structs import Array, Atomic, Inline, Struct
from .shm.layout import Costs, CostsByKind, RankHeader, Ring

COLLECTIVES, MESSAGES = 0, 1  # each pair of ranks has a link for either purpose
UNOPENED, CONNECTING, LOST = 0, -1, -2


class Direction(Struct):
    """One direction of a link. Its transfers move in the order in which they were posted."""

    posted: int
    finished: int
    ring: Ring  # null between hosts
    position: int  # this end's counter in the ring
    limit: int  # how far it may go, by the last look at the other end's
    told: int  # the reader's position, as the writer knows it
    single_copies: int
    copy_time: int  # this end's nanoseconds for the block that is timed
    timed: Costs  # the writer's, until it has the report
    timed_bytes: int
    timed_protocol: int
    untimed: int  # blocks since the last


class Link(Struct):
    socket: Inline[Atomic]  # one of the states above, or else its descriptor plus 1
    rank_header: RankHeader
    costs: CostsByKind
    outgoing: Inline[Direction]
    incoming: Inline[Direction]


Links = Array[Inline[Link]]


class Preamble(Struct):
    """Goes ahead of a payload where the receiver must learn something first."""

    signature: int
    length: int
    source_address: int  # the payload's address in the sender, if the receiver is to read it there; and TIMED


TIMED = 1 << 62  # the receiver is to report how long its copy took


class Batch(Struct):
    """Transfers that are waited for together."""

    posted: int
    finished: Inline[Atomic]


class Transfer(Struct):
    next: "Transfer"
    batch: Batch
    peer: int
    purpose: int
    link: Link
    queue: Direction
    ticket: int
    sends: bool
    step: int  # what a sender puts into a ring at a time
    non_temporal: bool  # this end writes past the cache
    frame: Preamble
    frame_end: int  # more may go ahead than a `Preamble`
    frame_left: int
    own_frame: Inline[Preamble]
    buffer: Buffer
    offset: int  # with no buffer, an address; and if that is 0, what arrives is dropped
    left: int
    has_ended: bool  # its socket, if that is for messages. Only a call that needs the peer then fails.
