"""Whether a block goes through the ring in two copies, or is lent for the receiver to read in one.

No fixed rule fits. For 1 MiB each way, the ring took 52 us between near cores of an EPYC, and 150 between
distant ones; a loan took 35 us from huge pages, and 110 from small ones. So each pair of ranks times both
ways for each kind of block, and takes the quicker. Only copies are timed, so a late peer changes nothing.

The two share their `Costs`, since a rank that fills a ring and also borrows does the work of both. They
update those with no lock: a frame says how its block travels, so a lost update can only cost time.
"""

from ...jit.functions import compiled, inline
from ...jit.intrinsics import atomic_load, atomic_release
from ...jit.system import is_in_a_huge_page
from ..state import PAGE_KINDS, SIZE_CLASSES, TIMED, Costs, Queue, Transfer, Transport

_LEAST_BYTES = 48 << 10  # on Ice Lake, swapping messages of 64 KiB took a fifth less time than by ring
_SHORT_BYTES = 128 << 10  # the first class of size ends here, and each further one at four times as much
_CACHED_BYTES = 2 << 20  # below this, reading the clock at every step would cost a few percent
_TIMING_GAP = 17  # so only one such block in this many is timed; a prime, unlike most programs' periods
_FIRST_GAP, _LEAST_GAP = 8, 128  # blocks before the first trial, and between later ones
_PATIENCE = 1024  # so four blocks that go the slower way add at most 1/256 to the time
_HUGE_PAGE_BITS = 21


@inline
def is_possible(transport: Transport, transfer: Transfer, length: int) -> bool:
    """Both ends know this, so the receiver knows to expect a frame."""
    return length >= _LEAST_BYTES and transport.cross_memory and bool(transfer.queue.ring)


@inline
def _place_of(address: int) -> int:
    return address >> _HUGE_PAGE_BITS & (PAGE_KINDS - 1)


@inline
def _is_huge(transport: Transport, address: int) -> bool:
    """Asking Linux took up to 3 us, so its answers are kept."""
    page, place = address >> _HUGE_PAGE_BITS, _place_of(address)
    if transport.page_kinds[place] >> 1 != page:
        transport.page_kinds[place] = page << 1 | is_in_a_huge_page(transport.page_map, address)
    return transport.page_kinds[place] & 1 != 0


@compiled
def _costs_for(transport: Transport, transfer: Transfer, middle: int, length: int, is_busy: bool) -> Costs:
    size_class, is_huge = 0, _is_huge(transport, middle)
    while size_class < SIZE_CLASSES - 1 and length >= _SHORT_BYTES << 2 * size_class:
        size_class += 1
    costs = transfer.link.costs[4 * size_class + 2 * is_huge + is_busy]
    if not costs.blocks:  # until the first trial, the way that was quicker on most machines
        costs.is_busy = is_busy
        costs.lends = (is_busy and is_huge and size_class > 1) or size_class == SIZE_CLASSES - 1
    return costs


@inline
def _is_due_for_a_trial(costs: Costs) -> bool:
    """Early ones come each time the count has grown fourfold, since the first timings include page faults."""
    quicker, slower = min(costs.of_ring, costs.of_loan), max(costs.of_ring, costs.of_loan)
    since = costs.blocks - costs.last_trial
    is_affordable = since >= _LEAST_GAP and since * quicker >= _PATIENCE * (slower - quicker)
    return is_affordable or since >= 3 * costs.last_trial + _FIRST_GAP


@inline
def _updated(cost: int, measured: int) -> int:
    """It falls fast but rises slowly, since whatever disturbs a copy only delays it."""
    return min((cost + measured) // 2, cost + cost // 16 + 1) if measured > cost // 2 and cost else measured


@inline
def _take_report(queue: Queue) -> None:
    """Once the receiver has copied the block that was timed. A sender that idles copies at the same time."""
    costs, reported = queue.timed, atomic_load(queue.ring.report)
    if not reported:
        return
    spent = reported + queue.copy_time if costs.is_busy else max(reported, queue.copy_time)
    measured = (spent << 20) // queue.timed_bytes + 1
    if queue.timed_a_loan:
        costs.of_loan = _updated(costs.of_loan, measured)
    else:
        costs.of_ring = _updated(costs.of_ring, measured)
    present, other = (costs.of_loan, costs.of_ring) if costs.lends else (costs.of_ring, costs.of_loan)
    if other and other + other // 16 < present:
        costs.lends = not costs.lends
    queue.timed, queue.ring.report.value = Costs(0), 0  # the next timed frame releases that


@compiled
def choose(
    transport: Transport, transfer: Transfer, start: int, length: int, is_busy: bool, lasts: bool
) -> int:
    """The `loan` of a block's frame. The sender `is_busy` if it has copies of its own to make meanwhile.

    Only a transfer that `lasts` until the receiver is through can lend.
    """
    if not start or (length < _SHORT_BYTES and not is_busy):
        return 0
    queue, middle = transfer.queue, start + length // 2
    costs = _costs_for(transport, transfer, middle, length, is_busy)
    if queue.timed:
        _take_report(queue)
    is_trial, queue.untimed = costs.trial_blocks > 0, queue.untimed + 1
    lends = lasts and costs.lends != is_trial
    if not is_trial and length < _CACHED_BYTES and queue.untimed < _TIMING_GAP:
        return start if lends else 0
    costs.blocks += queue.untimed
    queue.untimed = 0
    if is_trial:
        costs.trial_blocks, costs.last_trial = costs.trial_blocks - 1, costs.blocks
    elif _is_due_for_a_trial(costs):
        # Both ends of an exchange take part, and with blocks that stay in a cache, the first finds it cold.
        costs.trial_blocks = (1 + is_busy) * (1 + (length < _CACHED_BYTES))
        transport.page_kinds[_place_of(middle)] = 0  # Linux may have changed its pages
    if queue.timed:
        return start if lends else 0
    queue.timed, queue.timed_bytes, queue.timed_a_loan, queue.copy_time = costs, length, lends, 0
    return (start if lends else 0) | TIMED


@inline
def would_lend(transport: Transport, transfer: Transfer, start: int, length: int) -> bool:
    """A busy sender's next block."""
    if not start or not is_possible(transport, transfer, length):
        return False
    costs = _costs_for(transport, transfer, start + length // 2, length, True)
    return costs.lends != (costs.trial_blocks > 0)


@inline
def note_copy(transfer: Transfer, nanoseconds: int) -> None:
    """At either end of a timed block."""
    queue = transfer.queue
    queue.copy_time += nanoseconds
    if not transfer.sends and not transfer.left:
        atomic_release(queue.ring.report, queue.copy_time + 1)
        queue.copy_time = 0
