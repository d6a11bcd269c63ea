"""The collectives that only move bytes, and whose sizes every rank knows."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import address_in, copy, read, wants_non_temporal, write, write_result
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import inbox, local_rank, outbox
from ..transport.steps import ALLTOALL, EVERY_RANK, Step, long_copy
from .check import can_piggyback, check, host_barrier, posted, publish
from .engine import Engine
from .shared_arrays import all_are_shared, release_barrier, source_of

SLOT_CHUNK = 128 << 10  # the readers copy one chunk while the writer copies the next
_ALL_SLOTS = 4 << 20  # what one allgather may touch of a board


@compiled
def gather(engine: Engine, step: Step) -> None:
    """gather, allgather and alltoall: a rank with a target gets a block of every rank's source."""
    source, target = step.source, step.target
    length = source.size // engine.size if step.kind == ALLTOALL else source.size
    offset = engine.rank * length if step.kind == ALLTOALL else 0
    if can_piggyback(engine, engine.size, source.size):
        read(source, 0, outbox(engine, source.size), source.size)
        publish(engine, source.size)
        for rank in range(engine.size if target else 0):
            if rank == engine.rank:  # the copy's cache lines are with the readers now
                copy(target, rank * length, source, offset, length)
            else:
                write(target, rank * length, posted(engine, rank) + offset, length)
    elif all_are_shared(engine, source, source):
        for rank in range(engine.size if target else 0):
            theirs = source_of(engine, rank) + offset
            long_copy(
                engine, target, rank * length, NO_BUFFER, theirs, length, wants_non_temporal(step.target)
            )
        release_barrier(engine)
    elif step.kind != ALLTOALL and step.root == EVERY_RANK:
        _allgather_on_the_board(engine, step)
    else:
        _swap_blocks(engine, step, length)


@compiled
def _swap_blocks(engine: Engine, step: Step, length: int) -> None:
    check(engine)
    batch, stride, me = on_stack(Batch), length if step.kind == ALLTOALL else 0, engine.rank
    for distance in range(1, engine.size):
        after, before = (me + distance) % engine.size, (me - distance) % engine.size
        if step.root == EVERY_RANK or step.root == after:
            transfers.send(
                engine, batch, after, step.source, after * stride, length, is_busy=bool(step.target)
            )
        if step.target:
            transfers.receive(
                engine, batch, before, step.target, before * length, length, wants_non_temporal(step.target)
            )
    if step.target:
        long_copy(
            engine,
            step.target,
            me * length,
            step.source,
            me * stride,
            length,
            wants_non_temporal(step.target),
        )
    wait(engine, batch)


@inline
def _relay(engine: Engine, rank: int, host: int) -> int:
    """The rank of that host which shows `rank`'s block to the others there."""
    first = engine.host_starts[host]
    if engine.host_of[rank] == host:
        return rank
    return engine.members[first + rank % (engine.host_starts[host + 1] - first)]


@compiled
def _allgather_on_the_board(engine: Engine, step: Step) -> None:
    """A block goes to one rank of each other host, which shows it to the rest on the board."""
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
    _show_blocks(engine, step, EVERY_RANK)
    wait(engine, batch)
    for first in range(0, engine.size if engine.host_count > 1 else 0, engine.local_size):
        _show_blocks(engine, step, first)


@inline
def _shown_by(engine: Engine, index: int, first: int) -> int:
    """Whose block that rank of this host shows: its own, or one of another host's from `first` on."""
    if first == EVERY_RANK:
        return local_rank(engine, index)
    rank = first + index
    return rank if rank < engine.size and engine.host_of[rank] != engine.host else -1


@compiled
def _show_blocks(engine: Engine, step: Step, first: int) -> None:
    length, mine, shown = step.source.size, _shown_by(engine, engine.index, first), 0
    for index in range(engine.local_size):
        shown += _shown_by(engine, index, first) >= 0
    chunk = max(4096, min(SLOT_CHUNK, _ALL_SLOTS // engine.local_size))
    for start in range(0, length if shown else 0, chunk):
        size = min(length - start, chunk)
        if mine == engine.rank:
            read(step.source, start, outbox(engine), size)
        elif mine >= 0:
            read(step.target, mine * length + start, outbox(engine), size)
        host_barrier(engine)
        if mine == engine.rank:
            copy(
                step.target, mine * length + start, step.source, start, size, wants_non_temporal(step.target)
            )
        ahead = address_in(step.source, start + size) if mine == engine.rank else 0
        for index in range(engine.local_size):
            rank = _shown_by(engine, index, first)
            if rank >= 0 and index != engine.index:
                write_result(
                    step.target,
                    rank * length + start,
                    inbox(engine, index),
                    size,
                    wants_non_temporal(step.target),
                    ahead,
                )
