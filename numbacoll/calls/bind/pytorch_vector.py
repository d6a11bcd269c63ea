"""Binds PyTorch's collectives in which each pair of ranks has a size of its own, which both of them give.

No rank knows all sizes, so the check cannot compare them. Instead each rank adds a hash for every block that
it sends, and subtracts one for every block that it expects. The sum over all ranks must be zero.
"""

from typing import NoReturn

from ...buffers.buffer import Buffer, row_bytes
from ...collectives.vector import Block, Blocks, Exchange
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of, mix
from ...jit.structs import PyObject, Words
from ...kernels.cpu.reductions import Op
from ...numerics import dtypes
from ...pyobjects import capi as py
from ...pyobjects.arena import allocate, element_at
from ...pyobjects.kinds import op_of
from ...pyobjects.numbers import constant_of
from ...transport.steps import EVERY_RANK
from .. import mismatch
from ..call import IN_STEP, Call, operation, sign, take_root
from . import shared_outputs
from .pytorch import INPUT, OUTPUT, dtypes_differ, take
from .steps import add_data, add_reduce, protected

_SUM, _INT64 = text("sum"), dtypes.NAMES.index("int64")


class _Swap(Exchange):
    """Its rows are bytes."""

    balance: Buffer


@inline
def _new_swap(call: Call) -> _Swap:
    swap, size = _Swap(allocate(call.arena, _Swap.BYTES)), call.engine.size
    swap.sender, swap.receiver, swap.row_bytes, call.argument = EVERY_RANK, EVERY_RANK, 1, swap.address
    swap.receives = Blocks(allocate(call.arena, 2 * size * Block.BYTES))
    swap.sends = Blocks(swap.receives[size].address)
    return swap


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


@callback
def _sizes_differ(call: Call) -> NoReturn:
    swap, dispatcher, element = _Swap(call.argument), call.comm_state.owner.value, call.first_buffer.element
    mine = [
        [b.rows // element.size for b in side.first(call.engine.size)] for side in (swap.sends, swap.receives)
    ]
    sent, expected = zip(*dispatcher.share("sizes", mine))
    call.stage = IN_STEP
    number, name = call.engine.status.entered, dispatcher.channel.node.name
    raise mismatch.of_sizes(number, call.operation.name.value, sent, expected, name)


@compiled
def _move_if_balanced(call: Call) -> None:
    if Words(_Swap(call.argument).balance.data)[0]:
        _sizes_differ(call)
    add_data(call)


@inline
def _weight(sender: int, receiver: int, block: Block) -> int:
    return mix(mix(mix(1, sender), receiver), block.rows) if block.rows else 0


@compiled
def _add_weighing(call: Call, swap: _Swap) -> None:
    swap.balance, me = constant_of(call.arena, element_at(_INT64)), call.engine.rank
    for rank in range(call.engine.size):
        sent, expected = _weight(me, rank, swap.sends[rank]), _weight(rank, me, swap.receives[rank])
        Words(swap.balance.data)[0] += sent - expected
    sign(call, call.first_buffer.element.signature)
    call.op = op_of(call.arena, _SUM)
    add_reduce(call, swap.balance, swap.balance).root = EVERY_RANK
    call.op, call.resume = Op(0), address_of(_move_if_balanced)


@compiled
def _bind_lists(call: Call) -> None:
    swap = _new_swap(call)
    _take_blocks(call, swap.receives, call.args[0], OUTPUT)
    _take_blocks(call, swap.sends, call.args[1], INPUT)
    shared_outputs.refuse_any(call)
    for i in range(call.engine.size):
        for j in range(call.engine.size if swap.sends[i].buffer else 0):
            if swap.receives[j].buffer:
                swap.sends[i].buffer = protected(call, swap.sends[i].buffer, swap.receives[j].buffer)
    _add_weighing(call, swap)


@compiled
def _gather(call: Call) -> None:
    take_root(call, call.args[2])
    _bind_lists(call)
    _Swap(call.argument).receiver = call.root


@compiled
def _scatter(call: Call) -> None:
    take_root(call, call.args[2])
    _bind_lists(call)
    _Swap(call.argument).sender = call.root


@compiled
def _bind_rows(call: Call) -> None:
    """Bind an all-to-all of two arrays, each with a tuple of the ranks' rows that add up to its own."""
    swap, target = _new_swap(call), _take_alike(call, call.args[0], OUTPUT)
    source = protected(call, _take_alike(call, call.args[1], INPUT), target)
    _cut_into_blocks(call, swap.receives, target, call.args[2])
    _cut_into_blocks(call, swap.sends, source, call.args[3])
    _add_weighing(call, swap)


# These take a tuple of outputs and one of inputs, and the last two a root.
ALL_GATHER = operation("uneven all_gather", _bind_lists)
ALL_TO_ALL = operation("all_to_all", _bind_lists)
GATHER = operation("gather", _gather)
SCATTER = operation("scatter", _scatter)
ALL_TO_ALL_ROWS = operation("all_to_all_single", _bind_rows)
