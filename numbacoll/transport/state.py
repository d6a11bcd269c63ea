"""The transport's structs. Python fills them in once for a communicator, and compiled code runs on them."""

from ..arrays.buffers import Buffer
from ..control.channel import Standing
from ..jit.structs import LINE, Array, Atomic, Inline, OnNewLine, PyObject, Struct, Words, round_up
from ..jit.system import PollEntry

# Shared by the ranks of a host


class Bell(Struct):
    """A futex to sleep on; see `bells`."""

    rung: Inline[Atomic]
    sleepers: Inline[Atomic]


class Segment(Struct):
    """The head of a host's shared memory."""

    bell: OnNewLine[Inline[Bell]]  # for syncs
    abandoned: OnNewLine[Inline[Atomic]]  # a rank gave up in the middle of a call


class Seat(Struct):
    """What the host's other ranks know of one."""

    bell: OnNewLine[Inline[Bell]]  # for its rings
    pid: int
    pid_namespace: int
    proof: int  # a random word, and where that process has it; see `cross_memory`
    proof_address: int
    can_read: bool
    correspondents: Inline[Atomic]  # the host's ranks that have begun to use their message rings with it


class Slot(Struct):
    """A rank's place on a board. A tiny payload follows at once, in the same cache line."""

    epoch: Inline[Atomic]
    signature: int
    length: int


INLINE_BYTES = 40
SLOT_BYTES = 512 << 10  # for a payload that starts a LINE in
SLOT_STRIDE = SLOT_BYTES + 9 * LINE  # an odd count keeps the slots in different cache sets
DESK_BYTES = (128 << 10) + 9 * LINE


class Ring(Struct):
    """Carries one rank's bytes to another. They follow this header."""

    written: OnNewLine[Inline[Atomic]]
    taken: OnNewLine[Inline[Atomic]]
    loans_returned: Inline[Atomic]
    unread: int  # the bytes of the last loan that the reader was not allowed to take; the writer clears it
    is_used: Inline[Atomic]
    report: Inline[Atomic]  # the reader's nanoseconds for a timed block; the writer clears it


CACHED, STREAMED, LENT = WAYS = range(3)  # how a large block travels; see `ways`


class Timing(Struct):
    """Of one way, for one kind of block."""

    cost: int  # nanoseconds for 1 MiB; 0 until it has been timed
    last_trial: int  # the count of blocks when it was last tried


class Costs(Struct):
    """Of sending one kind of block between two ranks."""

    cached: Inline[Timing]  # in the order of the ways
    streamed: Inline[Timing]
    lent: Inline[Timing]
    way: int  # the quickest
    is_busy: bool
    blocks: int  # so far
    trial_way: int
    trial_blocks: int  # that are still to go that way


CostsByKind = Array[Inline[Costs]]
SIZE_CLASSES = 6
KINDS_OF_BLOCK = 4 * SIZE_CLASSES  # each in huge pages or not, and with its sender busy or not
COSTS_BYTES = round_up(KINDS_OF_BLOCK * Costs.BYTES, LINE)

# Private to a rank

COLLECTIVES, MESSAGES = 0, 1  # each pair of ranks has a link for either purpose
UNOPENED, CONNECTING, LOST = 0, -1, -2


class Queue(Struct):
    """One direction of a link. Its transfers move in the order in which they were posted."""

    posted: int
    finished: int
    ring: Ring  # null between hosts
    position: int  # this end's counter in the ring
    limit: int  # how far it may go, by the last look at the other end's
    told: int  # the reader's position, as the writer knows it
    loans: int
    copy_time: int  # this end's nanoseconds for the block that is timed
    timed: Costs  # the writer's, until it has the report
    timed_bytes: int
    timed_way: int
    untimed: int  # blocks since the last


class Link(Struct):
    socket: Inline[Atomic]  # one of the states above, or else its descriptor plus 1
    seat: Seat
    costs: CostsByKind
    outgoing: Inline[Queue]
    incoming: Inline[Queue]


Links = Array[Inline[Link]]


class Frame(Struct):
    """Goes ahead of a payload where the receiver must learn something first."""

    signature: int
    length: int
    loan: int  # the payload's address in the sender, if the receiver is to read it there; and TIMED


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
    queue: Queue
    ticket: int
    sends: bool
    step: int  # what a sender puts into a ring at a time
    streams: bool  # this end writes past the cache
    frame: Frame
    frame_end: int  # more may go ahead than a `Frame`
    frame_left: int
    own_frame: Inline[Frame]
    buffer: Buffer
    offset: int  # with no buffer, an address; and if that is 0, what arrives is dropped
    left: int
    has_ended: bool  # its socket, if that is for messages. Only a call that needs the peer then fails.


class Region(Struct):
    """The memory of one `empty()` call: a part of `stride` bytes for each rank."""

    number: int  # 0 once it has been freed
    start: int
    stride: int


class Transport(Struct):
    owner: PyObject  # its `Connections`
    standing: Standing
    rank: int
    size: int

    # Hosts
    host: int
    host_count: int
    index: int  # among the ranks of this host
    local_size: int
    is_pair: bool  # that is 2
    host_of: Words
    index_of: Words
    members: Words  # all ranks, host by host
    host_starts: Words  # where each host's begin there, and then their count

    # Shared memory
    segment: Segment
    seat: Seat
    next_board: int  # the one that is being written
    last_board: int  # the one that the last sync published
    epoch: int  # syncs completed
    desks: (
        int  # for two ranks: DESK_BYTES each, which the other touches only between two syncs of a reduction
    )
    ring_bytes: int
    cross_memory: bool  # the host's ranks can read each other's memory
    page_map: int  # for `is_in_a_huge_page`
    page_kinds: Words  # its latest answers, each after the page's number
    next_to_send: int  # the address that a ring will next be filled from, or 0; it is only prefetched
    regions: Array[Inline[Region]]
    region_count: int

    # Transfers
    links: Links  # by purpose, and then by rank
    pending: Transfer
    last_pending: Transfer
    free: Transfer
    unused: Transfer  # the start of the pool's untouched rest
    pool_end: int
    staging: int  # STAGING_BYTES, between the kernel and strided arrays
    padding: int  # PADDING_BYTES of zeros; see `streams.pad`

    # Messages
    office: int  # the address of its `Office`
    unfinished: int  # requests
    deferred: Inline[Atomic]  # another thread has left some for this one to post
    message_sockets: Inline[Atomic]  # how many the control thread has opened

    # Waiting
    has_gil: bool  # see `keeping_gil`
    spins: int  # how often to spin before yielding the core
    checked: bool  # every rank has entered the present collective
    in_background: bool  # the thread that made the call is computing, and needs the core
    progress: int  # it grows with every sync and byte, which tells a slow call from a stuck one
    last_look: int  # when it looked for signals and news; 0 until the call has read the clock
    awaited: int  # a rank that the last pass over the transfers was held up by
    polls: Array[Inline[PollEntry]]  # and the sockets
    poll_count: int
    awaits_ring: bool
    must_nap: bool  # nothing will wake it for something that it awaits, such as a connection

    # For the trace
    is_traced: bool
    waited: int  # nanoseconds in all
    waited_for: int  # the rank that most of the present call's have been for
    lead: int  # by which it is ahead of the others together


STAGING_BYTES = 256 << 10
PADDING_BYTES = 2 << 10
PAGE_KINDS = 512  # that a rank keeps
