"""Chooses how a large block travels: through the ring in one of three ways, or in a single copy.

Which is quickest depends on the cores' distance and the block's pages, by factors of two to five. So each
pair of ranks times the protocols for each size of block, and takes the quickest. Only copies are timed, so a
late peer changes nothing.

The two share their `Costs`, since a rank that fills a ring and also reads the other's memory does the work of
both. They take no lock: a preamble says how its block travels, so a lost update can only cost time.
"""

from ...jit.functions import compiled, inline
from ...jit.intrinsics import atomic_load, atomic_release
from ..link import EVICT, TIMED, Link, Transfer
from ..state import Transport
from .layout import (
    COPY,
    EVICTING,
    NON_TEMPORAL,
    SINGLE_COPY,
    SIZE_CLASSES,
    Costs,
    CostsBySize,
    RankHeader,
    Ring,
    Timing,
)

NAMES = ("evicting", "copy", "non_temporal", "single_copy")
LEAST_BYTES = 32 << 10  # from here, a single copy may win between distant cores
_SHORT_BYTES = 128 << 10  # the first class of size ends here, and each further one at four times as much
_CACHED_BYTES = 2 << 20  # below this, reading the clock at every step would cost a few percent
_TIMING_GAP = 17  # so only one such block in this many is timed; a prime, unlike most programs' periods
_FIRST_GAP, _LEAST_GAP = 8, 128  # blocks before a protocol's first trial, and between later ones
_TRIAL_RATIO = 256  # so the blocks of a trial that take a slower protocol add at most 1/256 to the time


class RingLink(Link):
    """One end of a ring."""

    ring: Ring
    ring_bytes: int
    position: int  # this end's counter in the ring
    limit: int  # how far it may go, by the last look at the other end's
    told: int  # the reader's position, as the writer knows it
    peer_header: RankHeader
    single_copies: int

    costs: CostsBySize
    copy_time: int  # this end's nanoseconds for the block that is timed
    timed: Costs  # the writer's, until it has the report
    timed_bytes: int
    timed_protocol: int
    timed_busy: bool
    untimed: int  # blocks since the last


@inline
def _timing_of(costs: Costs, protocol: int) -> Timing:
    return Timing(costs.evicting.address + protocol * Timing.BYTES)


@inline
def _costs_for(transport: Transport, link: RingLink, length: int, is_busy: bool) -> Costs:
    size_class = 0
    while size_class < SIZE_CLASSES - 1 and length >= _SHORT_BYTES << 2 * size_class:
        size_class += 1
    costs = link.costs[size_class]
    if not costs.blocks:  # until the first trial, the one that is quickest on most machines
        is_long = (is_busy and size_class > 1) or size_class == SIZE_CLASSES - 1
        costs.protocol = SINGLE_COPY if is_long and transport.cross_memory else EVICTING
    return costs


@inline
def _is_due_for_a_trial(costs: Costs, protocol: int, lap: int) -> bool:
    """Tell whether to time a protocol.

    The first timings include page faults, so early trials are frequent.
    """
    present, other = _timing_of(costs, costs.protocol), _timing_of(costs, protocol)
    quicker, slower = min(present.cost, other.cost), max(present.cost, other.cost)
    since = costs.blocks - other.last_trial
    is_affordable = since >= _LEAST_GAP and since * quicker >= _TRIAL_RATIO * (4 + lap) * (slower - quicker)
    return is_affordable or since >= 3 * other.last_trial + _FIRST_GAP


@inline
def _allows_single_copy(transport: Transport, length: int, is_busy: bool) -> bool:
    """Tell whether it may pay. For a short block, a sender that is not busy would only wait for it."""
    return transport.cross_memory and (is_busy or length >= _SHORT_BYTES)


@inline
def _plan_a_trial(transport: Transport, costs: Costs, length: int, is_busy: bool, lap: int) -> None:
    for protocol in range(SINGLE_COPY + _allows_single_copy(transport, length, is_busy)):
        if protocol != costs.protocol and _is_due_for_a_trial(costs, protocol, lap):
            _timing_of(costs, protocol).last_trial, costs.trial_protocol = costs.blocks, protocol
            # Both ends of an exchange take part, and of blocks that stay in a cache, the first is cold.
            costs.trial_blocks = (1 + is_busy) * (1 + (length < _CACHED_BYTES))
            costs.warm_up = 0 if protocol == SINGLE_COPY else lap
            return


