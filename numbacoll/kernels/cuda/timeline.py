"""`Timeline`: one communicator's GPU work, how far the GPU has come with it, and what it still needs."""

import collections
import threading
from typing import Any

from ...arrays import gpu
from ...arrays.gpu import PER_THREAD
from .streams import NOT_READY, failure_of, has_happened, mark, new_event

# The events before and after a call's work, what that keeps alive, its collective's number, and its label.
Entry = tuple[tuple[int, int], object, int, Any]


class Timeline:
    """The work shares scratch memory, so it stays in order when streams change.

    Every method needs the device selected. One thread at a time adds work, and any may look at it.
    """

    def __init__(self) -> None:
        self._runtime = runtime = gpu.cuda().runtime
        self._query, self._record = runtime.eventQuery, runtime.eventRecord
        self.pending: collections.deque[Entry] = collections.deque()
        self.last_number = self.finished = 0  # the latter counts entries
        self._awaited: collections.deque[int] = collections.deque()
        self._spare: list[tuple[int, int]] = []
        self._lock = threading.Lock()  # for taking entries off, whose events are then used again
        self._last_event = self._last_stream = 0

    def follow(self, stream: int) -> None:
        """Let later work wait for what that stream has now. Any thread may call it."""
        self._awaited.append(mark(stream))

    def begin(self, stream: int) -> tuple[int, int]:
        """Mark the start of a call's work, and give its two events for `end`."""
        while self._awaited:
            self._runtime.streamWaitEvent(stream, event := self._awaited.popleft())
            self._runtime.eventDestroy(event)
        if self.pending and not self.done() and (stream != self._last_stream or stream == PER_THREAD):
            self._runtime.streamWaitEvent(stream, self._last_event)
        events = self._spare.pop() if self._spare else (new_event(), new_event())
        self._record(events[0], stream)
        return events

    def end(self, stream: int, events: tuple[int, int], keep: object, number: int, label: Any) -> None:
        """Mark its end. `keep` stays alive until the device has come that far."""
        self._record(events[1], stream)
        self.pending.append((events, keep, number, label))
        self._last_event, self._last_stream, self.last_number = events[1], stream, number

    def done(self) -> bool:
        """Tell whether all of it is, and let go of what the finished work needed."""
        pending = self.pending
        while pending:
            with self._lock:
                if not pending:
                    break
                if (status := self._query(pending[0][0][1])) == NOT_READY:
                    return False
                entry = pending.popleft()
                self._spare.append(entry[0])
                self.finished += 1
            del entry  # without the lock, since freeing an array may run any code
            if status:
                raise failure_of(status)
        return True

    def oldest(self) -> tuple[Entry, bool] | None:
        """Give the first entry that is left, and whether the device has begun it."""
        with self._lock:
            return (self.pending[0], has_happened(self.pending[0][0][0])) if self.pending else None

    def is_busy(self) -> bool:
        return bool(self.pending) and self._query(self._last_event) == NOT_READY

    def close(self) -> None:
        """Destroy the events, once the work is done."""
        for event in (*self._awaited, *(event for events in self._spare for event in events)):
            self._runtime.eventDestroy(event)
        self._awaited.clear()
        self._spare.clear()
