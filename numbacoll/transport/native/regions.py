"""Steps that find a call's arrays in `empty()` regions, so that ranks can use each other's in place."""

from ...kernels.cpu.machine import atomic_load, peek, poke
from . import words as w
from .engine import address_of


def announce(context: int, first: int) -> int:
    """A step, before a sync: post the region and offset of two operands, or region 0."""
    table, rank = peek(context + w.REGIONS), peek(context + w.LOCAL_RANK)
    for k in range(2):
        operand = first + k * w.OPERAND_BYTES
        post = peek(context + w.NEXT) + rank * w.SLOT_STRIDE + w.SLOT_INLINE + 16 * k
        poke(post, 0)
        for entry in range(table + 8, table + 8 + peek(table) * w.REGION_BYTES, w.REGION_BYTES):
            stride = peek(entry + w.REGION_STRIDE)
            offset = address_of(context, operand) - peek(entry + w.REGION_START)
            if peek(entry + w.REGION_ID) and rank * stride <= offset < (rank + 1) * stride:
                poke(post, 0 if peek(operand + w.WALK) else peek(entry + w.REGION_ID))
                poke(post + 8, offset)
                break
    return w.DONE


def locate(context: int, first: int) -> int:
    """A step, after that sync: the same two operands, then where to write the answer.

    The answer is whether all ranks named the same regions, then two addresses for each rank.
    """
    answer, board = peek(first + 2 * w.OPERAND_BYTES), peek(context + w.LAST) + w.SLOT_INLINE
    shared = 1
    for k in range(2):
        mine = board + peek(context + w.LOCAL_RANK) * w.SLOT_STRIDE + 16 * k
        start = address_of(context, first + k * w.OPERAND_BYTES) - peek(mine + 8)
        for peer in range(peek(context + w.LOCAL_SIZE)):
            post = board + peer * w.SLOT_STRIDE + 16 * k
            shared &= peek(post) != 0 and peek(post) == peek(mine)
            poke(answer + 8 + 16 * peer + 8 * k, start + peek(post + 8))
    poke(answer, shared)
    return w.DONE


def confirm(context: int, first: int) -> int:
    """A step, after the closing sync: a rank that gave up may have reused its array while we read it."""
    return w.REFUSED if atomic_load(peek(context + w.SEGMENT) + w.ABANDONED) else w.DONE
