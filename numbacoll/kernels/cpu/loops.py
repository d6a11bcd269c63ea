"""The elementwise loops: a kernel over rows, and the sweep that walks it over any number of axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...numerics import scalar
from ...numerics.elements import inlined
from ...numerics.formulas import Formula
from . import frames as f
from .access import Access
from .machine import call, peek, poke, poke_float, stack_words, stream_line
from .objects import DATA, as_float, as_word, new_int, release_gil, take_gil

_KEEP_GIL = 4096  # elements; below this, letting go of the GIL costs more than the work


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
        block = stack_words()
        for number in range(rows):
            row = row_of(frame, number)
            whole = 0 if row[0] & 15 else length - length % block_length
            for start in range(0, whole, block_length):
                compute(row, start, block_length, block)
                for offset in range(0, f.BLOCK_BYTES, 64):
                    stream_line(row[0] + start * size + offset, block + offset)
            compute(row, whole, length - whole, row[0] + whole * size)
        return 0

    return streamed if modes[0] == f.STREAMED else cached


def sweep(array_type: int, args: int, count: int) -> int:
    """`sweep(plan, begin, end, out, *operands)`: compute that range of elements; nonzero if one raised."""
    plan = peek(peek(args) + DATA)
    position, end = as_word((peek(args + 8),)), as_word((peek(args + 16),))
    operands, axes = peek(plan + f.OPERANDS), peek(plan + f.AXES)
    table, entry_size = plan + f.LENGTHS + 8 * axes, f.STRIDES + 8 * axes
    frame, starts, numbers = stack_words(), stack_words(), stack_words()

    for k in range(operands):
        entry, start = table + k * entry_size, numbers + 8 * k
        source = peek(entry + f.SOURCE)
        if source == f.INDEX:
            start = 0
        elif source == f.ARRAY:
            start = peek(peek(args + 24 + 8 * k) + DATA)
        elif source == f.INTEGER:
            poke(start, as_word((peek(args + 24 + 8 * k),)))
        elif source == f.FLOAT32:
            poke_float(start, np.float32(as_float((peek(args + 24 + 8 * k),))))
        else:
            poke_float(start, as_float((peek(args + 24 + 8 * k),)))
        poke(starts + 8 * k, start + peek(entry + f.START))
        poke(frame + k * f.RECORD + f.STEP, peek(entry + f.STRIDES))
        poke(frame + k * f.RECORD + f.ROW_STEP, peek(entry + f.STRIDES + 8))

    thread = release_gil(()) if end - position > _KEEP_GIL else 0
    length, rows = peek(plan + f.LENGTHS), peek(plan + f.LENGTHS + 8)
    status = 0
    while position < end and status == 0:
        for k in range(operands):
            poke(frame + k * f.RECORD + f.POINTER, peek(starts + 8 * k))
        rest, axis = position, 0
        while rest:
            rest, index = divmod(rest, peek(plan + f.LENGTHS + 8 * axis))
            for k in range(operands):
                pointer = frame + k * f.RECORD + f.POINTER
                poke(pointer, peek(pointer) + index * peek(table + k * entry_size + f.STRIDES + 8 * axis))
            axis += 1
        row, column = divmod(position, length)
        width = min(length - column, end - position)
        height = min(rows - row % rows, (end - position) // length) if width == length else 1
        status = call(peek(plan + f.KERNEL), (frame, height, width))
        position += height * width
    if thread:
        take_gil((thread,))
    return new_int((status,))
