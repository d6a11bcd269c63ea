"""A large reduction over several hosts, as a pipeline of chunks.

A chunk is cut into lanes, and on every host the rank with a lane's index takes that lane. It combines the
host's own subtrees, and the hosts reduce-scatter and allgather those partial results. While a chunk is
being combined, the one after it is on its way out, and the one before it on its way back.
"""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import address_in, copy_memory, flatten, read
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Array, Inline, Struct
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import EVERY_RANK
from .check import check, host_barrier
from .engine import STAGES, Engine, Subtree
from .tree_reduce import ReduceStep, cut, deliver, place_for, result_width, set_value, tree_reduce, width_of


class _Chunk(Struct):
    start: int  # among the step's elements
    length: int
    lane: int  # where this rank's begins, within the chunk
    lane_length: int
    memory: int  # its stage of the scratch
    result: int  # of the lane
    batch: Inline[Batch]


_Chunks = Array[Inline[_Chunk]]


@compiled
def reduce_between_hosts(engine: Engine, step: ReduceStep) -> None:
    check(engine)
    chunks, each = on_stack(_Chunks, STAGES), engine.chunk_bytes // step.reduction.element.wide_size
    count = (step.count + each - 1) // each
    for turn in range(count + STAGES - 1):
        if turn < count:
            chunk = chunks[turn % STAGES]
            chunk.start, chunk.length = turn * each, min(step.count - turn * each, each)
            chunk.lane = cut(chunk.length, engine.lanes, engine.index)
            chunk.lane_length = cut(chunk.length, engine.lanes, engine.index + 1) - chunk.lane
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
    """Where that host's share of the lane begins."""
    return cut(chunk.lane_length, engine.host_count, host)


@inline
def _room(engine: Engine, step: ReduceStep, chunk: _Chunk, is_own: bool) -> int:
    """The bytes of a stage that a subtree takes: a whole lane of this host's, and a share of another's."""
    share = _share(engine, chunk, engine.host + 1) - _share(engine, chunk, engine.host)
    return ((chunk.lane_length if is_own else share) * step.reduction.element.wide_size + 63) & -64


@inline
def _own_lane(step: ReduceStep, chunk: _Chunk) -> int:
    """Its offset in the source."""
    return (step.first + chunk.start + chunk.lane) * step.reduction.element.size


@inline
def _partial(engine: Engine, step: ReduceStep, chunk: _Chunk, tree: Subtree, memory: int) -> int:
    """Where a subtree of this host has its lane. This rank's own elements are sent from where they lie."""
    lying = address_in(step.source, _own_lane(step, chunk))
    return lying if lying and tree.ranks == 1 and tree.first == engine.rank else memory


@compiled
def _scatter(engine: Engine, step: ReduceStep, chunk: _Chunk) -> None:
    """Combine this host's subtrees, and start swapping shares of them with the other hosts."""
    size, end = step.reduction.element.size, chunk.lane + chunk.lane_length
    if engine.local_size > 1:
        offset = (step.first + chunk.start) * size
        read(step.source, offset, outbox(engine), chunk.lane * size)
        read(step.source, offset + end * size, outbox(engine) + end * size, (chunk.length - end) * size)
        host_barrier(engine)
    if not chunk.lane_length:
        return
    memory = chunk.memory
    for i in range(engine.subtree_count):
        tree = engine.subtrees[i]
        width = width_of(step.reduction, tree.ranks)
        if tree.host == engine.host:
            for k in range(tree.ranks):
                start = inbox(engine, engine.index_of[tree.first + k]) + chunk.lane * size
                if tree.first + k == engine.rank:
                    spare = memory if tree.ranks == 1 else engine.gathered
                    start = flatten(step.source, _own_lane(step, chunk), chunk.lane_length * size, spare)
                set_value(engine, k, start)
            partial = _partial(engine, step, chunk, tree, memory)
            _reduce_subtree(engine, step, tree.ranks, chunk.lane_length, partial)
            _send_shares(engine, chunk, partial, width)
        else:
            length = _share(engine, chunk, engine.host + 1) - _share(engine, chunk, engine.host)
            transfers.receive(
                engine, chunk.batch, _peer(engine, tree.host), NO_BUFFER, memory, length * width
            )
        memory += _room(engine, step, chunk, tree.host == engine.host)
    chunk.result = place_for(step, chunk.start + chunk.lane, memory)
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
    if not chunk.lane_length:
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
    """Show this rank's lane to the host's others, and take theirs."""
    wait(engine, chunk.batch)
    if not _wants(engine, step, engine.host):
        return
    width = result_width(step)
    if chunk.lane_length:
        deliver(engine, step, chunk.start + chunk.lane, chunk.lane_length, chunk.result)
    if engine.local_size > 1:
        if chunk.lane_length:
            copy_memory(outbox(engine), chunk.result, chunk.lane_length * width)
        host_barrier(engine)
        for index in range(engine.lanes):
            start, stop = cut(chunk.length, engine.lanes, index), cut(chunk.length, engine.lanes, index + 1)
            if index != engine.index:
                deliver(engine, step, chunk.start + start, stop - start, inbox(engine, index))
