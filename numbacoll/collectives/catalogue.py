"""The catalogue of algorithms, and the setting that overrides the choice among them.

For each collective, a communicator keeps the rows that apply to its topology. Within a host, a call takes the
first that is not too small for it, and that accepts it. Between hosts, each row has the sizes at which its
cost is the least. `docs/algorithms.md` describes them.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..jit import linker
from ..jit.functions import compiled
from ..jit.structs import Array, PyObject
from ..transport import steps
from ..transport.shm import protocols
from ..transport.shm.layout import SLOT_BYTES
from . import allgather, allreduce, broadcast, cost, hierarchical, reduce_scatter, scan
from .check import OVERHEAD
from .cost import Cost, Shape
from .engine import Choice, place_in_choices
from .hierarchical import Situation
from .pipeline import pipelined, with_the_check
from .schedule import ScheduleWriter
from .shared_arrays import are_shared, are_shared_with_targets

VARIABLE = "NUMBACOLL_ALGORITHMS"

# By name, a collective's kind of step, and whether it has a root
COLLECTIVES = {
    "allreduce": (steps.REDUCE, False),
    "reduce": (steps.REDUCE, True),
    "reduce_scatter": (steps.REDUCE_SCATTER, False),
    "scan": (steps.SCAN, False),
    "broadcast": (steps.BROADCAST, True),
    "allgather": (steps.GATHER, False),
    "gather": (steps.GATHER, True),
    "alltoall": (steps.ALLTOALL, False),
}

# The bytes that all ranks together may send with the check. Past these, working in slices is faster.
_PIGGYBACK_IN_A_HOST, _PIGGYBACK_BETWEEN_HOSTS = 33 << 10, 128 << 10
_PAIR_PIGGYBACK = 32 << 10  # for each of two ranks that reduce, since one barrier then beats two
_SIZES = [1 << bits for bits in range(6, 31)]  # at which costs are compared


def piggyback_bytes(shape: Shape) -> int:
    """Give the bytes that all ranks together may show to all with the check."""
    if shape.hosts == 1:
        return _PIGGYBACK_IN_A_HOST
    return SLOT_BYTES if shape.ranks == 2 else _PIGGYBACK_BETWEEN_HOSTS


def _from_all(shape: Shape) -> int:
    return max(0, piggyback_bytes(shape) // shape.ranks - OVERHEAD)


def _from_one(shape: Shape) -> int:
    return piggyback_bytes(shape) - OVERHEAD


def _to_reduce(shape: Shape) -> int:
    return _PAIR_PIGGYBACK if shape.ranks == 2 else _from_all(shape)


def _half_a_slot(shape: Shape) -> int:
    """A result of halves may be twice as wide as they are."""
    return SLOT_BYTES // 2


def _share_of_a_slot(shape: Shape) -> int:
    return SLOT_BYTES // max(shape.local_size, 2)


def _one_host(shape: Shape) -> bool:
    return shape.hosts == 1


def _several_hosts(shape: Shape) -> bool:
    return shape.hosts > 1


class Algorithm(NamedTuple):
    name: str
    collectives: str
    run: compiled[..., None]
    applies: Callable[[Shape], bool] = _one_host
    most_bytes: Callable[[Shape], int] | None = None  # of one rank's array, if it goes with the check
    accepts: compiled[..., bool] | None = None  # a test of the step, with the same answer on every rank
    cost: Cost | None = None
    write: Callable[[Situation], ScheduleWriter] | None = None  # its schedule, if `run` needs one
    cuts_chunks: bool = True  # into a piece for each peer


def _between_hosts(
    name: str,
    collectives: str,
    run: compiled[..., None],
    cost: Cost,
    write: Callable[[Situation], ScheduleWriter] | None = None,
    most_bytes: Callable[[Shape], int] | None = None,
) -> Algorithm:
    return Algorithm(name, collectives, run, _several_hosts, most_bytes, None, cost, write)


def _carried(
    name: str,
    collectives: str,
    cost: Cost,
    write: Callable[[Situation], ScheduleWriter],
    most: Callable[[Shape], int],
) -> Algorithm:
    return _between_hosts(name, collectives, with_the_check, cost, write, most)


def _in_levels(collectives: str, cost: Cost, write: Callable[[Situation], ScheduleWriter]) -> Algorithm:
    return _between_hosts("hierarchical", collectives, pipelined, cost, write)


_REDUCING, _GATHERING = "allreduce reduce", "allgather gather"
_MOVING = f"{_GATHERING} alltoall"

CATALOGUE = [
    # Within a host
    Algorithm("one_shot", _REDUCING, allreduce.one_shot, most_bytes=_to_reduce),
    Algorithm("one_rank", _REDUCING, allreduce.one_rank, lambda s: s.ranks == 1, accepts=allreduce.is_plain),
    Algorithm("shared_arrays", _REDUCING, allreduce.shared_arrays, accepts=are_shared_with_targets),
    Algorithm(
        "two_ranks", _REDUCING, allreduce.two_ranks, lambda s: s[:2] == (2, 1), accepts=allreduce.keeps_width
    ),
    Algorithm("two_shot", _REDUCING, allreduce.two_shot),
    Algorithm("one_shot", "reduce_scatter", reduce_scatter.one_shot, most_bytes=_from_all),
    Algorithm("shared_arrays", "reduce_scatter", reduce_scatter.shared_arrays, accepts=are_shared),
    Algorithm("slots", "reduce_scatter", reduce_scatter.slots),
    Algorithm("one_shot", "scan", scan.one_shot, most_bytes=_from_all),
    Algorithm("subtrees", "scan", scan.subtrees),
    Algorithm("one_shot", "broadcast", broadcast.one_shot, most_bytes=_from_one),
    Algorithm("shared_arrays", "broadcast", broadcast.shared_arrays, accepts=are_shared),
    Algorithm("direct", "broadcast", broadcast.direct, lambda s: s.ranks <= 2 and s.hosts == 1),
    Algorithm("slots", "broadcast", broadcast.slots),
    Algorithm("one_shot", _MOVING, allgather.one_shot, most_bytes=_from_all),
    Algorithm("shared_arrays", _MOVING, allgather.shared_arrays, accepts=are_shared),
    Algorithm("slots", "allgather", allgather.slots, lambda s: s.ranks > 1 and s.hosts == 1),
    Algorithm("direct", _MOVING, allgather.direct),
    # Between hosts
    _carried("one_shot", _REDUCING, cost.exchanged_reduction, hierarchical.exchanged_reduction, _half_a_slot),
    _carried("two_shot", _REDUCING, cost.two_shot_reduction, hierarchical.reduction, _half_a_slot),
    _in_levels(_REDUCING, cost.pipelined_reduction, hierarchical.reduction),
    _carried(
        "one_shot", "reduce_scatter", cost.scattered_reduction, hierarchical.reduce_scatter, _half_a_slot
    ),
    _in_levels("reduce_scatter", cost.pipelined_reduce_scatter, hierarchical.reduce_scatter),
    _between_hosts("one_shot", "scan", scan.one_shot, cost.published_by_all, most_bytes=_from_all),
    _between_hosts("doubling", "scan", scan.doubling, cost.pipelined_scan, hierarchical.scan)._replace(
        cuts_chunks=False
    ),
    _between_hosts("one_shot", "broadcast", broadcast.one_shot, cost.published_by_one, most_bytes=_from_one),
    _in_levels("broadcast", cost.pipelined_broadcast, hierarchical.broadcast),
    _between_hosts("one_shot", _GATHERING, allgather.one_shot, cost.published_by_all, most_bytes=_from_all),
    _between_hosts("direct", _GATHERING, allgather.direct, cost.direct_allgather),
    _in_levels(_GATHERING, cost.pipelined_allgather, hierarchical.allgather),
    _carried("one_shot", "alltoall", cost.routed_alltoall, hierarchical.alltoall, _share_of_a_slot),
    _between_hosts("direct", "alltoall", allgather.direct, cost.direct_alltoall),
    _in_levels("alltoall", cost.pipelined_alltoall, hierarchical.alltoall),
]

# It is not chosen, but asked for by a call's `compress`.
QUANTIZED = Algorithm(
    "quantized", "allreduce", pipelined, _several_hosts, write=hierarchical.quantized_reduction
)

Overrides = tuple[tuple[str, str], ...]  # pairs of a collective, or "protocol", and a name


def rows_for(collective: str) -> list[Algorithm]:
    return [row for row in CATALOGUE if collective in row.collectives.split()]


def overrides_in(environment: Mapping[str, str] = os.environ) -> Overrides:
    """Read the setting, such as `allreduce=two_shot,protocol=copy`."""
    found = {}
    for entry in filter(None, map(str.strip, environment.get(VARIABLE, "").split(","))):
        key, _, name = map(str.strip, entry.partition("="))
        if key != "protocol" and key not in COLLECTIVES:
            raise ValueError(
                f"{VARIABLE} names {key!r}, which is not one of {', '.join(COLLECTIVES)} or protocol"
            )
        names = (
            protocols.NAMES if key == "protocol" else list(dict.fromkeys(row.name for row in rows_for(key)))
        )
        if name not in names:
            raise ValueError(f"in {VARIABLE}, {key} must be one of {', '.join(names)}; not {name!r}")
        found[key] = name
    return tuple(sorted(found.items()))


def scheduled(name: str, kind: int) -> Algorithm:
    """Find the row that writes the schedule for a kind of step."""
    collective = next(collective for collective, place in COLLECTIVES.items() if place[0] == kind)
    return next(row for row in [*rows_for(collective), QUANTIZED] if row.name == name and row.write)


_Ranges = tuple[tuple[Algorithm, int], ...]  # rows, each with the most bytes that it is given


def _capacity(row: Algorithm, shape: Shape) -> int:
    return row.most_bytes(shape) if row.most_bytes else sys.maxsize


def _cheapest(rows: list[Algorithm], shape: Shape) -> _Ranges:
    """Give each row the sizes at which it costs the least. Of two that tie, the earlier wins."""
    lines = [(*cost.as_line(row.cost, shape), _capacity(row, shape), row) for row in rows if row.cost]
    ranges: list[tuple[Algorithm, int]] = []
    for size in sorted({*_SIZES, *(line[2] for line in lines)}):
        able = [line for line in lines if size <= line[2]]
        row = min(able, key=lambda line: round(line[0] + line[1] * min(size, _SIZES[-1]), 9))[3]
        ranges[len(ranges) - bool(ranges and ranges[-1][0] is row) :] = [(row, size)]
    return tuple(ranges)


@functools.cache
def _chain(ranges: _Ranges, is_within_a_host: bool) -> Choice:
    following = Choice(0)
    for row, most_bytes in reversed(ranges):
        linker.keep_for_ever(choice := Choice.new())
        choice.name, choice.run = PyObject(linker.keep_for_ever(sys.intern(row.name))), row.run.pointer
        choice.most_bytes, choice.is_brief = most_bytes, is_within_a_host and bool(row.most_bytes)
        if row.accepts:
            choice.accepts = row.accepts.pointer
        choice.next, following = following, choice
    return following


class Selection(NamedTuple):
    choices: Array[Choice]  # by `place_in_choices`
    spare_bytes: int  # that are better broadcast with the check than after it
    unmet: list[str]  # the overrides that do not apply


@functools.lru_cache(64)
def selection(shape: Shape, overrides: Overrides) -> Selection:
    """Choose every collective's algorithms. The caller keeps the result for as long as it uses them."""
    choices, unmet = Array[Choice].of_length(place_in_choices(steps.ALLTOALL + 1, False)), []
    ranges: dict[str, _Ranges] = {}
    for collective, place in COLLECTIVES.items():
        rows, name = (
            [row for row in rows_for(collective) if row.applies(shape)],
            dict(overrides).get(collective),
        )
        in_order = tuple((row, _capacity(row, shape)) for row in rows)
        ranges[collective] = in_order if shape.hosts == 1 else _cheapest(rows, shape)
        forced = tuple(pair for pair in in_order if pair[0].name == name)
        choices[place_in_choices(*place)] = _chain(forced + ranges[collective], shape.hosts == 1)
        unmet += [f"{collective}={name}"] * bool(name and not forced)
    first, most_bytes = ranges["broadcast"][0]
    return Selection(choices, most_bytes + OVERHEAD if first.most_bytes else 0, unmet)
