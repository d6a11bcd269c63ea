"""Copies ranges of a buffer's bytes, be it contiguous, strided, in runs or joined. None of it needs the GIL.

Offsets and lengths are in bytes. `flat` is the address of bytes that lie together.
"""

from ..jit.functions import compiled, inline, preloaded
from ..jit.intrinsics import (
    CACHE_LINE,
    copy_bytes,
    copy_in_bulk,
    copy_line,
    on_stack,
    store_line_non_temporal,
)
from ..jit.structs import Array, UInt8, Words
from .buffer import MAX_DIMENSIONS, Buffer

NON_TEMPORAL_BYTES = 8 << 20  # a target this large would not stay in the cache anyway
_BULK_BYTES = 1 << 10  # below this, starting a string copy costs what it saves
PAGE = 4096
_DETOUR_BYTES = 4 * PAGE  # it stays in the L1 cache
_DETOUR_WORDS = (_DETOUR_BYTES + PAGE) // 8
_STAGED_WORDS = 1024
_Bytes = Array[UInt8]


@inline
def is_just_past(target: int, source: int) -> bool:
    """Tell whether the target is just past the source within their pages, which slows a string copy."""
    return 0 < (target - source) & (PAGE - 1) < CACHE_LINE


@inline
def _copy_by_detour(target: int, source: int, count: int) -> None:
    stage = on_stack(Words, _DETOUR_WORDS).address
    stage += (source + PAGE // 2 - stage) & (PAGE - 1)
    for done in range(0, count, _DETOUR_BYTES):
        copy_in_bulk(stage, source + done, min(count - done, _DETOUR_BYTES))
        copy_in_bulk(target + done, stage, min(count - done, _DETOUR_BYTES))


@preloaded
@compiled
def _copy_lines(target: int, source: int, count: int) -> None:
    """Copy a cache line or more. A string copy does not fetch the lines that it fills from other cores."""
    if count >= _BULK_BYTES:
        if is_just_past(target, source):
            return _copy_by_detour(target, source, count)
        return copy_in_bulk(target, source, count)
    copy_line(target, source)
    for offset in range(-target & (CACHE_LINE - 1), count - CACHE_LINE, CACHE_LINE):
        copy_line(target + offset, source + offset)
    copy_line(target + count - CACHE_LINE, source + count - CACHE_LINE)
    return None


@inline
def copy_memory(target: int, source: int, count: int) -> None:
    """Copy between two ranges that are the same or apart."""
    if count < CACHE_LINE:
        copy_bytes(target, source, count)
    elif target != source:
        _copy_lines(target, source, count)


@compiled
def copy_non_temporal(target: int, source: int, count: int) -> None:
    """Copy past the cache. The stores are weakly ordered until the next atomic update, as in any lock."""
    assert count >= 0
    head = min(count, -target & (CACHE_LINE - 1))
    end = count - ((count - head) & (CACHE_LINE - 1))
    copy_bytes(target, source, head)
    for offset in range(head, end, CACHE_LINE):
        store_line_non_temporal(target + offset, source + offset)
    copy_bytes(target + end, source + end, count - end)


@inline
def _copy_runs(target: int, target_step: int, source: int, source_step: int, run: int, count: int) -> None:
    for i in range(count):
        copy_bytes(target + i * target_step, source + i * source_step, run)


@inline
def _merge_axes(buffer: Buffer, lengths: Words, strides: Words) -> int:
    """Fill in the fewest axes that walk it, innermost first, and give their count. The first is of bytes."""
    last = 0
    lengths[0], strides[0] = buffer.element.size, 1
    for axis in range(buffer.ndim - 1, -1, -1):
        if buffer.strides[axis] == lengths[last] * strides[last]:
            lengths[last] *= buffer.shape[axis]
        elif buffer.shape[axis] > 1:
            last += 1
            lengths[last], strides[last] = buffer.shape[axis], buffer.strides[axis]
    return last + 1


_MOST_AXES = MAX_DIMENSIONS + 1


@compiled
def _move_strided(buffer: Buffer, position: int, flat: int, length: int, inward: bool) -> None:
    lengths, strides = on_stack(Words, _MOST_AXES), on_stack(Words, _MOST_AXES)
    axes, end = _merge_axes(buffer, lengths, strides), flat + length
    run = lengths[0]
    while flat < end:
        size = min(run - position % run, end - flat)
        count = min(lengths[1] - position // run % lengths[1], (end - flat) // run) if size == run else 1
        place, rest = buffer.data, position
        for axis in range(axes):
            place += rest % lengths[axis] * strides[axis]
            rest //= lengths[axis]
        target, target_step = place if inward else flat, strides[1] if inward else size
        source, source_step = flat if inward else place, size if inward else strides[1]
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


@inline
def _first_beyond(ends: Words, count: int, position: int) -> int:
    index, beyond = 0, count
    while index < beyond:
        middle = (index + beyond) >> 1
        if ends[middle] > position:
            beyond = middle
        else:
            index = middle + 1
    return index


@compiled
def _move_runs(buffer: Buffer, position: int, flat: int, length: int, inward: bool) -> None:
    runs, end = buffer.runs, flat + length
    whole = runs.ends[runs.count - 1]
    origin, position = buffer.data + position // whole * runs.period, position % whole
    index = _first_beyond(runs.ends, runs.count, position)
    skipped = position - (runs.ends[index - 1] if index else 0)
    while flat < end:
        start, size = origin + runs.starts[index] + skipped, min(runs.ends[index] - position, end - flat)
        copy_bytes(start if inward else flat, flat if inward else start, size)
        position, flat, index, skipped = position + size, flat + size, index + 1, 0
        if index == runs.count:
            origin, position, index = origin + runs.period, 0, 0


@compiled
def _move_joined(buffer: Buffer, position: int, flat: int, length: int, inward: bool) -> None:
    index = _first_beyond(buffer.part_ends, buffer.part_count, position)
    end = position + length
    while position < end:
        part, part_end = buffer.parts[index], buffer.part_ends[index]
        offset, size = position - (part_end - part.size), min(end, part_end) - position
        if part.contiguous:
            copy_memory(part.data + offset if inward else flat, flat if inward else part.data + offset, size)
        elif part.runs:
            _move_runs(part, offset, flat, size, inward)
        else:
            _move_strided(part, offset, flat, size, inward)
        position, flat, index = position + size, flat + size, index + 1


@inline
def address_in(buffer: Buffer, offset: int) -> int:
    """Give the address of a buffer's byte, or 0 if its bytes do not lie together."""
    return offset if not buffer else buffer.data + offset if buffer.contiguous else 0


@inline
def _lies_in(buffer: Buffer, offset: int, length: int) -> bool:
    return length >= 0 and (not buffer or not length or 0 <= offset <= buffer.size - length)


@preloaded
@compiled
def read(buffer: Buffer, offset: int, flat: int, length: int) -> None:
    """Copy a buffer's bytes to `flat`."""
    assert _lies_in(buffer, offset, length)
    if not buffer or buffer.contiguous:
        copy_memory(flat, address_in(buffer, offset), length)
    elif buffer.part_count:
        _move_joined(buffer, offset, flat, length, False)
    elif buffer.runs:
        _move_runs(buffer, offset, flat, length, False)
    else:
        _move_strided(buffer, offset, flat, length, False)


@preloaded
@compiled
def write(buffer: Buffer, offset: int, flat: int, length: int, non_temporal: bool = False) -> None:
    """Copy bytes from `flat` into a buffer. Only a contiguous one is written past the cache."""
    assert _lies_in(buffer, offset, length)
    if non_temporal and address_in(buffer, offset):
        copy_non_temporal(address_in(buffer, offset), flat, length)
    elif not buffer or buffer.contiguous:
        copy_memory(address_in(buffer, offset), flat, length)
    elif buffer.part_count:
        _move_joined(buffer, offset, flat, length, True)
    elif buffer.runs:
        _move_runs(buffer, offset, flat, length, True)
    else:
        _move_strided(buffer, offset, flat, length, True)


@compiled
def _copy_evicting(target: int, source: int, count: int, non_temporal: bool) -> None:
    copy_line(target, source)
    copy_line(target + count - CACHE_LINE, source + count - CACHE_LINE)
    for offset in range(-target & (CACHE_LINE - 1), count - CACHE_LINE, CACHE_LINE):
        if non_temporal:
            store_line_non_temporal(target + offset, source + offset)
        else:
            copy_line(target + offset, source + offset)
        _Bytes(source)[offset] = 0


@inline
def write_evicting(buffer: Buffer, offset: int, flat: int, length: int, non_temporal: bool) -> None:
    """Do as `write` does, for the only reader of bytes that another core wrote, and spoil them.

    A store to each line takes it out of the producer's cache, which can make it quicker to fill again.
    """
    if length >= _BULK_BYTES and address_in(buffer, offset):
        _copy_evicting(address_in(buffer, offset), flat, length, non_temporal)
    else:
        write(buffer, offset, flat, length, non_temporal)


@inline
def wants_non_temporal(target: Buffer) -> bool:
    """Tell whether to write a buffer past the cache. Linux brings new pages into it as it clears them."""
    return bool(target) and target.size >= NON_TEMPORAL_BYTES and not target.is_untouched


@inline
def flatten(buffer: Buffer, offset: int, length: int, spare: int) -> int:
    """Give the address of a buffer's bytes: where they lie, or else gathered at `spare`."""
    address = address_in(buffer, offset)
    if address:
        return address
    read(buffer, offset, spare, length)
    return spare


@compiled
def copy(
    target: Buffer, at: int, source: Buffer, offset: int, length: int, non_temporal: bool = False
) -> None:
    if address_in(source, offset):
        write(target, at, address_in(source, offset), length, non_temporal)
    elif address_in(target, at):
        read(source, offset, address_in(target, at), length)
    else:
        stage = on_stack(Words, _STAGED_WORDS).address
        for done in range(0, length, 8 * _STAGED_WORDS):
            size = min(length - done, 8 * _STAGED_WORDS)
            read(source, offset + done, stage, size)
            write(target, at + done, stage, size)
