"""`TraceFile`: one JSON array of events, a line each, which many processes add to.

A writer holds a lock while it puts its lines and a new end over the old end. So the file is whole between
writes, and if a writer is killed, the next one cuts off the torn line.
"""

import contextlib
import errno
import fcntl
import json
import os
import stat
import threading
import time
from collections.abc import Iterator
from typing import Any

from numbacoll_tracker.protocol import plain
from numbacoll_tracker.release import __version__

from ..errors import Error

FORMAT = 1
OPENING = b'[\n{"ph":"M","name":"numbacoll",'
END = b"\n]\n"
MAX_LINE = 1 << 16

# The bytes whose locks mean that a process is writing, and that it has the file open.
_WRITING, _IN_USE = 0, 1
_RESTART_COUNTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
_OPENING_SECONDS = 30.0
_EAGER_SECONDS = 0.002  # a full ring is written in a tenth of that


def line_of(event: dict[str, Any]) -> bytes:
    return b",\n" + json.dumps(event, separators=(",", ":")).encode()


def _is_a_restart() -> bool:
    """Tell whether a launcher has started the job again, in which case the trace shows why."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)


class TraceFile:
    def __init__(self, path: str) -> None:
        """Open a trace file. The first process to open it starts it afresh, but for a restart.

        Only a trace is overwritten.
        """
        self.path, self._turn = path, threading.Lock()
        try:
            with contextlib.ExitStack() as undo:
                self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                undo.callback(os.close, self._descriptor)
                self.origin = self._join()
                undo.pop_all()
        except OSError as error:
            reason = error.strerror or error
            raise Error(f"cannot write the trace {plain(path)}: {reason}") from None

    def _join(self) -> int:
        """Join the file's writers, and give the moment that its times count from, in nanoseconds since the
        epoch.
        """
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise OSError("it is not a regular file")
        with self._writing(_OPENING_SECONDS):
            if (start := os.pread(self._descriptor, MAX_LINE, 0)) and not start.startswith(OPENING):
                raise OSError("it exists, and is not a trace; remove it, or choose another name")
            if (self._try_lock(_IN_USE) and not _is_a_restart()) or not start:
                about = {"format": FORMAT, "release": __version__, "origin": time.time_ns()}
                start = (
                    b"[" + line_of({"ph": "M", "name": "numbacoll", "pid": 0, "tid": 0, "args": about})[1:]
                )
                os.ftruncate(self._descriptor, 0)
                self._write(start + END, 0)
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _IN_USE)
        self._header_bytes = start.index(b"}}") + 2
        return int(json.loads(start[2 : self._header_bytes])["args"]["origin"])

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextlib.contextmanager
    def _writing(self, timeout: float) -> Iterator[None]:
        """Lock the file. The wait has an end, since the lock's owner may be stopped."""
        began = time.monotonic()
        with self._turn:
            try:
                while not self._try_lock(_WRITING):
                    if (waited := time.monotonic() - began) >= timeout:
                        raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock")
                    os.sched_yield() if waited < _EAGER_SECONDS else time.sleep(_EAGER_SECONDS)
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _WRITING)

    def _write(self, data: bytes | memoryview, at: int) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, at)
            data, at = data[count:], at + count

    def _mended_end(self) -> int:
        """Give the offset at which the last whole event ends."""
        size = os.fstat(self._descriptor).st_size
        if os.pread(self._descriptor, len(END), max(size - len(END), 0)) == END:
            return size - len(END)
        start = max(size - 2 * MAX_LINE, 0)
        found = os.pread(self._descriptor, size - start, start).rfind(b"},\n")
        os.ftruncate(self._descriptor, end := start + found + 1 if found >= 0 else self._header_bytes)
        return end

    def add(self, lines: bytes | memoryview, timeout: float) -> None:
        """Append `lines`, which have their `END`.

        It raises `TimeoutError` if it has not had the lock in time.
        """
        with self._writing(timeout):
            end = self._mended_end()
            try:
                self._write(lines, end)
            except OSError:
                os.ftruncate(self._descriptor, end)
                self._write(END, end)
                raise

    def mend(self) -> None:
        with contextlib.suppress(OSError):
            self.add(END, _EAGER_SECONDS)

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(self._descriptor))


_open: dict[tuple[int, str], TraceFile] = {}
_opening = threading.Lock()


def open_for_good(path: str) -> TraceFile:
    """Open a trace file and keep it open, so that a process never starts afresh a trace of its own."""
    with _opening:
        key = os.getpid(), os.path.realpath(path)
        if key not in _open or not _open[key].is_at(path):
            _open[key] = TraceFile(path)
        return _open[key]
