"""Running a sweep on the CPU, over this process's share of the cores."""

import concurrent.futures
import functools
import os
from typing import NoReturn

from ..jit.functions import callback, compiled
from ..jit.intrinsics import CACHE_LINE, address_of, fails, on_stack, unwind
from ..system import cores, gil
from ..system.linux import free, realloc
from . import tiles
from .cpu import exceptions
from .cpu.frames import MAX_OPERANDS, Frame
from .sweeps import Sweep

# Handing work to a sleeping thread and collecting it took about 100 us, or 1 MiB of output.
_BYTES_PER_THREAD = 2 << 20


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(cores.available(), "numbacoll-math")


os.register_at_fork(after_in_child=_pool.cache_clear)


@callback
def _raised() -> NoReturn:
    raise RuntimeError(
        f"the elementwise function raised an exception ({exceptions.last()}); its output is incomplete"
    )


@compiled
def _compute_with(sweep: Sweep, position: int, end: int, buffers: int) -> None:
    """Compute that range of the elements, in as few calls of the kernel as the axes allow."""
    count, frame, length = sweep.operand_count, on_stack(Frame, MAX_OPERANDS), sweep.lengths[0]
    rows = sweep.lengths[1] if sweep.axis_count > 1 else 1
    for k in range(count):
        frame[k].step, frame[k].row_step = sweep.strides[k], sweep.strides[count + k]
    while position < end:
        for k in range(count):
            frame[k].pointer = sweep.starts[k]
        rest, axis = position, 0
        while rest:
            index, rest = rest % sweep.lengths[axis], rest // sweep.lengths[axis]
            for k in range(count):
                frame[k].pointer += index * sweep.strides[axis * count + k]
            axis += 1
        width, height = min(length - position % length, end - position), 1
        if width == length and rows > 1:
            height = min(rows - position // length % rows, (end - position) // length)
        if sweep.tiling:
            has_raised = tiles.fails_by_tiles(sweep, frame, height, width, buffers)
        else:
            has_raised = fails(sweep.kernel, frame, height, width)
        if has_raised:
            _raised()
        position += height * width


@callback
def _no_memory() -> NoReturn:
    raise MemoryError("cannot allocate the buffers of an elementwise call")


@compiled
def _compute(sweep: Sweep, position: int, end: int) -> None:
    if not sweep.tiling:
        return _compute_with(sweep, position, end, 0)
    body, memory = address_of(_compute_with), realloc(0, sweep.tiling.buffer_bytes + CACHE_LINE)
    if not memory:
        _no_memory()
    has_raised = fails(body, sweep, position, end, (memory + CACHE_LINE - 1) & -CACHE_LINE)
    free(memory)
    if has_raised:
        unwind()
    return None


@compiled
def _compute_without_gil(sweep: Sweep, begin: int, end: int) -> None:
    gil.without_gil(address_of(_compute), sweep.address, begin, end)


@callback
def share_out(sweep: Sweep) -> None:
    """Do as `run` does, for a caller in Python."""
    most = sweep.output_bytes // _BYTES_PER_THREAD
    count = min(most, cores.threads()) if most > 1 else 1
    cuts = [sweep.size * i // count // 64 * 64 for i in range(count)] + [sweep.size]
    parts = [_pool().submit(_compute_without_gil, sweep, *cuts[i : i + 2]) for i in range(1, count)]
    try:
        _compute_without_gil(sweep, 0, cuts[1])
    finally:
        _outlast(parts)
    for part in parts:
        part.result()


def _outlast(parts: list[concurrent.futures.Future[None]]) -> None:
    """Wait for all parts.

    The threads use the caller's memory, so not even a signal's exception may leave before they end.
    """
    try:
        concurrent.futures.wait(parts)
    except BaseException:
        _outlast(parts)
        raise


@compiled
def run(sweep: Sweep) -> None:
    if sweep.output_bytes < 2 * _BYTES_PER_THREAD:
        _compute(sweep, 0, sweep.size)
    else:
        share_out(sweep)
