"""`Group`: local ranks as child processes that stand and fall together."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Self

from ..kernels.cpu import cores

GRACE_SECONDS = 1.0  # for the other ranks to report a failure and unwind, before they are told to stop
KILL_SECONDS = 3.0  # from SIGTERM to SIGKILL
_LONGEST_LINE = 1 << 20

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

Output = Callable[[int, bool, bytes], None]  # rank, whether it is stderr, and one whole line


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


class Group:
    def __init__(self, output: Output) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.exits: dict[int, int] = {}  # in the order that they were seen
        self.stopped: set[int] = set()  # those that were still running when the group was stopped
        self._output = output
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
        """One of `count` ranks. An `attached` one has the terminal, as a debugger needs."""
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **cores.thread_settings(count), **env}
        if attached:
            self._attached = rank
        else:
            options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "process_group": 0}
        process = self.processes[rank] = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, **options)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % (-process.pid if attached else process.pid))
        for pipe in filter(None, (process.stdout, process.stderr)):
            self._selector.register(pipe, selectors.EVENT_READ, (rank, pipe is process.stderr, bytearray()))

    def _relay(self, timeout: float) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            rank, is_error, pending = key.data
            data = os.read(key.fd, 1 << 16)
            pending += data
            *lines, rest = pending.split(b"\n")
            if rest and (not data or len(rest) > _LONGEST_LINE):
                lines, rest = [*lines, rest], bytearray()
            pending[:] = rest
            for line in lines:
                self._output(rank, is_error, bytes(line))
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
            for rank, process in self.processes.items():
                # Not reaped yet: its pid must stay ours for as long as its group may be signalled.
                if rank not in self.exits and (
                    end := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                ):
                    self.exits[rank] = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def wait(self, timeout: float | None = None, tolerated: int = 0) -> bool:
        """Until all ranks have ended, or shortly after too many have failed. False if time ran out first."""

        def failed() -> bool:
            return sum(map(bool, self.exits.values())) > tolerated

        self._run_until(failed, float("inf") if timeout is None else timeout)
        if failed():
            self._run_until(lambda: False, GRACE_SECONDS)
        return failed() or len(self.exits) == len(self.processes)

    def _signal(self, number: int) -> None:
        for rank, process in self.processes.items():
            with contextlib.suppress(ProcessLookupError):
                (os.kill if rank == self._attached else os.killpg)(process.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Stop whatever is left, the ranks' own children included."""
        self.stopped = self.processes.keys() - self.exits.keys()
        try:
            if self.stopped:
                self._signal(signal.SIGINT if kind is KeyboardInterrupt else signal.SIGTERM)
                self._signal(signal.SIGCONT)
                self._run_until(lambda: False, KILL_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._reaper.kill()
            self._reaper.communicate()
            for process in self.processes.values():
                process.wait()
            deadline = time.monotonic() + 1
            while self._relay(0) and time.monotonic() < deadline:
                pass
            for key in list(self._selector.get_map().values()):
                self._release(key.fileobj)  # type: ignore[arg-type]
            self._selector.close()
