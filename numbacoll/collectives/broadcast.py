"""The algorithms of broadcast. The root's step has the source, and the others' have the target."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import read, wants_non_temporal, write
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import Step, long_copy
from .check import check, host_barrier, posted, publish
from .engine import SLOT_CHUNK, Engine
from .shared_arrays import release_barrier, source_of


@inline
def _buffer_of(step: Step) -> Buffer:
    return step.source if step.source else step.target


@compiled
def one_shot(engine: Engine, step: Step) -> None:
    """Send the root's bytes with the check."""
    size = _buffer_of(step).size
    if step.source:
        read(step.source, 0, outbox(engine, size), size)
    publish(engine, size if step.source else 0)
    if step.target:
        write(step.target, 0, posted(engine, step.root), size)


@compiled
def shared_arrays(engine: Engine, step: Step) -> None:
    """Copy the root's bytes from where they lie."""
    if step.target:
        theirs = source_of(engine, step.root)
        long_copy(
            engine, step.target, 0, NO_BUFFER, theirs, step.target.size, wants_non_temporal(step.target)
        )
    release_barrier(engine)


@compiled
def direct(engine: Engine, step: Step) -> None:
    """Send to the only other rank over its link, which finds the quickest protocol."""
    check(engine)
    batch = on_stack(Batch)
    if step.target:
        transfers.receive(
            engine, batch, step.root, step.target, 0, step.target.size, wants_non_temporal(step.target)
        )
    elif engine.size == 2:
        transfers.send(engine, batch, 1 - step.root, step.source, 0, step.source.size)
    wait(engine, batch)


@inline
def _leader(engine: Engine, root: int, place: int) -> int:
    """Give the rank through which a broadcast enters the host that is `place` after the root's."""
    host = (engine.host_of[root] + place) % engine.host_count
    return engine.members[engine.host_starts[host]] if place else root


@compiled
def tree(engine: Engine, step: Step) -> None:
    """Pass chunk after chunk down a binary tree of the hosts' leaders, each of which posts it in its slot."""
    buffer, root, place = (
        _buffer_of(step),
        step.root,
        (engine.host - engine.host_of[step.root]) % engine.host_count,
    )
    leader, batch = _leader(engine, root, place), on_stack(Batch)
    if engine.host_count > 1:
        check(engine)
    for start in range(0, buffer.size, SLOT_CHUNK):
        length = min(buffer.size - start, SLOT_CHUNK)
        if engine.rank == leader:
            if place:
                transfers.receive(
                    engine, batch, _leader(engine, root, (place - 1) // 2), buffer, start, length
                )
            wait(engine, batch)  # and for the chunk before to have gone on
            for child in range(2 * place + 1, min(2 * place + 3, engine.host_count)):
                transfers.send(engine, batch, _leader(engine, root, child), buffer, start, length)
        if engine.local_size > 1:
            if engine.rank == leader:
                read(buffer, start, outbox(engine), length)
            host_barrier(engine)
            if engine.rank != leader:
                write(
                    buffer, start, inbox(engine, engine.index_of[leader]), length, wants_non_temporal(buffer)
                )
    wait(engine, batch)
