"""Binds broadcast_object and allgather_object, which are uneven calls on bytes."""

import pickle
from typing import Any

from ...collectives.vector import Exchange, includes
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject
from ...pyobjects import capi as py
from ...pyobjects import serialization
from ...pyobjects.arena import adopt, raw_bytes
from ...transport.steps import EVERY_RANK
from ..call import OUTSIDE, PICKLE, Call, flag, method, sign, take_root
from .vector import add_data, add_sizes


@inline
def _take_pickle(call: Call) -> None:
    """It is part of the check, so a rank that does not ask for it never sees a pickle."""
    call.pickles = flag(call.args[1], PICKLE)
    sign(call, call.pickles)


@callback
def pickled(value: Any) -> Any:
    import cloudpickle

    return cloudpickle.dumps(value)


@callback
def unpickled(data: Any) -> Any:
    return pickle.loads(data)


@compiled
def _bind(call: Call, value: PyObject) -> None:
    sends = includes(call.root, call.engine.rank)
    if sends and call.pickles:
        value = adopt(call.arena, pickled(value))
    encoded = serialization.encode(call.arena, value) if sends else raw_bytes(call.arena, 0, 0)
    exchange = add_sizes(call, call.root, EVERY_RANK, True, address_of(_make_room))
    exchange.sends[0].buffer, exchange.sends[0].rows, exchange.row_bytes = encoded, encoded.size, 1
    call.finish = address_of(_decode)


@compiled
def _make_room(call: Call) -> None:
    """For what did not come with the check. The rest is decoded where it lies."""
    exchange, is_pending = Exchange(call.argument), False
    for rank in range(call.engine.size):
        block = exchange.receives[rank]
        if includes(call.root, rank) and not block.posted:
            is_pending = True
            if rank != call.engine.rank:
                room = adopt(call.arena, py.new_bytearray(0, block.rows))
                block.buffer = raw_bytes(call.arena, py.bytearray_start(room), block.rows)
    if is_pending:
        add_data(call)


@inline
def _object_of(call: Call, rank: int) -> PyObject:
    exchange = Exchange(call.argument)
    block = exchange.sends[0] if rank == call.engine.rank else exchange.receives[rank]
    value = serialization.decode(call.arena, block.buffer.data if block.buffer else block.posted, block.rows)
    return adopt(call.arena, unpickled(value)) if call.pickles else value


@compiled
def _decode(call: Call) -> None:
    if call.root != EVERY_RANK:
        call.result = _object_of(call, call.root)
        return
    call.result = adopt(call.arena, py.new_list(0))
    for rank in range(call.engine.size):
        py.append(call.result, _object_of(call, rank))


@compiled
def _broadcast_object(call: Call) -> None:
    take_root(call, call.args[2])
    _take_pickle(call)
    _bind(call, call.args[0])


@compiled
def _allgather_object(call: Call) -> None:
    _take_pickle(call)
    _bind(call, call.args[0])


@compiled
def _share(call: Call) -> None:
    sign(call, py.as_word(call.args[1]))
    _bind(call, call.args[0])


BROADCAST_OBJECT = method("broadcast_object", _broadcast_object, not_recordable=OUTSIDE)
ALLGATHER_OBJECT = method("allgather_object", _allgather_object, not_recordable=OUTSIDE)
SHARE = method("share", _share)  # `allgather_object` under a given signature
