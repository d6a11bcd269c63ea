"""How a large block travels: through the ring, written into the cache or streamed past it; or lent.

No fixed rule fits. On a Zen 3 EPYC, a round trip of 1 MiB through the cache took 88 us between near cores and
450 between distant ones, and streamed it took 200 between either. A loan took a third of the time from huge
pages that it did from small ones. So each pair of ranks times the ways for each kind of block, and takes the
quickest. Only copies are timed, so a late peer changes nothing.

The two share their `Costs`, since a rank that fills a ring and also borrows does the work of both. They
update those with no lock: a frame says whether its block is lent, so a lost update can only cost time.
"""

from ...jit.functions import compiled, inline
from ...jit.intrinsics import atomic_load, atomic_release
from ...system.linux import is_in_a_huge_page
from ..link import TIMED, Direction, Transfer
from ..state import PAGE_KINDS, Transport
from .layout import CACHED, NON_TEMPORAL, SINGLE_COPY, SIZE_CLASSES, Costs, Timing

LEAST_BYTES = 32 << 10  # from here, the cached way alone lost to loans between distant cores
_SHORT_BYTES = 128 << 10  # the first class of size ends here, and each further one at four times as much
_CACHED_BYTES = 2 << 20  # below this, reading the clock at every step would cost a few percent
_TIMING_GAP = 17  # so only one such block in this many is timed; a prime, unlike most programs' periods
_FIRST_GAP, _LEAST_GAP = 8, 128  # blocks before a way's first trial, and between later ones
_TRIAL_RATIO = 1024  # so four blocks that go a slower way add at most 1/256 to the time
_HUGE_PAGE_BITS = 21


@inline
def has_choice(transfer: Transfer, length: int) -> bool:
    """Both ends know this, so the receiver knows to expect a frame."""
    return length >= LEAST_BYTES and bool(transfer.queue.ring)


@inline
def timing_of(costs: Costs, protocol: int) -> Timing:
    return Timing(costs.cached.address + protocol * Timing.BYTES)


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
    if not costs.blocks:  # until the first trial, the way that was quickest on most machines
        is_single_copy = (is_busy and is_huge and size_class > 1) or size_class == SIZE_CLASSES - 1
        costs.is_busy, costs.protocol = (
            is_busy,
            SINGLE_COPY if is_single_copy and transport.cross_memory else CACHED,
        )
    return costs


@inline
def _is_due_for_a_trial(costs: Costs, protocol: int) -> bool:
    """Early ones come each time the count has grown fourfold, since the first timings include page faults."""
    present, other = timing_of(costs, costs.protocol), timing_of(costs, protocol)
    quicker, slower = min(present.cost, other.cost), max(present.cost, other.cost)
    since = costs.blocks - other.last_trial
    is_affordable = since >= _LEAST_GAP and since * quicker >= _TRIAL_RATIO * (slower - quicker)
    return is_affordable or since >= 3 * other.last_trial + _FIRST_GAP


@inline
def _plan_a_trial(transport: Transport, costs: Costs, length: int) -> bool:
    """It says whether any way was due for one."""
    # For a short block, a sender that is not busy would only wait for its loan to come back.
    allows_single_copy = transport.cross_memory and (costs.is_busy or length >= _SHORT_BYTES)
    for protocol in range(SINGLE_COPY + allows_single_copy):
        if protocol != costs.protocol and _is_due_for_a_trial(costs, protocol):
            timing_of(costs, protocol).last_trial, costs.trial_protocol = costs.blocks, protocol
            # Both ends of an exchange take part, and of blocks that stay in a cache, the first is cold.
            costs.trial_blocks = (1 + costs.is_busy) * (1 + (length < _CACHED_BYTES))
            return True
    return False


@inline
def _updated(cost: int, measured: int) -> int:
    """It falls fast but rises slowly, since whatever disturbs a copy only delays it."""
    return min((cost + measured) // 2, cost + cost // 16 + 1) if measured > cost // 2 and cost else measured


@inline
def _take_report(queue: Direction) -> None:
    """Once the receiver has copied the block that was timed. A sender that idles copies at the same time."""
    costs, reported = queue.timed, atomic_load(queue.ring.report)
    if not reported:
        return
    spent = reported + queue.copy_time if costs.is_busy else max(reported, queue.copy_time)
    timing = timing_of(costs, queue.timed_protocol)
    timing.cost = _updated(timing.cost, (spent << 20) // queue.timed_bytes + 1)
    for protocol in range(SINGLE_COPY + 1):
        cost = timing_of(costs, protocol).cost
        if cost and cost + cost // 16 < timing_of(costs, costs.protocol).cost:
            costs.protocol = protocol
    queue.timed, queue.ring.report.value = Costs(0), 0  # the next timed frame releases that


@inline
def _next_protocol(transport: Transport, costs: Costs) -> int:
    protocol = costs.trial_protocol if costs.trial_blocks > 0 else costs.protocol
    return CACHED if protocol == SINGLE_COPY and not transport.cross_memory else protocol


@compiled
def choose(
    transport: Transport, transfer: Transfer, start: int, length: int, is_busy: bool, is_on_heap: bool
) -> int:
    """Set whether a block `non_temporal`, and give the `source_address` of its frame.

    The sender `is_busy` if it has copies of its own to make meanwhile. Only a transfer that `is_on_heap` until
    the receiver is through can lend.
    """
    if not start:
        return 0
    queue, middle = transfer.queue, start + length // 2
    costs = _costs_for(transport, transfer, middle, length, is_busy)
    if queue.timed:
        _take_report(queue)
    is_trial, protocol, queue.untimed = (
        costs.trial_blocks > 0,
        _next_protocol(transport, costs),
        queue.untimed + 1,
    )
    protocol = CACHED if protocol == SINGLE_COPY and not is_on_heap else protocol
    transfer.non_temporal, source_address = protocol == NON_TEMPORAL, start if protocol == SINGLE_COPY else 0
    if not is_trial and length < _CACHED_BYTES and queue.untimed < _TIMING_GAP:
        return source_address
    costs.blocks += queue.untimed
    queue.untimed = 0
    if is_trial:
        costs.trial_blocks -= 1
    elif _plan_a_trial(transport, costs, length):
        transport.page_kinds[_place_of(middle)] = 0  # Linux may have changed its pages
    if queue.timed:
        return source_address
    queue.timed, queue.timed_bytes, queue.timed_protocol, queue.copy_time = costs, length, protocol, 0
    return source_address | TIMED


@inline
def would_single_copy(transport: Transport, transfer: Transfer, start: int, length: int) -> bool:
    """A busy sender's next block."""
    if not start or not has_choice(transfer, length):
        return False
    return (
        _next_protocol(transport, _costs_for(transport, transfer, start + length // 2, length, True))
        == SINGLE_COPY
    )


@inline
def note_copy(transfer: Transfer, nanoseconds: int) -> None:
    """At either end of a timed block."""
    queue = transfer.queue
    queue.copy_time += nanoseconds
    if not transfer.sends and not transfer.left:
        atomic_release(queue.ring.report, queue.copy_time + 1)
        queue.copy_time = 0
