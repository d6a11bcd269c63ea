"""Binds the collectives in which each pair of ranks has a size of its own, which both of them give.

No rank knows all sizes, so the check cannot compare them. Instead each rank adds a hash for every block that
it sends, and subtracts one for every block that it expects. The sum over all ranks must be zero.
"""

from typing import NoReturn

from ...buffers.buffer import Buffer, ElementType
from ...collectives.vector import Block, Blocks, Exchange
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of, mix
from ...jit.structs import Words
from ...kernels.cpu.reductions import Op
from ...numerics import dtypes
from ...pyobjects.arena import allocate, element_at
from ...pyobjects.kinds import op_of
from ...pyobjects.numbers import constant_of
from ...transport.steps import EVERY_RANK
from .. import mismatch
from ..call import IN_STEP, Call
from .steps import add_data, add_reduce

_SUM, _INT64 = text("sum"), dtypes.NAMES.index("int64")


class Swap(Exchange):
    """Its rows are bytes."""

    balance: Buffer


@inline
def new_swap(call: Call) -> Swap:
    swap, size = Swap(allocate(call.arena, Swap.BYTES)), call.engine.size
    swap.sender, swap.receiver, swap.row_bytes, call.argument = EVERY_RANK, EVERY_RANK, 1, swap.address
    swap.receives = Blocks(allocate(call.arena, 2 * size * Block.BYTES))
    swap.sends = Blocks(swap.receives[size].address)
    return swap


@inline
def moved_as(element: ElementType) -> int:
    """Give what ranks compare of a dtype that they only move. All those of one byte are alike."""
    return element.signature if element.size > 1 else -1


def _contents(block: Block) -> tuple[int, str]:
    if not block.rows:
        return 0, ""
    element = block.buffer.element
    return block.rows // element.size, str(element.dtype.value) if element.size > 1 else "one byte"


@callback
def _sizes_differ(call: Call) -> NoReturn:
    swap, dispatcher = Swap(call.argument), call.comm_state.owner.value
    mine = [list(map(_contents, side.first(call.engine.size))) for side in (swap.sends, swap.receives)]
    sent, expected = zip(*dispatcher.share("sizes", mine))
    call.stage = IN_STEP
    number, name = call.engine.status.entered, dispatcher.channel.node.name
    raise mismatch.of_sizes(number, call.operation.name.value, sent, expected, name)


@compiled
def _move_if_balanced(call: Call) -> None:
    if Words(Swap(call.argument).balance.data)[0]:
        _sizes_differ(call)
    add_data(call)


@inline
def _weight(sender: int, receiver: int, block: Block) -> int:
    if not block.rows:
        return 0
    return mix(mix(mix(mix(1, sender), receiver), block.rows), moved_as(block.buffer.element))


@compiled
def add_swap(call: Call, swap: Swap) -> None:
    """Add the steps of a swap whose blocks have been filled in."""
    swap.balance, me = constant_of(call.arena, element_at(_INT64)), call.engine.rank
    for rank in range(call.engine.size):
        sent, expected = _weight(me, rank, swap.sends[rank]), _weight(rank, me, swap.receives[rank])
        Words(swap.balance.data)[0] += sent - expected
    call.op = op_of(call.arena, _SUM)
    add_reduce(call, swap.balance, swap.balance).root = EVERY_RANK
    call.op, call.resume = Op(0), address_of(_move_if_balanced)
