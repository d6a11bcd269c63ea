"""`Step`: one operation on buffers. Every call binds to a list of steps, and `run` carries a list out."""

from ..buffers import copies
from ..buffers.buffer import Buffer
from ..jit.functions import compiled, early
from ..jit.intrinsics import call_at
from ..jit.structs import Struct
from . import transfers
from .callbacks import drop_gil, poll_events
from .shm.rings import RING_STEP
from .state import Transport

# What a step does, for the back ends and for programs.
CHECK, COPY, COMPUTE, PYTHON, REDUCE, REDUCE_SCATTER, SCAN = range(7)
BROADCAST, GATHER, ALLTOALL, SIZES, VECTOR, MESSAGE = range(7, 13)
EVERY_RANK = -1
NO_ENGINE = Transport(0)

_LONGEST_COPY = 16 << 20  # a few milliseconds, so that Ctrl-C is heard between two


class Step(Struct):
    run: int  # the address of `run(transport, step)`
    next: "Step"
    kind: int
    source: Buffer
    target: Buffer  # null on a rank that gets no result
    root: int
    internal: bool  # it moves Python's own values, which never go to another library
    argument: int


@early
@compiled
def run(transport: Transport, step: Step) -> None:
    """From this one on. It needs no GIL; and if the steps involve no other rank, no engine."""
    while step:
        call_at(step.run, transport, step)
        step = step.next


@compiled
def long_copy(
    transport: Transport,
    target: Buffer,
    at: int,
    source: Buffer,
    offset: int,
    length: int,
    non_temporal: bool,
) -> None:
    """Pending transfers keep pace with it, so one that sends the same bytes finds them in the cache."""
    done = 0
    if transport and length > RING_STEP:
        drop_gil(transport)
    while done < length:
        if done and transport:
            transport.progress += 1
            poll_events(transport, transport.rank)
        is_busy = bool(transport) and bool(transport.pending)
        if is_busy:
            transfers.advance(transport)
        size = min(length - done, RING_STEP if is_busy else _LONGEST_COPY)
        copies.copy(target, at + done, source, offset + done, size, non_temporal)
        done += size
