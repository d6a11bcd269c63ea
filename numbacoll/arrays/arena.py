"""`Arena`: the memory and the Python references that one call needs, all released together."""

from ..jit import cpython as py
from ..jit.functions import compiled, early, inline
from ..jit.intrinsics import zero_bytes
from ..jit.structs import PyObject, Struct

STACK_WORDS = 512  # what a blocking call starts with; enough for a nest of a dozen arrays
_BLOCK_BYTES = 2048


class Arena(Struct):
    """One that is all zeros is ready for use. Using it needs the GIL."""

    held: PyObject  # a list, which also owns the blocks; null until it is needed
    free: int
    end: int
    taken: int  # the bytes of all blocks so far
    tensors: int  # the address of the last `Buffer` of a tensor, which leads to the others


@early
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
    """The address of that many bytes, which the caller will fill."""
    size = (size + 15) & -16
    if arena.free + size > arena.end:
        _add_block(arena, size)
    start = arena.free
    arena.free = start + size
    return start


@inline
def allocate(arena: Arena, size: int) -> int:
    """The address of that many zeroed bytes."""
    start = allocate_unset(arena, size)
    zero_bytes(start, (size + 15) & -16)
    return start


@inline
def begin_with(arena: Arena, block: int) -> None:
    """`block` is `STACK_WORDS` on the caller's stack."""
    arena.free, arena.end, arena.taken = block, block + 8 * STACK_WORDS, 8 * STACK_WORDS


@inline
def release(arena: Arena) -> None:
    if arena.held:
        py.decref(arena.held)


def lasting(arena: Arena) -> list[object]:
    """For an arena that Python has made: it lasts as long as the list that this gives."""
    held: list[object] = []
    arena.held = PyObject(id(held))
    return held
