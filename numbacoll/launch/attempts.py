"""Runs one host's ranks for `numbacoll run`: once, and again after failures."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, NoReturn

from numbacoll_tracker.protocol import plain

from . import script, slots, torch_variables
from .group import RankProcesses, describe_exit
from .replacements import Replacements
from .slots import Lease, running_job

# Schedulers send these to warn of a time limit or a pre-emption, and leave their meaning to the job.
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU)
STOPPING = (signal.SIGTERM, signal.SIGHUP)
_NOTICE_SECONDS = 0.25  # a death may be seen this much later than an error that it caused


class Stopped(BaseException):
    """Its argument is the signal that told the launcher to stop."""


class FailedRank(NamedTuple):
    is_echo: bool  # it only reports another rank's
    when: float
    status: int
    who: str
    error: str  # empty if the rank only exited

    def on(self, host: str) -> "FailedRank":
        return self._replace(who=self.who.replace("(", f"({host}, ", 1))


class Console:
    """Where the ranks' output goes, and the launcher's own."""

    def write(self, is_error: bool, data: bytes) -> None:
        stream = (sys.stderr if is_error else sys.stdout).buffer
        stream.write(data)
        stream.flush()

    def say(self, text: str) -> None:
        self.write(True, f"numbacoll run: {text}\n".encode(errors="backslashreplace"))

    def tell_of_stopping(self, number: int, grace: float) -> None:
        text = f"stopping all ranks on {signal.Signals(number).name}; they have {grace:g} s"
        os.write(2, f"numbacoll run: {text}\n".encode())  # a signal's handler must not use a buffer

    def tell_of(self, failures: list[FailedRank], tolerated: int) -> None:
        """Tell of the first failures. The last of them, if there are that many, has ended the job."""
        for failure in failures[: tolerated + 1]:
            first = " first" * (failure is failures[0])
            how = f"failed{first}, with {failure.error}" if failure.error else describe_exit(failure.status)
            self.say(f"{failure.who} {how}")


def _note_in(file: IO[bytes]) -> list[str]:
    """Give the fields of what the script has left in the file, if it has failed."""
    note = os.pread(file.fileno(), script.MAX_NOTE, 0).decode(errors="replace")
    return note.split(" ", 3) if note else []


def _failures(group: RankProcesses, notes: Mapping[int, IO[bytes]]) -> Iterator[FailedRank]:
    for rank, seen in group.failed_at.items():
        who = f"rank {rank} (pid {group.processes[rank].pid})"
        if note := _note_in(notes[rank]):
            is_echo, when, status, error = note
            text = "; ".join(plain(line.strip()) for line in error.splitlines())
            yield FailedRank(is_echo == "1", float(when), int(status), who, text)
        elif rank not in group.stopped:
            yield FailedRank(False, seen - _NOTICE_SECONDS, group.exits[rank], who, "")


def status_of(failures: list[FailedRank], tolerated: int) -> int:
    status = failures[: tolerated + 1][-1].status
    return status if status > 0 else 128 - status


@contextlib.contextmanager
def signals_reaching(
    forward: Callable[[int], None], console: Console, grace: float, on_stop: Callable[[], None] = lambda: None
) -> Iterator[None]:
    def stop(number: int, frame: Any) -> NoReturn:
        for again in STOPPING:
            signal.signal(again, signal.SIG_IGN)
        console.tell_of_stopping(number, grace)
        on_stop()
        raise Stopped(number)

    handlers = dict.fromkeys(STOPPING, stop) | dict.fromkeys(_FORWARDED, lambda number, _: forward(number))
    before = {
        n: signal.signal(n, new) for n, new in handlers.items() if signal.getsignal(n) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class LocalLaunch(NamedTuple):
    ranks: range
    command: Sequence[str]
    stdin: int | None
    tolerated: int
    replaced: int
    grace: float
    lease: Lease | None
    console: Console


def attempt(launch: LocalLaunch, env: Mapping[str, str], rejoins: bool) -> int:
    """Run the ranks to their end, and give the status.

    If it `rejoins`, they are a running job's newcomers.
    """
    ranks, command, stdin, tolerated, replaced, grace, lease, console = launch
    job = env["NUMBACOLL_JOB"]

    def start(rank: int) -> None:
        line = [sys.executable, script.__file__, str(notes[rank].fileno()), *command]
        own = {"NUMBACOLL_RANK": str(rank)} | torch_variables.of_rank(rank, rank - ranks[0])
        own["NUMBACOLL_REPLACES"] = job if rejoins or rank in group.processes else ""
        own |= lease.variables(job, rank) if lease else {slots.VARIABLE: ""}
        descriptors = [notes[rank].fileno()]
        group.start(rank, len(ranks), line, {**env, **own}, attached=rank == stdin, pass_fds=descriptors)

    def excuse(rank: int) -> bool:
        note = _note_in(notes[rank])
        return len(group.failed_at) <= tolerated and replacements.excuse(
            group, rank, note[-1] if note else None
        )

    def give_grace() -> None:
        group.timeout = grace

    def renew() -> None:
        left = set(map(int, os.listdir(departures)))
        running = [rank for rank in ranks if rank not in group.exits and not _note_in(notes[rank])]
        if lease:
            lease.update(job, (rank for rank in running if group.processes[rank].pid not in left))

    with contextlib.ExitStack() as files:
        notes = {rank: files.enter_context(tempfile.TemporaryFile()) for rank in ranks}
        group = RankProcesses(console.write, lambda rank: os.fstat(notes[rank].fileno()).st_size > 0)
        if lease:
            departures = files.enter_context(tempfile.TemporaryDirectory(prefix="numbacoll-"))
            env, group.on_look = {**env, "NUMBACOLL_DEPARTURES": departures}, renew
            lease.update(job, ranks)
            files.callback(lease.update, job, ())
        if replaced:
            replacements, group.excuse = Replacements(replaced, departures, start, console.say), excuse
        try:
            with signals_reaching(group.forward, console, grace, give_grace), group:
                for rank in ranks:
                    start(rank)
                group.wait(tolerated=tolerated)
        except Stopped as stopped:
            if stopped.args[0] not in STOPPING:  # another host has failed, perhaps for this one's sake
                console.tell_of(sorted(_failures(group, notes)), tolerated)
            raise
        failures = sorted(_failures(group, notes))
    console.tell_of(failures, tolerated)
    if len(failures) <= tolerated and 0 in group.exits.values():
        return 0
    if not failures:
        console.say("no rank was left to let the replacements in")
        return 1
    return status_of(failures, tolerated)


def run(launch: LocalLaunch, env: Mapping[str, str], job: str, name: str, max_restarts: int) -> int:
    """Run the ranks under that `name`, and again after each failure.

    While the other hosts' ranks go on as an elastic job, this host's come in as newcomers. Otherwise all
    hosts start afresh, under the name that follows.
    """
    restarts, lease = 0, launch.lease
    running = lease and running_job(lease)
    while True:
        name = running or name
        number = int(name.removeprefix(job).removeprefix("-restart-") or 0)
        if running:
            launch.console.say(f"joining the running job {plain(name)!r}")
        own = {"NUMBACOLL_JOB": name, "NUMBACOLL_RESTARTS": str(max(number, restarts))}
        own |= torch_variables.of_attempt(job, max(number, restarts), max_restarts)
        if not (status := attempt(launch, {**env, **own}, bool(running))):
            return 0
        was_running, running = running, lease and running_job(lease)
        if running or not was_running or not max_restarts:  # or else that job only ended before it let us in
            if restarts == max_restarts:
                return status
            restarts += 1
            launch.console.say(f"restart {restarts} of {max_restarts}")
        name = f"{job}-restart-{number + 1}"
