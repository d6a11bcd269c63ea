"""The algorithms of allreduce and reduce within one host. None of them needs the GIL.

A chunk is the part of an array that goes through the slots at once, and a slice is one rank's part of that.
"""

from ..buffers.copies import copy_memory, flatten, read
from ..jit.functions import compiled, inline, preloaded
from ..transport.callbacks import poll_events
from ..transport.shm.layout import PAIR_BUFFER_BYTES
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import EVERY_RANK, long_copy
from .check import check, host_barrier, posted, publish
from .engine import PARTIAL_BYTES, SLOT_CHUNK, Engine
from .shared_arrays import release_barrier, source_of, target_of
from .tree_reduce import (
    ReduceStep,
    cut,
    deliver,
    place_for,
    reduce_and_deliver,
    result_width,
    set_value,
    tree_reduce,
)

_PAIR_CHUNK = 256 << 10  # each rank's half of it fills a pair buffer


@inline
def reduce_with_the_check(engine: Engine, step: ReduceStep, first: int, count: int) -> None:
    """Send all elements with the check, and combine `count` of them from `first` on."""
    source, offset = step.source, first * step.reduction.element.size
    read(source, 0, outbox(engine, source.size), source.size)
    publish(engine, source.size)
    if step.target and count:
        for rank in range(engine.size):
            is_own = rank == engine.rank and source.contiguous  # its slot's lines are with the readers now
            set_value(engine, rank, (source.data if is_own else posted(engine, rank)) + offset)
        reduce_and_deliver(engine, step, 0, count)


@preloaded
@compiled
def one_shot(engine: Engine, step: ReduceStep) -> None:
    """Let every rank combine all elements, which come with the check."""
    reduce_with_the_check(engine, step, 0, step.count)


@compiled
def is_plain(engine: Engine, step: ReduceStep) -> bool:
    """Tell whether the result goes to the target as it is, and not into a fused update."""
    return not step.update


@compiled
def one_rank(engine: Engine, step: ReduceStep) -> None:
    check(engine)
    long_copy(
        engine, step.target, 0, step.source, 0, step.source.size if step.target != step.source else 0, False
    )


@compiled
def two_shot(engine: Engine, step: ReduceStep) -> None:
    """Post for each chunk the slices of the other ranks, combine this rank's, and post the result."""
    size, width = step.reduction.element.size, result_width(step)
    for chunk in range(0, step.count, SLOT_CHUNK // width):
        length = min(step.count - chunk, SLOT_CHUNK // width)
        start, stop = cut(length, engine.size, engine.rank), cut(length, engine.size, engine.rank + 1)
        read(step.source, chunk * size, outbox(engine), start * size)
        read(step.source, (chunk + stop) * size, outbox(engine) + stop * size, (length - stop) * size)
        host_barrier(engine)
        for rank in range(engine.size):
            set_value(engine, rank, inbox(engine, rank) + start * size)
        own = flatten(step.source, (chunk + start) * size, (stop - start) * size, engine.gathered)
        set_value(engine, engine.rank, own)
        result = outbox(engine) + start * width
        tree_reduce(engine, step.reduction, engine.size, stop - start, result, width)
        # This rank's slice goes out first, while it is still in this core's cache alone.
        deliver(engine, step, chunk + start, stop - start, result)
        host_barrier(engine)
        for rank in range(engine.size):
            start, stop = cut(length, engine.size, rank), cut(length, engine.size, rank + 1)
            if rank != engine.rank:
                deliver(engine, step, chunk + start, stop - start, inbox(engine, rank) + start * width)


@compiled
def keeps_width(engine: Engine, step: ReduceStep) -> bool:
    return result_width(step) == step.reduction.element.size


@compiled
def two_ranks(engine: Engine, step: ReduceStep) -> None:
    """Do as `two_shot` does, but write each result over the elements that the other rank posted.

    Those cache lines have just come to this core, and go straight back. The target is written in that pass.
    """
    size, me = step.reduction.element.size, engine.rank
    own, given = (
        engine.pair_buffers + me * PAIR_BUFFER_BYTES,
        engine.pair_buffers + (1 - me) * PAIR_BUFFER_BYTES,
    )
    for chunk in range(0, step.count, _PAIR_CHUNK // size):
        length = min(step.count - chunk, _PAIR_CHUNK // size)
        mine, theirs = chunk + cut(length, 2, me), chunk + cut(length, 2, 1 - me)
        count = chunk + cut(length, 2, me + 1) - mine
        read(step.source, theirs * size, own, (length - count) * size)
        host_barrier(engine)
        set_value(engine, 1 - me, given)
        set_value(engine, me, flatten(step.source, mine * size, count * size, engine.gathered))
        result = place_for(step, mine, given)
        tree_reduce(engine, step.reduction, 2, count, result, size, 0 if result == given else given)
        deliver(engine, step, mine, count, result)
        host_barrier(engine)
        deliver(engine, step, theirs, length - count, own)


@inline
def _use_shared(engine: Engine, offset: int) -> None:
    for rank in range(engine.size):
        set_value(engine, rank, source_of(engine, rank) + offset)
    engine.progress += 1
    if engine.progress & 255 == 0:  # so that Ctrl-C is heard
        poll_events(engine, engine.rank)


@compiled
def reduce_from_shared(engine: Engine, step: ReduceStep, first: int, count: int) -> None:
    """Combine `count` elements from `first` on, reading every rank's where they lie."""
    size = step.reduction.element.size
    for start in range(0, count, PARTIAL_BYTES // size):
        _use_shared(engine, (first + start) * size)
        reduce_and_deliver(engine, step, start, min(count - start, PARTIAL_BYTES // size))
    release_barrier(engine)


@compiled
def shared_arrays(engine: Engine, step: ReduceStep) -> None:
    """Combine this rank's slice where the arrays lie, and copy it to the others from the L1 cache."""
    if step.update:
        return reduce_from_shared(engine, step, 0, step.count)
    size, everyone = step.reduction.element.size, step.root == EVERY_RANK
    first = target_of(engine, engine.rank if everyone else step.root)
    end = cut(step.count, engine.size, engine.rank + 1) * size
    for offset in range(cut(step.count, engine.size, engine.rank) * size, end, PARTIAL_BYTES):
        length = min(end - offset, PARTIAL_BYTES)
        _use_shared(engine, offset)
        tree_reduce(engine, step.reduction, engine.size, length // size, first + offset, size)
        for rank in range(engine.size if everyone else 0):
            copy_memory(target_of(engine, rank) + offset, first + offset, length)
    return release_barrier(engine)
