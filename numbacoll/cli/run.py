"""`numbacoll run`."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, NoReturn

import click

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.protocol import plain

from .. import errors
from ..launch import script
from ..launch.group import Group, describe_exit
from ..launch.nodes import node_index
from ..launch.processes import MAX_LOCAL_RANKS


def _show(rank: int, is_error: bool, line: bytes) -> None:
    stream = (sys.stderr if is_error else sys.stdout).buffer
    stream.write(b"[%d] %s\n" % (rank, line))
    stream.flush()


def _say(text: str) -> None:
    click.echo(f"numbacoll run: {text}", err=True)


def _first_cause(group: Group, notes: Mapping[int, IO[bytes]]) -> tuple[int, str]:
    """An exit status and its story. A rank that only reported another's failure comes last."""
    causes: list[tuple[int, float, int, int, str]] = []
    for rank, status in group.exits.items():
        note = os.pread(notes[rank].fileno(), 4096, 0).decode(errors="replace")
        who = f"rank {rank} (pid {group.processes[rank].pid})"
        if note:
            echo, when, error = note.split(" ", 2)
            text = "\n".join(map(plain, error.splitlines()))
            causes.append((int(echo), float(when), len(causes), 1, f"{who} failed first, with {text}"))
        elif status and rank not in group.stopped:
            causes.append(
                (
                    0,
                    0.0,
                    len(causes),
                    status if status > 0 else 128 - status,
                    f"{who} {describe_exit(status)}",
                )
            )
    return min(causes)[3:]


def _attempt(
    ranks: range, command: Sequence[str], env: Mapping[str, str], stdin: int | None, tolerated: int
) -> int:
    with contextlib.ExitStack() as files:
        notes = {rank: files.enter_context(tempfile.TemporaryFile()) for rank in ranks}
        with Group(_show) as group:
            for rank, note in notes.items():
                line = [sys.executable, "-P", script.__file__, str(note.fileno()), *command]
                own = {"NUMBACOLL_RANK": str(rank)}
                group.start(
                    rank, len(ranks), line, {**env, **own}, attached=rank == stdin, pass_fds=[note.fileno()]
                )
            group.wait(tolerated=tolerated)
        failures = sum(map(bool, group.exits.values()))
        if not failures:
            return 0
        status, story = _first_cause(group, notes)
        _say(story)
        return 0 if failures <= tolerated and failures < len(ranks) else status


def _terminate(number: int, frame: Any) -> NoReturn:
    _say(f"stopping all ranks on {signal.Signals(number).name}")
    sys.exit(128 + number)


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
    for number in (signal.SIGTERM, signal.SIGHUP):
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
            node = node_index(tracker, job, nodes, count) if tracker and nodes > 1 else 0
            ranks = range(node * count, (node + 1) * count)
            for restarts in range(max_restarts + 1):
                if restarts:
                    _say(f"restart {restarts} of {max_restarts}")
                env |= {
                    "NUMBACOLL_WORLD_SIZE": str(count * nodes),
                    "NUMBACOLL_JOB": f"{job}-restart-{restarts}" if restarts else job,
                    "NUMBACOLL_RESTARTS": str(restarts),
                }
                if (status := _attempt(ranks, command, env, stdin, max_failures)) == 0:
                    break
    except KeyboardInterrupt:
        _say("interrupted; all ranks are stopped")
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (ValueError, errors.Error) as error:
        raise click.ClickException(str(error)) from error
    sys.exit(status)
