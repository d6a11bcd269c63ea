"""Binds barrier, broadcast, allgather, gather and alltoall."""

from typing import Any

import numpy as np

from ...buffers import views
from ...buffers.buffer import MAX_DIMENSIONS, NO_BUFFER, Buffer, signature_of
from ...collectives import allgather
from ...jit.functions import callback, compiled, constant, inline
from ...jit.intrinsics import address_of, copy_bytes, on_stack
from ...jit.structs import PyObject, Struct, Words
from ...pyobjects import capi as py
from ...pyobjects import kinds, numbers
from ...pyobjects.arena import adopt, allocate
from ...pyobjects.describe import NDARRAY, X, describe, writeable
from ...pyobjects.numbers import Number, Numbers
from ...pyobjects.pytrees import flatten
from ...pyobjects.results import result_for
from ...pyobjects.work import add_check, add_step
from ...transport import steps
from ..call import Call, method, sign, take_root
from . import python_numbers, pytrees
from .steps import add_broadcast, is_one_array, needs_entry_for_each_rank, protected, receives

_NP_ARRAY = constant("np.array", np.array)
_MOST_AXES = MAX_DIMENSIONS + 1


@compiled
def _barrier(call: Call) -> None:
    add_check(call)


@compiled
def _broadcast(call: Call) -> None:
    x = call.args[0]
    take_root(call, call.args[1])
    if not is_one_array(x):
        return pytrees.bind_broadcast(call, x)
    array = describe(call.arena, x, X, only_moves=True)
    if array.is_immutable:
        return pytrees.bind_broadcast(call, x)
    call.first_buffer = array
    sign(call, signature_of(array))
    add_broadcast(call, array if call.engine.rank == call.root else writeable(array))
    call.result = x
    return None


@compiled
def _broadcast_again(call: Call) -> None:
    call.trusts_sharing = True
    _broadcast(call)


@inline
def add_gather(call: Call, kind: int, source: Buffer, target: Buffer) -> None:
    add_step(call, kind, address_of(allgather.gather), source, target).root = call.root
    call.result = target.given if target else py.NONE


@inline
def is_own_row(call: Call, source: Buffer, target: Buffer) -> bool:
    """`allgather(out[rank], out=out)` needs no copy."""
    return (
        source.contiguous
        and target.contiguous
        and source.data == target.data + call.engine.rank * source.size
    )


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


@inline
def _result_with_rank_axis(call: Call, source: Buffer, out: PyObject) -> Buffer:
    shape = on_stack(Words, _MOST_AXES)
    shape[0] = call.engine.size
    copy_bytes(shape.address + 8, source.shape.address, 8 * source.ndim)
    return result_for(call.arena, source, out, source.ndim + 1, shape)


@compiled
def _gather_number(call: Call, x: PyObject, out: PyObject) -> None:
    """It goes the same way whether or not this rank has an `out`."""
    mine, gathered = python_numbers.room_for(call.arena, 1), _Gathered(allocate(call.arena, _Gathered.BYTES))
    numbers.store(Number(mine.data), x, X, py.NULL)
    if out != py.NONE:
        gathered.out = _result_with_rank_axis(call, describe(call.arena, x, X), out)
    sign(call, python_numbers.SIGNATURE)
    call.pytree = flatten(call.arena, x, X)
    gathered.numbers = python_numbers.add_allgather(call, mine)
    call.has_scalars, call.argument = True, gathered.address
    call.finish = address_of(_as_array) if receives(call) else 0


@compiled
def _bind_gather(call: Call, x: PyObject, out: PyObject) -> None:
    if py.type_of(x) != NDARRAY and kinds.kind_of(x).is_number:
        return _gather_number(call, x, out)
    source = call.first_buffer = describe(call.arena, x, X, only_moves=True)
    call.has_scalars, target = source.is_scalar, NO_BUFFER
    sign(call, signature_of(source))
    if receives(call):
        target = _result_with_rank_axis(call, source, out)
        if not is_own_row(call, source, target):
            source = protected(call, source, target)
    return add_gather(call, steps.GATHER, source, target)


@compiled
def _allgather(call: Call) -> None:
    _bind_gather(call, call.args[0], call.args[1])


@compiled
def _gather(call: Call) -> None:
    take_root(call, call.args[1])
    _bind_gather(call, call.args[0], call.args[2] if receives(call) else py.NONE)


@compiled
def _alltoall(call: Call) -> None:
    source, out = describe(call.arena, call.args[0], X, only_moves=True), call.args[1]
    needs_entry_for_each_rank(call, source)
    call.first_buffer, target = source, result_for(call.arena, source, out, source.ndim, source.shape)
    sign(call, signature_of(source))
    add_gather(call, steps.ALLTOALL, protected(call, source, target), target)


BARRIER = method("barrier", _barrier)
BROADCAST = method("broadcast", _broadcast)
BROADCAST_AGAIN = method("broadcast", _broadcast_again)  # after `OnlyInputsDiffer`
ALLGATHER = method("allgather", _allgather)
GATHER = method("gather", _gather)
ALLTOALL = method("alltoall", _alltoall)
