"""Copies between a GPU and the host, for data that goes over numbacoll's own links."""

import ctypes
import time

import numpy as np

from ..arrays import gpu
from ..arrays.device import DeviceArray
from ..buffers import views
from ..buffers.buffer import Buffer
from ..control.channel import Channel
from ..kernels import jobs
from ..kernels.cuda import streams
from ..kernels.cuda.launch import Launch
from ..kernels.cuda.streams import Route
from ..numerics.dtypes import BYTE

_TO_DEVICE, _TO_HOST = 1, 2  # cudaMemcpyKind


def sleep_after(seconds: float) -> None:
    """Sleep between two looks at a GPU, for longer as the wait grows."""
    time.sleep(min(seconds / 8, 0.005))


def await_stream(channel: Channel, stream: int) -> None:
    """Wait for the stream's work so far, with its device selected. Unlike CUDA's own wait, it cannot hang."""
    event, since = streams.mark(stream), time.monotonic()
    try:
        while not streams.has_happened(event):
            channel.check()
            if channel.is_overdue(since):
                raise channel.time_out_for_own_gpu()
            sleep_after(time.monotonic() - since)
    finally:
        gpu.cuda().runtime.eventDestroy(event)
    channel.check()  # an abort also ends the work, with no result


def copy(channel: Channel, pairs: list[tuple[DeviceArray, np.ndarray]], stream: int, inward: bool) -> None:
    """Copy contiguous arrays to the GPU if `inward`, and otherwise from it, and wait for that.

    A copy of the host's ordinary memory may block until the stream is idle, so the stream is awaited first.
    """
    if pairs:
        await_stream(channel, stream)
        for array, host in pairs:
            places = (array.pointer, host.ctypes.data)[:: 1 if inward else -1]
            gpu.cuda().runtime.memcpyAsync(*places, array.nbytes, _TO_DEVICE if inward else _TO_HOST, stream)
        await_stream(channel, stream)


class Staged:
    """A send or a receive, with host memory in place of its GPU array.

    The engine takes `buffer`, which describes the array to the peer as it is, on its GPU.
    """

    def __init__(self, channel: Channel, buffer: Buffer, route: Route, receives: bool) -> None:
        """Give a GPU array a buffer on the host. A send's array is copied into it now."""
        self._channel, self._array = channel, views.layout_of(buffer)
        self._route, self._host = route, np.empty(buffer.size, BYTE)
        self.buffer = Buffer.new()
        ctypes.memmove(self.buffer.address, buffer.address, Buffer.BYTES)
        self.buffer.data, self.buffer.contiguous = self._host.ctypes.data, True
        if not receives:
            self.download()

    def download(self) -> None:
        self._move(inward=False)

    def upload(self) -> None:
        """Take what has been received to the array."""
        self._move(inward=True)

    def _move(self, inward: bool) -> None:
        array, stream = self._array, self._route.stream
        if not array.size:
            return
        is_strided = not array.c_contiguous
        route = self._route.with_pool() if is_strided else self._route
        before, flat = route.enter(), array
        try:
            if is_strided:
                memory = gpu.empty((array.nbytes,), BYTE, route.device)
                flat = DeviceArray(memory, memory.data.ptr, array.shape, None, array.dtype, array.device)
            if is_strided and not inward:
                Launch(jobs.copy(flat, array))(stream)
            copy(self._channel, [(flat, self._host)], stream, inward)
            if is_strided and inward:
                Launch(jobs.copy(array, flat))(stream)
                await_stream(self._channel, stream)
        finally:
            route.leave(before)
