"""The loop of every CPU kernel: one formula over rows of elements."""

from collections.abc import Callable
from typing import Any

from ...jit.intrinsics import CACHE_LINE, stack_block, stream_line
from ...numerics import scalar
from ...numerics.elements import inlined
from ...numerics.formulas import Formula
from . import frames as f
from .access import Access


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
        block = stack_block()
        for number in range(rows):
            row = row_of(frame, number)
            whole = 0 if row[0] & 15 else length - length % block_length
            for start in range(0, whole, block_length):
                compute(row, start, block_length, block)
                for offset in range(0, f.BLOCK_BYTES, CACHE_LINE):
                    stream_line(row[0] + start * size + offset, block + offset)
            compute(row, whole, length - whole, row[0] + whole * size)
        return 0

    return streamed if modes[0] == f.STREAMED else cached
