"""What the binders of several calls share."""

from typing import NoReturn

from ...buffers import views
from ...buffers.buffer import NO_BUFFER, Buffer
from ...buffers.overlap import coincide, overlap
from ...collectives import allreduce, broadcast, scan
from ...collectives.tree_reduce import ReduceStep
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject
from ...kernels.cpu.reductions import reduction_of
from ...pyobjects import capi as py
from ...pyobjects import kinds
from ...pyobjects.describe import NDARRAY
from ...pyobjects.results import temporary_like
from ...pyobjects.work import add_copy, add_step
from ...transport import steps
from ...transport.steps import EVERY_RANK, Step
from ..call import Call


@inline
def receives(call: Call) -> bool:
    return call.root == EVERY_RANK or call.root == call.engine.rank


@inline
def is_one_array(x: PyObject) -> bool:
    """As far as its type tells: it is neither a nest nor a scalar."""
    if py.type_of(x) == NDARRAY:
        return True
    kind = kinds.kind_of(x)
    return not kind.is_container and kind.reader != kinds.SCALAR


@compiled
def private_copy(call: Call, source: Buffer) -> Buffer:
    return add_copy(call, temporary_like(call.arena, source), source)


@inline
def protected(call: Call, source: Buffer, target: Buffer, in_place: bool = False) -> Buffer:
    """`source`, or a copy of it if writing the target would change it too early."""
    if overlap(source, target) and not (in_place and coincide(source, target)):
        return private_copy(call, source)
    return source


@inline
def add_reduce(call: Call, source: Buffer, target: Buffer) -> ReduceStep:
    reduction = reduction_of(call.op, source.element)
    step = ReduceStep(
        add_step(call, steps.REDUCE, address_of(allreduce.reduce), source, target, ReduceStep.BYTES).address
    )
    step.root, step.reduction, step.count = call.root, reduction, source.size // source.element.size
    step.ranks = call.ranks
    if call.scans:
        step.kind, step.run = steps.SCAN, address_of(scan.scan)
    return step


@compiled
def add_broadcast(call: Call, buffer: Buffer) -> Step:
    is_root = call.engine.rank == call.root
    source, target = buffer if is_root else NO_BUFFER, NO_BUFFER if is_root else buffer
    step = add_step(call, steps.BROADCAST, address_of(broadcast.broadcast), source, target)
    step.root = call.root
    return step


@callback
def _no_first_axis(buffer: Buffer) -> NoReturn:
    raise ValueError(f"{views.Label(buffer)} needs a first axis, and it has no dimensions")


@inline
def needs_first_axis(buffer: Buffer) -> int:
    """Its length."""
    if not buffer.ndim:
        _no_first_axis(buffer)
    return buffer.shape[0]


@callback
def _not_one_each(buffer: Buffer, size: int) -> NoReturn:
    raise ValueError(
        f"{views.Label(buffer)}'s first axis must have one entry for each of the {size} ranks, "
        f"not {buffer.shape[0]}"
    )


@inline
def needs_entry_for_each_rank(call: Call, buffer: Buffer) -> None:
    if needs_first_axis(buffer) != call.engine.size:
        _not_one_each(buffer, call.engine.size)
