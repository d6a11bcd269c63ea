"""`Transport` is a communicator's view of its ranks and links, and `Waiter` is one thread's wait in it."""

from ..control.channel import SharedStatus
from ..jit.functions import Function
from ..jit.lists import LinkedList
from ..jit.structs import Array, Atomic, Inline, PyObject, Struct, Words
from ..system.linux import PollEntry
from .link import LinkKind, Transfer
from .shm.layout import RankHeader, Region, Segment

STAGING_BYTES = 256 << 10
MAX_POLLS = 1024

# How much of the messages a pass of `poll_messages` advances
OWN_REQUESTS, ALL_REQUESTS, EVERYTHING = range(3)  # the last also takes in what nothing waits for yet


class Waiter(Struct):
    """Only its own thread touches it. A call on messages has one on its stack."""

    transport: "Transport"
    caller: int  # the address of the call, which the engine never reads
    pending: Inline[LinkedList]  # the transfers of a collective
    has_gil: bool  # see `keeping_gil`
    in_background: bool  # the thread that made the call is computing, and needs the core
    progress: (
        int  # it grows with every barrier and byte of a collective, which tells a slow one from a stuck one
    )
    moves: int  # passes in which anything has moved
    last_poll: int  # when it looked for signals and failures; 0 until the call has read the clock
    has_stalled: bool  # Python has heard of this wait
    awaited: int  # a rank that it is held up by

    # The requests that it waits for: all of them, or any
    requests: int  # the address of their array
    request_count: int
    awaits_any: bool

    # What the last pass found to sleep on
    polls: Array[Inline[PollEntry]]  # null unless it is about to sleep
    socket_count: int
    awaits_ring: bool
    must_poll: bool  # nothing will wake it for something that it awaits, such as a connection

    # For the trace
    waited: int  # nanoseconds in all
    waited_for: int  # the rank that most of the present call's have been for
    lead: int  # by which that one is ahead of the others together


class Transport(Waiter):
    """Python fills it in once. It is also the waiter of whichever thread runs the collectives."""

    owner: PyObject  # its `Connections`
    status: SharedStatus
    rank: int
    size: int
    spins: int  # how often a wait spins before it yields the core
    is_traced: bool

    # Its place in the world that `init` made, whose connections it shares
    world_ranks: Words
    contexts: Words  # the number by which each rank knows this communicator
    world_header: RankHeader  # this rank's, in that world's memory
    world_headers: Array[RankHeader]  # by index within this host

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
    rank_headers: Array[Inline[RankHeader]]
    rings: int
    ring_bytes: int
    cross_memory: bool  # the host's ranks can read each other's memory
    fixed_protocol: int  # 1 more than the one that large blocks must take, or 0
    regions: Array[Inline[Region]]
    region_count: int

    # Links
    links: int  # LINK_BYTES for each, by rank, purpose and direction
    local_kind: LinkKind
    remote_kind: LinkKind
    remote_state: int  # for that kind
    remote_callers: Atomic  # it grows when a rank of another host may have begun to send messages
    staging: int  # STAGING_BYTES for each purpose, between the kernel and strided arrays
    idle: Function[[Waiter, Atomic, int], None]  # in a simulation, it stands for all waiting

    # Messages, for any thread
    matcher: int  # the address of its `Matcher`
    poll_messages: Function[[Waiter, int], bool]  # it tells whether any moved
    unfinished: Inline[Atomic]  # requests
    job_has_messages: Atomic  # some communicator of the job has had any
    sleepers: Inline[Atomic]  # threads

    # For the thread that runs the collectives
    next_slots: int  # the array that is being written
    last_slots: int  # the one that the last barrier published
    epoch: int  # barriers completed
    pair_buffers: int  # for two ranks: one each, which the other touches only between two barriers
    checked: bool  # every rank has entered the present collective
    finished: Inline[Atomic]  # transfers
    free: Transfer
    unused: Transfer  # the start of the pool's untouched rest
    pool_end: int
