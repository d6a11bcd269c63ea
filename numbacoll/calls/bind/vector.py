"""Binds the calls whose sizes are discovered: scatter, and the forms that take or give lists of arrays."""

from typing import Any, NoReturn

import numpy as np

from ...buffers import views
from ...buffers.buffer import (
    MAX_DIMENSIONS,
    NO_BUFFER,
    OPAQUE,
    Buffer,
    ElementType,
    element_of,
    row_bytes,
    signature_of,
)
from ...collectives import vector
from ...collectives.vector import NOTE_WORDS, Block, Blocks, Exchange
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of, copy_bytes, on_stack
from ...jit.structs import PyObject, Struct, Words
from ...pyobjects import capi as py
from ...pyobjects import results
from ...pyobjects.arena import adopt, allocate, element_at
from ...pyobjects.describe import NDARRAY, X, describe, require_one_device
from ...pyobjects.results import new_array, scalar_in
from ...pyobjects.work import add_step
from ...transport import steps
from ...transport.steps import EVERY_RANK
from ..call import BINDING, Call, method, sign, take_root
from .steps import is_one_array, needs_entry_for_each_rank, needs_first_axis, receives

_PARTS = text("parts")
_DISCOVERS = ", since it discovers its sizes when it runs"


@compiled
def add_sizes(call: Call, sender: int, receiver: int, same: bool, resume: int) -> Exchange:
    """The first step, for the caller to complete. `resume(call)` makes room, and calls `add_data`."""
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


@inline
def _expect_second_check(call: Call, device: int) -> None:
    """Another library's work is prepared once the sizes are known, which too may fail on one rank alone."""
    if device or call.comm_state.has_backend:
        call.stage, call.has_check = BINDING, True


@compiled
def _list_result(call: Call) -> None:
    """The parts are views of one array, which is quicker to make."""
    exchange, model, size = Exchange(call.argument), call.first_buffer, call.engine.size
    _expect_second_check(call, model.device)
    add_data(call)
    if not receives(call):
        return
    shape = on_stack(Words, MAX_DIMENSIONS)
    copy_bytes(shape.address, model.shape.address, 8 * model.ndim)
    shape[0] = 0
    for rank in range(size):
        shape[0] += exchange.receives[rank].rows
    whole, start = new_array(call.arena, model, model.element, model.ndim, shape), 0
    call.result = adopt(call.arena, py.new_list(0))
    for rank in range(size):
        block = exchange.receives[rank]
        block.buffer, block.offset = whole, start * exchange.row_bytes
        if py.type_of(whole.given) == NDARRAY:
            shape[0] = block.rows
            py.append(call.result, results.part_of(call.arena, whole, block.offset, shape))
        else:
            py.append(call.result, adopt(call.arena, py.get_slice(whole.given, start, start + block.rows)))
        start += block.rows


@compiled
def _bind_gatherv(call: Call) -> None:
    source = call.first_buffer = describe(call.arena, call.args[0], X, only_moves=True)
    rows, exchange = (
        needs_first_axis(source),
        add_sizes(call, EVERY_RANK, call.root, True, address_of(_list_result)),
    )
    exchange.sends[0].buffer, exchange.sends[0].rows, exchange.row_bytes = source, rows, row_bytes(source)
    sign(call, signature_of(source, 1))


@compiled
def _gatherv(call: Call) -> None:
    take_root(call, call.args[1])
    _bind_gatherv(call)


@callback
def _as_parts(parts: Any, size: int) -> Any:
    if not isinstance(parts, list | tuple | None):
        raise TypeError(f"parts must be a list of arrays, not {type(parts).__name__}")
    if len(parts or ()) != size:
        raise ValueError(f"parts must have one array for each of the {size} ranks, not {len(parts or ())}")
    return tuple(parts or ())


@callback
def _parts_differ(first: Buffer, other: Buffer, index: int) -> NoReturn:
    raise (TypeError if other.element != first.element else ValueError)(
        f"parts[{index}] is {views.pattern_of(other)} but parts[0] is {views.pattern_of(first)}; "
        "only first axes may differ"
    )


