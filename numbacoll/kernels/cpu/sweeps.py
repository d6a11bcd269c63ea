"""Running an elementwise job on the CPU, over this process's share of the cores."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays import layout
from ...numerics import dtypes
from ..jobs import Job
from . import catalogue, cores
from . import frames as f

# Handing work to a sleeping thread and collecting it took about 100 us, or 1 MiB of output.
_BYTES_PER_THREAD = 2 << 20
# Past the last-level cache, streaming saved 15 to 25%; an output of 14 MiB lost as much.
_STREAM_BYTES = 24 << 20


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(cores.available(), "numbacoll-math")


os.register_at_fork(after_in_child=_pool.cache_clear)


def source_of(operand: Any) -> int:
    """How the sweep reads an operand. Scalars that it cannot convert itself go as arrays."""
    if isinstance(operand, np.generic):
        if operand.dtype.kind in "iu":
            return f.INTEGER
        return {dtypes.FLOAT32: f.FLOAT32, dtypes.FLOAT64: f.FLOAT64}.get(operand.dtype, f.ARRAY)
    return f.ARRAY


class Sweep(NamedTuple):
    """`run(plan, 0, size, out, *inputs)` does the job on any operands of its layout; nonzero if it raised."""

    run: Callable[..., int]
    plan: np.ndarray
    size: int


def _in_threads(
    sweep: Callable[..., int], most: int, plan: np.ndarray, begin: int, end: int, *operands: Any
) -> int:
    count = min(most, cores.threads())
    cuts = [end * i // count // 64 * 64 for i in range(count)] + [end]
    parts = [_pool().submit(sweep, plan, *cuts[i : i + 2], *operands) for i in range(1, count)]
    try:
        status = sweep(plan, 0, cuts[1], *operands)
    finally:
        concurrent.futures.wait(parts)
    return min([status, *(part.result() for part in parts)])


def _streams(job: Job, row: int) -> bool:
    """Not in place, where the output's lines are fetched anyway; nor into new pages, which arrive cached."""
    out, row_bytes = job.out, row * job.out.itemsize
    long_rows = row_bytes % f.BLOCK_BYTES == 0 or row_bytes > 32 * f.BLOCK_BYTES
    if job.fresh or out.nbytes < _STREAM_BYTES or not long_rows:
        return False
    return not any(isinstance(x, np.ndarray) and layout.coincide(x, out) for x in job.inputs)


def prepare(job: Job) -> Sweep:
    walk, formula = job.walk(), job.formula
    sizes = [dtype and dtype.itemsize for dtype in (formula.output, *formula.inputs)]
    modes = "".join(
        f.CONTIGUOUS if stride == size else f.CONSTANT if stride == 0 and size else f.STRIDED
        for stride, size in zip(walk.axes[0][1], sizes)
    )
    if modes[0] == f.CONTIGUOUS and _streams(job, walk.axes[0][0]):
        modes = f.STREAMED + modes[1:]
    axes = walk.axes + [(1, (0,) * len(sizes))] * (len(walk.axes) == 1)
    sources = [f.ARRAY, *map(source_of, job.inputs), f.INDEX]
    words = [catalogue.kernel(formula, modes), len(sizes), len(axes), *(length for length, _ in axes)]
    for k, start in enumerate(walk.starts):
        words += [sources[k], start, *(strides[k] for _, strides in axes)]
    run, most = catalogue.sweep(), job.out.nbytes // _BYTES_PER_THREAD
    return Sweep(
        functools.partial(_in_threads, run, most) if most > 1 else run, np.array(words, np.int64), walk.size
    )


def raised() -> RuntimeError:
    return RuntimeError("the elementwise function raised an exception; its output is incomplete")


def bind(job: Job) -> Callable[[], None]:
    run, plan, size = prepare(job)
    operands: Sequence[Any] = [
        np.asarray(x) if source_of(x) == f.ARRAY else x for x in (job.out, *job.inputs)
    ]

    def bound() -> None:
        if run(plan, 0, size, *operands):
            raise raised()

    return bound
