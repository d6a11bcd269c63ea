"""Whether writing one buffer changes another."""

from ..arrays import layout
from ..jit.functions import callback, compiled, inline
from . import views
from .buffer import Buffer


@callback
def _solve(a: Buffer, b: Buffer) -> bool:
    return layout.overlap(views.layout_of(a), views.layout_of(b))


@inline
def _run(buffer: Buffer) -> int:
    """Count the bytes that lie together along a buffer's last axes."""
    run = buffer.element.size
    for axis in range(buffer.ndim - 1, -1, -1):
        if buffer.shape[axis] > 1 and buffer.strides[axis] != run:
            break
        run *= buffer.shape[axis]
    return run


@inline
def _period(buffer: Buffer, period: int) -> int:
    """Give the greatest divisor of `period` and of the steps from one of its runs to another."""
    covered, run = buffer.element.size, _run(buffer)
    for axis in range(buffer.ndim - 1, -1, -1):
        covered *= buffer.shape[axis]
        step = max(buffer.strides[axis], -buffer.strides[axis])
        while step and covered > run and buffer.shape[axis] > 1:
            period, step = step, period % step
    return period


@compiled
def _share_bytes(a: Buffer, b: Buffer) -> bool:
    """Tell whether two buffers whose bounds overlap share a byte.

    Columns, faces and interleaved views are told apart without Python.
    """
    if a.data == b.data or (a.contiguous and b.contiguous):
        return True
    period = _period(b, _period(a, 0))
    if period and _run(a) <= (b.data - a.data) % period <= period - _run(b):
        return False
    return _solve(a, b)


@inline
def bounds_overlap(a: Buffer, b: Buffer) -> bool:
    """Tell whether two buffers may share a byte. Unlike `overlap`, it also takes buffers of runs."""
    return a.low < b.high and b.low < a.high


@inline
def overlap(a: Buffer, b: Buffer) -> bool:
    return bounds_overlap(a, b) and a.device == b.device and _share_bytes(a, b)


@compiled
def coincide(a: Buffer, b: Buffer) -> bool:
    """Tell whether each element of one buffer lies exactly on the same element of the other."""
    if a.data != b.data or a.ndim != b.ndim or a.element.size != b.element.size:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis] or (a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]):
            return False
    return True
