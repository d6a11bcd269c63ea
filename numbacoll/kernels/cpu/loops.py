"""The loop of every CPU kernel: one formula over rows of elements."""

from collections.abc import Callable
from typing import Any

from ...jit.intrinsics import (
    CACHE_LINE,
    copy_bytes,
    copy_line,
    stack_block,
    store_line_non_temporal,
)
from ...numerics import scalar
from ...numerics.elements import inlined
from ...numerics.formulas import Formula
from . import frames as f
from .access import Access

LINE_MASK = CACHE_LINE - 1


@inlined
def _send_lines(target: int, source: int, count: int) -> int:
    """Copy bytes as far as the last line of the target that they fill, and give how many that was."""
    head = min(-target & LINE_MASK, count)
    copy_bytes(target, source, head)
    for offset in range(head, count - LINE_MASK, CACHE_LINE):
        store_line_non_temporal(target + offset, source + offset)
    return count - ((count - head) & LINE_MASK)


def rows_kernel(formula: Formula, modes: str) -> Callable[[int, int, int], int]:
    function = scalar.function_of(formula)
    access = Access(formula, modes.replace(f.STREAMED, f.CONTIGUOUS))
    row_of, fetch, put = access.row(), access.fetch(), access.put()
    fetch_pair, put_pair = access.fetch_pair(), access.put_pair()
    size = formula.output.itemsize
    block_length = f.BLOCK_BYTES // size

    # Each computes `count` elements of a row from an even `start`, and stores them from `target` on.

    def singly(row: Any, start: int, count: int, target: int) -> None:
        for i in range(count):
            put((target, row[1]), i, function(*fetch(row, start + i)))

    def in_pairs(row: Any, start: int, count: int, target: int) -> None:
        for i in range(count >> 1):
            first, second = fetch_pair(row, (start >> 1) + i)
            put_pair((target, row[1]), i, function(*first), function(*second))
        if count & 1:
            put((target, row[1]), count - 1, function(*fetch(row, start + count - 1)))

    compute = inlined(in_pairs if access.pairs else singly)

    def cached(frame: int, rows: int, length: int) -> int:
        for number in range(rows):
            row = row_of(frame, number)
            compute(row, 0, length, row[0])
        return 0

    def streamed(frame: int, rows: int, length: int) -> int:
        # Results gather in a block on the stack, behind the `waiting` bytes of a line that is not whole yet.
        # So they leave as whole lines, wherever the output starts and across the ends of its rows.
        block, target, waiting = stack_block() + f.BLOCK_BYTES, 0, 0
        for number in range(rows):
            row, start = row_of(frame, number), 0
            if row[0] != target + waiting:
                copy_bytes(target, block - waiting, waiting)
                target, waiting = row[0], 0
            while start < length:
                count = min(block_length, length - start)
                if count == block_length and not target & LINE_MASK:
                    compute(row, start, block_length, block)
                    for offset in range(0, f.BLOCK_BYTES, CACHE_LINE):
                        store_line_non_temporal(target + offset, block - waiting + offset)
                    copy_line(block - CACHE_LINE, block + f.BLOCK_BYTES - CACHE_LINE)
                    target += f.BLOCK_BYTES
                else:
                    compute(row, start, count, block)
                    moved = _send_lines(target, block - waiting, waiting + count * size)
                    copy_line(block - CACHE_LINE, block + count * size - CACHE_LINE)
                    target, waiting = target + moved, waiting + count * size - moved
                start += count
        copy_bytes(target, block - waiting, waiting)
        return 0

    return streamed if modes[0] == f.STREAMED else cached
