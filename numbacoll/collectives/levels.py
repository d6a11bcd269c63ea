"""The levels at which ranks work together: a host, groups of hosts, a site, and all sites.

At each level a rank is in a **unit**, which joins other units to form its unit of the next level. A rank has
a **server** in each of those, through which its data enters and leaves that unit, and it is the server of its
**clients**. Where the units are alike, servers and clients are the same ranks: those at the same place.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..numerics import combining_tree
from ..numerics.combining_tree import Subtree

MOST_UNITS = 32  # that join at one level, so that a rank of 1,024 hosts has 62 links

Hosts = tuple[tuple[int, ...], ...]  # the ranks of each


class Level(NamedTuple):
    """The largest units of a level between hosts, which is all that its cost depends on."""

    units: int  # that join
    hosts: int  # in one of them
    ranks: int
    subtrees: int  # of the combining tree
    is_far: bool  # the units are sites, or groups of sites


def _groupings(units: list[range], most: int) -> list[list[range]]:
    """Join neighbouring units, level by level, until one is left.

    A group has a power of two of them, so that it is a subtree wherever its hosts are.
    """
    levels = []
    while len(units) > 1:
        depth = next(depth for depth in itertools.count(1) if most**depth >= len(units))
        size = next(1 << bits for bits in itertools.count(1) if 1 << bits * depth >= len(units))
        cuts = [*range(0, len(units), size), len(units)]
        if depth > 1 and cuts[-1] - cuts[-2] < size // 2:  # its few hosts would serve too many
            cuts[-2] -= size // 2
        units = [range(units[first].start, units[end - 1].stop) for first, end in itertools.pairwise(cuts)]
        levels.append(units)
    return levels


class Hierarchy:
    """A communicator's levels. At level 0 a host's ranks join, and at level `depth` all are in one unit."""

    def __init__(self, hosts: Hosts, sites: tuple[int, ...], most: int) -> None:
        """Arrange the hosts, given the site of each, so that at `most` that many units join at a level."""
        self.hosts, self.sites, self.size = hosts, sites, sum(map(len, hosts))
        self._order = sorted(range(len(hosts)), key=sites.__getitem__)  # a unit is a range of this
        self._place_of, self._index_of = [0] * self.size, [0] * self.size
        for place, host in enumerate(self._order):
            for index, rank in enumerate(hosts[host]):
                self._place_of[rank], self._index_of[rank] = place, index
        alone = [range(place, place + 1) for place in range(len(hosts))]
        by_site = [list(own) for _, own in itertools.groupby(alone, lambda u: sites[self._order[u.start]])]
        nested = [[own, *_groupings(own, most)] for own in by_site]
        tiers = [
            [unit for own in nested for unit in own[min(level, len(own) - 1)]]
            for level in range(max(map(len, nested)))
        ]
        self._first_far = len(tiers)
        tiers += _groupings(tiers[-1], most)
        self.depth, self._covers = len(tiers), dict[int, dict[object, list[Subtree]]]()
        self._units = [[], *([unit for unit in tier for _ in unit] for tier in tiers)]  # by level and place

    def _unit(self, rank: int, level: int) -> range:
        return self._units[level][self._place_of[rank]] if level else range(rank, rank + 1)

    def _ranks_at(self, place: int) -> tuple[int, ...]:
        return self.hosts[self._order[place]]

    def is_far(self, level: int) -> bool:
        return level >= self._first_far

    def shares_unit(self, rank: int, other: int, level: int) -> bool:
        return self._unit(rank, level) == self._unit(other, level)

    def index_of(self, rank: int) -> int:
        return self._index_of[rank]

    def members(self, rank: int, level: int) -> list[int]:
        """List the ranks of a rank's unit."""
        return [r for place in self._unit(rank, level) for r in self._ranks_at(place)] if level else [rank]

    def servers(self, rank: int, level: int) -> list[int]:
        """List a rank's server in each of the units that join at a level. In its own, that is itself."""
        place = self._place_of[rank]
        if not level:
            return list(self._ranks_at(place))
        found, start, end = [], (joined := self._unit(rank, level + 1)).start, joined.stop
        while start < end:
            unit = self._units[level][start]
            ranks, start = self._ranks_at(unit[(place - start) % len(unit)]), unit.stop
            found.append(ranks[self._index_of[rank] % len(ranks)])
        return found

    def clients(self, rank: int, level: int) -> list[int]:
        """List the ranks whose server this one is at a level, with itself."""
        place, index = self._place_of[rank], self._index_of[rank]
        if not level:
            return list(self._ranks_at(place))
        joined, step = self._unit(rank, level + 1), len(self._unit(rank, level))
        places, local_size = joined[(place - joined.start) % step :: step], len(self._ranks_at(place))
        return [client for other in places for client in self._ranks_at(other)[index::local_size]]

    def _cover(self, level: int) -> dict[object, list[Subtree]]:
        if level not in self._covers:
            units, cover = (
                [self._unit(rank, level) for rank in range(self.size)],
                collections.defaultdict(list),
            )
            for subtree in combining_tree.cover(units, (0, self.size)):
                cover[units[subtree[0]]].append(subtree)
            self._covers[level] = dict(cover.items())
        return self._covers[level]

    def subtrees(self, rank: int, level: int) -> list[Subtree]:
        """List the largest subtrees of the combining tree that lie in a rank's unit, in rank order."""
        return self._cover(level)[self._unit(rank, level)]

    @functools.cached_property
    def levels(self) -> tuple[Level, ...]:
        """Describe the levels between hosts."""
        return tuple(map(self._describe, range(1, self.depth)))

    def _describe(self, level: int) -> Level:
        units = set(self._units[level])
        return Level(
            max(collections.Counter(self._units[level + 1][unit.start] for unit in units).values()),
            max(map(len, units)),
            max(sum(len(self._ranks_at(place)) for place in unit) for unit in units),
            max(map(len, self._cover(level).values())),
            self.is_far(level),
        )

    def _partial_results(self) -> int:
        """Count those that hosts and sites must send out for each element of a sum of floats."""
        levels = {1, self._first_far} - {self.depth}
        return sum(len(subtrees) for level in levels for subtrees in self._cover(level).values())

    def better_order(self) -> list[int] | None:
        """List the ranks in an order that would make sums of floats send fewer bytes, if this finds one."""
        sizes = collections.Counter(site for site, ranks in zip(self.sites, self.hosts) for _ in ranks)
        hosts = sorted(zip(self.sites, self.hosts), key=lambda own: (-sizes[own[0]], own[0], -len(own[1])))
        order, numbers = [rank for _, ranks in hosts for rank in ranks], itertools.count()
        if order == sorted(order):
            return None
        renumbered = tuple(tuple(next(numbers) for _ in ranks) for _, ranks in hosts)
        other = Hierarchy(renumbered, tuple(site for site, _ in hosts), MOST_UNITS)
        return order if other._partial_results() < self._partial_results() else None


@functools.lru_cache(8)
def hierarchy_of(hosts: Hosts, sites: tuple[int, ...], most: int = MOST_UNITS) -> Hierarchy:
    """Give a hierarchy, which the ranks of one process share."""
    return Hierarchy(hosts, sites, most)


def from_own(ranks: Sequence[int], own: int) -> list[int]:
    """List the other ranks, from the one after `own` on, so that not all begin with the same peer."""
    at = ranks.index(own)
    return [*ranks[at + 1 :], *ranks[:at]]
