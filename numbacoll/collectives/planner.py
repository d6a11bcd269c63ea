"""`Planner` chooses a communicator's algorithms, and writes the schedules of those between hosts."""

import itertools

from numbacoll_tracker.protocol import name_ranks

from ..jit.builds import IS_CHECKED
from ..jit.structs import Array, Inline, PyObject, Words
from ..transport.connections import Connections
from ..transport.geography import Geography
from ..transport.link import Preamble
from ..transport.shm import protocols
from ..transport.shm.layout import SLOT_BYTES
from ..transport.shm.memory import GuardedMapping, Mapping
from ..transport.steps import BROADCAST
from . import catalogue, cost, pipeline
from .cost import Shape
from .engine import MAX_DEPTH, PARTIAL_BYTES, SCAN_BYTES, Engine, Partial, Partials, Round
from .hierarchical import Situation
from .levels import MOST_UNITS, Hierarchy, from_own, hierarchy_of
from .schedule import RankSchedule
from .tree_reduce import ReduceStep

_MOST_WINDOW = 32 << 20  # for one hop, which keeps 10 Gbit/s busy at a round trip of 50 ms
_MOST_CHUNK = 16 << 20
_LEAST_PIECE, _MOST_PIECE = 8 << 10, 512 << 10  # the bytes of one transfer
# A transfer lasts at least this long, which is ten times its CPU. Where all hops take the same links, nothing
# is gained by passing a chunk on soon, so it is the second.
_PIECE_SECONDS, _FLAT_PIECE_SECONDS = 50e-6, 200e-6
_CODED_SHARE = 8  # the most that a wire format divides the bytes by


def _fan_out(hosts: int, geography: Geography) -> int:
    """Choose how many units join at a level of the check. Where a trip is cheap, messages cost more."""

    def seconds(most: int) -> float:
        depth = next(depth for depth in itertools.count(1) if most**depth >= hosts)
        return depth * (geography.near + (hosts ** (1 / depth) - 1) * geography.overhead)

    return min((MOST_UNITS, 16, 8, 4), key=seconds)


def _in_order(ranks: list[int]) -> str:
    runs = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    texts = [name_ranks([rank for _, rank in run]).partition(" ")[2] for _, run in runs]
    return ", ".join(texts[:32]) + ", ..." * (len(texts) > 32)


