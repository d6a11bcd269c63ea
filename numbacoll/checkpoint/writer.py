"""`Writer` adds one rank's files to a checkpoint, on a thread of its own or at once."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CheckpointError
from ..state.outline import Export
from . import files
from .directory import Directory, order_of

_CLAIM_SECONDS = 0.25  # for which a rank that is told to stop leaves the shared entries to rank 0


class Contribution(NamedTuple):
    """What one rank has of a version of the state."""

    step: int
    number: int
    world: str
    is_finished: bool
    rank: int
    parts: int  # the world's size, or 0 if the state has only shared entries
    shared: Callable[[], Export] | None  # None if they are left to another rank
    local: Export
    rows: Sequence[np.ndarray]


class Writer:
    def __init__(self, directory: Directory, program: dict[str, Any]) -> None:
        self.directory, self._program = directory, program
        self._thread: threading.Thread | None = None

    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def has(self, step: int, is_finished: bool) -> bool:
        """Tell whether the directory has a checkpoint of that step, or of a later one."""
        latest = self.directory.latest()
        return (
            latest is not None
            and order_of(latest)[0] >= step
            and is_finished <= (latest / files.FINISHED).exists()
        )

    def start(self, own: Contribution, report: Callable[[CheckpointError], None]) -> None:
        def write() -> None:
            try:
                self.write(own)
            except CheckpointError as error:
                report(error)

        self._thread = threading.Thread(target=write, name="numbacoll-checkpoint")
        self._thread.start()

    def write(self, own: Contribution) -> None:
        try:
            if (own.parts or own.shared) and not self.has(own.step, own.is_finished):
                self._write(own)
        except OSError as error:
            is_renamed = isinstance(error, FileNotFoundError | FileExistsError)  # by a rank that was quicker
            if not (is_renamed and self.has(own.step, own.is_finished)):
                raise self.directory.problem(
                    f"did not take the checkpoint of step {own.step}: {error.strerror}; the last one stays"
                ) from error

    def _write(self, own: Contribution) -> None:
        if own.rank == 0:  # a draft that was never finished takes room
            self.directory.remove_drafts(before=(own.step - 1, 0))
        draft, label = (
            self.directory.draft(own.step, own.number, own.world),
            [own.step, f"{own.number}-{own.world}"],
        )
        if own.parts and not (draft / files.part_name(own.rank)).exists():
            files.write_part(draft, label, own.rank, own.local, own.rows)
        if own.shared and _claim(draft, files.manifest(label, own.parts), _CLAIM_SECONDS * bool(own.rank)):
            try:
                if own.is_finished:
                    (draft / files.FINISHED).touch()
                files.write_shared(draft, label, own.parts, own.shared(), self._program)
            except BaseException:
                (draft / files.MANIFEST).unlink(missing_ok=True)  # so that a later attempt can claim it
                raise
        self.directory.commit(draft)


def _claim(draft: Path, manifest: bytes, seconds: float) -> bool:
    """Write the manifest, unless another rank does so in that time. Its writer writes the shared entries."""
    path, deadline = draft / files.MANIFEST, time.monotonic() + seconds
    while time.monotonic() < deadline and draft.exists() and not path.exists():
        time.sleep(0.01)
    with contextlib.suppress(FileExistsError), path.open("xb") as file:
        file.write(manifest)
        file.flush()
        os.fsync(file.fileno())
        return True
    return False
