"""Tiles: how a CPU kernel keeps its long, contiguous rows on operands that have none.

A kernel vectorises only along a row. So where rows are short, or an input is transposed, a rectangle of the
two inner axes is taken at a time. Each operand that does not suit is first rearranged into a buffer that
stays in the cache. A tile of short rows is then one long row to the kernel.
"""

from ..buffers.buffer import Buffers
from ..jit.functions import compiled, inline
from ..jit.intrinsics import CACHE_LINE, copy_bytes, fails, on_stack, prefetch
from ..jit.structs import Words
from ..pyobjects.arena import Arena, allocate
from .cpu.frames import MAX_OPERANDS, Frame, KernelOperand
from .cpu.shuffles import VECTOR_BYTES, splat, transpose_square
from .sweeps import Sweep, Tiling, swap_axes

_SHORT_ROW = 32  # elements; a shorter row spends most of its time in the loop's remainder
_LEAST_ELEMENTS = 128  # of the two inner axes, below which the buffers cost more than they save
_JOINED_ELEMENTS = 2048  # of a tile of short rows, so that its buffers stay in the L1 cache
# Of a transposed tile. Both of its sides are runs in memory, which must be long to come at full speed.
_ROW_BYTES, _COLUMN_BYTES = 4096, 256
_COLUMNS_AHEAD = 16  # each is a new stream, which the CPU would be late to fetch


@inline
def _transposed_axis(sweep: Sweep, k: int, size: int) -> int:
    """Give the outer axis along which that input is contiguous, though it moves along the inner one; or 0."""
    for axis in range(1, sweep.axis_count if sweep.strides[k] else 0):
        if sweep.strides[axis * sweep.operand_count + k] == size < abs(sweep.strides[k]) and size <= 8:
            return axis if sweep.lengths[axis] * size >= VECTOR_BYTES else 0
    return 0


