"""`Engine`: all that the algorithms need of one communicator, worked out once."""

import collections

from ..jit.structs import Array, Inline, Struct, Words, round_up
from ..numerics import combining_tree
from ..transport.connections import Connections
from ..transport.shm.layout import SLOT_BYTES
from ..transport.state import Transport

# The bytes that all ranks together may post with the check. Past these, working in slices was faster.
PIGGYBACK_IN_A_HOST = 33 << 10
PIGGYBACK_BETWEEN_HOSTS = 128 << 10

PARTIAL_BYTES = 16 << 10  # partial results stay in the L1 cache
MAX_DEPTH = 18  # of the combining tree
SCAN_BYTES = 128 << 10  # of a chunk of wide elements
STAGES = 3  # chunks in flight between hosts: being sent, being combined, and being delivered
SHARE_SLACK = 1 << 10  # cuts are at multiples of 64 elements, so a share may be this much over its due
_SOCKET_CHUNK = 1 << 20  # half of it took up to a tenth more time
_STAGE_BYTES = 3 << 20


class Partial(Struct):
    """Elements of one rank, or the partial result of several. Halves are wide once they are combined."""

    start: int
    ranks: int


class Subtree(Struct):
    first: int
    ranks: int
    host: int


Partials = Array[Inline[Partial]]


class Engine(Transport):
    # The present call
    signature: int  # 0 agrees with none
    caller: int  # for whoever runs calls; the engine never reads it

    piggyback_bytes: int
    posts: Words  # between hosts: where the last check left each rank's payload
    values: Partials  # room for one of each rank
    shared: Words  # where each rank's source and target lie, if all are in `empty()` memory

    # Reductions between hosts
    subtrees: Array[Inline[Subtree]]  # the largest that each lie on one host, in rank order
    subtree_count: int
    lanes: int  # the ranks of the smallest host
    chunk_bytes: int  # of wide elements
    stage_bytes: int

    # Scratch memory
    partials: int  # FOLD_BYTES for each level of the tree
    gathered: int  # SLOT_BYTES, for a strided or joined source
    results: int  # twice that, for what cannot be computed where it belongs
    stages: int
    prefixes: int  # SCAN_BYTES for each level of the tree


def prepare(engine: Engine, connections: Connections) -> None:
    """Once `connections`, whose transport is this engine, has connected."""
    topology, reserve = connections.topology, connections.reserve
    size, hosts = topology.size, len(topology.hosts)
    engine.piggyback_bytes = (
        PIGGYBACK_IN_A_HOST if hosts == 1 else SLOT_BYTES if size == 2 else PIGGYBACK_BETWEEN_HOSTS
    )
    engine.posts, engine.shared = Words(reserve(8 * size)), Words(reserve(16 * size))
    engine.values = Partials(reserve(size * Partial.BYTES))
    engine.partials, engine.gathered = reserve(MAX_DEPTH * PARTIAL_BYTES), reserve(SLOT_BYTES)
    engine.results, engine.prefixes = reserve(2 * SLOT_BYTES), reserve(MAX_DEPTH * SCAN_BYTES)
    if hosts > 1:
        _plan_stages(engine, connections)


def _plan_stages(engine: Engine, connections: Connections) -> None:
    """A stage holds a lane of each of the host's subtrees, a share of every subtree, and a lane's result."""
    topology = connections.topology
    trees = combining_tree.cover(topology.host_of, (0, topology.size))
    engine.subtrees = Array[Inline[Subtree]](connections.reserve(len(trees) * Subtree.BYTES))
    for subtree, (low, high) in zip(engine.subtrees.first(len(trees)), trees):
        subtree.first, subtree.ranks, subtree.host = low, high - low, topology.host_of[low]
    engine.subtree_count, engine.lanes = len(trees), min(map(len, topology.hosts))

    most_owned = max(collections.Counter(topology.host_of[low] for low, _ in trees).values())
    lanes_held = most_owned + 1 + -(-len(trees) // len(topology.hosts))
    lane_bytes = max(SHARE_SLACK, _STAGE_BYTES // lanes_held // SHARE_SLACK * SHARE_SLACK)
    alone = len(topology.hosts) == topology.size  # otherwise a chunk must fit a slot
    engine.chunk_bytes = min(lane_bytes * engine.lanes, _SOCKET_CHUNK if alone else SLOT_BYTES)
    slack = 2 * SHARE_SLACK * (lanes_held + len(trees))
    engine.stage_bytes = round_up(lanes_held * (engine.chunk_bytes // engine.lanes) + slack, 4096)
    engine.stages = connections.reserve(STAGES * engine.stage_bytes)
