"""Finding a call's arrays in `empty()` memory, so that ranks can use each other's where they lie."""

from ..buffers.buffer import Buffer
from ..jit.functions import compiled, inline
from ..jit.structs import Array, Inline, Struct
from ..transport import callbacks
from ..transport.shm import abort_flag
from ..transport.shm.slots import outbox
from ..transport.steps import Step
from .check import host_barrier, posted, publish
from .engine import Engine
from .tree_reduce import ReduceStep


class _Place(Struct):
    region: int  # 0 for none
    offset: int


_Places = Array[Inline[_Place]]


@inline
def _look_up(engine: Engine, buffer: Buffer, place: _Place) -> None:
    place.region = 0
    for i in range(engine.region_count if buffer.contiguous else 0):
        region = engine.regions[i]
        offset = buffer.data - region.start
        if region.number and engine.rank * region.stride <= offset < (engine.rank + 1) * region.stride:
            place.region, place.offset = region.number, offset


@compiled
def _locate(engine: Engine, source: Buffer, target: Buffer) -> bool:
    places = _Places(outbox(engine, 2 * _Place.BYTES))
    _look_up(engine, source, places[0])
    _look_up(engine, target, places[1])
    publish(engine, 2 * _Place.BYTES)
    shared = True
    for k in range(2):
        mine = _Places(posted(engine, engine.rank))[k]
        start = (target if k else source).data - mine.offset
        for rank in range(engine.size):
            theirs = _Places(posted(engine, rank))[k]
            shared &= theirs.region != 0 and theirs.region == mine.region
            engine.shared[2 * rank + k] = start + theirs.offset
    return shared


@compiled
def are_shared(engine: Engine, step: Step) -> bool:
    """Find out together whether all sources lie in one region. If so, `release_barrier` must follow."""
    mine = step.source if step.source else step.target
    return engine.region_count > 0 and _locate(engine, mine, mine)


@compiled
def are_shared_with_targets(engine: Engine, step: Step) -> bool:
    """Find out the same of a reduction's sources and targets. A fused update has only to read its sources."""
    if ReduceStep(step.address).update:
        return engine.size <= 2 and are_shared(engine, step)
    return engine.region_count > 0 and _locate(
        engine, step.source, step.target if step.target else step.source
    )


@inline
def source_of(engine: Engine, rank: int) -> int:
    return engine.shared[2 * rank]


@inline
def target_of(engine: Engine, rank: int) -> int:
    return engine.shared[2 * rank + 1]


@compiled
def release_barrier(engine: Engine) -> None:
    """Wait until no rank still works on another's arrays.

    Raise if one gave up, since it may have reused its own.
    """
    host_barrier(engine)
    if abort_flag.is_declared(engine):
        callbacks.abandoned(engine)
