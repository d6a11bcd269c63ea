"""Binds PyTorch's collectives in which each pair of ranks has a size of its own, which both of them give."""

from ...buffers.buffer import Buffer, row_bytes
from ...collectives.vector import Blocks
from ...jit.functions import compiled, inline
from ...jit.structs import PyObject
from ...pyobjects import capi as py
from ..call import Call, operation, sign, take_root
from . import shared_outputs
from .given_counts import Swap, add_swap, new_swap
from .pytorch import INPUT, OUTPUT, dtypes_differ, take
from .steps import protected


@inline
def _take_alike(call: Call, given: PyObject, label: PyObject) -> Buffer:
    buffer = take(call, given, label)
    call.first_buffer = call.first_buffer if call.first_buffer else buffer
    if buffer.element != call.first_buffer.element:
        dtypes_differ(call.first_buffer, buffer)
    return buffer


@compiled
def _take_blocks(call: Call, blocks: Blocks, given: PyObject, label: PyObject) -> None:
    """Fill the blocks from a tuple that is empty, or has for each rank an array or None."""
    for rank in range(py.tuple_size(given)):
        if py.tuple_item(given, rank) != py.NONE:
            blocks[rank].buffer = _take_alike(call, py.tuple_item(given, rank), label)
            blocks[rank].rows = blocks[rank].buffer.size


@compiled
def _cut_into_blocks(call: Call, blocks: Blocks, buffer: Buffer, rows: PyObject) -> None:
    offset = 0
    for rank in range(call.engine.size):
        block = blocks[rank]
        block.buffer, block.offset = buffer, offset
        block.rows = py.as_word(py.tuple_item(rows, rank)) * row_bytes(buffer)
        offset += block.rows


@compiled
def _bind_lists(call: Call) -> None:
    swap = new_swap(call)
    _take_blocks(call, swap.receives, call.args[0], OUTPUT)
    _take_blocks(call, swap.sends, call.args[1], INPUT)
    shared_outputs.refuse_any(call)
    for i in range(call.engine.size):
        for j in range(call.engine.size if swap.sends[i].buffer else 0):
            if swap.receives[j].buffer:
                swap.sends[i].buffer = protected(call, swap.sends[i].buffer, swap.receives[j].buffer)
    sign(call, call.first_buffer.element.signature)
    add_swap(call, swap)


@compiled
def _gather(call: Call) -> None:
    take_root(call, call.args[2])
    _bind_lists(call)
    Swap(call.argument).receiver = call.root


@compiled
def _scatter(call: Call) -> None:
    take_root(call, call.args[2])
    _bind_lists(call)
    Swap(call.argument).sender = call.root


@compiled
def _bind_rows(call: Call) -> None:
    """Bind an all-to-all of two arrays, each with a tuple of the ranks' rows that add up to its own."""
    swap, target = new_swap(call), _take_alike(call, call.args[0], OUTPUT)
    source = protected(call, _take_alike(call, call.args[1], INPUT), target)
    _cut_into_blocks(call, swap.receives, target, call.args[2])
    _cut_into_blocks(call, swap.sends, source, call.args[3])
    sign(call, call.first_buffer.element.signature)
    add_swap(call, swap)


# These take a tuple of outputs and one of inputs, and the last two a root.
ALL_GATHER = operation("uneven all_gather", _bind_lists)
ALL_TO_ALL = operation("all_to_all", _bind_lists)
GATHER = operation("gather", _gather)
SCATTER = operation("scatter", _scatter)
ALL_TO_ALL_ROWS = operation("all_to_all_single", _bind_rows)
