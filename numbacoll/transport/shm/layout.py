"""The structs that the ranks of one host share, and where they lie in a communicator's segment."""

import mmap

from ...jit.structs import LINE, Array, Atomic, Inline, OnNewLine, Struct, round_up
from ..link import PURPOSES


class EventCount(Struct):
    """A futex to sleep on; see `event_count.py`."""

    epoch: Inline[Atomic]
    waiters: Inline[Atomic]


class Segment(Struct):
    """The head of a segment."""

    event: OnNewLine[Inline[EventCount]]  # for barriers
    abandoned: OnNewLine[Inline[Atomic]]  # a rank gave up in the middle of a call
    closed: Inline[Atomic]  # the count of ranks that have no more use for it


class RankHeader(Struct):
    """What the host's other ranks know of one. All but `callers` is used only in the world's segment."""

    event: OnNewLine[Inline[EventCount]]  # for its rings
    pid: int
    pid_namespace: int
    proof: int  # a random word, and where that process has it; see `cross_memory.py`
    proof_address: int
    can_read: bool
    callers: Inline[Atomic]  # the host's ranks that have begun to use their message rings with it
    world_callers: Inline[Atomic]  # the same, over all communicators


class Slot(Struct):
    """A rank's place in a slot array. A tiny payload follows at once, in the same cache line."""

    epoch: Inline[Atomic]
    signature: int
    length: int


INLINE_BYTES = 40
SLOT_BYTES = 512 << 10  # for a payload that starts a LINE in
SLOT_STRIDE = SLOT_BYTES + 9 * LINE  # an odd count keeps the slots in different cache sets
PAIR_BUFFER_BYTES = (128 << 10) + 9 * LINE


class Ring(Struct):
    """A ring buffer that carries one rank's bytes to another. They follow this header."""

    written: OnNewLine[Inline[Atomic]]
    taken: OnNewLine[Inline[Atomic]]
    single_copies_done: Inline[Atomic]
    unread: int  # the bytes of the last single copy that Linux refused; the writer clears it
    is_used: Inline[Atomic]
    report: Inline[Atomic]  # the reader's nanoseconds for a timed block; the writer clears it


EVICTING, COPY, NON_TEMPORAL, SINGLE_COPY = PROTOCOLS = range(4)  # how a block travels; see `protocols.py`


class Timing(Struct):
    """What one protocol takes for one size of block."""

    cost: int  # nanoseconds for 1 MiB; 0 until it has been timed
    last_trial: int  # the count of blocks when it was last tried


class Costs(Struct):
    """What two ranks know of sending one size of block between them."""

    evicting: Inline[Timing]  # in the order of the protocols
    copy: Inline[Timing]
    non_temporal: Inline[Timing]
    single_copy: Inline[Timing]
    protocol: int  # the quickest
    blocks: int  # so far
    trial_protocol: int
    trial_blocks: int  # that are still to take it, and be timed
    warm_up: (
        int  # blocks that are still to pass untimed, until the ring's lines lie as the protocol leaves them
    )


CostsBySize = Array[Inline[Costs]]
SIZE_CLASSES = 6
COSTS_BYTES = round_up(SIZE_CLASSES * Costs.BYTES, LINE)


class Region(Struct):
    """The memory of one `empty()` call, which has a part of `stride` bytes for each rank."""

    number: int  # 0 once it has been freed
    start: int
    stride: int


class SegmentLayout:
    """The offsets of a segment's parts: its head, rank headers, two slot arrays, pair buffers and rings."""

    def __init__(self, local_size: int) -> None:
        # 512 KiB lets the two copies of a pair overlap best; many ranks share 2 MiB each way.
        self.ring_bytes = max(4096, min(512 << 10, 1 << ((2 << 20) // local_size).bit_length() - 1))
        self.slots = round_up(Segment.BYTES + local_size * RankHeader.BYTES, mmap.PAGESIZE)
        self.pair_buffers = self.slots + 2 * local_size * SLOT_STRIDE
        self.rings = round_up(self.pair_buffers + 2 * PAIR_BUFFER_BYTES, mmap.PAGESIZE)
        rings = len(PURPOSES) * local_size**2 * (Ring.BYTES + self.ring_bytes + COSTS_BYTES)
        self.size = round_up(self.rings + rings, mmap.PAGESIZE)
