"""Binds the vector collectives, whose sizes are discovered: scatter, and the forms on lists of arrays.

Another library cannot be given a started one, since its launches must be ordered before the sizes are known.
So that takes our own links, by way of the host, and never matches a blocking one.
"""

import ctypes
from typing import Any, NoReturn

import numpy as np

from ...buffers import views
from ...buffers.buffer import (
    MAX_DIMENSIONS,
    OPAQUE,
    Buffer,
    ElementType,
    element_of,
    row_bytes,
    signature_of,
)
from ...collectives.vector import NOTE_WORDS, Exchange
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of, copy_bytes, on_stack
from ...jit.structs import Struct, Words
from ...pyobjects import capi as py
from ...pyobjects import results
from ...pyobjects.arena import adopt, allocate, element_at
from ...pyobjects.describe import NDARRAY, X, describe, require_one_device
from ...pyobjects.results import new_array, scalar_in
from ...transport.steps import EVERY_RANK
from ..call import BINDING, STARTED, Call, argument, sign, take_root
from .posted import buffer_of, stage
from .steps import add_data, add_sizes, is_one_array, one_for_each_rank, receives, refuse_first_axis

_PARTS, _ARRAY = text("parts"), text("array")


@inline
def _begin(call: Call) -> None:
    if call.operation.root:
        take_root(call, argument(call, call.operation.root))
    if call.mode == STARTED:
        call.takes_own_links = True
        sign(call, STARTED)


@inline
def _expect_second_check(call: Call, device: int) -> None:
    """Check again, since another library's work is prepared only now, and may fail on one rank alone."""
    if (device or call.comm_state.has_backend) and not call.takes_own_links:
        call.stage, call.has_check = BINDING, True


@inline
def _rows_of(call: Call, buffer: Buffer) -> int:
    if not buffer.ndim:
        refuse_first_axis(buffer, call.engine.size)
    return buffer.shape[0]


@inline
def _to_send(call: Call, buffer: Buffer) -> Buffer:
    is_staged = call.takes_own_links and buffer.device != 0
    return buffer_of(adopt(call.arena, stage(call, buffer, False))) if is_staged else buffer


@inline
def _room_like(call: Call, like: Buffer, ndim: int, shape: Words) -> Buffer:
    """Make the array that a result comes into, which is on the host if `_uploaded` is to follow."""
    is_staged = call.takes_own_links and like.device != 0
    return new_array(call.arena, on_stack(Buffer) if is_staged else like, like.element, ndim, shape)


@callback
def _upload(call: Call, target: Buffer, source: Buffer) -> None:
    staged = call.comm_state.router.value.stage(target, True)
    ctypes.memmove(staged.buffer.data, source.data, source.size)
    staged.upload()


@inline
def _uploaded(call: Call, like: Buffer, arrived: Buffer) -> Buffer:
    if arrived.device == like.device:
        return arrived
    result = new_array(call.arena, like, like.element, arrived.ndim, arrived.shape)
    _upload(call, result, arrived)
    return result


# Results that are lists. Their parts are views of one array, which is quicker to make.


@compiled
def _make_room_for_list(call: Call) -> None:
    exchange, model, shape = Exchange(call.argument), call.first_buffer, on_stack(Words, MAX_DIMENSIONS)
    _expect_second_check(call, model.device)
    add_data(call)
    if not receives(call):
        return
    copy_bytes(shape.address, model.shape.address, 8 * model.ndim)
    shape[0] = 0
    for rank in range(call.engine.size):
        exchange.receives[rank].offset = shape[0] * exchange.row_bytes
        shape[0] += exchange.receives[rank].rows
    whole = _room_like(call, model, model.ndim, shape)
    for rank in range(call.engine.size):
        exchange.receives[rank].buffer = whole
    call.finish = address_of(_cut_into_list)


@compiled
def _cut_into_list(call: Call) -> None:
    exchange, shape, start = Exchange(call.argument), on_stack(Words, MAX_DIMENSIONS), 0
    whole, parts = (
        _uploaded(call, call.first_buffer, exchange.receives[0].buffer),
        adopt(call.arena, py.new_list(0)),
    )
    copy_bytes(shape.address, whole.shape.address, 8 * whole.ndim)
    for rank in range(call.engine.size):
        block = exchange.receives[rank]
        if py.type_of(whole.given) == NDARRAY:
            shape[0] = block.rows
            py.append(parts, results.part_of(call.arena, whole, block.offset, shape))
        else:
            py.append(parts, adopt(call.arena, py.get_slice(whole.given, start, start + block.rows)))
        start += block.rows
    call.result = parts


@compiled
def bind_gatherv(call: Call) -> None:
    _begin(call)
    source = call.first_buffer = describe(call.arena, argument(call, call.operation.x), X, only_moves=True)
    rows, exchange = (
        _rows_of(call, source),
        add_sizes(call, EVERY_RANK, call.root, True, address_of(_make_room_for_list)),
    )
    exchange.sends[0].buffer, exchange.sends[0].rows, exchange.row_bytes = (
        _to_send(call, source),
        rows,
        row_bytes(source),
    )
    sign(call, signature_of(source, 1))


@callback
def _parts_differ(first: Buffer, other: Buffer, index: int) -> NoReturn:
    raise (TypeError if other.element != first.element else ValueError)(
        f"parts[{index}] is {views.pattern_of(other)} but parts[0] is {views.pattern_of(first)}; "
        "only first axes may differ"
    )


