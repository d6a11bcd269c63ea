"""`RankProcesses`: local ranks as child processes that stand and fall together."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any, Self

from ..system import cores
from .output import Screen, Write

MAX_LOCAL_RANKS = 1024
GRACE_SECONDS = 1.0  # for the other ranks to report a failure and unwind, before they are told to stop
KILL_SECONDS = 3.0  # from SIGTERM to SIGKILL, after a failure or Ctrl-C
LINGER_SECONDS = 10.0  # for the shutdown of a rank whose script has failed; a child may hold it up for ever

# It outlives a launcher that is killed outright, and then kills the ranks' process groups.
_REAPER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
for pid in sys.stdin.read().split():
    try:
        os.killpg(int(pid), signal.SIGKILL) if int(pid) > 0 else os.kill(-int(pid), signal.SIGKILL)
    except OSError:
        pass
"""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


class RankProcesses:
    def __init__(self, write: Write, has_failed: Callable[[int], bool] = lambda rank: False) -> None:
        """Begin with no ranks. A rank's script `has_failed` some time before its process ends."""
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.exits: dict[int, int] = {}  # in the order that they were seen
        self.stopped: set[int] = set()  # those that were still running when they were told to stop
        self.failed_at: dict[int, float] = {}  # when each failure was seen
        self.timeout = KILL_SECONDS  # for the ranks that are told to stop
        self.excuse: Callable[[int], bool] = lambda rank: False  # a failure; it may `start` the rank again
        self.on_look: Callable[[], None] = lambda: None  # after each look at all processes
        self.excused: set[int] = set()  # pids
        self._replaced: list[subprocess.Popen[bytes]] = []
        self._screen, self._has_failed = Screen(write), has_failed
        self._selector = selectors.DefaultSelector()
        self._attached: int | None = None
        self._reaper = subprocess.Popen(
            [sys.executable, "-ISc", _REAPER], stdin=subprocess.PIPE, bufsize=0, process_group=0
        )

    def start(
        self,
        rank: int,
        count: int,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        attached: bool = False,
        **options: Any,
    ) -> None:
        """Start one of `count` ranks. An `attached` one has the terminal, as a debugger needs."""
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **cores.thread_settings(count), **env}
        if rank in self.processes:
            self._signal(signal.SIGKILL, [rank])  # its children
            self._replaced.append(self.processes[rank])
            del self.exits[rank]
        if attached:
            self._attached = rank
        else:
            options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "process_group": 0}
        process = self.processes[rank] = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, **options)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % (-process.pid if attached else process.pid))
        for pipe in filter(None, (process.stdout, process.stderr)):
            self._selector.register(pipe, selectors.EVENT_READ, (rank, pipe is process.stderr))

    def _relay(self, timeout: float) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            rank, is_error = key.data
            self._screen.feed(rank, is_error, data := os.read(key.fd, 1 << 16))
            if not data:
                self._release(key.fileobj)  # type: ignore[arg-type]
        return bool(events)

    def _release(self, pipe: IO[bytes]) -> None:
        self._selector.unregister(pipe)
        pipe.close()

    def _run_until(self, finished: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while len(self.exits) < len(self.processes) and not finished() and time.monotonic() < deadline:
            self._relay(0.02)
            for rank in self._running():
                self._look_at(rank)
            self.on_look()

    def _running(self) -> list[int]:
        return [rank for rank in self.processes if rank not in self.exits]

    def _look_at(self, rank: int) -> None:
        # Not reaped yet: its pid must stay ours for as long as its group may be signalled.
        pid = self.processes[rank].pid
        if end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.exits[rank] = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        is_judged = rank in self.failed_at or pid in self.excused
        if not is_judged and (self.exits.get(rank) or self._has_failed(rank)):
            if rank not in self.stopped and self.excuse(rank):
                self.excused.add(pid)
            else:
                self.failed_at[rank] = time.time()

    def _end_lingering(self) -> None:
        for rank in self._running():
            overdue = time.time() - self.failed_at.get(rank, float("inf")) - LINGER_SECONDS
            if overdue > KILL_SECONDS or (overdue > 0 and rank not in self.stopped):
                self._signal(signal.SIGKILL if rank in self.stopped else signal.SIGTERM, [rank])
                self.stopped.add(rank)

    def wait(self, timeout: float | None = None, tolerated: int = 0) -> bool:
        """Wait until all ranks have ended, or shortly after too many have failed.

        It gives False if time ran out first.
        """

        def failed() -> bool:
            self._end_lingering()
            return len(self.failed_at) > tolerated

        self._run_until(failed, float("inf") if timeout is None else timeout)
        if not failed():
            return len(self.exits) == len(self.processes)
        self._run_until(lambda: False, GRACE_SECONDS)
        healthy = [rank for rank in self._running() if rank not in self.failed_at]
        self._stop(signal.SIGTERM, healthy, KILL_SECONDS)
        self._run_until(lambda: not failed())  # for those that are still shutting down
        return True

    def forward(self, number: int) -> None:
        """Send a signal to the ranks alone, since their children would die of a signal that they do not
        expect.
        """
        for rank in self._running():
            os.kill(self.processes[rank].pid, number)

    def _signal(self, number: int, ranks: Iterable[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                (os.kill if rank == self._attached else os.killpg)(self.processes[rank].pid, number)

    def _stop(self, number: int, ranks: Sequence[int], timeout: float) -> None:
        self.stopped.update(ranks)
        self._signal(number, ranks)
        self._signal(signal.SIGCONT, ranks)
        self._run_until(lambda: self.exits.keys() >= set(ranks), timeout)
        self._signal(signal.SIGKILL, ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Stop whatever is left, the ranks' own children included."""
        try:
            self._stop(
                signal.SIGINT if kind is KeyboardInterrupt else signal.SIGTERM, self._running(), self.timeout
            )
        finally:
            self._signal(signal.SIGKILL, self.processes)
            self._reaper.kill()
            self._reaper.communicate()
            for process in (*self.processes.values(), *self._replaced):
                process.wait()
            deadline = time.monotonic() + 1
            while self._relay(0) and time.monotonic() < deadline:
                pass
            for key in list(self._selector.get_map().values()):
                self._release(key.fileobj)  # type: ignore[arg-type]
            self._selector.close()
