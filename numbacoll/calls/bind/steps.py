"""What the binders of several calls share."""

from typing import Any, NoReturn

from ...buffers import views
from ...buffers.buffer import NO_BUFFER, Buffer
from ...buffers.overlap import coincide, overlap
from ...collectives import vector
from ...collectives.engine import run_chosen
from ...collectives.tree_reduce import ReduceStep
from ...collectives.vector import Block, Blocks, Exchange
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject
from ...kernels.cpu.reductions import reduction_of
from ...pyobjects import capi as py
from ...pyobjects import kinds
from ...pyobjects.arena import adopt, allocate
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
    """Tell from an object's type alone whether it is neither a pytree nor a scalar."""
    if py.type_of(x) == NDARRAY:
        return True
    kind = kinds.kind_of(x)
    return not kind.is_container and kind.reader != kinds.SCALAR


@compiled
def private_copy(call: Call, source: Buffer) -> Buffer:
    return add_copy(call, temporary_like(call.arena, source), source)


@inline
def protected(call: Call, source: Buffer, target: Buffer, in_place: bool = False) -> Buffer:
    """Give `source`, or a copy of it if writing the target would change it too early."""
    if overlap(source, target) and not (in_place and coincide(source, target)):
        return private_copy(call, source)
    return source


@inline
def add_collective(call: Call, kind: int, source: Buffer, target: Buffer, size: int = Step.BYTES) -> Step:
    """Add a step that the catalogue has algorithms for, with the call's root."""
    step = add_step(call, kind, address_of(run_chosen), source, target, size)
    step.root = call.root
    return step


@inline
def add_reduce(call: Call, source: Buffer, target: Buffer) -> ReduceStep:
    reduction, kind = reduction_of(call.op, source.element), steps.SCAN if call.scans else steps.REDUCE
    step = ReduceStep(add_collective(call, kind, source, target, ReduceStep.BYTES).address)
    step.reduction, step.count, step.ranks = reduction, source.size // source.element.size, call.ranks
    return step


@compiled
def add_broadcast(call: Call, buffer: Buffer) -> Step:
    is_root = call.engine.rank == call.root
    return add_collective(
        call, steps.BROADCAST, buffer if is_root else NO_BUFFER, NO_BUFFER if is_root else buffer
    )


@compiled
def add_sizes(call: Call, sender: int, receiver: int, same: bool, resume: int) -> Exchange:
    """Add a vector collective's first step, for the caller to complete. `resume(call)` then makes room."""
    exchange, size = Exchange(allocate(call.arena, Exchange.BYTES)), call.engine.size
    exchange.sender, exchange.receiver, exchange.same, exchange.carries = sender, receiver, same, True
    exchange.receives = Blocks(allocate(call.arena, (size + (1 if same else size)) * Block.BYTES))
    exchange.sends = Blocks(exchange.receives[size].address)
    step = add_step(call, steps.SIZES, address_of(vector.announce), NO_BUFFER, NO_BUFFER)
    step.argument = call.argument = exchange.address
    call.resume = resume
    return exchange


@inline
def add_data(call: Call) -> None:
    add_step(call, steps.VECTOR, address_of(vector.move), NO_BUFFER, NO_BUFFER).argument = call.argument


@callback
def refuse_first_axis(buffer: Buffer, size: int) -> NoReturn:
    """Raise for an array that has no first axis, or not one entry there for each rank."""
    if not buffer.ndim:
        raise ValueError(f"{views.Label(buffer)} needs a first axis, and it has no dimensions")
    raise ValueError(
        f"{views.Label(buffer)}'s first axis must have one entry for each of the {size} ranks, "
        f"not {buffer.shape[0]}"
    )


@callback
def _as_tuple(items: Any, size: int, name: Any, noun: Any) -> Any:
    if not isinstance(items, list | tuple | None):
        raise TypeError(f"{name} must be a list of {noun}s, not {type(items).__name__}")
    if len(items or ()) != size:
        raise ValueError(f"{name} must have one {noun} for each of the {size} ranks, not {len(items or ())}")
    return tuple(items or ())


@inline
def one_for_each_rank(call: Call, given: PyObject, name: PyObject, noun: PyObject) -> PyObject:
    """Give a list's items as a tuple, which the call's arena keeps."""
    kind, size = py.type_of(given), call.engine.size
    is_plain = (kind == py.LIST and py.list_size(given) == size) or (
        kind == py.TUPLE and py.tuple_size(given) == size
    )
    return adopt(call.arena, py.as_tuple(given) if is_plain else _as_tuple(given, size, name, noun))
