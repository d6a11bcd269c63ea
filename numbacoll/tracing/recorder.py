"""`TracedJob`: one rank's part of a trace.

It has a track for each thread that runs a communicator's calls.
"""

import collections
import concurrent.futures
import ctypes
import functools
import os
import secrets
import threading
import warnings
from typing import Any

from numbacoll_tracker.protocol import plain

from ..control.channel import Channel
from ..control.job import Job
from ..jit.structs import Array, Inline, PyObject
from . import events, file
from .clock import Clock
from .events import EVENTS, LINE_BYTES, Event, Track
from .file import END, TraceFile, line_of

_PERIOD_SECONDS = 0.1  # what a killed rank loses
_TIMEOUT_SECONDS = 1.0
_MAX_TEXT = 2000
_MAX_PENDING = 1024


def new_job(name: str) -> Job:
    """Make a job, or raise if `NUMBACOLL_TRACE` names a file that cannot be written."""
    path = os.environ.get("NUMBACOLL_TRACE")
    return TracedJob(name, file.open_for_good(path)) if path else Job(name)


def _new_id() -> int:
    """Processes on different hosts cannot count together."""
    return 1 + secrets.randbelow(2**31 - 1)


class OwnedTrack:
    def __init__(self, job: "TracedJob", about: dict[str, Any]) -> None:
        self.track, self._events, tid = Track.new(), Array[Inline[Event]].of_length(EVENTS), _new_id()
        self._opening = b',\n{"ph":"X","pid":%d,"tid":%d,"name":"' % (job.pid, tid)
        self._flush = functools.partial(job.flush, self.track)
        self.track.events, self.track.opening = self._events, PyObject(id(self._opening))
        self.track.flush = PyObject(id(self._flush))
        self.title = line_of({"ph": "M", "name": "thread_name", "pid": job.pid, "tid": tid, "args": about})


class TracedJob(Job):
    def __init__(self, name: str, trace: TraceFile) -> None:
        super().__init__(name)
        self.pid, self._file, self._clock = _new_id(), trace, Clock(trace.origin)
        self._tracks: dict[int, OwnedTrack] = {}  # by address
        self._pending: collections.deque[bytes] = collections.deque(maxlen=_MAX_PENDING)
        self._titles = b""  # not written yet; without them, no later event could be read
        self._text = ctypes.create_string_buffer(EVENTS * LINE_BYTES + len(END))
        self._turn, self._stop = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._timeout, self._is_broken = _TIMEOUT_SECONDS, False
        events.take_lines.load()

    def adopt(self, channel: Any) -> None:
        channel.node.handlers["clock"] = self._clock.answer
        if not self._thread:
            name = f"{channel.node.name(channel.rank)} of job {plain(self.name[:_MAX_TEXT])}"
            for kind, about in (("name", {"name": name}), ("sort_index", {"sort_index": channel.rank})):
                self._titles += line_of(
                    {"ph": "M", "name": f"process_{kind}", "pid": self.pid, "args": about}
                )
            self._stop.clear()
            thread = threading.Thread(target=self._flush_often, name="numbacoll-trace", daemon=True)
            thread.start()
            self._thread = thread
        channel.after_goodbye.callback(self._after_closing)
        super().adopt(channel)

    def _after_closing(self) -> None:
        if not self.channels and (thread := self._thread):
            self._stop.set()
            thread.join()
            self._thread = None
            self._flush_all()

    def mark(self, event: str, text: str) -> None:
        moment = {"ph": "i", "s": "p", "name": event, "pid": self.pid, "ts": self._clock.microseconds()}
        self._pending.append(line_of(moment | {"args": {"text": text[:_MAX_TEXT]}}))

    def tracks_for(self, channel: Channel) -> list[OwnedTrack]:
        """Give a communicator's event buffers: for its callers, and for its started calls.

        Rank 0 must stay until this has returned.
        """
        if channel.rank and not channel.label:
            setting = channel.node.post(self._clock.set_by_rank_0(channel.node))
            concurrent.futures.wait([setting], _TIMEOUT_SECONDS)
        name = plain(channel.label[:_MAX_TEXT]) or f"world, as rank {channel.rank} of {channel.size}"
        place = {"communicator": channel.identity, "rank": channel.rank, "size": channel.size}
        tracks = [OwnedTrack(self, {"name": name + note, **place}) for note in ("", ", in the background")]
        with self._turn:
            self._titles += tracks[0].title  # a peer's events may name this rank before it has any
            tracks[0].title = b""
            self._tracks |= {owned.track.address: owned for owned in tracks}
        channel.after_goodbye.callback(self._retire, tracks)
        return tracks

    def _retire(self, tracks: list[OwnedTrack]) -> None:
        with self._turn:
            for owned in tracks:
                self.flush(owned.track)
                del self._tracks[owned.track.address]

    def flush(self, track: Track) -> None:
        """Write a buffer's events, and leave it empty whatever becomes of the lines."""
        with self._turn:
            start = ctypes.addressof(self._text)
            if size := events.take_lines(track, self._clock.offset, start) - start:
                owned = self._tracks[track.address]
                self._titles, owned.title = self._titles + owned.title, b""
                ctypes.memmove(start + size, END, len(END))
                self._write(memoryview(self._text)[: size + len(END)])

    def _write(self, lines: bytes | memoryview) -> bool:
        """Append lines to the file, and tell whether it had the lock in time."""
        try:
            if self._titles and not self._is_broken:
                self._file.add(self._titles + END, self._timeout)
            self._titles = b""
            if not self._is_broken:
                self._file.add(lines, self._timeout)
            self._timeout = _TIMEOUT_SECONDS
        except TimeoutError:
            if self._timeout:  # no more waiting, until a write has worked
                self.mark("gap", "calls are missing here, since another process held the trace's lock")
            self._timeout = 0
            return False
        except OSError as error:
            self._is_broken = True
            text = f"the trace {plain(self._file.path)} ends here, since it cannot be written: {error}"
            warnings.warn(text, RuntimeWarning, 1)
        return True

    def _flush_all(self) -> None:
        with self._turn:
            for owned in list(self._tracks.values()):
                self.flush(owned.track)
            marks = [self._pending.popleft() for _ in range(len(self._pending))]
            if (marks or self._titles) and not self._write(b"".join(marks) + END):
                self._pending.extendleft(reversed(marks))

    def _flush_often(self) -> None:
        while not self._stop.wait(_PERIOD_SECONDS):
            self._flush_all()
