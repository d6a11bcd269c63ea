"""`Sweep`: the order in which a kernel visits its operands' elements, with the axes sorted and merged."""

from ..buffers.buffer import Buffer, Buffers
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes, on_stack
from ..jit.structs import PyObject, Struct, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import Arena, allocate
from ..pyobjects.describe import X, describe
from .cpu.frames import MAX_OPERANDS, MODES

_CONTIGUOUS, _CONSTANT, _STRIDED, STREAMED = range(len(MODES))


class Tiling(Struct):
    """How a CPU takes the two inner axes a rectangle at a time; see `cpu.tiles`."""

    width: int
    height: int
    joins: bool  # the rows are short, and a tile is one row to the kernel
    sizes: Words  # of each buffered operand's elements; 0 for one that is used where it lies
    buffer_bytes: int
    arrays: int  # the operands before the element's index


class Sweep(Struct):
    """Operands are in the order: output, inputs, and the element's index if the formula takes it."""

    operand_count: int
    axis_count: int  # at least one, and there is room for another
    lengths: Words  # innermost first
    strides: Words  # by axis, and then by operand
    starts: Words  # the address of each operand's first element
    modes: int  # how each operand moves along the innermost axis: two bits that index `MODES`
    size: int  # in elements
    output_bytes: int
    kernel: int
    tiling: Tiling  # null if it has none


def letters(sweep: Sweep) -> str:
    return "".join(MODES[sweep.modes >> 2 * k & 3] for k in range(sweep.operand_count))


@inline
def _stride_along(buffer: Buffer, from_last: int) -> int:
    axis = buffer.ndim - 1 - from_last
    return buffer.strides[axis] if axis >= 0 and buffer.shape[axis] > 1 else 0


@inline
def _insert_axis(sweep: Sweep, length: int, strides: Words) -> None:
    """Insert an axis so that the output is visited in memory order, and forwards."""
    count, at, backwards = sweep.operand_count, sweep.axis_count, strides[0] < 0
    for k in range(count if backwards else 0):
        sweep.starts[k] += (length - 1) * strides[k]
        strides[k] = -strides[k]
    while at and sweep.strides[(at - 1) * count] > strides[0]:
        sweep.lengths[at] = sweep.lengths[at - 1]
        copy_bytes(
            sweep.strides.address + 8 * at * count, sweep.strides.address + 8 * (at - 1) * count, 8 * count
        )
        at -= 1
    sweep.lengths[at] = length
    for k in range(count):
        sweep.strides[at * count + k] = strides[k]
    sweep.axis_count += 1


@inline
def swap_axes(sweep: Sweep, first: int, second: int) -> None:
    lengths, strides, count = sweep.lengths, sweep.strides, sweep.operand_count
    lengths[first], lengths[second] = lengths[second], lengths[first]
    for k in range(count):
        one, other = first * count + k, second * count + k
        strides[one], strides[other] = strides[other], strides[one]


@inline
def _merge_axes(sweep: Sweep) -> None:
    """Neighbours that every operand walks as one become one."""
    count, kept = sweep.operand_count, 0
    for axis in range(1, sweep.axis_count):
        as_one = True
        for k in range(count):
            as_one &= sweep.strides[axis * count + k] == sweep.lengths[kept] * sweep.strides[kept * count + k]
        if as_one:
            sweep.lengths[kept] *= sweep.lengths[axis]
        else:
            kept += 1
            sweep.lengths[kept] = sweep.lengths[axis]
            for k in range(count):
                sweep.strides[kept * count + k] = sweep.strides[axis * count + k]
    sweep.axis_count = kept + 1


@compiled
def arrange(arena: Arena, operands: Buffers, given: int, indexed: bool) -> Sweep:
    """Make a sweep in which the inputs broadcast to the output, which is the first of the operands."""
    out, count = operands[0], given + indexed
    sweep, room = Sweep(allocate(arena, Sweep.BYTES)), out.ndim + 2
    sweep.starts = Words(allocate(arena, 8 * (count + room + room * count)))
    sweep.lengths = Words(sweep.starts.address + 8 * count)
    sweep.strides = Words(sweep.lengths.address + 8 * room)
    sweep.operand_count, sweep.output_bytes, sweep.size = count, out.size, 1
    for k in range(given):
        sweep.starts[k] = operands[k].data

    strides = on_stack(Words, MAX_OPERANDS)
    for from_last in range(out.ndim):
        length = out.shape[out.ndim - 1 - from_last]
        if length > 1 and out.size:
            for k in range(count):
                strides[k] = _stride_along(operands[k], from_last) if k < given else sweep.size
            _insert_axis(sweep, length, strides)
        sweep.size *= length
    if sweep.axis_count:
        _merge_axes(sweep)
    else:  # at most one element, which takes the same kernel as many
        sweep.axis_count, sweep.lengths[0] = 1, sweep.size
        for k in range(count):
            sweep.strides[k] = (
                1 if k == given else operands[k].element.size if operands[k].ndim or not k else 0
            )

    for k in range(count):
        stride, size = sweep.strides[k], operands[k].element.size if k < given else -1
        mode = _STRIDED if size < 0 else _CONTIGUOUS if stride == size else _STRIDED if stride else _CONSTANT
        sweep.modes |= mode << 2 * k
    return sweep


@compiled
def arrange_arrays(arena: Arena, arrays: PyObject, indexed: bool) -> Sweep:
    """Do as `arrange` does, for a tuple of arrays."""
    operands = on_stack(Buffers, MAX_OPERANDS)
    for k in range(py.tuple_size(arrays)):
        operands[k] = describe(arena, py.tuple_item(arrays, k), X, only_moves=True)
    return arrange(arena, operands, py.tuple_size(arrays), indexed)
