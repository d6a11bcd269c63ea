"""`numbacoll run`."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import click

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.client import Client

from .. import errors
from ..launch import attempts, hostfile, slots, torch_variables
from ..launch.attempts import STOPPING, Console, LocalLaunch, Stopped
from ..launch.group import MAX_LOCAL_RANKS
from ..launch.slots import Lease
from ..tracing import file

_TRACKER_SECONDS = 30.0  # to reach one that is still starting


@contextlib.contextmanager
def _tracker_errors(address: str) -> Iterator[None]:
    try:
        yield
    except slots.TRACKER_ERRORS as error:
        verb = "reach" if isinstance(error, OSError) else "join through"
        raise errors.RendezvousError(f"cannot {verb} the tracker at {address}: {error}") from error


def _run_here(
    launch: LocalLaunch,
    env: dict[str, str],
    cleanup: contextlib.ExitStack,
    tracker: str | None,
    nodes: int,
    job: str,
    max_restarts: int,
) -> int:
    """Run this host's ranks, which are all of the job's unless there are several `nodes`."""
    if tracker:
        sockets.parse_address(tracker)
    env = env | ({"NUMBACOLL_TRACKER": tracker} if tracker else cleanup.enter_context(Tracker()).worker_env())
    ranks, size, node, host, name, lease = launch.ranks, len(launch.ranks), 0, "127.0.0.1", job, None
    port = cleanup.enter_context(torch_variables.reserve_port()).getsockname()[1]
    if nodes > 1 or launch.replaced:
        address, token = env["NUMBACOLL_TRACKER"], (os.environ | env).get("NUMBACOLL_TOKEN", "")
        with _tracker_errors(address):
            client = cleanup.enter_context(contextlib.closing(Client(address, token, _TRACKER_SECONDS)))
            if nodes > 1:
                from ..launch.nodes import meet_launchers  # only now, since it loads the engine

                ranks, size, node, host, port, name, lease = meet_launchers(
                    client, job, nodes, len(ranks), max_restarts > 0, port
                )
            else:
                (lease := Lease(client, job, os.urandom(8).hex(), {})).take()
    if launch.stdin is not None and launch.stdin >= size:
        raise click.UsageError(f"--stdin {launch.stdin} is not one of the {size} ranks")
    env |= torch_variables.of_job(size, len(ranks), node, nodes, host, port) | {
        "NUMBACOLL_WORLD_SIZE": str(size)
    }
    return attempts.run(launch._replace(ranks=ranks, lease=lease), env, job, name, max_restarts)


def _terminate(number: int, frame: Any) -> NoReturn:
    raise Stopped(number)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "count",
    type=click.IntRange(1, MAX_LOCAL_RANKS),
    help="Ranks on this host, or on each that gives no count.",
)
@click.option("--hosts", "host_list", metavar="a:4,b:2", help="Start the ranks on these hosts, through ssh.")
@click.option("--hostfile", "host_file", metavar="FILE", help="The same, from a file as MPI reads it.")
@click.option("--ssh", default="ssh", metavar="COMMAND", help="What logs in to a host, with any options.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option(
    "--as",
    "stands_for",
    type=click.Choice(["gloo", "mpi4py"]),
    multiple=True,
    help="Serve a program that asks for this library.",
)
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
    count: int | None,
    host_list: str | None,
    host_file: str | None,
    ssh: str,
    is_module: bool,
    stands_for: tuple[str, ...],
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
    if host_list is not None and host_file is not None:
        raise click.UsageError("give --hosts or --hostfile, and not both")
    if has_hosts := host_list is not None or host_file is not None:
        if stdin is not None or nodes > 1 or tracker:
            raise click.UsageError("--stdin, --nodes and --tracker do not go with --hosts or --hostfile")
    elif count is None:
        raise click.UsageError("Missing option '-n', or else --hosts.")
    if nodes > 1 and not (tracker := tracker or os.environ.get("NUMBACOLL_TRACKER")):
        raise click.UsageError("--nodes needs --tracker HOST:PORT; start one with numbacoll-tracker")
    for number in STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _terminate)
    command, console = ["module" if is_module else "path", script, *args], Console()
    launch = LocalLaunch(
        range(count or 0), command, stdin, max_failures, max_replacements, grace, None, console
    )
    env = {"NUMBACOLL_TRACE": os.path.abspath(trace)} if trace else {}
    env |= {"NUMBACOLL_AS": ",".join(stands_for)} if stands_for else {}
    try:
        with contextlib.ExitStack() as cleanup:
            if trace:  # held open, so that restarts add to it; mended in the end, if a rank died writing
                cleanup.callback(file.open_for_good(trace).mend)
            if has_hosts:
                from ..launch import hosts  # only now, since it loads the engine

                found = (
                    hostfile.from_file(host_file, count)
                    if host_file
                    else hostfile.from_option(host_list or "", count)
                )
                status = hosts.run(launch, found, shlex.split(ssh) or ["ssh"], env, job, max_restarts)
            else:
                status = _run_here(launch, env, cleanup, tracker, nodes, job, max_restarts)
    except KeyboardInterrupt:
        console.say("interrupted; all ranks are stopped")
        status = 128 + signal.SIGINT
    except Stopped as stopped:
        console.say(f"all ranks were stopped on {signal.Signals(stopped.args[0]).name}")
        status = 128 + stopped.args[0]
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (ValueError, errors.Error) as error:
        raise click.ClickException(str(error)) from error
    sys.exit(status)
