"""The algorithms of allgather, gather and alltoall: a rank with a target gets a block of every source."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import copy, read, wants_non_temporal, write
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import inbox, local_rank, outbox
from ..transport.steps import ALLTOALL, EVERY_RANK, Step, long_copy
from .check import check, host_barrier, posted, publish
from .engine import SLOT_CHUNK, Engine
from .shared_arrays import release_barrier, source_of

_ALL_SLOTS = 4 << 20  # what one round may touch of a slot array


@inline
def _block_bytes(engine: Engine, step: Step) -> int:
    return step.source.size // engine.size if step.kind == ALLTOALL else step.source.size


@inline
def _offset_for(engine: Engine, step: Step, rank: int) -> int:
    """Give where in a source the block for that rank begins."""
    return rank * _block_bytes(engine, step) if step.kind == ALLTOALL else 0


@compiled
def one_shot(engine: Engine, step: Step) -> None:
    """Send every whole source with the check."""
    source, length, offset = step.source, _block_bytes(engine, step), _offset_for(engine, step, engine.rank)
    read(source, 0, outbox(engine, source.size), source.size)
    publish(engine, source.size)
    for rank in range(engine.size if step.target else 0):
        if rank == engine.rank:  # its slot's lines are with the readers now
            copy(step.target, rank * length, source, offset, length)
        else:
            write(step.target, rank * length, posted(engine, rank) + offset, length)


@compiled
def shared_arrays(engine: Engine, step: Step) -> None:
    """Copy each block from where it lies."""
    length, offset, target = _block_bytes(engine, step), _offset_for(engine, step, engine.rank), step.target
    for rank in range(engine.size if target else 0):
        long_copy(
            engine,
            target,
            rank * length,
            NO_BUFFER,
            source_of(engine, rank) + offset,
            length,
            wants_non_temporal(target),
        )
    release_barrier(engine)


@compiled
def direct(engine: Engine, step: Step) -> None:
    """Send each block over the link to its receiver, all at once."""
    check(engine)
    batch, length, me, target = on_stack(Batch), _block_bytes(engine, step), engine.rank, step.target
    for distance in range(1, engine.size):
        after, before = (me + distance) % engine.size, (me - distance) % engine.size
        if step.root == EVERY_RANK or step.root == after:
            transfers.send(engine, batch, after, step.source, _offset_for(engine, step, after), length)
        if target:
            transfers.receive(
                engine, batch, before, target, before * length, length, wants_non_temporal(target)
            )
    if target:
        long_copy(
            engine,
            target,
            me * length,
            step.source,
            _offset_for(engine, step, me),
            length,
            wants_non_temporal(target),
        )
    wait(engine, batch)


@inline
def _relay(engine: Engine, rank: int, host: int) -> int:
    """Give the rank of that host which posts `rank`'s block for the others there."""
    first = engine.host_starts[host]
    if engine.host_of[rank] == host:
        return rank
    return engine.members[first + rank % (engine.host_starts[host + 1] - first)]


@compiled
def relayed(engine: Engine, step: Step) -> None:
    """Send a block to one rank of each other host, which posts it in its slot for the rest."""
    length, batch = step.source.size, on_stack(Batch)
    if engine.host_count > 1 or engine.size == 1:
        check(engine)
    for host in range(engine.host_count):
        if host != engine.host:
            transfers.send(engine, batch, _relay(engine, engine.rank, host), step.source, 0, length)
    for rank in range(engine.size):
        if rank != engine.rank and _relay(engine, rank, engine.host) == engine.rank:
            transfers.receive(engine, batch, rank, step.target, rank * length, length)
    if engine.local_size == 1:
        long_copy(
            engine, step.target, engine.rank * length, step.source, 0, length, wants_non_temporal(step.target)
        )
        wait(engine, batch)
        return
    _post_blocks(engine, step, EVERY_RANK)
    wait(engine, batch)
    for first in range(0, engine.size if engine.host_count > 1 else 0, engine.local_size):
        _post_blocks(engine, step, first)


@inline
def _posted_by(engine: Engine, index: int, first: int) -> int:
    """Give whose block that rank of this host posts: its own, or one of another host's from `first` on."""
    if first == EVERY_RANK:
        return local_rank(engine, index)
    rank = first + index
    return rank if rank < engine.size and engine.host_of[rank] != engine.host else -1


@compiled
def _post_blocks(engine: Engine, step: Step, first: int) -> None:
    length, mine, count = step.source.size, _posted_by(engine, engine.index, first), 0
    for index in range(engine.local_size):
        count += _posted_by(engine, index, first) >= 0
    chunk, non_temporal = (
        max(4096, min(SLOT_CHUNK, _ALL_SLOTS // engine.local_size)),
        wants_non_temporal(step.target),
    )
    for start in range(0, length if count else 0, chunk):
        size = min(length - start, chunk)
        if mine == engine.rank:
            read(step.source, start, outbox(engine), size)
        elif mine >= 0:
            read(step.target, mine * length + start, outbox(engine), size)
        host_barrier(engine)
        if mine == engine.rank:
            copy(step.target, mine * length + start, step.source, start, size, non_temporal)
        for index in range(engine.local_size):
            rank = _posted_by(engine, index, first)
            if rank >= 0 and index != engine.index:
                write(step.target, rank * length + start, inbox(engine, index), size, non_temporal)
