"""`Arena`: the memory and the Python references that one call needs, all released together."""

from ..buffers.buffer import Buffer, Buffers, ElementType, element_named
from ..jit.builds import IS_CHECKED
from ..jit.functions import callback, compiled, constant, inline, preloaded
from ..jit.intrinsics import zero_bytes
from ..jit.structs import PyObject, Struct, Words
from ..numerics import dtypes
from . import capi as py

STACK_WORDS = 512  # what a blocking call starts with; enough for a pytree of a dozen arrays
_BLOCK_BYTES = 2048


class _Guard(Struct):
    """In the checked build, one follows each allocation."""

    mark: int
    previous: "_Guard"


GUARD_BYTES, _MARK = IS_CHECKED * _Guard.BYTES, 0x6775617264_5F6E63


class Arena(Struct):
    """One that is all zeros is ready for use. Using it needs the GIL."""

    held: PyObject  # a list, which also owns the blocks; null until it is needed
    free: int
    end: int
    taken: int  # the bytes of all blocks so far
    last_guard: _Guard
    tensors: int  # the address of the last `Buffer` of a tensor, which leads to the others


@preloaded
@compiled
def keep(arena: Arena, thing: PyObject) -> PyObject:
    """Keep a borrowed reference's object alive."""
    if not arena.held:
        arena.held = py.new_list(0)
    py.append(arena.held, thing)
    return thing


@inline
def adopt(arena: Arena, thing: PyObject) -> PyObject:
    """Take a new reference over, and give it back as a borrowed one."""
    keep(arena, thing)
    py.decref(thing)
    return thing


@compiled
def _add_block(arena: Arena, least: int) -> None:
    size = max(least, 3 * arena.taken + _BLOCK_BYTES)
    arena.free = py.bytearray_start(adopt(arena, py.new_bytearray(0, size)))
    arena.end = arena.free + size
    arena.taken += size


@inline
def allocate_unset(arena: Arena, size: int) -> int:
    """Give the address of that many bytes, which the caller will fill."""
    size = (size + 15) & -16
    if arena.free + size + GUARD_BYTES > arena.end:
        _add_block(arena, size + GUARD_BYTES)
    start = arena.free
    arena.free = start + size + GUARD_BYTES
    if IS_CHECKED:
        guard = _Guard(start + size)
        guard.mark, guard.previous, arena.last_guard = _MARK, arena.last_guard, guard
    return start


@inline
def allocate(arena: Arena, size: int) -> int:
    """Give the address of that many zeroed bytes."""
    start = allocate_unset(arena, size)
    zero_bytes(start, (size + 15) & -16)
    return start


@inline
def begin_with(arena: Arena, block: int) -> None:
    """Begin an arena with a `block` of `STACK_WORDS` on the caller's stack."""
    arena.free, arena.end, arena.taken = block, block + 8 * STACK_WORDS, 8 * STACK_WORDS


@inline
def _check_guards(arena: Arena) -> None:
    guard = arena.last_guard
    while guard:
        assert guard.mark == _MARK  # or else something has written past the end of its allocation
        guard = guard.previous


@inline
def release(arena: Arena) -> None:
    if IS_CHECKED:
        _check_guards(arena)
    if arena.held:
        py.decref(arena.held)


def owner_of(arena: Arena) -> list[object]:
    """Make an arena of Python's last as long as the list that this gives."""
    held: list[object] = []
    arena.held = PyObject(id(held))
    return held


_addresses: dict[int, int] = {}
_BY_INDEX = constant("elements by index", _addresses)


@callback
def _learn_element(index: int) -> int:
    _addresses[index] = element_named(dtypes.NAMES[index]).address
    return _addresses[index]


@inline
def element_at(index: int) -> ElementType:
    known = py.recall_by_number(_BY_INDEX, index)
    return ElementType(known if known else _learn_element(index))


@inline
def lay_out(arena: Arena, buffer: Buffer, ndim: int, shape: Words, strides: Words, unit: int) -> None:
    """Complete a buffer that has its `data` and `element`. Null `strides` mean C order."""
    buffer.ndim, buffer.shape = ndim, Words(allocate_unset(arena, 16 * ndim))
    buffer.strides = Words(buffer.shape.address + 8 * ndim)
    size = buffer.element.size
    if ndim == 1 and shape[0] > 0 and (not strides or strides[0] * unit == size):  # as most are
        buffer.shape[0], buffer.strides[0], size = shape[0], size, shape[0] * size
        buffer.size, buffer.contiguous, buffer.aliased = size, True, False
        buffer.low, buffer.high = buffer.data, buffer.data + size
        return
    low, high, contiguous, aliased = buffer.data, buffer.data + size, True, False
    for axis in range(ndim - 1, -1, -1):
        length, stride = shape[axis], strides[axis] * unit if strides else size
        buffer.shape[axis], buffer.strides[axis] = length, stride
        if length > 1:
            contiguous, aliased = contiguous and stride == size, aliased or stride == 0
            low, high = low + min((length - 1) * stride, 0), high + max((length - 1) * stride, 0)
        size *= length
    buffer.size, buffer.contiguous = size, contiguous or size == 0
    buffer.aliased = size > 0 and (aliased or size > high - low)
    buffer.low, buffer.high = (low, high) if size else (0, 0)


@inline
def raw_bytes(arena: Arena, data: int, size: int) -> Buffer:
    buffer = Buffer(allocate(arena, Buffer.BYTES))
    buffer.data, buffer.size, buffer.contiguous = data, size, True
    return buffer


@compiled
def join(arena: Arena, parts: Buffers, count: int) -> Buffer:
    """Join buffers that are not joined ones themselves. The result keeps the array `parts`."""
    if count == 1:
        return parts[0]
    joined = Buffer(allocate(arena, Buffer.BYTES))
    joined.part_count, joined.parts, joined.part_ends = count, parts, Words(allocate(arena, 8 * count))
    joined.element = parts[0].element
    for i in range(count):
        joined.size += parts[i].size
        joined.part_ends[i] = joined.size
    return joined
