"""`Saver` decides what an elastic job's rank writes to a checkpoint, and when, and reads one for it."""

import contextlib
import copy
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from numbacoll_tracker.protocol import plain

from ..calls.dispatcher import Dispatcher
from ..checkpoint import files, loading
from ..checkpoint.directory import Directory, order_of
from ..checkpoint.files import CheckpointReader
from ..checkpoint.writer import Contribution, Writer
from ..control.job import Job, log
from ..errors import CheckpointError
from ..state import rows
from ..state.snapshot import Snapshot
from . import transfers
from .transfers import Part
from .versions import History, StateVersion

T = TypeVar("T")


def gather(dispatcher: Dispatcher, text: str, value: Any) -> list[Any]:
    return dispatcher.collectively("elastic", lambda call: call.share(f"elastic, {text}", value))


def unanimously(dispatcher: Dispatcher, text: str, action: Callable[[], T]) -> T:
    """Give an action's result, or raise on every rank the first `CheckpointError` that any has had."""
    result, problem = None, None
    try:
        result = action()
    except CheckpointError as error:
        problem = error
    for rank, reason in enumerate(gather(dispatcher, text, problem and str(problem))):
        if reason:
            raise problem or CheckpointError(f"{plain(reason)}, says {dispatcher.channel.names([rank])}")
    return result  # type: ignore[return-value]


class Loaded(NamedTuple):
    step: int
    number: int
    is_finished: bool
    shared: Snapshot | None  # on rank 0
    local: Snapshot | None  # None if this rank keeps its own
    part: Part


