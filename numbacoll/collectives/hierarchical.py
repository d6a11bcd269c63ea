"""A large reduction over several hosts, as a pipeline of chunks. It does not need the GIL.

A chunk is cut into slices, and on every host the rank with a slice's index takes that slice. It combines the
host's own subtrees of the combining tree. A slice is cut into a share for each host: the hosts send each
other those partial results, combine their own share, and send each other the results.

Three chunks are under way, each in a stage of the scratch memory: while one is combined, the next is on its
way out, and the last on its way back. Of H hosts, each sends 2(H-1)/H times the array, in two trips.
"""

import collections

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import address_in, copy_memory, flatten, read
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Array, Inline, Struct, round_up
from ..numerics import combining_tree
from ..transport import transfers
from ..transport.connections import Connections
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.layout import SLOT_BYTES
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import EVERY_RANK
from ..transport.topology import Topology
from .check import check, host_barrier
from .engine import Engine, Subtree
from .tree_reduce import ReduceStep, cut, deliver, place_for, result_width, set_value, tree_reduce, width_of

STAGES = 3
_SHARE_SLACK = 1 << 10  # cuts are at multiples of 64 elements, so a share may be this much over its due
_SOCKET_CHUNK = 1 << 20  # where no host has two ranks; otherwise a chunk must fit a slot
_STAGE_BYTES = 3 << 20


def most_transfers(topology: Topology) -> int:
    """Count those of three chunks, each with a share of every subtree for every host."""
    return STAGES * (len(topology.local) * len(topology.hosts) + 3 * topology.size)


