"""`numbacoll run`."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import click

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import plain

from .. import errors
from ..launch import script, slots, torch_variables
from ..launch.group import MAX_LOCAL_RANKS, RankProcesses, describe_exit
from ..launch.replacements import Replacements
from ..launch.slots import Lease, running_job
from ..tracing import file

# Schedulers send these to warn of a time limit or a pre-emption, and leave their meaning to the job.
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU)
_STOPPING = (signal.SIGTERM, signal.SIGHUP)
_TRACKER_SECONDS = 30.0  # to reach one that is still starting
_NOTICE_SECONDS = 0.25  # a death may be seen this much later than an error that it caused


class _Stopped(BaseException):
    """Its argument is the signal that told the launcher to stop."""


class _Failure(NamedTuple):
    is_echo: bool  # it only reports another rank's
    when: float
    status: int
    who: str
    error: str  # empty if the rank only exited


def _write(is_error: bool, data: bytes) -> None:
    stream = (sys.stderr if is_error else sys.stdout).buffer
    stream.write(data)
    stream.flush()


def _say(text: str) -> None:
    click.echo(f"numbacoll run: {text}", err=True)


def _note_in(file: IO[bytes]) -> list[str]:
    """Give the fields of what the script has left in the file, if it has failed."""
    note = os.pread(file.fileno(), script.MAX_NOTE, 0).decode(errors="replace")
    return note.split(" ", 3) if note else []


def _failures(group: RankProcesses, notes: Mapping[int, IO[bytes]]) -> Iterator[_Failure]:
    for rank, seen in group.failed_at.items():
        who = f"rank {rank} (pid {group.processes[rank].pid})"
        if note := _note_in(notes[rank]):
            is_echo, when, status, error = note
            text = "; ".join(plain(line.strip()) for line in error.splitlines())
            yield _Failure(is_echo == "1", float(when), int(status), who, text)
        elif rank not in group.stopped:
            yield _Failure(False, seen - _NOTICE_SECONDS, group.exits[rank], who, "")


def _tell(failure: _Failure, is_first: bool) -> None:
    how = (
        f"failed{' first' * is_first}, with {failure.error}"
        if failure.error
        else describe_exit(failure.status)
    )
    _say(f"{failure.who} {how}")


@contextlib.contextmanager
def _signals_reaching(group: RankProcesses, grace: float) -> Iterator[None]:
    def stop(number: int, frame: Any) -> NoReturn:
        for again in _STOPPING:
            signal.signal(again, signal.SIG_IGN)
        _say(f"stopping all ranks on {signal.Signals(number).name}; they have {grace:g} s")
        group.timeout = grace
        raise _Stopped(number)

    handlers = dict.fromkeys(_STOPPING, stop) | dict.fromkeys(
        _FORWARDED, lambda number, _: group.forward(number)
    )
    before = {
        n: signal.signal(n, new) for n, new in handlers.items() if signal.getsignal(n) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Launch(NamedTuple):
    ranks: range
    command: Sequence[str]
    stdin: int | None
    tolerated: int
    replaced: int
    grace: float
    lease: Lease | None


def _attempt(launch: _Launch, env: Mapping[str, str], rejoins: bool) -> int:
    """Run the ranks to their end, and give the status.

    If it `rejoins`, they are a running job's newcomers.
    """
    ranks, command, stdin, tolerated, replaced, grace, lease = launch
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

    def renew() -> None:
        left = set(map(int, os.listdir(departures)))
        running = [rank for rank in ranks if rank not in group.exits and not _note_in(notes[rank])]
        if lease:
            lease.update(job, (rank for rank in running if group.processes[rank].pid not in left))

    with contextlib.ExitStack() as files:
        notes = {rank: files.enter_context(tempfile.TemporaryFile()) for rank in ranks}
        group = RankProcesses(_write, lambda rank: os.fstat(notes[rank].fileno()).st_size > 0)
        if lease:
            departures = files.enter_context(tempfile.TemporaryDirectory(prefix="numbacoll-"))
            env, group.on_look = {**env, "NUMBACOLL_DEPARTURES": departures}, renew
            lease.update(job, ranks)
            files.callback(lease.update, job, ())
        if replaced:
            replacements, group.excuse = Replacements(replaced, departures, start, _say), excuse
        with _signals_reaching(group, grace), group:
            for rank in ranks:
                start(rank)
            group.wait(tolerated=tolerated)
        failures = sorted(_failures(group, notes))
    for failure in failures[: tolerated + 1]:  # the last of them, if there are that many, has ended the job
        _tell(failure, failure is failures[0])
    if len(failures) <= tolerated and 0 in group.exits.values():
        return 0
    if not failures:
        _say("no rank was left to let the replacements in")
        return 1
    status = failures[: tolerated + 1][-1].status
    return status if status > 0 else 128 - status


def _attempts(launch: _Launch, env: Mapping[str, str], job: str, name: str, max_restarts: int) -> int:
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
            _say(f"joining the running job {plain(name)!r}")
        own = {"NUMBACOLL_JOB": name, "NUMBACOLL_RESTARTS": str(max(number, restarts))}
        if not (status := _attempt(launch, {**env, **own}, bool(running))):
            return 0
        was_running, running = running, lease and running_job(lease)
        if running or not was_running or not max_restarts:  # or else that job only ended before it let us in
            if restarts == max_restarts:
                return status
            restarts += 1
            _say(f"restart {restarts} of {max_restarts}")
        name = f"{job}-restart-{number + 1}"


@contextlib.contextmanager
def _tracker_errors(address: str) -> Iterator[None]:
    try:
        yield
    except slots.TRACKER_ERRORS as error:
        verb = "reach" if isinstance(error, OSError) else "join through"
        raise errors.RendezvousError(f"cannot {verb} the tracker at {address}: {error}") from error


def _terminate(number: int, frame: Any) -> NoReturn:
    raise _Stopped(number)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "count", required=True, type=click.IntRange(1, MAX_LOCAL_RANKS), help="Ranks on this host."
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option(
    "--stdin", type=click.IntRange(0), metavar="RANK", help="Give this rank the terminal, for a debugger."
)
@click.option(
    "--max-restarts", default=0, type=click.IntRange(0), help="Start all ranks again after a failure."
)
@click.option(
    "--max-failures", default=0, type=click.IntRange(0), help="Ranks that may die while the rest shrink()."
)
@click.option(
    "--max-replacements",
    default=0,
    type=click.IntRange(0),
    help="New processes for an elastic job's dead ranks.",
)
@click.option(
    "--trace", metavar="FILE", envvar="NUMBACOLL_TRACE", help="Write a timeline of all ranks' calls."
)
@click.option(
    "--grace",
    default=30.0,
    show_default=True,
    type=click.FloatRange(0),
    help="Seconds from SIGTERM to SIGKILL.",
)
@click.option("--nodes", default=1, type=click.IntRange(1), help="Hosts that each run this command.")
@click.option(
    "--tracker",
    metavar="HOST:PORT",
    help="Use this tracker, as --nodes and status need; its token is NUMBACOLL_TOKEN.",
)
@click.option(
    "--job", default="default", envvar="NUMBACOLL_JOB", help="Tells jobs apart that share a tracker."
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    count: int,
    is_module: bool,
    stdin: int | None,
    max_restarts: int,
    max_failures: int,
    max_replacements: int,
    trace: str | None,
    grace: float,
    nodes: int,
    tracker: str | None,
    job: str,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a Python script on several ranks. One failure, or Ctrl-C, stops them all."""
    if not is_module and not os.path.exists(script):
        raise click.UsageError(f"there is no script {script!r}")
    if stdin is not None and stdin >= count * nodes:
        raise click.UsageError(f"--stdin {stdin} is not one of the {count * nodes} ranks")
    if nodes > 1 and not (tracker := tracker or os.environ.get("NUMBACOLL_TRACKER")):
        raise click.UsageError("--nodes needs --tracker HOST:PORT; start one with numbacoll-tracker")
    for number in _STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _terminate)
    command = ["module" if is_module else "path", script, *args]
    try:
        with contextlib.ExitStack() as cleanup:
            if tracker:
                sockets.parse_address(tracker)
                env = {"NUMBACOLL_TRACKER": tracker}
            else:
                env = cleanup.enter_context(Tracker()).worker_env()
            if trace:  # held open, so that restarts add to it; mended in the end, if a rank died writing
                env["NUMBACOLL_TRACE"] = os.path.abspath(trace)
                cleanup.callback(file.open_for_good(trace).mend)
            node, host, name, lease = 0, "127.0.0.1", job, None
            port = cleanup.enter_context(torch_variables.reserve_port()).getsockname()[1]
            if nodes > 1 or max_replacements:
                address, token = env["NUMBACOLL_TRACKER"], (os.environ | env).get("NUMBACOLL_TOKEN", "")
                with _tracker_errors(address):
                    client = cleanup.enter_context(
                        contextlib.closing(Client(address, token, _TRACKER_SECONDS))
                    )
                    if nodes > 1:
                        from ..launch.nodes import meet_launchers  # only now, since it loads the engine

                        shape = {"nodes": nodes, "each": count, "restarts": max_restarts > 0}
                        node, host, port, name, lease = meet_launchers(client, job, shape, port)
                    else:
                        (lease := Lease(client, job, os.urandom(8).hex(), {})).take()
            env |= torch_variables.of_job(count * nodes, count, host, port)
            env["NUMBACOLL_WORLD_SIZE"] = str(count * nodes)
            ranks = range(node * count, (node + 1) * count)
            launch = _Launch(ranks, command, stdin, max_failures, max_replacements, grace, lease)
            status = _attempts(launch, env, job, name, max_restarts)
    except KeyboardInterrupt:
        _say("interrupted; all ranks are stopped")
        status = 128 + signal.SIGINT
    except _Stopped as stopped:
        _say(f"all ranks were stopped on {signal.Signals(stopped.args[0]).name}")
        status = 128 + stopped.args[0]
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (ValueError, errors.Error) as error:
        raise click.ClickException(str(error)) from error
    sys.exit(status)