class Saver:
    def __init__(self, path: Path, seconds: float, history: History, job: Job) -> None:
        self._history, self._job, self._seconds = history, job, seconds
        self._program: dict[str, Any] = {
            "local": history.local,
            "sharded": history.sharded,
            "start": history.description,
        }
        self.directory = Directory(path, job.identity)
        self._writer = Writer(self.directory, self._program)
        self._due, self._lent = time.monotonic() + seconds, list[object]()
        self.is_busy, history.is_lent = self._writer.is_busy, self._is_lent
        first = history.export_local(history.counted.local) if history.sharded else None
        self._first_local = copy.deepcopy(first)  # for going back to a checkpoint from before this rank came

    # Reading

    def open(self, dispatcher: Dispatcher) -> None:
        """Make sure that the job's first ranks can all write to one and the same directory."""

        def begin() -> None:
            try:
                if dispatcher.channel.rank == 0:
                    self.directory.begin()
            except OSError as error:
                raise self.directory.problem(f"cannot be written: {error.strerror}") from error

        unanimously(dispatcher, "opening the checkpoints", self.directory.open)
        unanimously(dispatcher, "opening the checkpoints", begin)
        unanimously(dispatcher, "opening the checkpoints", self.directory.check_shared)

    def _check_program(self, reader: CheckpointReader) -> None:
        theirs = reader.index["program"]
        for kind in ("local", "sharded"):
            if list(theirs[kind]) != list(self._program[kind]):
                text = f"{kind}= is {list(theirs[kind])} there, and {list(self._program[kind])} here"
                raise reader.refusal(f"is of another program: {plain(text)}")
        ours, first = self._history.description, theirs["start"]
        if ours != first and ours != theirs["now"]:
            path = next(path for path in ours | first if ours.get(path) != first.get(path))
            text = f"{path} starts as {first.get(path, 'absent')} there, and {ours.get(path, 'absent')} here"
            raise reader.refusal(f"is of another program: {plain(text)}")

    def load(self, dispatcher: Dispatcher, is_start: bool) -> Loaded | None:
        """Read the latest checkpoint, if there is one. It is collective.

        At a job's start, a rank gets the local entries of its number. Later, each process gets its own.
        """
        history, rank, size = self._history, dispatcher.channel.rank, dispatcher.channel.size
        device, shared = dispatcher.router.device, None

        def fitted(reader: CheckpointReader, name: str, fit: Callable[..., Snapshot]) -> Snapshot:
            try:
                return fit(reader.export(name), device)
            except (ValueError, KeyError, ImportError) as error:
                raise reader.refusal(f"is of another program: {plain(str(error))}") from error

        def read_shared() -> list[Any] | None:
            nonlocal shared
            if rank or not (folder := self.directory.latest()):
                return None
            self._check_program(reader := CheckpointReader(folder))
            shared = fitted(reader, files.SHARED, history.fit)
            texts = [shared.root.children[name] for name in history.sharded]
            return [folder.name, reader.is_finished, reader.counts(), texts]

        def read_own() -> Loaded:
            reader, part = CheckpointReader(self.directory.path / name), []
            for entry, (text, column) in enumerate(zip(texts, zip(*counts))):
                start, end = transfers.share_of(sum(column), size, rank)
                part += transfers.room_for([rows.spec_from(text, end - start)], [])
                loading.read_rows(reader, entry, column, start, part[-1])
            world, local = reader.label[1].partition("-")[2], None
            if is_start and rank < reader.parts:
                history.ranks[world] = rank
            if reader.parts and world in history.ranks:
                local = fitted(reader, files.part_name(history.ranks[world]), history.fit_local)
            elif self._first_local and not is_start:
                local = history.fit_local(copy.deepcopy(self._first_local), device)
            return Loaded(reader.label[0], order_of(reader.folder)[1], is_finished, shared, local, part)

        found = gather(
            dispatcher, "a checkpoint", unanimously(dispatcher, "reading a checkpoint", read_shared)
        )[0]
        if not found:
            return None
        name, is_finished, counts, texts = found
        loaded = unanimously(dispatcher, "reading a checkpoint", read_own)
        self._job.tell("checkpoint", f"read the checkpoint of step {loaded.step}")
        if is_finished and rank == 0:
            marker = self.directory.path / name / files.FINISHED
            text = (
                f"the checkpoint is of a finished job, so no step runs; to go on, delete {plain(str(marker))}"
            )
            self._job.warn_once("checkpoint", text, always=True)
        return loaded

    # Writing

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _is_lent(self, copies: object) -> bool:
        """Tell whether the background thread may be reading a snapshot's arrays, or a version's parts."""
        return self.is_busy() and any(lent is copies for lent in self._lent)

    def _contribution(self, version: StateVersion, has_shared: bool) -> Contribution:
        history = self._history

        def shared() -> Any:
            self._program["now"] = history.describe(version.shared)
            return history.export(version.shared)

        return Contribution(
            *(version.step, version.number, version.world, version.is_finished, version.rank),
            parts=version.size if history.local or history.sharded else 0,
            shared=shared if has_shared else None,
            local=history.export_local(version.local),
            rows=version.parts[version.rank],
        )

    def _report(self, error: BaseException) -> None:
        self._job.tell("checkpoint", str(error), logging.WARNING)
        if not log.hasHandlers():
            log.warning("numbacoll: %s", error)

    def start(self) -> None:
        """Write the version that has just counted, in the background."""
        version, self._due = self._history.counted, time.monotonic() + self._seconds
        own = self._contribution(version, version.rank == 0)
        if own.shared:
            export = own.shared()  # on this thread, since it looks at the user's arrays and streams
            own = own._replace(shared=lambda: export)
        in_use = ((version.shared, own.shared), (version.local, own.local.arrays), (version.parts, own.rows))
        self._lent = [copies for copies, is_used in in_use if is_used]
        if own.shared or own.parts:
            with self._history.guard:
                self._writer.start(own, self._report)

    def finish(self, dispatcher: Dispatcher) -> None:
        """Write the final version. It is collective, and raises on every rank if that fails."""
        version = self._history.counted

        def write(has_shared: bool) -> None:
            with self._history.guard:
                self._writer.wait()
                self._writer.write(self._contribution(version, has_shared))

        def confirm() -> None:
            """Complete the draft, in case a network file system has hidden the last file from its writer."""
            if version.rank == 0 and not self._writer.has(version.step, True):
                write(True)

        unanimously(dispatcher, "the last checkpoint", lambda: write(version.rank == 0))
        unanimously(dispatcher, "the last checkpoint", confirm)

    def save_now(self) -> None:
        """Write what this rank has, with no word to the others, which may be doing the same.

        A pending version may have counted elsewhere. Only a rank where it has writes its shared entries.
        """
        history = self._history
        with history.guard:
            try:
                self._writer.wait()
                if (pending := history.pending) and pending.step and (history.local or history.sharded):
                    self._writer.write(self._contribution(history.with_own_copies(pending), False))
                if history.counted.step:
                    self._writer.write(self._contribution(history.counted, True))
            except CheckpointError as error:
                self._report(error)

    @contextlib.contextmanager
    def saving_on_sigterm(self) -> Iterator[None]:
        """Save on SIGTERM, and then let the signal do what it would have done."""
        before = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or before in (None, signal.SIG_IGN):
            yield
            return

        def handle(number: int, frame: Any) -> None:
            if os.getpid() == pid:  # and not a forked child's
                if self._history.guard.defers(lambda: handle(number, frame)):
                    return
                self.save_now()
            if callable(before):
                before(number, frame)
            else:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        pid = os.getpid()
        signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) is handle:
                signal.signal(signal.SIGTERM, before)

    def close(self) -> None:
        self._writer.wait()
        self.directory.close()
