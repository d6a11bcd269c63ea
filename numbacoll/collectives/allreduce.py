"""allreduce, reduce and reduce_scatter: the choice of a way, and the ways within one host."""

from ..buffers.copies import address_in, copy_memory, flatten, read, trade
from ..jit.functions import compiled, early, inline
from ..transport.callbacks import poll_events
from ..transport.shm.layout import PAIR_BUFFER_BYTES
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import EVERY_RANK, long_copy
from .check import can_piggyback, check, host_barrier, posted, publish
from .engine import PARTIAL_BYTES, Engine
from .hierarchical import reduce_between_hosts
from .shared_arrays import all_are_shared, release_barrier, source_of, target_of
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

SLOT_CHUNK = 128 << 10  # bytes; with the next one, it stays in a 512 KiB L2 cache
_PAIR_CHUNK = 256 << 10  # 4% less time between near cores than half of it, and 8% between distant ones
_ONE_SYNC_BYTES = (
    32 << 10
)  # for a pair: level between near cores, and a quarter less time between distant ones
_MANY_CHUNKS = 64  # fetching ahead saved 5% at 16 MiB, and cost 10% at 1 MiB


@early
@compiled
def reduce(engine: Engine, step: ReduceStep) -> None:
    """To the root, or to every rank."""
    source, target = step.source, step.target
    if can_piggyback(engine, engine.size, source.size):
        _with_the_check(engine, step, 0, step.count)
    elif engine.host_count > 1:
        reduce_between_hosts(engine, step)
    elif engine.size == 1 and not step.update:
        check(engine)
        long_copy(engine, target, 0, source, 0, source.size if target != source else 0, False)
    elif step.update and engine.size <= 2 and all_are_shared(engine, source, source):
        _from_shared(engine, step, 0, step.count)
    elif not step.update and all_are_shared(engine, source, target if target else source):
        _all_in_place(engine, step)
    elif engine.size == 2 and source.size <= _ONE_SYNC_BYTES:
        _with_the_check(engine, step, 0, step.count)
    elif engine.size == 2 and result_width(step) == step.reduction.element.size:
        _in_a_pair(engine, step)
    else:
        _on_the_board(engine, step)


@compiled
def _with_the_check(engine: Engine, step: ReduceStep, first: int, count: int) -> None:
    """Every rank posts all its elements, and combines those that it wants."""
    source, offset = step.source, first * step.reduction.element.size
    read(source, 0, outbox(engine, source.size), source.size)
    publish(engine, source.size)
    if step.target and count:
        for rank in range(engine.size):
            is_own = rank == engine.rank and source.contiguous  # its slot's lines are with the readers now
            set_value(engine, rank, (source.data if is_own else posted(engine, rank)) + offset)
        reduce_and_deliver(engine, step, 0, count)


@inline
def _ahead(step: ReduceStep, chunk: int) -> int:
    """While a result is written, the same place in the next chunk is fetched."""
    return chunk if step.source.size >= _MANY_CHUNKS * SLOT_CHUNK else 0


@compiled
def _on_the_board(engine: Engine, step: ReduceStep) -> None:
    """For each chunk, a rank posts the slices of the others, combines its own, and posts the result."""
    size, width, ahead = step.reduction.element.size, result_width(step), _ahead(step, SLOT_CHUNK)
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
        deliver(engine, step, chunk + start, stop - start, result, ahead)
        host_barrier(engine)
        for rank in range(engine.size):
            start, stop = cut(length, engine.size, rank), cut(length, engine.size, rank + 1)
            if rank != engine.rank:
                deliver(engine, step, chunk + start, stop - start, inbox(engine, rank) + start * width, ahead)


@compiled
def _in_a_pair(engine: Engine, step: ReduceStep) -> None:
    """`_on_the_board` for two ranks, which write each result over the elements that the other posted.

    Those cache lines have just come to this core, and go straight back: 30% less time at 1 MiB.
    Storing the result there and in the target in one pass took a further 20% off, and posting the next
    chunk in the pass that fetches this one's result 10%.
    """
    size, me, ahead = step.reduction.element.size, engine.rank, _ahead(step, _PAIR_CHUNK)
    own, given = (
        engine.pair_buffers + me * PAIR_BUFFER_BYTES,
        engine.pair_buffers + (1 - me) * PAIR_BUFFER_BYTES,
    )
    most, is_posted = _PAIR_CHUNK // size, False
    for chunk in range(0, step.count, most):
        length = min(step.count - chunk, most)
        mine, theirs = chunk + cut(length, 2, me), chunk + cut(length, 2, 1 - me)
        count = chunk + cut(length, 2, me + 1) - mine
        if not is_posted:
            read(step.source, theirs * size, own, (length - count) * size)
        host_barrier(engine)
        set_value(engine, 1 - me, given)
        set_value(engine, me, flatten(step.source, mine * size, count * size, engine.gathered))
        result = place_for(step, mine, given)
        tree_reduce(engine, step.reduction, 2, count, result, size, 0 if result == given else given)
        deliver(engine, step, mine, count, result)
        host_barrier(engine)
        target, following = place_for(step, theirs, 0), address_in(step.source, (theirs + most) * size)
        is_posted = target != 0 and following != 0 and chunk + 2 * most <= step.count
        if is_posted:
            trade(target, own, following, (length - count) * size)
        else:
            deliver(engine, step, theirs, length - count, own, ahead)


@inline
def _use_shared(engine: Engine, offset: int) -> None:
    for rank in range(engine.size):
        set_value(engine, rank, source_of(engine, rank) + offset)
    engine.progress += 1
    if engine.progress & 255 == 0:  # so that Ctrl-C is heard
        poll_events(engine, engine.rank)


@compiled
def _all_in_place(engine: Engine, step: ReduceStep) -> None:
    """Each rank combines its slice where the arrays lie, and copies it on from the L1 cache."""
    size, everyone = step.reduction.element.size, step.root == EVERY_RANK
    first = target_of(engine, engine.rank if everyone else step.root)
    end = cut(step.count, engine.size, engine.rank + 1) * size
    for offset in range(cut(step.count, engine.size, engine.rank) * size, end, PARTIAL_BYTES):
        length = min(end - offset, PARTIAL_BYTES)
        _use_shared(engine, offset)
        tree_reduce(engine, step.reduction, engine.size, length // size, first + offset, size)
        for rank in range(engine.size if everyone else 0):
            copy_memory(target_of(engine, rank) + offset, first + offset, length)
    release_barrier(engine)


@compiled
def _from_shared(engine: Engine, step: ReduceStep, first: int, count: int) -> None:
    """Each rank combines the elements that it wants, from where they lie."""
    size = step.reduction.element.size
    for start in range(0, count, PARTIAL_BYTES // size):
        _use_shared(engine, (first + start) * size)
        reduce_and_deliver(engine, step, start, min(count - start, PARTIAL_BYTES // size))
    release_barrier(engine)
