"""Moving one transfer on through shared memory: by copying it into a ring, or by lending it where it lies.

Each counter of a ring has one writer. Its store releases the bytes written (head) or the room made
(tail), and the other side's load acquires them.

Where ranks may read each other's memory, one byte goes ahead of a large payload, and says whether
it follows in the ring or is on loan. A borrower takes that byte off only when it has read everything.
"""

from ...kernels.cpu.copies import stream_bytes
from ...kernels.cpu.machine import atomic_load, atomic_store, copy_bytes, external, peek, poke, stack_words
from ...numerics.elements import inlined
from . import words as w
from .engine import address_of
from .strides import move
from .waiting import ring

_RING_STEP = 32 << 10  # published at a time, so that the reader works while the writer does
_PAGE = 4096
_LOAN_STEP = 4 << 20
_STAGED_STEP = 128 << 10  # it stays in the L2 cache

_read_process = external("process_vm_readv")


@inlined
def _deliver(context: int, transfer: int, skip: int, flat: int, count: int) -> int:
    if peek(transfer + w.STREAMS):
        return stream_bytes(address_of(context, transfer) + skip, flat, count)
    return move(context, transfer, skip, flat, count, 1 - peek(transfer + w.SENDS))


@inlined
def _borrow(context: int, transfer: int, skip: int, left: int) -> int:
    target, source = address_of(context, transfer) + skip, peek(peek(transfer + w.LINK) + w.RING_LOAN) + skip
    # On Zen 3 the kernel's copy was five times slower to a place just past the source's in its page.
    staged = peek(transfer + w.WALK) != 0 or 0 < (target - source) % _PAGE < 32
    vectors, count = stack_words(), min(left, _STAGED_STEP if staged else _LOAN_STEP)
    poke(vectors, peek(context + w.STAGING) + (source + _PAGE // 2) % _PAGE if staged else target)
    poke(vectors + 8, count)
    poke(vectors + 16, source)
    poke(vectors + 24, count)
    count = _read_process((peek(peek(transfer + w.PEER_BELL) + w.RANK_PID), vectors, 1, vectors + 16, 1, 0))
    # A lender that gives up says so before its caller can touch the array.
    if count <= 0 or atomic_load(peek(context + w.SEGMENT) + w.ABANDONED):
        return w.BROKEN
    if staged:
        move(context, transfer, skip, peek(vectors), count, 1)
    return count


@inlined
def advance_ring(
    context: int, transfer: int, header: int, header_left: int, skip: int, left: int, wanted: bool
) -> int:
    """Bytes moved, or BROKEN. `header` points at what is left of it; `skip` payload bytes are done."""
    link, capacity, sends = peek(transfer + w.LINK), peek(transfer + w.CAPACITY), peek(transfer + w.SENDS)
    head, tail = atomic_load(link + w.RING_HEAD), atomic_load(link + w.RING_TAIL)
    position, ready = (head, capacity - head + tail) if sends else (tail, head - tail)
    flat, byte = link + w.RING_DATA + position % capacity, stack_words()
    undecided = (
        peek(transfer + w.WAY) == w.UNDECIDED and left >= w.LOAN_BYTES and peek(context + w.LENDS) != 0
    )
    count = taken = 0

    if undecided and not header_left and ready:
        poke(byte, w.IN_THE_RING if peek(transfer + w.WALK) else w.ON_LOAN)
        if sends:
            poke(link + w.RING_LOAN, address_of(context, transfer))
        copy_bytes(flat if sends else byte, byte if sends else flat, 1)
        poke(transfer + w.WAY, peek(byte))
        taken = sends or peek(byte) == w.IN_THE_RING
    elif peek(transfer + w.WAY) != w.ON_LOAN:
        count = taken = min(
            header_left + left * (not undecided), ready, capacity - position % capacity, _RING_STEP
        )
        part = min(count, header_left)
        copy_bytes(flat if sends else header, header if sends else flat, part)
        if wanted and count > part:
            _deliver(context, transfer, skip, flat + part, count - part)
    elif sends:
        count = left * (head == tail)
    else:
        count = _borrow(context, transfer, skip, left) if wanted else left
        taken = count == left

    if taken:
        atomic_store(link + (w.RING_HEAD if sends else w.RING_TAIL), position + taken)
        ring(peek(transfer + w.PEER_BELL))
    return count
