"""`Step`: one operation on buffers. Every call binds to a list of steps, and `run` carries a list out."""

from collections.abc import Callable
from typing import Any

from ..arrays.arena import Arena, allocate, keep
from ..arrays.buffers import Buffer
from ..jit.functions import callback, compiled, early, inline
from ..jit.intrinsics import address_of, call_at
from ..jit.structs import Inline, PyObject, Struct
from ..kernels.cpu import copies
from ..transport import transfers
from ..transport.news import let_go_of_gil, look_around
from ..transport.shm.rings import RING_STEP
from .call_check import check, publish
from .engine import Engine

# What a step does, for the back ends and for programs.
CHECK, COPY, COMPUTE, PYTHON, REDUCE, REDUCE_SCATTER, SCAN = range(7)
BROADCAST, GATHER, ALLTOALL, SIZES, UNEVEN, MESSAGE = range(7, 13)
EVERY_RANK = -1
NO_ENGINE = Engine(0)

_LONGEST_COPY = 16 << 20  # a few milliseconds, so that Ctrl-C is heard between two


class Step(Struct):
    run: int  # the address of `run(engine, step)`
    next: "Step"
    kind: int
    source: Buffer
    target: Buffer  # null on a rank that gets no result
    root: int
    internal: bool  # it moves Python's own values, which never go to another library
    argument: int


class Work(Struct):
    """Steps, and the arena that they and their buffers are in."""

    arena: Inline[Arena]
    first: Step
    last: Step


@inline
def append(work: Work, step: Step) -> None:
    if work.first:
        work.last.next = step
    else:
        work.first = step
    work.last = step


@inline
def add_step(work: Work, kind: int, run: int, source: Buffer, target: Buffer, size: int = Step.BYTES) -> Step:
    """`size` is that of the kind's own struct, which begins with a `Step`."""
    step = Step(allocate(work.arena, size))
    step.run, step.kind, step.source, step.target, step.root = run, kind, source, target, EVERY_RANK
    append(work, step)
    return step


@inline
def are_brief(engine: Engine, step: Step) -> bool:
    """From this one on, as far as their buffers tell, and but for waiting."""
    size = 0
    while step and size < engine.ride_bytes and step.kind != PYTHON and step.kind != MESSAGE:
        size += step.source.size if step.source else step.target.size if step.target else 0
        step = step.next
    return not step and size < engine.ride_bytes and engine.host_count == 1


@early
@compiled
def run(engine: Engine, step: Step) -> None:
    """From this one on. It needs no GIL; and if the steps involve no other rank, no engine."""
    while step:
        call_at(step.run, engine, step)
        step = step.next


@inline
def run_checked(engine: Engine, step: Step, signature: int) -> None:
    """As a collective. Its first step that involves other ranks opens with the check."""
    engine.signature, engine.checked = signature, False
    run(engine, step)
    check(engine)


@compiled
def long_copy(
    engine: Engine, target: Buffer, at: int, source: Buffer, offset: int, length: int, streams: bool
) -> None:
    """Pending transfers keep pace with it, so one that sends the same bytes finds them in the cache."""
    done = 0
    if engine and length > RING_STEP:
        let_go_of_gil(engine)
    while done < length:
        if done and engine:
            engine.progress += 1
            look_around(engine, engine.rank)
        is_busy = bool(engine) and bool(engine.pending)
        if is_busy:
            transfers.advance(engine)
        size = min(length - done, RING_STEP if is_busy else _LONGEST_COPY)
        copies.copy(target, at + done, source, offset + done, size, streams)
        done += size


@compiled
def _copy(engine: Engine, step: Step) -> None:
    long_copy(engine, step.target, 0, step.source, 0, step.source.size, False)


@compiled
def add_copy(work: Work, target: Buffer, source: Buffer) -> Buffer:
    add_step(work, COPY, address_of(_copy), source, target)
    return target


@compiled
def _check(engine: Engine, step: Step) -> None:
    publish(engine, 0)


@compiled
def add_check(work: Work) -> Step:
    """A barrier; or the check ahead of a step that writes something, and has none of its own."""
    return add_step(work, CHECK, address_of(_check), Buffer(0), Buffer(0))


@callback
def _call(function: Any) -> None:
    function()


@compiled
def _python(engine: Engine, step: Step) -> None:
    _call(PyObject(step.argument))


@compiled
def add_python(work: Work, function: PyObject) -> Step:
    """For work that another library does."""
    step = add_step(work, PYTHON, address_of(_python), Buffer(0), Buffer(0))
    step.argument = keep(work.arena, function).address
    return step


def hand_to_python(work: Work, step: Step, function: Callable[[], object]) -> None:
    """Let a function do what this step would have."""
    keep(work.arena, PyObject(id(function)))
    step.kind, step.run, step.argument = PYTHON, _python.load(), id(function)


def function_of(step: Step) -> Callable[[], object]:
    """Of a step that Python does."""
    return PyObject(step.argument).value


def listed(step: Step) -> list[Step]:
    """From this one on."""
    steps = []
    while step:
        steps.append(step)
        step = step.next
    return steps


def relink(work: Work, steps: list[Step]) -> None:
    """Make these the work's steps."""
    for step, after in zip(steps, [*steps[1:], Step(0)]):
        step.next = after
    work.first, work.last = (steps[0], steps[-1]) if steps else (Step(0), Step(0))
