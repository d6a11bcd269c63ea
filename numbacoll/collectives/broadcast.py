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


@compiled
def slots(engine: Engine, step: Step) -> None:
    """Post chunk after chunk in the root's slot."""
    buffer = _buffer_of(step)
    for start in range(0, buffer.size, SLOT_CHUNK):
        length = min(buffer.size - start, SLOT_CHUNK)
        if step.source:
            read(buffer, start, outbox(engine), length)
        host_barrier(engine)
        if step.target:
            write(buffer, start, inbox(engine, step.root), length, wants_non_temporal(buffer))
