"""The launcher that `numbacoll run --hosts` starts on each host. It talks to that in frames.

Its orders come on standard input, so that no token is on a command line. The end of that input, or of its
connection to the tracker, means that the first launcher is gone, and stops the ranks.
"""

import contextlib
import os
import select
import signal
import sys
import threading
from typing import Any

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import Message, Refused
from numbacoll_tracker.release import RELEASE

from .. import errors
from ..tracing import file
from . import attempts, slots, torch_variables
from .attempts import Console, FailedRank, LocalLaunch, Stopped

MARK = b"\0numbacoll agent\0"  # what comes before it is from the login's own scripts
ABANDON = signal.SIGALRM  # stops the ranks as a failure does, with no time to save their work


class _Orders:
    def __init__(self) -> None:
        self._reader = protocol.FrameReader(protocol.MAX_FRAME)

    def next(self, tracker: Client | None = None) -> Message | None:
        """Wait for the next, or give None once the first launcher is gone."""
        while (order := self._reader.next()) is None:
            ready = select.select([0, tracker.fileno()] if tracker else [0], [], [])[0]
            if 0 not in ready or not (data := os.read(0, 1 << 16)):
                return None
            self._reader.feed(data)
        return order


def _send(**news: Any) -> None:
    with contextlib.suppress(OSError):  # the end of the input tells of that
        sys.stdout.buffer.write(protocol.encode(news))
        sys.stdout.buffer.flush()


class _Relay(Console):
    def write(self, is_error: bool, data: bytes) -> None:
        _send(output=data, is_error=is_error)

    def tell_of_stopping(self, number: int, grace: float) -> None:
        """Leave that to the first launcher."""

    def tell_of(self, failures: list[FailedRank], tolerated: int) -> None:
        _send(failures=failures)


def _reach(hosts: list[str], port: int) -> Client:
    """Connect to the tracker, first at the address that this login has come from."""
    problems, token = [], os.environ["NUMBACOLL_TOKEN"]
    for host in dict.fromkeys([*os.environ.get("SSH_CLIENT", "").split()[:1], *hosts]):
        try:
            return Client(address := sockets.format_address(host, port), token, 0)
        except slots.TRACKER_ERRORS as error:
            problems.append(f"{address}: {error}")
    raise Refused(
        f"it cannot reach this host's tracker ({'; '.join(problems)}); check the firewalls between them"
    )


def _obey(orders: _Orders, tracker: Client) -> None:
    while order := orders.next(tracker):
        os.kill(os.getpid(), order["signal"])
    os.kill(os.getpid(), ABANDON)


def _abandon(number: int, frame: Any) -> None:
    signal.signal(number, signal.SIG_IGN)
    raise Stopped(number)


def _run(cleanup: contextlib.ExitStack) -> int:
    orders = _Orders()
    if not (plan := orders.next()):
        return 1
    if plan["release"] != RELEASE:
        raise Refused(f"it has numbacoll {RELEASE}, and not {plan['release']}; install the same everywhere")
    os.environ.update({os.fsdecode(name): os.fsdecode(value) for name, value in plan["env"]})
    try:
        os.chdir(plan["directory"])
    except OSError as error:
        raise Refused(f"it cannot enter {os.fsdecode(plan['directory'])!r}: {error.strerror}") from error
    command, ranks = list(map(os.fsdecode, plan["command"])), range(*plan["ranks"])
    if command[0] == "path" and not os.path.exists(command[1]):
        raise Refused(f"it has no script {command[1]!r} in {os.getcwd()!r}")
    if trace := os.environ.get("NUMBACOLL_TRACE"):
        cleanup.callback(file.open_for_good(trace).mend)
    tracker = cleanup.enter_context(contextlib.closing(_reach(*plan["tracker"])))
    port = cleanup.enter_context(torch_variables.reserve_port()).getsockname()[1]
    _send(ready=["" if sockets.is_loopback(tracker.local_host) else tracker.local_host, port])
    if not (start := orders.next(tracker)) or "store" not in start:
        return 1
    lease = None
    if plan["replaced"]:
        client = cleanup.enter_context(contextlib.closing(Client(tracker.address, tracker.token, 0)))
        (lease := slots.Lease(client, os.environ["NUMBACOLL_JOB"], os.urandom(8).hex(), {})).take()
    (host, port), (node, nodes) = start["store"], plan["node"]
    env = torch_variables.of_job(plan["size"], len(ranks), node, nodes, host or tracker.tracker_host, port)
    env |= {"NUMBACOLL_TRACKER": tracker.address, "NUMBACOLL_JOB": os.environ["NUMBACOLL_JOB"]}
    launch = LocalLaunch(
        ranks, command, None, plan["tolerated"], plan["replaced"], plan["grace"], lease, _Relay()
    )
    threading.Thread(target=_obey, args=(orders, tracker), name="numbacoll-orders", daemon=True).start()
    return attempts.attempt(launch, env, rejoins=False)


def main() -> int:
    os.write(1, MARK)
    for number in (ABANDON, *attempts.STOPPING):
        signal.signal(number, _abandon)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell may have left ignored
    try:
        with contextlib.ExitStack() as cleanup:
            return _run(cleanup)
    except (Stopped, KeyboardInterrupt):
        return 1
    except (*slots.TRACKER_ERRORS, ValueError, errors.Error) as error:
        _send(problem=str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main())
