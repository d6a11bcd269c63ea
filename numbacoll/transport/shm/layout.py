"""The structs that the ranks of one host share."""

from ...jit.structs import LINE, Array, Atomic, Inline, OnNewLine, Struct, round_up


class EventCount(Struct):
    """A futex to sleep on; see `bells`."""

    epoch: Inline[Atomic]
    waiters: Inline[Atomic]


class Segment(Struct):
    """The head of a host's shared memory."""

    event: OnNewLine[Inline[EventCount]]  # for syncs
    abandoned: OnNewLine[Inline[Atomic]]  # a rank gave up in the middle of a call


class RankHeader(Struct):
    """What the host's other ranks know of one."""

    event: OnNewLine[Inline[EventCount]]  # for its rings
    pid: int
    pid_namespace: int
    proof: int  # a random word, and where that process has it; see `cross_memory`
    proof_address: int
    can_read: bool
    active_peers: Inline[Atomic]  # the host's ranks that have begun to use their message rings with it


class Slot(Struct):
    """A rank's place on a board. A tiny payload follows at once, in the same cache line."""

    epoch: Inline[Atomic]
    signature: int
    length: int


INLINE_BYTES = 40
SLOT_BYTES = 512 << 10  # for a payload that starts a LINE in
SLOT_STRIDE = SLOT_BYTES + 9 * LINE  # an odd count keeps the slots in different cache sets
PAIR_BUFFER_BYTES = (128 << 10) + 9 * LINE


class Ring(Struct):
    """Carries one rank's bytes to another. They follow this header."""

    written: OnNewLine[Inline[Atomic]]
    taken: OnNewLine[Inline[Atomic]]
    single_copies_done: Inline[Atomic]
    unread: int  # the bytes of the last loan that the reader was not allowed to take; the writer clears it
    is_used: Inline[Atomic]
    report: Inline[Atomic]  # the reader's nanoseconds for a timed block; the writer clears it


CACHED, NON_TEMPORAL, SINGLE_COPY = PROTOCOLS = range(3)  # how a large block travels; see `ways`


class Timing(Struct):
    """Of one way, for one kind of block."""

    cost: int  # nanoseconds for 1 MiB; 0 until it has been timed
    last_trial: int  # the count of blocks when it was last tried


class Costs(Struct):
    """Of sending one kind of block between two ranks."""

    cached: Inline[Timing]  # in the order of the ways
    non_temporal: Inline[Timing]
    single_copy: Inline[Timing]
    protocol: int  # the quickest
    is_busy: bool
    blocks: int  # so far
    trial_protocol: int
    trial_blocks: int  # that are still to go that way


CostsByKind = Array[Inline[Costs]]
SIZE_CLASSES = 6
KINDS_OF_BLOCK = 4 * SIZE_CLASSES  # each in huge pages or not, and with its sender busy or not
COSTS_BYTES = round_up(KINDS_OF_BLOCK * Costs.BYTES, LINE)


class Region(Struct):
    """The memory of one `empty()` call: a part of `stride` bytes for each rank."""

    number: int  # 0 once it has been freed
    start: int
    stride: int
