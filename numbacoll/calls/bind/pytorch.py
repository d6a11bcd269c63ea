"""Binds collectives as PyTorch has them: the caller gives every result's place, in a shape of its own.

Each takes its outputs, and then its inputs. Where it takes a tuple for an array, those are joined.
"""

from typing import NoReturn

from ...buffers import views
from ...buffers.buffer import NO_BUFFER, Buffer, Buffers, count_parts, part_of
from ...buffers.overlap import overlap
from ...jit.functions import callback, compiled, inline, text
from ...jit.structs import PyObject
from ...pyobjects import capi as py
from ...pyobjects.arena import allocate, join
from ...pyobjects.describe import describe, writeable
from ...transport import steps
from ...transport.steps import EVERY_RANK
from ..call import Call, operation, sign, take_op, take_root
from . import pytrees, shared_outputs
from .fixed import is_own_row
from .steps import add_broadcast, add_collective, add_reduce, private_copy, protected, receives

INPUT, OUTPUT, _TENSOR = text("the input"), text("the output"), text("the tensor")


@callback
def _not_on_the_host(buffer: Buffer) -> NoReturn:
    kind, index = views.device_of(buffer)
    raise TypeError(
        f"{views.Label(buffer)} is on {kind}:{index}, and the back end numbacoll takes only dense CPU tensors"
    )


@compiled
def take(call: Call, given: PyObject, label: PyObject) -> Buffer:
    buffer, call.is_for_pytorch = describe(call.arena, given, label, only_moves=not call.op), True
    if buffer.device:
        _not_on_the_host(buffer)
    return writeable(buffer) if label == OUTPUT else buffer


@callback
def dtypes_differ(first: Buffer, other: Buffer) -> NoReturn:
    dtypes = first.element.dtype.value, other.element.dtype.value
    raise TypeError(f"the tensors of this call must have one dtype, not {dtypes[0]} and {dtypes[1]}")


@compiled
def _take_joined(call: Call, given: PyObject, label: PyObject) -> Buffer:
    if py.type_of(given) != py.TUPLE:
        return take(call, given, label)
    parts = Buffers(allocate(call.arena, 8 * py.tuple_size(given)))
    for i in range(py.tuple_size(given)):
        parts[i] = take(call, py.tuple_item(given, i), label)
        if parts[i].element != parts[0].element:
            dtypes_differ(parts[0], parts[i])
    return join(call.arena, parts, py.tuple_size(given))


@compiled
def _protected(call: Call, source: Buffer, target: Buffer) -> Buffer:
    """Do as `protected` does, for two buffers that may be joined."""
    for i in range(count_parts(source)):
        for j in range(count_parts(target)):
            if overlap(part_of(source, i), part_of(target, j)):
                if not source.part_count:
                    return private_copy(call, source)
                source.parts[i] = private_copy(call, source.parts[i])
    return source


@callback
def _wrong_size(source: Buffer, target: Buffer, size: int) -> NoReturn:
    counts = [buffer.size // buffer.element.size for buffer in (source, target)]
    raise ValueError(
        f"an input of {counts[0]} elements does not fit an output of {counts[1]} on {size} ranks"
    )


@inline
def _require(call: Call, source: Buffer, target: Buffer, fits: bool) -> None:
    if source.element != target.element:
        dtypes_differ(source, target)
    if not fits:
        _wrong_size(source, target, call.engine.size)


@inline
def _sign_size(call: Call, buffer: Buffer) -> None:
    sign(call, buffer.element.signature)
    sign(call, buffer.size)


@compiled
def _bind_reduction(call: Call) -> None:
    """Shapes must agree but for their axes of length 1."""
    source = call.first_buffer = take(call, call.args[1], _TENSOR)
    sign(call, source.element.signature)
    for axis in range(source.ndim):
        if source.shape[axis] != 1:
            sign(call, source.shape[axis])
    if not receives(call):
        add_reduce(call, source, NO_BUFFER)
    elif call.args[0] == call.args[1]:
        add_reduce(call, source, writeable(source))
    else:
        target = take(call, call.args[0], OUTPUT)
        _require(call, source, target, source.size == target.size)
        add_reduce(call, protected(call, source, target), target)


@compiled
def _all_reduce(call: Call) -> None:
    take_op(call, call.args[2])
    _bind_reduction(call)


@compiled
def _reduce(call: Call) -> None:
    take_op(call, call.args[2])
    take_root(call, call.args[3])
    _bind_reduction(call)


@compiled
def _all_reduce_many(call: Call) -> None:
    take_op(call, call.args[2])
    call.is_for_pytorch = True
    pytrees.bind_reduction(call, call.args[1], py.NONE if call.args[0] == call.args[1] else call.args[0])
    if call.first_buffer and call.first_buffer.device:
        _not_on_the_host(call.first_buffer)


@compiled
def _broadcast(call: Call) -> None:
    take_root(call, call.args[1])
    buffer = call.first_buffer = take(call, call.args[0], _TENSOR)
    _sign_size(call, buffer)
    add_broadcast(call, buffer if call.engine.rank == call.root else writeable(buffer))


@compiled
def _bind_pairs(call: Call) -> None:
    """Bind an all-gather of each pair; or if the call has an op, a reduce-scatter."""
    count, size = py.tuple_size(call.args[0]), call.engine.size
    blocks = Buffers(allocate(call.arena, 8 * count))
    for i in range(count):
        target = _take_joined(call, py.tuple_item(call.args[0], i), OUTPUT)
        source = _take_joined(call, py.tuple_item(call.args[1], i), INPUT)
        blocks[i] = target if call.op else source
        _require(call, source, target, (source if call.op else target).size == size * blocks[i].size)
        _sign_size(call, blocks[i])
        if call.op:
            step = add_reduce(call, _protected(call, source, target), target)
            step.kind, step.rows = steps.REDUCE_SCATTER, size
        else:
            source = source if is_own_row(call, source, target) else _protected(call, source, target)
            add_collective(call, steps.GATHER, source, target)
    shared_outputs.refuse_any(call)
    call.first_buffer = join(call.arena, blocks, count) if count else NO_BUFFER


@compiled
def _reduce_scatter(call: Call) -> None:
    take_op(call, call.args[2])
    _bind_pairs(call)


@compiled
def _reduce_to_each(call: Call) -> None:
    """Bind a reduce-scatter of a tuple whose sizes differ."""
    take_op(call, call.args[2])
    target, sources = take(call, call.args[0], OUTPUT), _take_joined(call, call.args[1], INPUT)
    own = part_of(sources, call.engine.rank)
    _require(call, own, target, own.size == target.size)
    call.first_buffer = _protected(call, sources, target)
    for rank in range(call.engine.size):
        _sign_size(call, part_of(call.first_buffer, rank))
        call.root = rank
        add_reduce(call, part_of(call.first_buffer, rank), target if receives(call) else NO_BUFFER)
    call.root = EVERY_RANK


ALL_REDUCE = operation("all_reduce", _all_reduce)
ALL_REDUCE_MANY = operation("all_reduce_coalesced", _all_reduce_many)
REDUCE = operation("reduce", _reduce)
BROADCAST = operation("broadcast", _broadcast)  # takes `tensor, root`
ALL_GATHER = operation("all_gather", _bind_pairs)
REDUCE_SCATTER = operation("reduce_scatter", _reduce_scatter)
REDUCE_TO_EACH = operation("uneven reduce_scatter", _reduce_to_each)
