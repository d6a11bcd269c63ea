"""TODO."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import flatten, read
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes, on_stack
from ..transport.shm.slots import inbox, outbox
from .allreduce import SLOT_CHUNK, _from_shared, _with_the_check
from .check import can_piggyback, host_barrier
from .engine import Engine
from .hierarchical import reduce_between_hosts
from .shared_arrays import all_are_shared
from .tree_reduce import ReduceStep, reduce_and_deliver, set_value


@inline
def _part_start(engine: Engine, step: ReduceStep, rank: int) -> int:
    """In elements, with the first axis split as `np.array_split` does."""
    rows = step.rows // engine.size * rank + min(rank, step.rows % engine.size)
    return step.count // max(step.rows, 1) * rows


@compiled
def reduce_scatter(engine: Engine, step: ReduceStep) -> None:
    first = _part_start(engine, step, engine.rank)
    count = _part_start(engine, step, engine.rank + 1) - first
    if can_piggyback(engine, engine.size, step.source.size):
        _with_the_check(engine, step, first, count)
    elif engine.host_count > 1:
        part = on_stack(ReduceStep)
        copy_bytes(part.address, step.address, ReduceStep.BYTES)
        for rank in range(engine.size):
            part.root, part.target = rank, step.target if rank == engine.rank else NO_BUFFER
            part.first = _part_start(engine, step, rank)
            part.count = _part_start(engine, step, rank + 1) - part.first
            reduce_between_hosts(engine, part)
    elif all_are_shared(engine, step.source, step.source):
        _from_shared(engine, step, first, count)
    else:
        _scatter_on_the_board(engine, step, first, count)


@compiled
def _scatter_on_the_board(engine: Engine, step: ReduceStep, first: int, count: int) -> None:
    size, me = step.reduction.element.size, engine.rank
    room = max(64, SLOT_CHUNK // engine.size & -64)
    for start in range(0, _part_start(engine, step, 1), room // size):  # the first part is the longest
        for rank in range(engine.size):
            begin = _part_start(engine, step, rank) + start
            length = min(_part_start(engine, step, rank + 1) - begin, room // size)
            if rank != me and length > 0:
                read(step.source, begin * size, outbox(engine) + rank * room, length * size)
        host_barrier(engine)
        length = min(count - start, room // size)
        if length > 0:
            for rank in range(engine.size):
                set_value(engine, rank, inbox(engine, rank) + me * room)
            set_value(
                engine, me, flatten(step.source, (first + start) * size, length * size, engine.gathered)
            )
            reduce_and_deliver(engine, step, start, length)