@compiled
def _take_parts(call: Call, exchange: Exchange, given: PyObject) -> None:
    kind, size = py.type_of(given), call.engine.size
    is_plain = (kind == py.LIST and py.list_size(given) == size) or (
        kind == py.TUPLE and py.tuple_size(given) == size
    )
    parts = adopt(call.arena, py.as_tuple(given) if is_plain else _as_parts(given, size))
    for rank in range(size):
        part = describe(call.arena, py.tuple_item(parts, rank), _PARTS, parts, only_moves=True)
        first = call.first_buffer = call.first_buffer if rank else part
        require_one_device(first, part)
        exchange.sends[rank].buffer, exchange.sends[rank].rows = part, needs_first_axis(part)
        if signature_of(part, 1) != signature_of(first, 1):
            _parts_differ(first, part, rank)
    exchange.row_bytes = row_bytes(call.first_buffer)


@compiled
def _alltoallv(call: Call) -> None:
    _take_parts(call, add_sizes(call, EVERY_RANK, EVERY_RANK, False, address_of(_list_result)), call.args[0])
    sign(call, signature_of(call.first_buffer, 1))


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
    exchange.carries = model.element.index != OPAQUE  # sending the dtype will use the board again


@callback
def _opaque_element(call: Call) -> ElementType:
    """Such a dtype may be of any length, so it is sent on its own, which overwrites the note."""
    mine = call.first_buffer.element.dtype.value if call.first_buffer else None
    return element_of(call.comm_state.owner.value.share("dtype", mine)[call.root])


@callback
def _own_gpu(call: Call) -> int:
    return call.comm_state.owner.value.router.device()


@compiled
def _scattered_result(call: Call, keeps_first_axis: bool) -> Buffer:
    exchange, like, shape = Exchange(call.argument), on_stack(Buffer), on_stack(Words, MAX_DIMENSIONS)
    note, block = _Note(exchange.note.address), exchange.receives[call.root]
    like.is_tensor, like.device, like.ndim, like.shape = note.is_tensor, note.device, note.ndim, shape
    copy_bytes(shape.address, note.address + _Note.BYTES, 8 * note.ndim)
    like.element = _opaque_element(call) if note.element == OPAQUE else element_at(note.element)
    _expect_second_check(call, like.device)
    like.device_index = (
        call.first_buffer.device_index if call.first_buffer else _own_gpu(call) if like.device else 0
    )
    shape[0], exchange.row_bytes, skipped = block.rows, row_bytes(like), 0 if keeps_first_axis else 1
    block.buffer = new_array(
        call.arena, like, like.element, like.ndim - skipped, Words(shape.address + 8 * skipped)
    )
    call.first_buffer, call.result = block.buffer, block.buffer.given
    add_data(call)
    return block.buffer


@compiled
def _resume_scatterv(call: Call) -> None:
    _scattered_result(call, True)


@compiled
def _as_scalar(call: Call) -> None:
    call.result = scalar_in(call.arena, call.first_buffer)


@compiled
def _resume_scatter(call: Call) -> None:
    result = _scattered_result(call, False)
    if not result.ndim and py.type_of(result.given) == NDARRAY:
        call.finish = address_of(_as_scalar)


@compiled
def _scatterv(call: Call) -> None:
    take_root(call, call.args[1])
    exchange = add_sizes(call, call.root, EVERY_RANK, False, address_of(_resume_scatterv))
    if call.engine.rank == call.root:
        _take_parts(call, exchange, call.args[0])
        _write_note(call, exchange)


@callback
def _scalars_as_array(x: Any) -> Any:
    return np.array(x) if isinstance(x, list | tuple) and all(map(np.isscalar, x)) else x


@compiled
def _scatter(call: Call) -> None:
    take_root(call, call.args[1])
    x, exchange = call.args[0], add_sizes(call, call.root, EVERY_RANK, False, address_of(_resume_scatter))
    if call.engine.rank == call.root:
        x = x if is_one_array(x) else adopt(call.arena, _scalars_as_array(x))
        source = call.first_buffer = describe(call.arena, x, X, only_moves=True)
        needs_entry_for_each_rank(call, source)
        exchange.row_bytes = row_bytes(source)
        for rank in range(call.engine.size):
            block = exchange.sends[rank]
            block.buffer, block.offset, block.rows = source, rank * exchange.row_bytes, 1
        _write_note(call, exchange)


ALLGATHERV = method("allgatherv", _bind_gatherv, not_recordable=_DISCOVERS)
GATHERV = method("gatherv", _gatherv, not_recordable=_DISCOVERS)
ALLTOALLV = method("alltoallv", _alltoallv, not_recordable=_DISCOVERS)
SCATTER = method("scatter", _scatter, not_recordable=_DISCOVERS)
SCATTERV = method("scatterv", _scatterv, not_recordable=_DISCOVERS)
