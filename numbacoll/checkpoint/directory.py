"""A checkpoint directory, in which a job's ranks put a checkpoint together with no word to each other.

Each rank adds its files to a draft folder. Whichever finds that complete renames it, which is the one step
that makes it a checkpoint. So ranks that are told to stop at different moments can still finish one.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import struct
import tempfile
import time
import weakref
from pathlib import Path
from typing import IO

from numbacoll_tracker.protocol import plain

from ..errors import CheckpointError
from . import files

_WHOLE = re.compile(r"step-(\d+)-(\d+)")
_DRAFTS = "drafts-"
_LOCK_SECONDS = 2.0  # for the processes of a job that has just been killed to end
_FLOCK = struct.Struct("hhqqi4x")

_locks: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_inherited() -> None:
    """Keep a forked child, such as a data loader, from holding a lock after its rank has died."""
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited)


def order_of(folder: Path) -> tuple[int, int]:
    """Give a checkpoint's or a draft's step, and its number among the job's versions."""
    match = _WHOLE.match(folder.name)
    return (int(match[1]), int(match[2])) if match else (-1, -1)


def checkpoints_in(path: Path) -> list[Path]:
    """List the whole checkpoints, with the latest last."""
    return sorted((entry for entry in path.iterdir() if _WHOLE.fullmatch(entry.name)), key=order_of)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Directory:
    def __init__(self, path: Path, job: str) -> None:
        """`job` is the hexadecimal identity that all of the job's ranks have."""
        self.path, self._job, self._drafts = path, job, path / f"{_DRAFTS}{job}"
        self._lock: IO[bytes] | None = None

    def problem(self, text: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint directory {plain(str(self.path))} {text}")

    def open(self) -> None:
        """Make the directory, and hold this job's lock on it: one byte of a file, which its ranks share."""
        if self._lock:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(b"probe")
            self._lock = (self.path / "lock").open("a+b", buffering=0)
            _locks.add(self._lock)
            own, deadline = int(self._job, 16) % 2**30 + 1, time.monotonic() + _LOCK_SECONDS
            self._lock_range(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, own, 1)
            while any(self._is_locked(*others) for others in ((0, own), (own + 1, 0))):
                if time.monotonic() > deadline:
                    self.close()
                    raise self.problem("is in use by another job that is still running")
                time.sleep(0.05)
        except OSError as error:
            self.close()
            raise self.problem(f"cannot be written or locked: {error.strerror}") from error

    def _lock_range(self, command: int, kind: int, start: int, length: int) -> int:
        assert self._lock
        return _FLOCK.unpack(
            fcntl.fcntl(self._lock, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        )[0]

    def _is_locked(self, start: int, length: int) -> bool:
        return self._lock_range(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK

    def begin(self) -> None:
        """Make the folder for this job's drafts, and finish any that an earlier job had all but renamed."""
        for draft in self.path.glob(f"{_DRAFTS}*/step-*"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                self._rename_if_complete(draft)
        self._drafts.mkdir(exist_ok=True)

    def check_shared(self) -> None:
        if not self._drafts.is_dir():
            raise self.problem(
                "is not the one that rank 0 has; it must be on a file system that all ranks share"
            )

    def latest(self) -> Path | None:
        return next(reversed(checkpoints_in(self.path)), None)

    def draft(self, step: int, number: int, world: str) -> Path:
        (folder := self._drafts / f"step-{step:09}-{number}-{world}").mkdir(parents=True, exist_ok=True)
        return folder

    def _rename_if_complete(self, draft: Path) -> bool:
        try:
            names = set(os.listdir(draft))
            if files.SHARED not in names:
                return False
            parts = json.loads((draft / files.MANIFEST).read_bytes())["parts"]
            if not names.issuperset(map(files.part_name, range(parts))):
                return False
            _flush(draft)
            if not (whole := self.path / draft.name.rpartition("-")[0]).exists():
                draft.rename(whole)
        except FileNotFoundError:  # another rank has been quicker
            return False
        _flush(self.path)
        return True

    def commit(self, draft: Path) -> None:
        """Make a draft a checkpoint if it is complete, and then remove the earlier ones."""
        if self._rename_if_complete(draft):
            for earlier in checkpoints_in(self.path)[:-1]:
                with contextlib.suppress(
                    OSError
                ):  # it is a draft first, so that no checkpoint is ever half gone
                    earlier.rename(self._drafts / f"{earlier.name}-old")
            self.remove_drafts(before=order_of(draft))

    def remove_drafts(self, before: tuple[int, int]) -> None:
        """Remove the drafts of earlier versions, and those of earlier jobs."""
        stale = [draft for draft in self._drafts.glob("step-*") if order_of(draft) < before]
        for folder in (*stale, *(other for other in self.path.glob(f"{_DRAFTS}*") if other != self._drafts)):
            shutil.rmtree(folder, ignore_errors=True)

    def end(self) -> None:
        """Remove the folder for drafts, once no rank will write another."""
        shutil.rmtree(self._drafts, ignore_errors=True)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None
