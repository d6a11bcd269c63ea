"""What a world's ranks have agreed about the network between their hosts: its sites, latencies and rate."""

import os
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

VARIABLE = "NUMBACOLL_SITE"
USUAL_RATE = 1.25e9  # in bytes a second, for an interface that does not tell its own

# Hosts are near if their round trip is under the first, or under the second times the world's shortest.
_NEAR_SECONDS, _NEAR_FACTOR = 2e-3, 4
_WAKING_SECONDS = 10e-6  # what a trip takes beyond the kernels' own


class Geography(NamedTuple):
    """It is the same on every rank. Its defaults stand until the world has measured itself."""

    sites: tuple[int, ...] = ()  # by rank in the world, or empty for one site
    near: float = 1e-3  # the seconds of a one-way trip within a site
    far: float = 1e-3  # and between sites
    rate: float = USUAL_RATE  # of the slowest host's interface
    overhead: float = 5e-6  # the seconds of CPU that a message takes


class HostReport(NamedTuple):
    """What a host knows by itself."""

    name: int  # a hash of the name that the user has given its site, or 0
    rate: float
    round_trips: Mapping[int, float]  # in seconds, to some other hosts


def own_site_name() -> int:
    """Give a hash of the name that the user has given this host's site, or 0 if there is none."""
    name = os.environ.get(VARIABLE, "").strip()
    return zlib.crc32(os.fsencode(name)) >> 1 or 1 if name else 0


def _joined(count: int, pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Give for each host the first that those pairs connect it to."""
    first = list(range(count))

    def first_of(host: int) -> int:
        while first[host] != host:
            first[host] = first[first[host]]
            host = first[host]
        return host

    for pair in pairs:
        low, high = sorted(map(first_of, pair))
        first[high] = low
    return list(map(first_of, range(count)))


def agreed(reports: Sequence[HostReport], host_of: Sequence[int]) -> Geography:
    """Make one picture of all hosts' reports. A host with no name for its site takes a near host's."""
    trips = {(a, b): seconds for a, report in enumerate(reports) for b, seconds in report.round_trips.items()}
    limit = max(_NEAR_SECONDS, _NEAR_FACTOR * min(trips.values()))
    clusters = _joined(len(reports), [pair for pair, seconds in trips.items() if seconds < limit])
    names = {cluster: report.name for cluster, report in [*zip(clusters, reports)][::-1] if report.name}
    labels = [report.name or names.get(cluster, -cluster) for cluster, report in zip(clusters, reports)]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    within = sorted(seconds for (a, b), seconds in trips.items() if labels[a] == labels[b]) or [0]
    between = [seconds for (a, b), seconds in trips.items() if labels[a] != labels[b]] or within
    return Geography(
        tuple(numbers[labels[host]] for host in host_of),
        within[len(within) // 2] / 2 + _WAKING_SECONDS,
        max(between) / 2 + _WAKING_SECONDS,
        min(report.rate for report in reports),
    )
