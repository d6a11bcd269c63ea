"""Binds the collectives of objects, which are vector collectives on their bytes. It needs the GIL."""

import pickle
from typing import Any

from ...buffers.buffer import Buffer
from ...collectives.vector import Exchange, block_for, includes
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject
from ...p2p.protocol import BYTES, OBJECT, PICKLED
from ...pyobjects import capi as py
from ...pyobjects import serialization
from ...pyobjects.arena import adopt, keep, raw_bytes
from ...transport.steps import EVERY_RANK
from ..call import PICKLE, Call, argument, flag, operation, sign, take_root
from .steps import add_data, add_sizes, one_for_each_rank

_OBJS, _OBJECT = text("objs"), text("object")


@callback
def _pickled(value: Any) -> Any:
    import cloudpickle

    return cloudpickle.dumps(value)


@callback
def _unpickled(data: Any) -> Any:
    return pickle.loads(data)


@inline
def encode(call: Call, value: PyObject) -> Buffer:
    if call.is_raw:
        return raw_bytes(call.arena, py.bytes_start(keep(call.arena, value)), py.bytes_size(value))
    return serialization.encode(call.arena, adopt(call.arena, _pickled(value)) if call.pickles else value)


@inline
def decode(call: Call, start: int, size: int) -> PyObject:
    if call.is_raw:
        return adopt(call.arena, py.new_bytes(start, size))
    value = serialization.decode(call.arena, start, size)
    return adopt(call.arena, _unpickled(value)) if call.pickles else value


@inline
def message_flags(call: Call) -> int:
    """Give the flags of a message. They are in its signature, so only a rank that asks ever sees a pickle."""
    if call.is_raw:
        return BYTES
    call.pickles = flag(argument(call, call.operation.pickle), PICKLE)
    return OBJECT | (PICKLED if call.pickles else 0)


@inline
def _take_options(call: Call) -> None:
    if call.operation.root:
        take_root(call, argument(call, call.operation.root))
    sign(call, message_flags(call))


@inline
def _add_exchange(call: Call, sender: int, receiver: int, same: bool) -> Exchange:
    exchange = add_sizes(call, sender, receiver, same, address_of(_make_room))
    exchange.row_bytes = 1
    call.finish = address_of(_decode_all) if includes(receiver, call.engine.rank) else 0
    return exchange


@inline
def _send(call: Call, exchange: Exchange, index: int, value: PyObject) -> None:
    block = exchange.sends[index]
    block.buffer = encode(call, value)
    block.rows = block.buffer.size


@compiled
def _make_room(call: Call) -> None:
    """Make room for what did not come with the check. The rest is decoded where it lies."""
    exchange, me = Exchange(call.argument), call.engine.rank
    is_pending = includes(exchange.sender, me) and not exchange.is_piggybacked
    for rank in range(call.engine.size if includes(exchange.receiver, me) else 0):
        block = exchange.receives[rank]
        if includes(exchange.sender, rank) and rank != me and not block.posted:
            is_pending, room = True, adopt(call.arena, py.new_bytearray(0, block.rows))
            block.buffer = raw_bytes(call.arena, py.bytearray_start(room), block.rows)
            block.buffer.given = room
    if is_pending:
        add_data(call)


@inline
def _object_of(call: Call, rank: int) -> PyObject:
    exchange = Exchange(call.argument)
    block = block_for(exchange, rank) if rank == call.engine.rank else exchange.receives[rank]
    if call.is_raw and block.buffer and block.buffer.given:
        return block.buffer.given
    return decode(call, block.buffer.data if block.buffer else block.posted + block.rows_before, block.rows)


@compiled
def _decode_all(call: Call) -> None:
    if Exchange(call.argument).sender != EVERY_RANK:
        call.result = _object_of(call, call.root)
        return
    call.result = adopt(call.arena, py.new_list(0))
    for rank in range(call.engine.size):
        py.append(call.result, _object_of(call, rank))


@compiled
def bind_broadcast(call: Call) -> None:
    _take_options(call)
    exchange = _add_exchange(call, call.root, EVERY_RANK, True)
    if call.engine.rank == call.root:
        _send(call, exchange, 0, argument(call, call.operation.x))


@compiled
def bind_gather(call: Call) -> None:
    _take_options(call)
    _send(call, _add_exchange(call, EVERY_RANK, call.root, True), 0, argument(call, call.operation.x))


@compiled
def bind_scatter(call: Call) -> None:
    """Bind a scatter; or for an operation with no root, one from every rank."""
    _take_options(call)
    exchange = _add_exchange(call, call.root, EVERY_RANK, False)
    if includes(call.root, call.engine.rank):
        values = one_for_each_rank(call, argument(call, call.operation.x), _OBJS, _OBJECT)
        for rank in range(call.engine.size):
            _send(call, exchange, rank, py.tuple_item(values, rank))


@compiled
def _bind_share(call: Call) -> None:
    sign(call, py.as_word(call.args[1]))
    _send(call, _add_exchange(call, EVERY_RANK, EVERY_RANK, True), 0, call.args[0])


SHARE = operation("share", _bind_share)  # it is `allgather_object` of a value, under a signature