def prepare(engine: Engine, connections: Connections) -> None:
    """Plan the stages. One holds a slice of each local subtree, a share of every subtree, and a result."""
    topology = connections.topology
    trees = combining_tree.cover(topology.host_of, (0, topology.size))
    engine.subtrees = Array[Inline[Subtree]](connections.reserve(len(trees) * Subtree.BYTES))
    for subtree, (low, high) in zip(engine.subtrees.first(len(trees)), trees):
        subtree.first, subtree.ranks, subtree.host = low, high - low, topology.host_of[low]
    engine.subtree_count, engine.slices = len(trees), min(map(len, topology.hosts))

    most_owned = max(collections.Counter(topology.host_of[low] for low, _ in trees).values())
    slices_held = most_owned + 1 + -(-len(trees) // len(topology.hosts))
    slice_bytes = max(_SHARE_SLACK, _STAGE_BYTES // slices_held // _SHARE_SLACK * _SHARE_SLACK)
    most_bytes = _SOCKET_CHUNK if len(topology.hosts) == topology.size else SLOT_BYTES
    engine.chunk_bytes = min(slice_bytes * engine.slices, most_bytes)
    slack = 2 * _SHARE_SLACK * (slices_held + len(trees))
    engine.stage_bytes = round_up(slices_held * (engine.chunk_bytes // engine.slices) + slack, 4096)
    engine.stages = connections.reserve(STAGES * engine.stage_bytes)


class _Chunk(Struct):
    start: int  # among the step's elements
    length: int
    slice_start: int  # where this rank's begins, within the chunk
    slice_length: int
    memory: int  # its stage of the scratch
    result: int  # of the slice
    batch: Inline[Batch]


_Chunks = Array[Inline[_Chunk]]


@compiled
def reduce(engine: Engine, step: ReduceStep) -> None:
    check(engine)
    chunks, each = on_stack(_Chunks, STAGES), engine.chunk_bytes // step.reduction.element.wide_size
    count = (step.count + each - 1) // each
    for turn in range(count + STAGES - 1):
        if turn < count:
            chunk = chunks[turn % STAGES]
            chunk.start, chunk.length = turn * each, min(step.count - turn * each, each)
            chunk.slice_start = cut(chunk.length, engine.slices, engine.index)
            chunk.slice_length = cut(chunk.length, engine.slices, engine.index + 1) - chunk.slice_start
            chunk.memory = engine.stages + turn % STAGES * engine.stage_bytes
            chunk.batch.posted = chunk.batch.finished.value = 0
            _scatter(engine, step, chunk)
        if 0 < turn <= count:
            _combine(engine, step, chunks[(turn - 1) % STAGES])
        if turn > 1:
            _deliver(engine, step, chunks[(turn - 2) % STAGES])


@inline
def _peer(engine: Engine, host: int) -> int:
    return engine.members[engine.host_starts[host] + engine.index]


@inline
def _share(engine: Engine, chunk: _Chunk, host: int) -> int:
    """Give the element at which that host's share of the slice begins."""
    return cut(chunk.slice_length, engine.host_count, host)


@inline
def _room(engine: Engine, step: ReduceStep, chunk: _Chunk, is_own: bool) -> int:
    """Give the bytes of a stage that a subtree takes: a whole slice for this host's, and a share for
    another's.
    """
    share = _share(engine, chunk, engine.host + 1) - _share(engine, chunk, engine.host)
    return ((chunk.slice_length if is_own else share) * step.reduction.element.wide_size + 63) & -64


@inline
def _own_slice(step: ReduceStep, chunk: _Chunk) -> int:
    """Give the offset of this rank's slice in the source."""
    return (step.first + chunk.start + chunk.slice_start) * step.reduction.element.size


@inline
def _partial(engine: Engine, step: ReduceStep, chunk: _Chunk, tree: Subtree, memory: int) -> int:
    """Give the address of the slice of a subtree of this host.

    This rank's own elements are sent from where they lie.
    """
    lying = address_in(step.source, _own_slice(step, chunk))
    return lying if lying and tree.ranks == 1 and tree.first == engine.rank else memory


@compiled
def _scatter(engine: Engine, step: ReduceStep, chunk: _Chunk) -> None:
    """Combine this host's subtrees, and start swapping shares of them with the other hosts."""
    size, end = step.reduction.element.size, chunk.slice_start + chunk.slice_length
    if engine.local_size > 1:
        offset = (step.first + chunk.start) * size
        read(step.source, offset, outbox(engine), chunk.slice_start * size)
        read(step.source, offset + end * size, outbox(engine) + end * size, (chunk.length - end) * size)
        host_barrier(engine)
    if not chunk.slice_length:
        return
    memory = chunk.memory
    for i in range(engine.subtree_count):
        tree = engine.subtrees[i]
        width = width_of(step.reduction, tree.ranks)
        if tree.host == engine.host:
            for k in range(tree.ranks):
                start = inbox(engine, engine.index_of[tree.first + k]) + chunk.slice_start * size
                if tree.first + k == engine.rank:
                    spare = memory if tree.ranks == 1 else engine.gathered
                    start = flatten(step.source, _own_slice(step, chunk), chunk.slice_length * size, spare)
                set_value(engine, k, start)
            partial = _partial(engine, step, chunk, tree, memory)
            _reduce_subtree(engine, step, tree.ranks, chunk.slice_length, partial)
            _send_shares(engine, chunk, partial, width)
        else:
            length = _share(engine, chunk, engine.host + 1) - _share(engine, chunk, engine.host)
            transfers.receive(
                engine, chunk.batch, _peer(engine, tree.host), NO_BUFFER, memory, length * width
            )
        memory += _room(engine, step, chunk, tree.host == engine.host)
    chunk.result = place_for(step, chunk.start + chunk.slice_start, memory)
    transfers.advance(engine)


@inline
def _reduce_subtree(engine: Engine, step: ReduceStep, ranks: int, length: int, result: int) -> None:
    tree_reduce(engine, step.reduction, ranks, length, result, width_of(step.reduction, ranks))


@inline
def _send_shares(engine: Engine, chunk: _Chunk, partial: int, width: int) -> None:
    for host in range(engine.host_count):
        start, stop = _share(engine, chunk, host) * width, _share(engine, chunk, host + 1) * width
        if host != engine.host:
            transfers.send(engine, chunk.batch, _peer(engine, host), NO_BUFFER, partial + start, stop - start)


@inline
def _wants(engine: Engine, step: ReduceStep, host: int) -> bool:
    return step.root == EVERY_RANK or engine.host_of[step.root] == host


@compiled
def _combine(engine: Engine, step: ReduceStep, chunk: _Chunk) -> None:
    """Finish this host's share, and start swapping it for those of the other hosts."""
    if not chunk.slice_length:
        return
    wait(engine, chunk.batch)
    memory, start = chunk.memory, _share(engine, chunk, engine.host)
    for i in range(engine.subtree_count):
        tree, value = engine.subtrees[i], memory
        if tree.host == engine.host:
            value = _partial(engine, step, chunk, tree, memory) + start * width_of(step.reduction, tree.ranks)
        set_value(engine, i, value, tree.ranks)
        memory += _room(engine, step, chunk, tree.host == engine.host)
    width, length = result_width(step), _share(engine, chunk, engine.host + 1) - start
    mine = chunk.result + start * width
    tree_reduce(engine, step.reduction, engine.subtree_count, length, mine, width)
    for host in range(engine.host_count):
        start, stop = _share(engine, chunk, host) * width, _share(engine, chunk, host + 1) * width
        if host != engine.host and _wants(engine, step, host):
            transfers.send(engine, chunk.batch, _peer(engine, host), NO_BUFFER, mine, length * width)
        if host != engine.host and _wants(engine, step, engine.host):
            transfers.receive(
                engine, chunk.batch, _peer(engine, host), NO_BUFFER, chunk.result + start, stop - start
            )
    transfers.advance(engine)


@compiled
def _deliver(engine: Engine, step: ReduceStep, chunk: _Chunk) -> None:
    """Show this rank's slice to the host's others, and take theirs."""
    wait(engine, chunk.batch)
    if not _wants(engine, step, engine.host):
        return
    width = result_width(step)
    if chunk.slice_length:
        deliver(engine, step, chunk.start + chunk.slice_start, chunk.slice_length, chunk.result)
    if engine.local_size > 1:
        if chunk.slice_length:
            copy_memory(outbox(engine), chunk.result, chunk.slice_length * width)
        host_barrier(engine)
        for index in range(engine.slices):
            start, stop = cut(chunk.length, engine.slices, index), cut(chunk.length, engine.slices, index + 1)
            if index != engine.index:
                deliver(engine, step, chunk.start + start, stop - start, inbox(engine, index))