class Planner:
    def __init__(self, engine: Engine, connections: Connections, overrides: catalogue.Overrides) -> None:
        """Reserve the algorithms' memory and choose them, once the transport has connected."""
        self._engine, self._connections, self._overrides = engine, connections, overrides
        self._schedules, self._rounds = list[RankSchedule](), list[object]()
        size, reserve = engine.size, connections.reserve
        connections.keep(self)
        engine.planner = PyObject(id(self))
        if protocol := dict(overrides).get("protocol"):
            engine.fixed_protocol = 1 + protocols.NAMES.index(protocol)
        engine.posts, engine.shared = Words(reserve(8 * size)), Words(reserve(16 * size))
        engine.values = Partials(reserve(size * Partial.BYTES))
        engine.partials, engine.gathered = reserve(MAX_DEPTH * PARTIAL_BYTES), reserve(SLOT_BYTES)
        engine.results, engine.prefixes = reserve(2 * SLOT_BYTES), reserve(MAX_DEPTH * SCAN_BYTES)
        self.choose()

    def choose(self) -> None:
        """Choose by what the world knows of its network. All ranks do so between the same two calls."""
        engine, connections = self._engine, self._connections
        shape = Shape(engine.size, 1) if engine.host_count == 1 else self._arrange()
        self._selection = selection = catalogue.selection(shape, self._overrides)
        engine.choices, engine.schedules = selection.choices, 0
        engine.piggyback_bytes, engine.spare_bytes = catalogue.piggyback_bytes(shape), selection.spare_bytes
        if selection.unmet:
            unmet, where = ", ".join(selection.unmet), f"{shape.ranks} ranks on {shape.hosts} hosts"
            text = f"{catalogue.VARIABLE} has {unmet}, which {where} cannot use"
            connections.channel.job.warn_once("algorithm", text, always=True)

    def _arrange(self) -> Shape:
        connections = self._connections
        self._geography, hosts = connections.fabric.geography, tuple(map(tuple, connections.topology.hosts))
        sites = connections.sites()
        fan_out = _fan_out(max(map(sites.count, set(sites))), self._geography)
        self._check, self._bulk = hierarchy_of(hosts, sites, fan_out), hierarchy_of(hosts, sites)
        if not self._engine.index:
            self._install_rounds()
        local_size, levels = max(map(len, hosts)), (self._check.levels, self._bulk.levels)
        return Shape(self._engine.size, len(hosts), local_size, *levels, self._geography._replace(sites=()))

    def _install_rounds(self) -> None:
        engine, hierarchy, rank = self._engine, self._check, self._engine.rank
        engine.rounds = rounds = Array[Inline[Round]].of_length(hierarchy.depth)
        engine.round_count, self._rounds, most = hierarchy.depth - 1, [rounds], 0
        for level, this_round in enumerate(rounds.first(engine.round_count), 1):
            servers = from_own(hierarchy.servers(rank, level), rank)
            clients = from_own([c for c in hierarchy.clients(rank, level) if not hierarchy.index_of(c)], rank)
            this_round.servers, this_round.clients = lists = Words.of(servers), Words.of(clients)
            this_round.server_count, this_round.client_count = len(servers), len(clients)
            self._rounds.append(lists)
            most = max(most, len(servers), len(clients))
        engine.heard, engine.told = preambles = [Array[Inline[Preamble]].of_length(most) for _ in range(2)]
        self._rounds.append(preambles)

    def tell_of_a_better_order(self) -> None:
        if order := self._bulk.better_order():
            self._connections.channel.job.warn_once(
                "layout",
                "sums of floats send extra bytes between hosts to keep their bits, since ranks that are "
                "neighbours by number are apart; number the ranks in this order, as with "
                f"split(0, key=...): {_in_order(order)}",
                always=True,
            )

    # What compiled code asks for

    def _windows(self, hierarchy: Hierarchy, share: int) -> list[int]:
        geography = self._geography
        latencies = (cost.latency_of(geography, hierarchy.is_far(n)) for n in range(1, hierarchy.depth))
        # A hop may carry only half of a chunk, as each of the two between a pair does.
        return [0, *(min(int(2 * share * geography.rate * own), _MOST_WINDOW) for own in latencies)]

    def _least_piece(self, row: catalogue.Algorithm, step: ReduceStep, hierarchy: Hierarchy) -> int:
        if row is catalogue.QUANTIZED:  # its bits depend on its chunks, so those follow from nothing measured
            return _CODED_SHARE * _LEAST_PIECE
        is_far = hierarchy.is_far(hierarchy.depth - 1)
        seconds = _PIECE_SECONDS if is_far or step.kind == BROADCAST else _FLAT_PIECE_SECONDS
        return max(_LEAST_PIECE, int(seconds * cost.sure_rate(self._geography, is_far)))

    def schedule_for(self, name: str, step: ReduceStep, flags: int) -> RankSchedule:
        row = catalogue.scheduled(name, step.kind)
        assert row.write
        hierarchy = self._check if row.run is pipeline.with_the_check else self._bulk
        share = _CODED_SHARE if row is catalogue.QUANTIZED else 1
        place = hierarchy, self._windows(hierarchy, share), self._engine.rank
        situation = Situation(
            *place, row.run is pipeline.with_the_check, step.root, *(bool(flags & f) for f in pipeline.FLAGS)
        )
        self._schedules.append(schedule := row.write(situation).finish())
        pieces = hierarchy.levels[0].units * min(map(len, hierarchy.hosts)) if row.cuts_chunks else 1
        schedule.most_chunk = min(pieces * _MOST_PIECE, _MOST_CHUNK)
        schedule.least_chunk = pieces * self._least_piece(row, step, hierarchy)
        return schedule

    def grow_scratch(self, size: int) -> None:
        self._scratch = GuardedMapping(size) if IS_CHECKED else Mapping(1 << (size - 1).bit_length())
        self._engine.scratch, self._engine.scratch_bytes = self._scratch.address, self._scratch.size
