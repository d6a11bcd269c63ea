"""TODO."""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import consume, deposit, read, should_stream, write
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..transport import transfers
from ..transport.callbacks import let_go_of_gil
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.protocols import LEAST_BYTES
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import Step, long_copy
from .allgather import BOARD_CHUNK
from .check import check, meet, posted, publish, rides
from .engine import Engine
from .shared_arrays import all_are_shared, let_go, source_of


@compiled
def broadcast(engine: Engine, step: Step) -> None:
    """The root has the source, and the others the target."""
    is_root = engine.rank == step.root
    buffer = step.source if is_root else step.target
    if rides(engine, 1, buffer.size):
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
                should_stream(step.target),
            )
        let_go(engine)
    else:
        spread(engine, buffer, step.root, should_stream(step.target))


@compiled
def spread(engine: Engine, buffer: Buffer, root: int, streams: bool) -> None:
    """A large broadcast."""
    let_go_of_gil(engine)
    if engine.size == 1:
        check(engine)
    elif engine.size == 2 and engine.is_pair and buffer.size >= LEAST_BYTES:
        _to_the_other(engine, buffer, root, streams)
    else:
        _down_the_tree(engine, buffer, root, streams)


@compiled
def _to_the_other(engine: Engine, buffer: Buffer, root: int, streams: bool) -> None:
    """The board saves no copy for one reader, and a transfer finds the quickest way."""
    check(engine)
    batch = on_stack(Batch)
    if engine.rank == root:
        transfers.send(engine, batch, 1 - root, buffer, 0, buffer.size)
    else:
        transfers.receive(engine, batch, root, buffer, 0, buffer.size, streams)
    wait(engine, batch)


@inline
def _gate(engine: Engine, root: int, place: int) -> int:
    """The rank through which a broadcast enters the host that is `place` after the root's."""
    host = (engine.host_of[root] + place) % engine.host_count
    return engine.members[engine.host_starts[host]] if place else root


@compiled
def _down_the_tree(engine: Engine, buffer: Buffer, root: int, streams: bool) -> None:
    """Chunk by chunk, down a binary tree of hosts, and onto each host's board."""
    place = (engine.host - engine.host_of[root]) % engine.host_count
    gate, batch = _gate(engine, root, place), on_stack(Batch)
    if engine.host_count > 1:
        check(engine)
    for start in range(0, buffer.size, BOARD_CHUNK):
        length = min(buffer.size - start, BOARD_CHUNK)
        if engine.rank == gate:
            if place:
                transfers.receive(engine, batch, _gate(engine, root, (place - 1) // 2), buffer, start, length)
            wait(engine, batch)  # and for the chunk before to have gone on
            for child in range(2 * place + 1, min(2 * place + 3, engine.host_count)):
                transfers.send(engine, batch, _gate(engine, root, child), buffer, start, length)
        if engine.local_size > 1:
            if engine.rank == gate:
                read(buffer, start, outbox(engine), length)
            meet(engine)
            if engine.rank != gate and engine.is_pair:
                consume(buffer, start, inbox(engine, engine.index_of[gate]), length, streams)
            elif engine.rank != gate:
                deposit(buffer, start, inbox(engine, engine.index_of[gate]), length, streams)
    wait(engine, batch)
