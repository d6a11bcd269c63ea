"""`StepList`: the list of steps that a call binds to, with the arena that holds them."""

from collections.abc import Callable
from typing import Any

from ..buffers.buffer import Buffer
from ..collectives.check import publish
from ..collectives.engine import Engine
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of
from ..jit.structs import Inline, PyObject, Struct
from ..transport.steps import CHECK, COPY, EVERY_RANK, PYTHON, Step, long_copy
from .arena import Arena, allocate, keep


class StepList(Struct):
    """Steps, and the arena that they and their buffers are in."""

    arena: Inline[Arena]
    first: Step
    last: Step


@inline
def append_step(work: StepList, step: Step) -> None:
    if work.first:
        work.last.next = step
    else:
        work.first = step
    work.last = step


@inline
def add_step(
    work: StepList, kind: int, run: int, source: Buffer, target: Buffer, size: int = Step.BYTES
) -> Step:
    """Append a step. `size` is that of the kind's own struct, which begins with a `Step`."""
    step = Step(allocate(work.arena, size))
    step.run, step.kind, step.source, step.target, step.root = run, kind, source, target, EVERY_RANK
    append_step(work, step)
    return step


@compiled
def _copy(engine: Engine, step: Step) -> None:
    long_copy(engine, step.target, 0, step.source, 0, step.source.size, False)


@compiled
def add_copy(work: StepList, target: Buffer, source: Buffer) -> Buffer:
    add_step(work, COPY, address_of(_copy), source, target)
    return target


@compiled
def _check(engine: Engine, step: Step) -> None:
    publish(engine, 0)


@compiled
def add_check(work: StepList) -> Step:
    """Append a barrier; or the check ahead of a step that writes something, and has none of its own."""
    return add_step(work, CHECK, address_of(_check), Buffer(0), Buffer(0))


@callback
def _call(function: Any) -> None:
    function()


@compiled
def _python(engine: Engine, step: Step) -> None:
    _call(PyObject(step.argument))


@compiled
def add_python(work: StepList, function: PyObject) -> Step:
    """Append a step for work that another library does."""
    step = add_step(work, PYTHON, address_of(_python), Buffer(0), Buffer(0))
    step.argument = keep(work.arena, function).address
    return step


def hand_to_python(work: StepList, step: Step, function: Callable[[], object]) -> None:
    """Let a function do what this step would have."""
    keep(work.arena, PyObject(id(function)))
    step.kind, step.run, step.argument = PYTHON, _python.load(), id(function)


def function_of(step: Step) -> Callable[[], object]:
    """Give the function of a step that Python does."""
    return PyObject(step.argument).value


def listed(step: Step) -> list[Step]:
    """List the steps from this one on."""
    steps = []
    while step:
        steps.append(step)
        step = step.next
    return steps


def relink(work: StepList, steps: list[Step]) -> None:
    """Make these the work's steps."""
    for step, after in zip(steps, [*steps[1:], Step(0)]):
        step.next = after
    work.first, work.last = (steps[0], steps[-1]) if steps else (Step(0), Step(0))
