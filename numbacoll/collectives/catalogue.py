"""The catalogue of algorithms, and the setting that overrides the choice among them.

For each collective, a communicator keeps the rows that apply to its topology, in this order. A call takes
the first that is not too small for it, and that accepts it. `docs/algorithms.md` has their costs.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..jit import linker
from ..jit.functions import compiled
from ..jit.structs import Array, PyObject, Words
from ..transport import steps
from ..transport.connections import Connections
from ..transport.link import Transfer
from ..transport.shm import protocols
from ..transport.shm.layout import SLOT_BYTES
from ..transport.topology import Topology
from . import allgather, allreduce, broadcast, hierarchical, reduce_scatter, scan
from .check import OVERHEAD
from .engine import MAX_DEPTH, PARTIAL_BYTES, SCAN_BYTES, Choice, Engine, Partial, Partials, place_in_choices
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


class Shape(NamedTuple):
    """What the choice depends on, which is the same on every rank."""

    ranks: int
    hosts: int

    @property
    def piggyback_bytes(self) -> int:
        return (
            _PIGGYBACK_IN_A_HOST
            if self.hosts == 1
            else SLOT_BYTES
            if self.ranks == 2
            else _PIGGYBACK_BETWEEN_HOSTS
        )


def _from_all(shape: Shape) -> int:
    return max(0, shape.piggyback_bytes // shape.ranks - OVERHEAD)


def _to_reduce(shape: Shape) -> int:
    return _PAIR_PIGGYBACK if shape == (2, 1) else _from_all(shape)


def _from_one(shape: Shape) -> int:
    return shape.piggyback_bytes - OVERHEAD


def _anywhere(shape: Shape) -> bool:
    return True


def _one_host(shape: Shape) -> bool:
    return shape.hosts == 1


def _several_hosts(shape: Shape) -> bool:
    return shape.hosts > 1


class Algorithm(NamedTuple):
    name: str
    collectives: str
    run: compiled[..., None]
    applies: Callable[[Shape], bool] = _anywhere
    most_bytes: Callable[[Shape], int] | None = None  # of one rank's array, if it goes with the check
    accepts: compiled[..., bool] | None = None  # a test of the step, with the same answer on every rank
    most_transfers: Callable[[Topology], int] = lambda topology: 2 * topology.size  # pending at once
    prepare: Callable[[Engine, Connections], None] | None = None  # it reserves its own scratch memory


_HIERARCHICAL: dict[str, Any] = {
    "applies": _several_hosts,
    "most_transfers": hierarchical.most_transfers,
    "prepare": hierarchical.prepare,
}
_REDUCING, _GATHERING = "allreduce reduce", "allgather gather alltoall"

CATALOGUE = [
    Algorithm("one_shot", _REDUCING, allreduce.one_shot, most_bytes=_to_reduce),
    Algorithm("hierarchical", _REDUCING, hierarchical.reduce, **_HIERARCHICAL),
    Algorithm(
        "one_rank", _REDUCING, allreduce.one_rank, lambda shape: shape.ranks == 1, accepts=allreduce.is_plain
    ),
    Algorithm(
        "shared_arrays", _REDUCING, allreduce.shared_arrays, _one_host, accepts=are_shared_with_targets
    ),
    Algorithm(
        "two_ranks",
        _REDUCING,
        allreduce.two_ranks,
        lambda shape: shape == (2, 1),
        accepts=allreduce.keeps_width,
    ),
    Algorithm("two_shot", _REDUCING, allreduce.two_shot, _one_host),
    Algorithm("one_shot", "reduce_scatter", reduce_scatter.one_shot, most_bytes=_from_all),
    Algorithm("hierarchical", "reduce_scatter", reduce_scatter.one_reduce_each, **_HIERARCHICAL),
    Algorithm("shared_arrays", "reduce_scatter", reduce_scatter.shared_arrays, _one_host, accepts=are_shared),
    Algorithm("slots", "reduce_scatter", reduce_scatter.slots, _one_host),
    Algorithm("one_shot", "scan", scan.one_shot, most_bytes=_from_all),
    Algorithm("subtrees", "scan", scan.subtrees),
    Algorithm("one_shot", "broadcast", broadcast.one_shot, most_bytes=_from_one),
    Algorithm("shared_arrays", "broadcast", broadcast.shared_arrays, _one_host, accepts=are_shared),
    Algorithm("direct", "broadcast", broadcast.direct, lambda shape: shape.ranks <= 2 and shape.hosts == 1),
    Algorithm("tree", "broadcast", broadcast.tree),
    Algorithm("one_shot", _GATHERING, allgather.one_shot, most_bytes=_from_all),
    Algorithm("shared_arrays", _GATHERING, allgather.shared_arrays, _one_host, accepts=are_shared),
    Algorithm("relayed", "allgather", allgather.relayed),
    Algorithm("direct", _GATHERING, allgather.direct),
]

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
        names = protocols.NAMES if key == "protocol" else [row.name for row in rows_for(key)]
        if name not in names:
            raise ValueError(f"in {VARIABLE}, {key} must be one of {', '.join(names)}; not {name!r}")
        found[key] = name
    return tuple(sorted(found.items()))


def _chain(rows: list[Algorithm], shape: Shape) -> Choice:
    following = Choice(0)
    for row in reversed(rows):
        linker.keep_for_ever(choice := Choice.new())
        choice.name, choice.run = PyObject(linker.keep_for_ever(sys.intern(row.name))), row.run.pointer
        choice.most_bytes, choice.is_brief = (
            row.most_bytes(shape) if row.most_bytes else sys.maxsize,
            bool(row.most_bytes),
        )
        if row.accepts:
            choice.accepts = row.accepts.pointer
        choice.next, following = following, choice
    return following


class _Selection(NamedTuple):
    choices: Array[Choice]
    rows: list[Algorithm]
    unmet: list[str]  # the overrides that do not apply


@functools.cache
def _selection(shape: Shape, overrides: Overrides) -> _Selection:
    choices, forced, unmet = (
        Array[Choice].of_length(place_in_choices(steps.ALLTOALL + 1, False)),
        dict(overrides),
        [],
    )
    for collective, place in COLLECTIVES.items():
        rows = [row for row in rows_for(collective) if row.applies(shape)]
        rows.sort(key=lambda row: row.name != forced.get(collective))
        choices[place_in_choices(*place)] = _chain(rows, shape)
        unmet += (
            [f"{collective}={forced[collective]}"]
            if forced.get(collective, rows[0].name) != rows[0].name
            else []
        )
    return _Selection(choices, [row for row in CATALOGUE if row.applies(shape)], unmet)


def prepare(engine: Engine, connections: Connections, overrides: Overrides) -> None:
    """Choose a communicator's algorithms and reserve their memory, once its transport has connected."""
    topology, reserve = connections.topology, connections.reserve
    size, shape = topology.size, Shape(topology.size, len(topology.hosts))
    engine.choices, rows, unmet = _selection(shape, overrides)
    if unmet:
        text = f"{VARIABLE} has {', '.join(unmet)}, which {size} ranks on {shape.hosts} hosts cannot use"
        connections.channel.job.warn_once("algorithm", text, always=True)
    if protocol := dict(overrides).get("protocol"):
        engine.fixed_protocol = 1 + protocols.NAMES.index(protocol)
    engine.piggyback_bytes = shape.piggyback_bytes
    engine.posts, engine.shared = Words(reserve(8 * size)), Words(reserve(16 * size))
    engine.values = Partials(reserve(size * Partial.BYTES))
    engine.partials, engine.gathered = reserve(MAX_DEPTH * PARTIAL_BYTES), reserve(SLOT_BYTES)
    engine.results, engine.prefixes = reserve(2 * SLOT_BYTES), reserve(MAX_DEPTH * SCAN_BYTES)
    pool_bytes = (MAX_DEPTH + max(row.most_transfers(topology) for row in rows)) * Transfer.BYTES
    engine.unused = Transfer(start := reserve(pool_bytes))
    engine.pool_end = start + pool_bytes
    for prepare_row in {row.prepare for row in rows if row.prepare}:
        prepare_row(engine, connections)