@compiled
def _take_parts(call: Call, exchange: Exchange) -> None:
    parts = one_for_each_rank(call, argument(call, call.operation.x), _PARTS, _ARRAY)
    for rank in range(call.engine.size):
        part = describe(call.arena, py.tuple_item(parts, rank), _PARTS, parts, only_moves=True)
        first = call.first_buffer = call.first_buffer if rank else part
        require_one_device(first, part)
        exchange.sends[rank].rows = _rows_of(call, part)
        if signature_of(part, 1) != signature_of(first, 1):
            _parts_differ(first, part, rank)
        exchange.sends[rank].buffer = _to_send(call, part)
    exchange.row_bytes = row_bytes(call.first_buffer)


@compiled
def bind_alltoallv(call: Call) -> None:
    _begin(call)
    _take_parts(call, add_sizes(call, EVERY_RANK, EVERY_RANK, False, address_of(_make_room_for_list)))
    sign(call, signature_of(call.first_buffer, 1))


# Scatters


class _Note(Struct):
    """What the root of a scatter tells the others of its array. Its shape follows."""

    element: int
    is_tensor: bool
    device: int
    ndim: int


@inline
def _write_note(call: Call, exchange: Exchange) -> None:
    model, note = call.first_buffer, _Note(allocate(call.arena, 8 * NOTE_WORDS))
    note.element, note.is_tensor, note.device, note.ndim = (
        model.element.index,
        model.is_tensor,
        model.device,
        model.ndim,
    )
    copy_bytes(note.address + _Note.BYTES, model.shape.address, 8 * model.ndim)
    exchange.note, exchange.note_words = Words(note.address), _Note.BYTES // 8 + model.ndim
    exchange.carries = model.element.index != OPAQUE  # sending the dtype will use the slot array again


@callback
def _opaque_element(call: Call) -> ElementType:
    """Such a dtype may be of any length, so it is sent on its own, which overwrites the note."""
    mine = call.first_buffer.element.dtype.value if call.first_buffer else None
    return element_of(call.comm_state.owner.value.share("dtype", mine)[call.root])


@callback
def _own_gpu(call: Call) -> int:
    return call.comm_state.owner.value.router.device()


@compiled
def _make_room_for_part(call: Call, keeps_first_axis: bool) -> None:
    """Make the result from the root's note. The call's `first_buffer` then tells what kind of array it is."""
    exchange, like = Exchange(call.argument), Buffer(allocate(call.arena, Buffer.BYTES))
    note, block = _Note(exchange.note.address), exchange.receives[call.root]
    like.is_tensor, like.device, like.ndim = note.is_tensor, note.device, note.ndim
    like.shape = Words(allocate(call.arena, 8 * note.ndim))
    copy_bytes(like.shape.address, note.address + _Note.BYTES, 8 * note.ndim)
    like.element = _opaque_element(call) if note.element == OPAQUE else element_at(note.element)
    _expect_second_check(call, like.device)
    like.device_index = (
        call.first_buffer.device_index if call.first_buffer else _own_gpu(call) if like.device else 0
    )
    like.shape[0], exchange.row_bytes, skipped = block.rows, row_bytes(like), 0 if keeps_first_axis else 1
    block.buffer = _room_like(call, like, like.ndim - skipped, Words(like.shape.address + 8 * skipped))
    call.first_buffer = block.buffer if block.buffer.device == like.device else like
    call.finish = address_of(_give_part)
    add_data(call)


@compiled
def _give_part(call: Call) -> None:
    part = _uploaded(call, call.first_buffer, Exchange(call.argument).receives[call.root].buffer)
    call.result = (
        scalar_in(call.arena, part) if not part.ndim and py.type_of(part.given) == NDARRAY else part.given
    )


@compiled
def _resume_scatterv(call: Call) -> None:
    _make_room_for_part(call, True)


@compiled
def _resume_scatter(call: Call) -> None:
    _make_room_for_part(call, False)


@compiled
def bind_scatterv(call: Call) -> None:
    _begin(call)
    exchange = add_sizes(call, call.root, EVERY_RANK, False, address_of(_resume_scatterv))
    if call.engine.rank == call.root:
        _take_parts(call, exchange)
        _write_note(call, exchange)


@callback
def _scalars_as_array(x: Any) -> Any:
    return np.array(x) if isinstance(x, list | tuple) and all(map(np.isscalar, x)) else x


@compiled
def bind_scatter(call: Call) -> None:
    _begin(call)
    x, exchange = (
        argument(call, call.operation.x),
        add_sizes(call, call.root, EVERY_RANK, False, address_of(_resume_scatter)),
    )
    if call.engine.rank == call.root:
        x = x if is_one_array(x) else adopt(call.arena, _scalars_as_array(x))
        source = call.first_buffer = describe(call.arena, x, X, only_moves=True)
        if _rows_of(call, source) != call.engine.size:
            refuse_first_axis(source, call.engine.size)
        exchange.row_bytes, sent = row_bytes(source), _to_send(call, source)
        for rank in range(call.engine.size):
            block = exchange.sends[rank]
            block.buffer, block.offset, block.rows = sent, rank * exchange.row_bytes, 1
        _write_note(call, exchange)
