"""The Python numbers of a call, which travel together, and are combined once they are objects again."""

import operator
from typing import Any

import numpy as np

from ...buffers.buffer import Buffer
from ...jit.functions import callback, compiled, constant, inline
from ...jit.structs import PyObject
from ...numerics import ops
from ...pyobjects import capi as py
from ...pyobjects import numbers
from ...pyobjects.arena import Arena, adopt, allocate, raw_bytes
from ...pyobjects.kinds import kind_of
from ...pyobjects.numbers import Number, Numbers
from ...transport import steps
from ..call import Call
from .steps import add_collective

SIGNATURE = -1  # of any number, whatever its type
_TRUE_DIVIDE, _POSITIVE = constant("truediv", operator.truediv), constant("pos", operator.pos)
_NP_FLOAT64 = constant("np.float64", np.float64)


@inline
def room_for(arena: Arena, count: int) -> Buffer:
    return raw_bytes(arena, allocate(arena, count * Number.BYTES), count * Number.BYTES)


@compiled
def add_allgather(call: Call, mine: Buffer) -> Numbers:
    """Gives where every rank's will be, one rank after the other."""
    everyone = room_for(call.arena, call.engine.size * mine.size // Number.BYTES)
    step = add_collective(call, steps.GATHER, mine, everyone)
    step.root, step.internal = steps.EVERY_RANK, True
    return Numbers(everyone.data)


@compiled
def listed(call: Call, everyone: Numbers) -> PyObject:
    values = adopt(call.arena, py.new_list(call.engine.size))
    for rank in range(call.engine.size):
        py.fill_list(values, rank, numbers.load(everyone[rank]))
    return values


@callback
def _identity(op: Any, like: Any) -> Any:
    """Give the number that changes no other. A sum or product of bools is an integer, as in Python."""
    return ops.identity(op, np.result_type(+like if op in ("sum", "prod") else like)).item()


@compiled
def combine(call: Call, first: Number, stride: int) -> PyObject:
    """Give the defined value of one number of each rank, which lie `stride` numbers apart."""
    arena, op, count = call.arena, call.op, call.ranks
    if not count:
        return adopt(arena, _identity(op.given, adopt(arena, numbers.load(first))))
    values = py.Objects(allocate(arena, 8 * count))
    for rank in range(count):
        values[rank] = adopt(arena, numbers.load(Numbers(first.address)[rank * stride]))
    while count > 1:
        for i in range(count >> 1):
            values[i] = adopt(arena, py.call_with(op.on_numbers, values[2 * i], values[2 * i + 1]))
        values[count >> 1] = values[count - 1]  # an odd one out waits
        count = (count + 1) >> 1
    if op.averages:
        return adopt(arena, py.call_with(_TRUE_DIVIDE, values[0], adopt(arena, py.new_int(call.ranks))))
    return (
        adopt(arena, py.call_with(_POSITIVE, values[0])) if op.adds_bools and call.ranks == 1 else values[0]
    )


@callback
def _as_numpy_scalar(given: Any, result: Any) -> Any:
    return result if isinstance(given, str) else np.result_type(given, result).type(result)


@inline
def like(arena: Arena, given: PyObject, result: PyObject) -> PyObject:
    """Give a result the type of the number that was passed, so that a NumPy scalar comes back as one."""
    if py.type_of(given) == py.FLOAT or not kind_of(given).is_numpy_scalar:
        return result
    if py.type_of(result) == py.FLOAT and py.type_of(given) == _NP_FLOAT64:
        return adopt(arena, py.call_with(_NP_FLOAT64, result))
    return adopt(arena, _as_numpy_scalar(given, result))
