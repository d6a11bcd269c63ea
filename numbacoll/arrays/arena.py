"""`Arena`: the memory and the Python references that one call needs, all released together."""

from ..jit import cpython as py
from ..jit.builds import IS_CHECKED
from ..jit.functions import compiled, early, inline
from ..jit.intrinsics import zero_bytes
from ..jit.structs import PyObject, Struct

STACK_WORDS = 512  # what a blocking call starts with; enough for a nest of a dozen arrays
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
    """The address of that many zeroed bytes."""
    start = allocate_unset(arena, size)
    zero_bytes(start, (size + 15) & -16)
    return start


@inline
def begin_with(arena: Arena, block: int) -> None:
    """`block` is `STACK_WORDS` on the caller's stack."""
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


def lasting(arena: Arena) -> list[object]:
    """For an arena that Python has made: it lasts as long as the list that this gives."""
    held: list[object] = []
    arena.held = PyObject(id(held))
    return held
