"""A `Step` is one operation on buffers. Every call binds to a list of steps, which `run` carries out."""

from ..buffers import copies
from ..buffers.buffer import Buffer
from ..jit.functions import compiled, preloaded
from ..jit.intrinsics import call_at
from ..jit.structs import Struct
from . import transfers
from .callbacks import drop_gil, poll_events
from .shm.rings import RING_STEP
from .state import Waiter

# What a step does, for the catalogue, the back ends and programs
CHECK, COPY, COMPUTE, PYTHON, REDUCE, REDUCE_SCATTER, SCAN = range(7)
BROADCAST, GATHER, ALLTOALL, SIZES, VECTOR, MESSAGE = range(7, 13)
EVERY_RANK = -1
NO_WAITER = Waiter(0)

_LONGEST_COPY = 16 << 20  # a few milliseconds, so that Ctrl-C is heard between two


class Step(Struct):
    run: int  # the address of `run(waiter, step)`; for a collective, the waiter is the engine
    next: "Step"
    kind: int
    source: Buffer
    target: Buffer  # null on a rank that gets no result
    root: int
    internal: bool  # it moves Python's own values, which never go to another library
    argument: int


@preloaded
@compiled
def run(waiter: Waiter, step: Step) -> None:
    """Run the steps from this one on. They need no GIL; and if they involve no other rank, no waiter."""
    while step:
        call_at(step.run, waiter, step)
        step = step.next


@compiled
def long_copy(
    waiter: Waiter, target: Buffer, at: int, source: Buffer, offset: int, length: int, non_temporal: bool
) -> None:
    """Copy in steps. Pending transfers keep pace, so one that sends the same bytes finds them cached."""
    done = 0
    if waiter and length > RING_STEP:
        drop_gil(waiter)
    while done < length:
        if done and waiter:
            waiter.progress += 1
            poll_events(waiter, waiter.transport.rank)
        is_busy = bool(waiter) and bool(waiter.pending.first)
        if is_busy:
            transfers.advance(waiter.transport)
        size = min(length - done, RING_STEP if is_busy else _LONGEST_COPY)
        copies.copy(target, at + done, source, offset + done, size, non_temporal)
        done += size
