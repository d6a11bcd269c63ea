"""TODO."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import consume, read, wants_non_temporal, write, write_result
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.callbacks import drop_gil
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.protocols import LEAST_BYTES
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import Step, long_copy
from .allgather import SLOT_CHUNK
from .check import can_piggyback, check, host_barrier, posted, publish
from .engine import Engine
from .shared_arrays import all_are_shared, release_barrier, source_of


@compiled
def broadcast(engine: Engine, step: Step) -> None:
    """The root has the source, and the others the target."""
    is_root = engine.rank == step.root
    buffer = step.source if is_root else step.target
    if can_piggyback(engine, 1, buffer.size):
        if is_root:
            read(buffer, 0, outbox(engine, buffer.size), buffer.size)
        publish(engine, buffer.size if is_root else 0)
        if not is_root:
            write(buffer, 0, posted(engine, step.root), buffer.size)
    elif all_are_shared(engine, buffer, buffer):
        if not is_root:
            long_copy(
                engine,
                buffer,
                0,
                NO_BUFFER,
                source_of(engine, step.root),
                buffer.size,
                wants_non_temporal(step.target),
            )
        release_barrier(engine)
    else:
        spread(engine, buffer, step.root, wants_non_temporal(step.target))


@compiled
def spread(engine: Engine, buffer: Buffer, root: int, non_temporal: bool) -> None:
    """A large broadcast."""
    drop_gil(engine)
    if engine.size == 1:
        check(engine)
    elif engine.size == 2 and engine.is_pair and buffer.size >= LEAST_BYTES:
        _to_the_other(engine, buffer, root, non_temporal)
    else:
        _down_the_tree(engine, buffer, root, non_temporal)


@compiled
def _to_the_other(engine: Engine, buffer: Buffer, root: int, non_temporal: bool) -> None:
    """The board saves no copy for one reader, and a transfer finds the quickest way."""
    check(engine)
    batch = on_stack(Batch)
    if engine.rank == root:
        transfers.send(engine, batch, 1 - root, buffer, 0, buffer.size)
    else:
        transfers.receive(engine, batch, root, buffer, 0, buffer.size, non_temporal)
    wait(engine, batch)


@inline
def _leader(engine: Engine, root: int, place: int) -> int:
    """The rank through which a broadcast enters the host that is `place` after the root's."""
    host = (engine.host_of[root] + place) % engine.host_count
    return engine.members[engine.host_starts[host]] if place else root


@compiled
def _down_the_tree(engine: Engine, buffer: Buffer, root: int, non_temporal: bool) -> None:
    """Chunk by chunk, down a binary tree of hosts, and onto each host's board."""
    place = (engine.host - engine.host_of[root]) % engine.host_count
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
            if engine.rank != leader and engine.is_pair:
                consume(buffer, start, inbox(engine, engine.index_of[leader]), length, non_temporal)
            elif engine.rank != leader:
                write_result(buffer, start, inbox(engine, engine.index_of[leader]), length, non_temporal)
    wait(engine, batch)
