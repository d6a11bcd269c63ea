"""The transport's structs. Python fills them in once for a communicator, and compiled code runs on them."""

from ..control.channel import SharedStatus
from ..jit.structs import Array, Atomic, Inline, PyObject, Struct, Words
from ..system.linux import PollEntry
from .link import Links, Transfer
from .shm.layout import (
    RankHeader,
    Region,
    Segment,
)

# Shared by the ranks of a host


# Private to a rank


class Transport(Struct):
    owner: PyObject  # its `Connections`
    status: SharedStatus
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
    rank_header: RankHeader
    next_slots: int  # the one that is being written
    last_slots: int  # the one that the last sync published
    epoch: int  # syncs completed
    pair_buffers: (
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
    padding: int  # PADDING_BYTES of zeros; see `non_temporal.pad`

    # Messages
    matcher: int  # the address of its `Matcher`
    unfinished: int  # requests
    deferred: Inline[Atomic]  # another thread has left some for this one to post
    message_sockets: Inline[Atomic]  # how many the control thread has opened

    # Waiting
    has_gil: bool  # see `keeping_gil`
    spins: int  # how often to spin before yielding the core
    checked: bool  # every rank has entered the present collective
    in_background: bool  # the thread that made the call is computing, and needs the core
    progress: int  # it grows with every sync and byte, which tells a slow call from a stuck one
    last_poll: int  # when it looked for signals and news; 0 until the call has read the clock
    awaited: int  # a rank that the last pass over the transfers was held up by
    polls: Array[Inline[PollEntry]]  # and the sockets
    poll_count: int
    awaits_ring: bool
    must_poll: bool  # nothing will wake it for something that it awaits, such as a connection

    # For the trace
    is_traced: bool
    waited: int  # nanoseconds in all
    waited_for: int  # the rank that most of the present call's have been for
    lead: int  # by which it is ahead of the others together


STAGING_BYTES = 256 << 10
PADDING_BYTES = 2 << 10
PAGE_KINDS = 512  # that a rank keeps
