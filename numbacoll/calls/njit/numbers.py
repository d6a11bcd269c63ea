"""A compiled caller's Python numbers. They travel as Python's do, since its ranks may be in the same call."""

from typing import Any

from ...buffers.buffer import Buffer
from ...collectives.tree_reduce import set_value, tree_reduce
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of, copy_bytes
from ...jit.structs import layout_of
from ...kernels.cpu.reductions import reduction_of
from ...numerics import dtypes
from ...pyobjects import numbers
from ...pyobjects.arena import adopt
from ...pyobjects.numbers import Number, Numbers
from ...system import gil
from ..bind import python_numbers
from ..bind.steps import receives
from ..call import Call, sign
from . import abi
from .abi import Arguments, Operand
from .state import Context

BOOL, INT64, FLOAT64 = (dtypes.NAMES.index(name) for name in ("bool", "int64", "float64"))
_WHOLE, _REAL = (layout_of(Number).fields[name][0] for name in ("whole", "real"))


@inline
def _kind_of(operand: Operand) -> int:
    if operand.signature == BOOL or operand.signature == INT64:
        return numbers.BOOL if operand.signature == BOOL else numbers.SIGNED
    return numbers.FLOAT if operand.signature == FLOAT64 else numbers.COMPLEX


@inline
def _bytes_of(kind: int) -> int:
    return 1 if kind == numbers.BOOL else 16 if kind == numbers.COMPLEX else 8


@inline
def _value_in(number: Number) -> int:
    """Give the address of a number's value."""
    return number.address + (_WHOLE if number.kind < numbers.FLOAT else _REAL)


@inline
def mine(call: Call, given: Arguments) -> Buffer:
    room = python_numbers.room_for(call.arena, 1)
    number = Number(room.data)
    number.kind, call.has_scalars, call.argument = _kind_of(given.x), True, room.data
    copy_bytes(_value_in(number), given.x.data, _bytes_of(number.kind))
    sign(call, python_numbers.SIGNATURE)
    return room


@compiled
def add_allgather(call: Call, given: Arguments) -> None:
    call.argument = python_numbers.add_allgather(call, mine(call, given)).address


@callback
def _give(context: Context, given: Arguments, value: Any) -> None:
    context.owner.value.give(given, value)


@compiled
def _finish_in_python(context: Context, call: Call, given: Arguments) -> None:
    everyone = Numbers(call.argument)
    if call.op:
        value = python_numbers.combine(call, everyone[0], 1)
    elif given.method == abi.BROADCAST:
        value = adopt(call.arena, numbers.load(everyone[0]))
    else:
        value = python_numbers.listed(call, everyone)
    _give(context, given, value)


@inline
def _combines_alike(call: Call, everyone: Numbers, kind: int) -> bool:
    """Tell whether a kernel gives what Python does. Its integers never overflow."""
    if not call.op.has_identity:
        return call.op.averages and kind == numbers.FLOAT
    if kind != numbers.SIGNED or not call.op.adds_bools:
        return kind != numbers.COMPLEX
    bits = 0
    for rank in range(call.ranks):
        bits |= max(everyone[rank].whole, ~everyone[rank].whole)
    return bits >> (62 // max(call.ranks, 1) if call.op.multiplies else 46) == 0


@compiled
def finish(context: Context, call: Call, given: Arguments) -> None:
    """Work out the result from the ranks' numbers.

    It needs Python only for mixed types, a reducer, a complex number or a huge integer.
    """
    if not receives(call) and given.method != abi.BROADCAST:
        return
    everyone, kind = Numbers(call.argument), _kind_of(given.x)
    count, alike = 1 if given.method == abi.BROADCAST else call.ranks, True
    for rank in range(count):
        alike = alike and everyone[rank].kind == kind
    if call.op and kind == numbers.BOOL and given.result.signature == INT64:
        kind = numbers.SIGNED
    if not alike or (
        call.op and not (_kind_of(given.result) == kind and _combines_alike(call, everyone, kind))
    ):
        gil.with_gil(address_of(_finish_in_python), context.address, call.address, given.address)
    elif call.op:
        for rank in range(count):
            set_value(call.engine, rank, _value_in(everyone[rank]))
        reduction = reduction_of(call.op, context.elements[given.result.signature])
        if count:
            tree_reduce(call.engine, reduction, count, 1, given.result.data, _bytes_of(kind), 0, count)
        else:
            copy_bytes(given.result.data, reduction.identity, _bytes_of(kind))
    elif given.method == abi.BROADCAST:
        copy_bytes(given.result.data, _value_in(everyone[0]), _bytes_of(kind))
    else:
        for rank in range(count):
            copy_bytes(
                given.out.data + rank * given.out.strides[0], _value_in(everyone[rank]), _bytes_of(kind)
            )
