"""`Watchdog`: a thread that holds a communicator's GPU work to its timeout, though no call waits for it."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ..arrays import gpu
from ..control.channel import Channel
from ..control.stall_diagnosis import Activity
from ..kernels.cuda.timeline import Timeline

_LOOK_SECONDS = 0.1
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class WorkLabel(NamedTuple):
    """What an entry of the timeline is."""

    text: str
    peers: tuple[int, ...] | None  # of a message; None for a collective


def _leave_captures_alone() -> None:
    """Keep this thread's queries from ruining a graph that PyTorch captures. CuPy lacks the call."""
    with contextlib.suppress(OSError, AttributeError):  # only a driver that is no real one lacks it
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


class Watchdog:
    """It also lets go of what finished work needed, and shows other ranks how far this GPU has come."""

    def __init__(
        self, channel: Channel, device: int, timeline: Timeline, check: Callable[[], object]
    ) -> None:
        """Begin to watch a device's work.

        `check` looks for errors in the work, and fails the communicator if there is one.
        """
        self._channel, self._device, self._timeline, self._check = channel, device, timeline, check
        self.awaited_since: float | None = None  # while a thread waits for all of the work
        self._state: tuple[int, bool] | None = None  # the entries finished, and whether the next has begun
        self._since, self._stop = 0.0, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="numbacoll-watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        _leave_captures_alone()
        while not self._stop.wait(_LOOK_SECONDS):
            with contextlib.suppress(Exception):  # the communicator has then failed, and tells the caller
                self._look()

    def _look(self) -> None:
        channel, timeline, oldest = self._channel, self._timeline, None
        if timeline.pending:
            with gpu.selected(self._device):
                self._check()
                oldest = timeline.oldest()
        if oldest is None:
            channel.on_gpu, self._state = Activity(timeline.last_number), None
            return
        ((*_, number, label), has_begun), now = oldest, time.monotonic()
        if self._state != (state := (timeline.finished, has_begun)):
            self._state, self._since = state, now
        doing = Activity(number, label.text, label.peers and [[peer] for peer in label.peers])
        channel.on_gpu = doing if has_begun else Activity(number - (label.peers is None))
        # Until it has begun, the GPU may be busy with the user's own work. Only a wait is held against that.
        since = self._since if has_begun else self.awaited_since
        if since is not None and channel.is_overdue(max(since, self._since)):
            channel.time_out_on_gpu(doing, has_begun)

    def close(self, timeout: float) -> None:
        self._stop.set()
        self._thread.join(timeout)
