"""`Timeline`: one communicator's GPU work, and the memory and streams that it still needs."""

import collections

from ...arrays import gpu
from ...arrays.gpu import PER_THREAD
from .streams import new_event

_NOT_READY = 600  # cudaErrorNotReady


class Timeline:
    """The work shares scratch memory, so it stays in order when streams change.

    Every method needs the device selected.
    """

    def __init__(self) -> None:
        self._runtime = runtime = gpu.cuda().runtime
        self._query, self._record = runtime.eventQuery, runtime.eventRecord
        self._pending: collections.deque[tuple[int, object]] = collections.deque()
        self._awaited: collections.deque[int] = collections.deque()
        self._spare: list[int] = []
        self._last_event = self._last_stream = 0

    def follow(self, stream: int) -> None:
        """Let later work wait for what that stream has now. Any thread may call it."""
        self._record(event := new_event(), stream)
        self._awaited.append(event)

    def begin(self, stream: int) -> None:
        while self._awaited:
            self._runtime.streamWaitEvent(stream, event := self._awaited.popleft())
            self._runtime.eventDestroy(event)
        if (stream != self._last_stream or stream == PER_THREAD) and self._pending:
            self._runtime.streamWaitEvent(stream, self._last_event)

    def end(self, stream: int, keep: object) -> None:
        """`keep` stays alive until the device has done what was enqueued since `begin`."""
        self.done()
        event = self._spare.pop() if self._spare else new_event()
        self._record(event, stream)
        self._pending.append((event, keep))
        self._last_event, self._last_stream = event, stream

    def done(self) -> bool:
        """It lets go of what the finished work needed."""
        pending = self._pending
        while pending:
            status = self._query(pending[0][0])
            if status == _NOT_READY:
                return False
            self._spare.append(pending.popleft()[0])
            if status:
                raise RuntimeError(f"the GPU's work failed with CUDA error {status}")
        return True

    def is_busy(self) -> bool:
        """Any thread may call it."""
        return bool(self._pending) and self._query(self._last_event) == _NOT_READY

    def close(self) -> None:
        """Once it is done."""
        for events in (self._spare, self._awaited):
            while events:
                self._runtime.eventDestroy(events.pop())
