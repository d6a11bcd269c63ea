"""Copying many of the host's arrays in one call, which saves a microsecond for each."""

from ..buffers import copies
from ..buffers.buffer import signature_of
from ..collectives.engine import Engine
from ..jit.functions import compiled, text
from ..jit.intrinsics import address_of, fails, on_stack, unwind
from ..jit.structs import PyObject, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import STACK_WORDS, adopt, begin_with, release
from ..pyobjects.describe import describe
from ..pyobjects.work import StepList, add_step
from ..system import gil
from ..transport import steps
from ..transport.steps import Step

_LABEL = text("an array of the state")


@compiled
def _run(engine: Engine, step: Step) -> None:
    size = step.source.size
    copies.copy(step.target, 0, step.source, 0, size, size >= copies.NON_TEMPORAL_BYTES)


@compiled
def _copy(work: StepList, sources: PyObject, targets: PyObject, unlike: PyObject) -> None:
    for i in range(py.list_size(sources)):
        source = describe(work.arena, py.list_item(sources, i), _LABEL, only_moves=True)
        target = describe(work.arena, py.list_item(targets, i), _LABEL, only_moves=True)
        if signature_of(source) == signature_of(target):
            add_step(work, steps.COPY, address_of(_run), source, target)
        else:
            py.append(unlike, adopt(work.arena, py.new_int(i)))
    # Taking the GIL back is an atomic update, which orders the streamed stores.
    gil.without_gil(address_of(steps.run), 0, work.first.address)


@compiled
def copy_alike(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Copy each source to its target.

    It takes a list of each, and one for the indices of the pairs that are not alike.
    """
    work, body = on_stack(StepList), address_of(_copy)
    begin_with(work.arena, on_stack(Words, STACK_WORDS).address)
    raised = fails(body, work, args[0], args[1], args[2])
    release(work.arena)
    if raised:
        unwind()
    return py.new_reference(py.NONE)
