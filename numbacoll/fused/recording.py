"""Which threads are recording a program, and what a recorded call is."""

import threading
from typing import Any, NamedTuple

from ..buffers import views
from ..buffers.buffer import Buffer
from ..collectives.tree_reduce import ReduceStep
from ..jit.functions import callback, constant, inline
from ..numerics.user_functions import UserFunction
from ..pyobjects import capi as py
from ..pyobjects.work import StepList, listed
from ..transport import steps
from ..transport.steps import Step


class Recorded(NamedTuple):
    work: StepList
    held: object  # its arena's list
    reads: list[Buffer]
    writes: list[Buffer]


class Recorder(NamedTuple):
    owner: object  # whose collectives it takes; None for `record()` without a communicator
    calls: list[Recorded]
    functions: set[UserFunction[Any]]  # the elementwise ones among them


# By thread. It is almost always empty, which is all that a call looks at.
RECORDERS: dict[int, Recorder] = {}
_RECORDERS = constant("recorders", RECORDERS)


def current() -> Recorder | None:
    return RECORDERS.get(threading.get_ident())


@callback
def _has_recorder() -> bool:
    return current() is not None


@inline
def is_recording() -> bool:
    return py.dict_size(_RECORDERS) != 0 and _has_recorder()


def _inputs(step: Step) -> list[Buffer]:
    if step.kind == steps.REDUCE and (reduce := ReduceStep(step.address)).update:
        return [step.source, step.target, reduce.a, reduce.b]
    return views.parts_of(step.source)


def add(work: StepList, also_read: list[Buffer]) -> None:
    """Add a call to this thread's recorder, with the buffers that its steps use."""
    steps_of_work = listed(work.first)
    reads = [buffer for step in steps_of_work for buffer in _inputs(step)] + also_read
    writes = [buffer for step in steps_of_work for buffer in views.parts_of(step.target)]
    RECORDERS[threading.get_ident()].calls.append(Recorded(work, work.arena.held.value, reads, writes))