@inline
def _updated(cost: int, measured: int) -> int:
    """Give a new estimate, which falls fast but rises slowly, since a disturbance only delays a copy."""
    return min((cost + measured) // 2, cost + cost // 16 + 1) if measured > cost // 2 and cost else measured


@inline
def _take_report(link: RingLink) -> None:
    """Update the costs, once the receiver has copied the timed block. An idle sender's copy overlaps that."""
    costs, reported = link.timed, atomic_load(link.ring.report)
    if not reported:
        return
    spent = reported + link.copy_time if link.timed_busy else max(reported, link.copy_time)
    timing = _timing_of(costs, link.timed_protocol)
    timing.cost = _updated(timing.cost, (spent << 20) // link.timed_bytes + 1)
    for protocol in range(SINGLE_COPY + 1):
        cost = _timing_of(costs, protocol).cost
        if cost and cost + cost // 16 < _timing_of(costs, costs.protocol).cost:
            costs.protocol = protocol
    link.timed, link.ring.report.value = Costs(0), 0  # the next timed preamble releases that


@inline
def _next_protocol(transport: Transport, costs: Costs, length: int, is_busy: bool) -> int:
    if transport.fixed_protocol:
        is_barred = transport.fixed_protocol - 1 == SINGLE_COPY and not transport.cross_memory
        return COPY if is_barred else transport.fixed_protocol - 1
    protocol = costs.trial_protocol if costs.trial_blocks > 0 else costs.protocol
    return (
        COPY if protocol == SINGLE_COPY and not _allows_single_copy(transport, length, is_busy) else protocol
    )


@compiled
def choose(transport: Transport, transfer: Transfer, start: int) -> int:
    """Choose the protocol of a send whose payload lies at `start`, and give its `source_address`."""
    link, length, is_busy = RingLink(transfer.link.address), transfer.left, transfer.is_busy
    costs = _costs_for(transport, link, length, is_busy)
    if link.timed:
        _take_report(link)
    is_trial, protocol = costs.trial_blocks > 0, _next_protocol(transport, costs, length, is_busy)
    protocol = COPY if protocol == SINGLE_COPY and transfer.is_urgent else protocol
    transfer.non_temporal, address = protocol == NON_TEMPORAL, start if protocol == SINGLE_COPY else 0
    address |= EVICT if protocol == EVICTING else 0
    link.untimed += 1
    if costs.warm_up > 0:
        costs.warm_up -= 1
        return address
    if not is_trial and length < _CACHED_BYTES and link.untimed < _TIMING_GAP:
        return address
    costs.blocks += link.untimed
    link.untimed = 0
    lap = 2 * (link.ring_bytes // length)  # the blocks that fill the rings of both directions
    if is_trial:
        costs.trial_blocks -= 1
        costs.warm_up = 0 if costs.trial_blocks or protocol == SINGLE_COPY else lap
    else:
        _plan_a_trial(transport, costs, length, is_busy, lap)
    if link.timed:
        return address
    link.timed, link.timed_bytes, link.timed_protocol, link.timed_busy = costs, length, protocol, is_busy
    link.copy_time = 0
    return address | TIMED


@inline
def would_single_copy(transport: Transport, link: Link, length: int) -> bool:
    """Tell whether a busy sender's next contiguous block of that length would go in a single copy."""
    if length < LEAST_BYTES:
        return False
    costs = _costs_for(transport, RingLink(link.address), length, True)
    return _next_protocol(transport, costs, length, True) == SINGLE_COPY


@inline
def note_copy(transfer: Transfer, nanoseconds: int) -> None:
    """Add to the time of a timed block, at either end."""
    link = RingLink(transfer.link.address)
    link.copy_time += nanoseconds
    if not link.sends and not transfer.left:
        atomic_release(link.ring.report, link.copy_time + 1)
        link.copy_time = 0
