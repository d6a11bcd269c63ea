"""The algorithms of allgather, gather and alltoall: a rank with a target gets a block of every source."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import copy, read, wants_non_temporal, write
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import inbox, outbox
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


@compiled
def slots(engine: Engine, step: Step) -> None:
    """Post chunk after chunk of every block in its rank's slot."""
    length, non_temporal = step.source.size, wants_non_temporal(step.target)
    chunk = max(4096, min(SLOT_CHUNK, _ALL_SLOTS // engine.size))
    for start in range(0, length, chunk):
        size = min(length - start, chunk)
        read(step.source, start, outbox(engine), size)
        host_barrier(engine)
        copy(step.target, engine.rank * length + start, step.source, start, size, non_temporal)
        for rank in range(engine.size):
            if rank != engine.rank:
                write(step.target, rank * length + start, inbox(engine, rank), size, non_temporal)
