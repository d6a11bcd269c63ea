"""The copies that are not plain: of any range of a strided array's bytes in C order, and past the cache."""

from ...kernels.cpu.copies import stream_bytes
from ...kernels.cpu.machine import copy_bytes, peek
from ...numerics.elements import inlined
from . import words as w
from .engine import address_of, offset_of


@inlined
def _copy_runs(target: int, target_step: int, source: int, source_step: int, run: int, count: int) -> int:
    for i in range(count):
        copy_bytes(target + i * target_step, source + i * source_step, run)
    return 0


@inlined
def move(context: int, operand: int, skip: int, flat: int, length: int, inward: int) -> int:
    """Copy between `flat` and the operand's bytes from `skip` on; into the operand if `inward`."""
    walk = peek(operand + w.WALK)
    if walk == 0:
        place = address_of(context, operand) + skip
        copy_bytes(place if inward else flat, flat if inward else place, length)
        return 0
    run, table = peek(walk + w.WALK_RUN), walk + w.WALK_TABLE
    position, end = offset_of(context, operand) + skip, flat + length
    while flat < end:
        rest, within = divmod(position, run)
        size = min(run - within, end - flat)
        count = min(peek(table) - rest % peek(table), (end - flat) // run) if size == run else 1
        place = peek(peek(operand + w.REGISTER)) + within
        for axis in range(peek(walk + w.WALK_AXES)):
            rest, index = divmod(rest, peek(table + 16 * axis))
            place += index * peek(table + 16 * axis + 8)
        target, target_step = (place, peek(table + 8)) if inward else (flat, size)
        source, source_step = (flat, size) if inward else (place, peek(table + 8))
        # With the size a constant, each copy is one load and one store.
        if size == 4:
            _copy_runs(target, target_step, source, source_step, 4, count)
        elif size == 8:
            _copy_runs(target, target_step, source, source_step, 8, count)
        elif size == 2:
            _copy_runs(target, target_step, source, source_step, 2, count)
        elif size == 1:
            _copy_runs(target, target_step, source, source_step, 1, count)
        else:
            _copy_runs(target, target_step, source, source_step, size, count)
        position += size * count
        flat += size * count
    return 0


def strided_copy(context: int, first: int) -> int:
    """A step: the length, whether it goes inward, the strided operand, and the flat one."""
    flat = address_of(context, first + 16 + w.OPERAND_BYTES)
    return move(context, first + 16, 0, flat, peek(first), peek(first + 8))


def streaming_copy(context: int, first: int) -> int:
    """A step: the length, the target, and the source."""
    source = address_of(context, first + 8 + w.OPERAND_BYTES)
    return stream_bytes(address_of(context, first + 8), source, peek(first))
