"""reduce_scatter within one host. A rank's part is its `np.array_split` of the first axis."""

from ..buffers.copies import flatten, read
from ..jit.functions import compiled, inline
from ..transport.shm.slots import inbox, outbox
from .allreduce import reduce_from_shared, reduce_with_the_check
from .check import host_barrier
from .engine import SLOT_CHUNK, Engine
from .tree_reduce import ReduceStep, reduce_and_deliver, set_value


@inline
def _part_start(engine: Engine, step: ReduceStep, rank: int) -> int:
    """Give the index of the first element of a rank's part."""
    rows = step.rows // engine.size * rank + min(rank, step.rows % engine.size)
    return step.count // max(step.rows, 1) * rows


@inline
def _part_length(engine: Engine, step: ReduceStep, rank: int) -> int:
    return _part_start(engine, step, rank + 1) - _part_start(engine, step, rank)


@compiled
def one_shot(engine: Engine, step: ReduceStep) -> None:
    reduce_with_the_check(
        engine, step, _part_start(engine, step, engine.rank), _part_length(engine, step, engine.rank)
    )


@compiled
def shared_arrays(engine: Engine, step: ReduceStep) -> None:
    reduce_from_shared(
        engine, step, _part_start(engine, step, engine.rank), _part_length(engine, step, engine.rank)
    )


@compiled
def slots(engine: Engine, step: ReduceStep) -> None:
    """Post in each round a piece of every other rank's part, and combine a piece of this rank's."""
    first, count = _part_start(engine, step, engine.rank), _part_length(engine, step, engine.rank)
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