@compiled
def arrange(arena: Arena, sweep: Sweep, operands: Buffers, given: int) -> None:
    """Give a sweep of several axes a tiling if it needs one, and the modes that the kernel then sees."""
    count, length, axis, buffered = sweep.operand_count, sweep.lengths[0], 0, 0
    joins = length < _SHORT_ROW
    for k in range(1, 0 if joins else given):
        own = _transposed_axis(sweep, k, operands[k].element.size)
        axis = axis if axis else own
        buffered |= (own != 0 and own == axis) << k
    for k in range(count if joins else 0):
        buffered |= (sweep.strides[count + k] != length * sweep.strides[k]) << k
    if not buffered or buffered >> given or length * sweep.lengths[max(axis, 1)] < _LEAST_ELEMENTS:
        return
    swap_axes(sweep, 1, max(axis, 1))
    tiling, widest = Tiling(allocate(arena, Tiling.BYTES)), 1
    tiling.sizes = Words(allocate(arena, 8 * count))
    for k in range(given):
        if buffered >> k & 1:
            tiling.sizes[k], widest = operands[k].element.size, max(widest, operands[k].element.size)
            sweep.modes &= ~(3 << 2 * k)  # so it is contiguous
    tiling.width = length if joins else min(length, _ROW_BYTES // widest)
    tiling.height = min(sweep.lengths[1], _JOINED_ELEMENTS // length if joins else _COLUMN_BYTES // widest)
    tiling.joins, tiling.arrays, sweep.tiling = joins, given, tiling
    for k in range(given):
        tiling.buffer_bytes += _buffer_bytes(tiling, k)


@inline
def _pitch(tiling: Tiling, k: int) -> int:
    """Give the bytes between a buffer's rows. A line more keeps a column out of any one set of the cache."""
    size = tiling.width * tiling.sizes[k]
    return size if tiling.joins else (size + CACHE_LINE - 1) & -CACHE_LINE | CACHE_LINE


@inline
def _buffer_bytes(tiling: Tiling, k: int) -> int:
    """Give whole lines, with room for the last row's vector to overshoot."""
    return (tiling.height * _pitch(tiling, k) + 2 * CACHE_LINE) & -CACHE_LINE if tiling.sizes[k] else 0


# Rearranging. Each of these has its elements' `size` as a constant, and counts of elements after it.


@inline
def _copy_singly(size: int, target: KernelOperand, source: KernelOperand, height: int, width: int) -> None:
    to, to_step, at, step = target.pointer, target.row_step, source.pointer, source.row_step
    for _ in range(width):
        for row in range(height):
            copy_bytes(to + row * to_step, at + row * step, size)
        to, at = to + target.step, at + source.step


@inline
def _transpose(size: int, target: KernelOperand, source: KernelOperand, height: int, width: int) -> None:
    """Transpose a tile by squares. The last squares overlap the ones before them.

    Rows that are narrower than one overshoot.
    """
    side, pitch, step = VECTOR_BYTES // size, target.row_step, source.step
    for start in range(0, width, side):
        column = max(0, min(start, width - side))
        to, at = target.pointer + column * size, source.pointer + column * step
        for row in range(0, height, side):
            if row * size & (CACHE_LINE - 1) == 0 and start + _COLUMNS_AHEAD < width:
                for ahead in range(_COLUMNS_AHEAD, _COLUMNS_AHEAD + side):
                    prefetch(at + ahead * step + row * size)
            place = min(row, height - side)
            transpose_square(size, to + place * pitch, pitch, at + place * size, step, min(width, side) - 1)


@inline
def _put_vector(size: int, target: int, source: int, repeats: bool) -> None:
    if repeats:
        splat(size, target, source)
    else:
        copy_bytes(target, source, VECTOR_BYTES)


@inline
def _spread_rows(size: int, target: KernelOperand, source: KernelOperand, height: int, repeats: bool) -> None:
    """Fill short rows by whole vectors, the last ones first. What overshoots is overwritten afterwards."""
    pitch, step = target.row_step, source.row_step
    for offset in range((pitch - 1) & -VECTOR_BYTES, -1, -VECTOR_BYTES):
        to, at = target.pointer + offset, source.pointer + (0 if repeats else offset)
        for _ in range(height >> 2):
            _put_vector(size, to, at, repeats)
            _put_vector(size, to + pitch, at + step, repeats)
            _put_vector(size, to + 2 * pitch, at + 2 * step, repeats)
            _put_vector(size, to + 3 * pitch, at + 3 * step, repeats)
            to, at = to + 4 * pitch, at + 4 * step
        for row in range(height & 3):
            _put_vector(size, to + row * pitch, at + row * step, repeats)


@inline
def _rearrange_as(
    size: int, target: KernelOperand, source: KernelOperand, height: int, width: int, joins: bool
) -> None:
    is_column = source.row_step == size == target.step and height * size >= VECTOR_BYTES
    if joins and not source.step:
        _spread_rows(size, target, source, height, True)
    elif joins and source.step == size and 0 < source.row_step <= 4 * CACHE_LINE:
        # A vector may read on into the gap behind its row, but not past the last row.
        whole, pitch = max(0, height - 1 - VECTOR_BYTES // source.row_step), target.row_step
        _spread_rows(size, target, source, whole, False)
        for row in range(whole, height):
            copy_bytes(target.pointer + row * pitch, source.pointer + row * source.row_step, width * size)
    elif is_column and (joins or width * size >= VECTOR_BYTES):
        _transpose(size, target, source, height, width)
    else:
        _copy_singly(size, target, source, height, width)


@compiled
def _rearrange(
    size: int, target: KernelOperand, source: KernelOperand, height: int, width: int, joins: bool
) -> None:
    """Copy a rectangle of elements. If it `joins`, the target is a buffer whose rows have no gaps."""
    if size == 4:
        _rearrange_as(4, target, source, height, width, joins)
    elif size == 2:
        _rearrange_as(2, target, source, height, width, joins)
    elif size == 8:
        _rearrange_as(8, target, source, height, width, joins)
    elif size == 1:
        _rearrange_as(1, target, source, height, width, joins)
    else:
        _copy_singly(16, target, source, height, width)


@inline
def _fetch_next(start: int, size: int) -> None:
    """Fetch the tile after one of that size, so that memory is not idle while buffers are filled."""
    for line in range(start + size, start + 2 * size, CACHE_LINE):
        prefetch(line)


@compiled
def fails_by_tiles(sweep: Sweep, whole: Frame, rows: int, length: int, buffers: int) -> bool:
    """Run the kernel over that rectangle, and tell whether it raised. It needs no GIL."""
    tiling, count = sweep.tiling, sweep.operand_count
    frame, places = on_stack(Frame, MAX_OPERANDS), on_stack(Frame, MAX_OPERANDS)
    for k in range(count):
        places[k].step, places[k].row_step = whole[k].step, whole[k].row_step
        frame[k].step, frame[k].row_step = whole[k].step, whole[k].row_step
        if tiling.sizes[k]:
            frame[k].pointer, frame[k].step, frame[k].row_step = buffers, tiling.sizes[k], _pitch(tiling, k)
            buffers += _buffer_bytes(tiling, k)
    for top in range(0, rows, tiling.height):
        for left in range(0, length, tiling.width):
            height, width = min(tiling.height, rows - top), min(tiling.width, length - left)
            for k in range(count):
                places[k].pointer = whole[k].pointer + top * whole[k].row_step + left * whole[k].step
                if not tiling.sizes[k]:
                    frame[k].pointer = places[k].pointer
                    if 0 < k < tiling.arrays and tiling.joins and whole[k].step <= VECTOR_BYTES:
                        _fetch_next(places[k].pointer, height * whole[k].row_step)
                elif k and (not top or whole[k].row_step):  # a row that repeats is in its buffer already
                    _rearrange(tiling.sizes[k], frame[k], places[k], height, width, tiling.joins)
            if fails(
                sweep.kernel, frame, 1 if tiling.joins else height, height * width if tiling.joins else width
            ):
                return True
            if tiling.sizes[0]:
                _rearrange(tiling.sizes[0], places[0], frame[0], height, width, False)
    return False
