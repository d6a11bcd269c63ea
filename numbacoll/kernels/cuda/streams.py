"""Which device and stream GPU work goes to, the order between streams, and captured graphs."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ...arrays import gpu
from ...arrays.device import CUDA, DeviceArray

T = TypeVar("T")

_NOT_READY = 600  # cudaErrorNotReady


class _Choice(threading.local):
    stream: int | None = None
    capturing = False


_chosen = _Choice()


def current(array: DeviceArray) -> int:
    return current_on(array, array.device[1])


def current_on(array: Any, index: int) -> int:
    return gpu.current_stream(array, index) if _chosen.stream is None else _chosen.stream


def capturing() -> bool:
    return _chosen.capturing


@contextlib.contextmanager
def using(index: int, stream: int | None) -> Iterator[None]:
    """Make a device current on this thread, and send all of its work to one stream."""
    runtime = gpu.cupy().cuda.runtime
    before = runtime.getDevice(), _chosen.stream
    runtime.setDevice(index)  # even if it is the same: a new thread has no context yet
    _chosen.stream = stream
    try:
        yield
    finally:
        _chosen.stream = before[1]
        if before[0] != index:
            runtime.setDevice(before[0])


def carried(arrays: Sequence[Any], job: Callable[[], T]) -> Callable[[], T]:
    """`job` for another thread, on the stream that is current in this one."""
    array = next((a for a in arrays if isinstance(a, DeviceArray) and a.device[0] == CUDA), None)
    if array is None:
        return job
    index, stream = array.device[1], current(array)

    def run() -> T:
        with using(index, stream):
            return job()

    return run


class Timeline:
    """One communicator's work. It shares scratch memory, so it stays in order when streams change."""

    def __init__(self) -> None:
        self._runtime = gpu.cupy().cuda.runtime
        self._pending: collections.deque[tuple[int, int, object]] = collections.deque()

    @contextlib.contextmanager
    def extend(self, stream: int, keep: object) -> Iterator[None]:
        """Around the enqueueing of work. `keep` stays alive until the device has done it."""
        if capturing():
            yield
            return
        if not self.done() and self._pending[-1][1] != stream:
            self._runtime.streamWaitEvent(stream, self._pending[-1][0])
        yield
        event = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
        self._runtime.eventRecord(event, stream)
        self._pending.append((event, stream, keep))

    def done(self) -> bool:
        while self._pending:
            status = self._runtime.eventQuery(self._pending[0][0])
            if status == _NOT_READY:
                return False
            self._runtime.eventDestroy(self._pending.popleft()[0])
            if status:
                raise RuntimeError(f"the GPU's work failed with CUDA error {status}")
        return True


class Graph:
    """GPU work, captured once."""

    def __init__(self, array: DeviceArray, steps: Sequence[Callable[[], object]]) -> None:
        self.array, self._runtime = array, gpu.cupy().cuda.runtime
        runtime = self._runtime
        with using(array.device[1], None):
            side = runtime.streamCreateWithFlags(runtime.streamNonBlocking)  # the default one cannot capture
            try:
                runtime.streamBeginCapture(side, runtime.streamCaptureModeRelaxed)
                _chosen.stream, _chosen.capturing = side, True
                try:
                    for step in steps:
                        step()
                finally:
                    _chosen.capturing = False
                    graph = runtime.streamEndCapture(side)
                self._executable = runtime.graphInstantiate(graph)
                runtime.graphDestroy(graph)
            finally:
                runtime.streamDestroy(side)
        self.release = weakref.finalize(self, runtime.graphExecDestroy, self._executable)
        self.release.atexit = False

    def launch(self) -> None:
        stream = current(self.array)
        with using(self.array.device[1], stream):
            self._runtime.graphLaunch(self._executable, stream)
