"""The seconds that an algorithm between hosts is expected to take, by the bytes of one rank's array.

A hop takes one latency, some CPU for each message, and the time of its bytes. All hosts of a site share one
link to the other sites. Every rank computes the same figures, so all choose the same algorithm.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..transport.geography import Geography
from .levels import Level

MOST_LINKS = 256  # that a rank opens for an algorithm in which all ranks talk to each other

# The rate of a long path is unknown. To guess too low costs a trip, and to guess too high has no bound, so
# a trip is taken to be worth no more than this, which is what a few idle connections send at once.
_TRIP_BYTES = 64 << 10
_SUMMING_RATE = 5e9  # the bytes of operands in a second


class Shape(NamedTuple):
    """What the choice depends on, which is the same on every rank."""

    ranks: int
    hosts: int
    local_size: int = 1  # of the largest host
    check: tuple[Level, ...] = ()  # the levels of the check, and of what goes with it
    bulk: tuple[Level, ...] = ()  # those of the rest
    geography: Geography = Geography()


Cost = Callable[[Shape, int], float]  # it grows in a straight line


def as_line(cost: Cost, shape: Shape) -> tuple[float, float]:
    """Give a cost's seconds for no bytes, and those that each byte adds."""
    fixed = cost(shape, 0)
    return fixed, (cost(shape, 1 << 30) - fixed) / (1 << 30) if fixed < math.inf else 0


def latency_of(geography: Geography, is_far: bool) -> float:
    return geography.far if is_far else geography.near


def sure_rate(geography: Geography, is_far: bool) -> float:
    """Give the rate that a choice may count on."""
    return min(geography.rate, _TRIP_BYTES / latency_of(geography, is_far))


def _sending(shape: Shape, level: Level, size: float) -> float:
    """Give the time for which each host sends that many bytes at a level."""
    return size * (level.hosts if level.is_far else 1) / sure_rate(shape.geography, level.is_far)


def _hops(shape: Shape, levels: tuple[Level, ...], to_each: Callable[[Level], float]) -> float:
    """Give the time of a hop at each level, in which a host sends that many bytes to each other unit."""
    return sum(
        latency_of(shape.geography, level.is_far)
        + (level.units - 1) * (shape.geography.overhead + _sending(shape, level, to_each(level)))
        for level in levels
    )


def check(shape: Shape) -> float:
    return _hops(shape, shape.check, lambda level: 0)


def _scatter(shape: Shape, levels: tuple[Level, ...], size: int) -> float:
    return _hops(shape, levels, lambda level: size * level.subtrees / level.hosts / level.units)


def _spread(shape: Shape, levels: tuple[Level, ...], size: int) -> float:
    return _hops(shape, levels, lambda level: size / level.hosts / level.units)


def _alone(shape: Shape, size: int) -> float:
    """Give the time that a host's first rank takes to combine for all of the host's."""
    return (shape.local_size - 1) * size / _SUMMING_RATE


def exchanged_reduction(shape: Shape, size: int) -> float:
    summing = sum(level.units * level.subtrees for level in shape.check) * size / _SUMMING_RATE
    return _hops(shape, shape.check, lambda level: size * level.subtrees) + summing + _alone(shape, size)


def scattered_reduction(shape: Shape, size: int) -> float:
    return _scatter(shape, shape.check, size) + size / _SUMMING_RATE + _alone(shape, size)


def two_shot_reduction(shape: Shape, size: int) -> float:
    return scattered_reduction(shape, size) + _spread(shape, shape.check, size)


def pipelined_reduce_scatter(shape: Shape, size: int) -> float:
    return check(shape) + _scatter(shape, shape.bulk, size) + size / _SUMMING_RATE


def pipelined_reduction(shape: Shape, size: int) -> float:
    return pipelined_reduce_scatter(shape, size) + _spread(shape, shape.bulk, size)


def published_by_one(shape: Shape, size: int) -> float:
    return _hops(shape, shape.check, lambda level: size)


def published_by_all(shape: Shape, size: int) -> float:
    return _hops(shape, shape.check, lambda level: size * level.ranks)


def pipelined_broadcast(shape: Shape, size: int) -> float:
    """Its hops use different links at the same time, so the slowest of them counts."""
    slowest = max(size / sure_rate(shape.geography, level.is_far) for level in shape.bulk)
    return check(shape) + 2 * _hops(shape, shape.bulk, lambda level: 0) + slowest


def pipelined_allgather(shape: Shape, size: int) -> float:
    return check(shape) + _spread(shape, shape.bulk, size * shape.ranks)


def _routed(shape: Shape, levels: tuple[Level, ...], size: int) -> float:
    return _hops(shape, levels, lambda level: size * shape.local_size / level.units)


def routed_alltoall(shape: Shape, size: int) -> float:
    return _routed(shape, shape.check, size) + 2 * _alone(shape, size)


def pipelined_alltoall(shape: Shape, size: int) -> float:
    return check(shape) + _routed(shape, shape.bulk, size)


def _peers(shape: Shape) -> Iterator[tuple[Level, int]]:
    """Yield each level with the count of ranks that a rank first meets there."""
    for level, joined in zip(shape.bulk, [*(above.ranks for above in shape.bulk[1:]), shape.ranks]):
        yield level, min(joined - joined // level.units, shape.ranks - 1)


def direct_allgather(shape: Shape, size: float) -> float:
    if shape.ranks - shape.local_size > MOST_LINKS:
        return math.inf
    sending = sum(_sending(shape, level, size * shape.local_size * peers) for level, peers in _peers(shape))
    latency = latency_of(shape.geography, shape.bulk[-1].is_far)
    return check(shape) + latency + (shape.hosts - 1) * shape.geography.overhead + sending


def direct_alltoall(shape: Shape, size: int) -> float:
    return direct_allgather(shape, size / shape.ranks)


def pipelined_scan(shape: Shape, size: int) -> float:
    return check(shape) + sum(
        math.ceil(math.log2(level.units))
        * (latency_of(shape.geography, level.is_far) + _sending(shape, level, size * shape.local_size))
        for level in shape.bulk
    )
