"""The elementwise loops: a kernel over rows, and the sweep that walks it over any number of axes."""

from collections.abc import Callable

import numpy as np

from ...numerics import scalar
from ...numerics.formulas import Formula
from . import frames as f
from .access import Access
from .machine import call, peek, poke, poke_float, stack_words
from .objects import DATA, as_float, as_word, new_int, release_gil, take_gil

_KEEP_GIL = 4096  # elements; below this, letting go of the GIL costs more than the work


def rows_kernel(formula: Formula, modes: str) -> Callable[[int, int, int], int]:
    function = scalar.function_of(formula)
    access = Access(formula, modes)
    row_of, fetch, put = access.row(), access.fetch(), access.put()
    fetch_pair, put_pair = access.fetch_pair(), access.put_pair()

    def singly(frame: int, rows: int, length: int) -> int:
        for number in range(rows):
            row = row_of(frame, number)
            for i in range(length):
                put(row, i, function(*fetch(row, i)))
        return 0

    def in_pairs(frame: int, rows: int, length: int) -> int:
        for number in range(rows):
            row = row_of(frame, number)
            for i in range(length >> 1):
                first, second = fetch_pair(row, i)
                put_pair(row, i, function(*first), function(*second))
            if length & 1:
                put(row, length - 1, function(*fetch(row, length - 1)))
        return 0

    return in_pairs if access.pairs else singly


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
