"""Binds the collectives whose sizes every rank knows. The rules on `Buffer`s serve compiled callers too."""

from typing import Any, NoReturn

import numpy as np

from ...buffers import views
from ...buffers.buffer import MAX_DIMENSIONS, NO_BUFFER, Buffer, signature_of
from ...buffers.overlap import coincide, overlap
from ...jit.functions import callback, compiled, constant, inline, preloaded, text
from ...jit.intrinsics import address_of, copy_bytes, on_stack
from ...jit.structs import PyObject, Struct, Words
from ...kernels.cpu.reductions import reduction_of
from ...pyobjects import capi as py
from ...pyobjects import kinds, numbers
from ...pyobjects.arena import adopt, allocate
from ...pyobjects.describe import NDARRAY, X, describe, writeable
from ...pyobjects.numbers import Number, Numbers
from ...pyobjects.pytrees import flatten
from ...pyobjects.results import result_for
from ...pyobjects.work import add_check
from ...transport.steps import ALLTOALL, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCAN
from ..call import Call, argument, flag, sign, take_op, take_root
from . import python_numbers, pytrees
from .steps import (
    add_broadcast,
    add_collective,
    add_reduce,
    is_one_array,
    private_copy,
    receives,
    refuse_first_axis,
)

MOST_AXES = MAX_DIMENSIONS + 1
_EXCLUSIVE, _NP_ARRAY = text("exclusive"), constant("np.array", np.array)


# The rules. They need no GIL.


@inline
def is_in_place(call: Call) -> bool:
    """Tell whether the result goes into `x`, unless there is an `out`."""
    return call.operation.kind == REDUCE or call.operation.kind == SCAN or call.operation.kind == BROADCAST


@inline
def has_result(call: Call) -> bool:
    return call.engine.rank != call.root if call.operation.kind == BROADCAST else receives(call)


@inline
def has_good_first_axis(call: Call, source: Buffer) -> bool:
    if call.operation.kind == ALLTOALL:
        return source.ndim > 0 and source.shape[0] == call.engine.size
    return source.ndim > 0 or call.operation.kind != REDUCE_SCATTER


@inline
def result_shape(call: Call, source: Buffer, shape: Words) -> int:
    """Fill in the shape of a rank's result, and give its count of axes."""
    added, size = call.operation.kind == GATHER, call.engine.size
    copy_bytes(shape.address + 8 * added, source.shape.address, 8 * source.ndim)
    if added:
        shape[0] = size
    elif call.operation.kind == REDUCE_SCATTER:
        shape[0] = shape[0] // size + (call.engine.rank < shape[0] % size)
    return source.ndim + added


@inline
def is_own_row(call: Call, source: Buffer, target: Buffer) -> bool:
    """Tell whether a gather's source is `out[rank]`."""
    return (
        source.contiguous
        and target.contiguous
        and source.data == target.data + call.engine.rank * source.size
    )


@inline
def needs_copy(call: Call, source: Buffer, target: Buffer) -> bool:
    """Tell whether writing the target would change the source too early."""
    if not target or target == source or not overlap(source, target):
        return False
    if call.operation.kind == GATHER:
        return not is_own_row(call, source, target)
    return not (is_in_place(call) and coincide(source, target))


@inline
def take_exclusive(call: Call, exclusive: bool) -> None:
    call.scans, call.ranks = True, call.engine.rank + 1 - exclusive
    sign(call, exclusive)


@inline
def add_steps(call: Call, source: Buffer, target: Buffer) -> None:
    kind = call.operation.kind
    sign(call, signature_of(source))
    if kind == BROADCAST:
        add_broadcast(call, source)
    elif not call.op:
        add_collective(call, kind, source, target)
    elif kind == REDUCE_SCATTER:
        step = add_reduce(call, source, target)
        step.kind, step.rows = kind, source.shape[0]
    else:
        add_reduce(call, source, target)


# Python's arguments


@callback
def _no_identity(op: Any) -> NoReturn:
    raise TypeError(f"an exclusive scan gives rank 0 the op's identity, and {op} has none")


@inline
def _take_options(call: Call) -> None:
    operation = call.operation
    if operation.op:
        take_op(call, argument(call, operation.op))
    if operation.root:
        take_root(call, argument(call, operation.root))
    if operation.exclusive:
        exclusive = flag(argument(call, operation.exclusive), _EXCLUSIVE)
        if exclusive and not call.op.has_identity:
            _no_identity(call.op.given)
        take_exclusive(call, exclusive)


@inline
def _target_for(call: Call, source: Buffer, out: PyObject) -> Buffer:
    shape = on_stack(Words, MOST_AXES)
    return result_for(call.arena, source, out, result_shape(call, source, shape), shape)


@inline
def _bind_pytree(call: Call, x: PyObject, out: PyObject) -> None:
    if call.op:
        pytrees.bind_reduction(call, x, out)
    else:
        pytrees.bind_broadcast(call, x)


@preloaded
@compiled
def bind(call: Call) -> None:
    _take_options(call)
    x, in_place = argument(call, call.operation.x), is_in_place(call)
    out = argument(call, call.operation.out) if receives(call) else py.NONE
    if in_place and (not is_one_array(x) or (out != py.NONE and not is_one_array(out))):
        return _bind_pytree(call, x, out)
    if call.operation.kind == GATHER and py.type_of(x) != NDARRAY and kinds.kind_of(x).is_number:
        return _gather_number(call, x, out)
    source = describe(call.arena, x, X, only_moves=not call.op)
    if in_place and source.is_immutable and out == py.NONE:
        return _bind_pytree(call, x, out)
    call.first_buffer, call.has_scalars, target = source, source.is_scalar and not call.op, NO_BUFFER
    if call.op:
        reduction_of(call.op, source.element)
    if not has_good_first_axis(call, source):
        refuse_first_axis(source, call.engine.size)
    if has_result(call):
        target = writeable(source) if in_place and out == py.NONE else _target_for(call, source, out)
    call.result = target.given if target else x if call.operation.kind == BROADCAST else py.NONE
    return add_steps(call, private_copy(call, source) if needs_copy(call, source, target) else source, target)


@compiled
def bind_barrier(call: Call) -> None:
    add_check(call)


class _Gathered(Struct):
    numbers: Numbers
    out: Buffer


@callback
def _copy_into(out: Buffer, values: Any) -> None:
    np.copyto(views.numpy_of(out), values, "safe")


@compiled
def _as_array(call: Call) -> None:
    gathered = _Gathered(call.argument)
    call.result = adopt(call.arena, py.call_with(_NP_ARRAY, python_numbers.listed(call, gathered.numbers)))
    if gathered.out:
        _copy_into(gathered.out, call.result)
        call.result = gathered.out.given


@compiled
def _gather_number(call: Call, x: PyObject, out: PyObject) -> None:
    """Gather Python numbers, in the same way whether or not this rank has an `out`."""
    mine, gathered = python_numbers.room_for(call.arena, 1), _Gathered(allocate(call.arena, _Gathered.BYTES))
    numbers.store(Number(mine.data), x, X, py.NULL)
    if out != py.NONE:
        gathered.out = _target_for(call, describe(call.arena, x, X), out)
    sign(call, python_numbers.SIGNATURE)
    call.pytree = flatten(call.arena, x, X)
    gathered.numbers = python_numbers.add_allgather(call, mine)
    call.has_scalars, call.argument = True, gathered.address
    call.finish = address_of(_as_array) if receives(call) else 0
