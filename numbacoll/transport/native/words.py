"""The memory layouts that Python and the compiled steps share. Offsets are in bytes."""


def _fields(count: int) -> range:
    return range(0, 8 * count, 8)


# The context: one for each communicator, private to its rank.
(
    FAILED,  # set by any thread; no further schedule starts
    ENTERED,  # collectives begun
    RESUME_AT,  # the step that paused, or 0
    SIGNATURE,  # of the running call; 0 once a disagreement is known
    ITERATION,  # of the running loop
    EPOCH,  # syncs completed
    NEXT,  # register: the board that is being written
    LAST,  # register: the board that the last sync published
    ZERO,  # register: for absolute addresses
    MOVED,  # bytes exchanged; with EPOCH, it tells a slow call from a stuck one
    AWAITED,  # the local index (sync) or rank (exchange) that a pause was waiting for
    SEGMENT,
    LOCAL_RANK,
    LOCAL_SIZE,
    SPINS,  # how often to spin before yielding the core
    STAGING,  # STAGING_BYTES of scratch, between sockets and strided arrays
    REGIONS,  # the table of `empty()` regions
    EXCHANGING,  # the exchange at RESUME_AT has begun
    HOLDER,  # the thread that is using the communicator, or 0
    FINGERPRINT,  # the addresses of these two compiled functions
    RUN,
    LENDS,  # the host's ranks can read each other's memory
) = _CONTEXT = _fields(22)
CONTEXT_BYTES = 8 * len(_CONTEXT)
STAGING_BYTES = 256 << 10

# What running a schedule returns. After a pause, running it again resumes it.
DONE, REFUSED, MISMATCH, BROKEN, PAUSED_IN_SYNC, PAUSED, UNLINKED = 0, -2, -3, -4, -5, -6, -7
PAUSE_NANOSECONDS = 50_000_000

# A schedule: this header, then steps. Each step opens with its kind and its size.
PLAN_CONTEXT, PLAN_SIGNATURE, PLAN_COUNTS, PLAN_REGISTERS, PLAN_STEPS = _fields(5)
KIND, SIZE, ARGUMENTS = _fields(3)
END, COPY, APPLY, SYNC, LOOP, EXPECT, VERDICT, JUMP, CALL = range(9)

# The tuple that `repeat` works from, and each of its entries. An entry's schedule takes the call's
# arguments and then its fresh array, if any. Its result is an index into those, to return whole or in cuts.
STATE_CONTEXT, STATE_ENTRIES, STATE_RECORDERS, STATE_STARTED, STATE_EMPTY = range(5)
ENTRY_SCHEDULE, ENTRY_FRESH, ENTRY_RESULT, ENTRY_CUTS = range(4)
RESULT_NONE = -1

# An operand: the address in a register, plus an offset, plus a stride for each loop iteration.
# A strided array has a walk; its offset then counts bytes in C order.
REGISTER, OFFSET, STRIDE, WALK, OPERAND_BYTES = _fields(5)

# A walk: the bytes in each contiguous run, then each axis's length and stride, innermost first.
WALK_RUN, WALK_AXES, WALK_TABLE = _fields(3)

# The segment, shared by the ranks of a host. Words that different ranks write are a LINE apart:
# two cache lines, since some CPUs fetch them in pairs.
LINE = 128
BELL, SLEEPERS = _fields(2)  # a futex; the segment opens with the one for syncs
ABANDONED = LINE  # a rank gave up in the middle of a call
RANK_BELLS = 2 * LINE  # a line for each rank: its bell, and then these
RANK_PID, RANK_NAMESPACE, RANK_PROOF, RANK_PROOF_ADDRESS, RANK_CAN_READ = range(16, 56, 8)

# There are two boards, each with a slot for every rank. Tiny payloads share the flag's cache line.
SLOT_EPOCH, SLOT_SIGNATURE, SLOT_INLINE = _fields(3)
INLINE_BYTES = 48
SLOT_BYTES = 512 << 10
SLOT_STRIDE = SLOT_BYTES + 9 * LINE  # an odd count keeps the slots in different cache sets

# A ring carries one rank's bytes to another.
RING_HEAD, RING_LOAN, RING_TAIL, RING_DATA = 0, 8, LINE, 2 * LINE

# A transfer, within an exchange step: an operand, and then these.
(
    LENGTH,
    PEER,
    SENDS,
    STREAMS,  # what a ring brings goes past the cache
    LINK,  # a ring, or the word that holds a socket's descriptor
    CAPACITY,  # of the ring; 0 for a socket
    PEER_BELL,
    HEADER,
    HEADER_BYTES,
    WANTED,  # a frame with any other offer is drained
    BEHIND,  # how far back the previous transfer on this link is, or 0
    PROGRESS,  # bytes so far, header included; -1 when complete
    WAY,  # how the payload comes through shared memory
    TRANSFER_BYTES,
) = range(OPERAND_BYTES, OPERAND_BYTES + 112, 8)
UNDECIDED, IN_THE_RING, ON_LOAN = range(3)
LOAN_BYTES = 32 << 10  # below this, the system call costs more than the second copy
NO_LINK, LINK_PENDING, LINK_LOST = -1, -2, -3

# A frame's header. Messages between two ranks also say what they want back, and carry a note.
OFFER, FRAME_LENGTH, WANT, NOTE = _fields(4)
MESSAGE_HEADER_BYTES = 192

# The table of regions: a count, then entries.
REGION_ID, REGION_START, REGION_STRIDE, REGION_BYTES = _fields(4)
