"""Runs a job on several hosts, each through its login: `numbacoll run --hosts`."""

import contextlib
import itertools
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.protocol import Message, plain
from numbacoll_tracker.release import RELEASE
from numbacoll_tracker.settings import NetworkSettings

from .. import errors
from ..system import linux
from . import attempts, torch_variables
from .attempts import FailedRank, LocalLaunch, Stopped
from .group import KILL_SECONDS
from .hostfile import Hosts
from .ssh import Login

_START_SECONDS = 60.0
_SLACK_SECONDS = 2.0  # for an agent to report, once its ranks must have ended
_OF_A_LAUNCH = {f"NUMBACOLL_{name}" for name in ("RANK", "TRACKER", "REPLACES", "SLOT", "DEPARTURES")}


class _Attempt:
    def __init__(self, launch: LocalLaunch, cleanup: contextlib.ExitStack) -> None:
        self._launch, self._cleanup, self._console = launch, cleanup, launch.console
        self._selector = cleanup.enter_context(selectors.DefaultSelector())
        self._logins: list[Login] = []
        self._stores: dict[Login, Any] = {}  # of those that are ready: a place for PyTorch's store
        self._failures: dict[Login, list[FailedRank]] = {}  # of those whose ranks have ended
        self._problems: dict[Login, str] = {}
        self._has_failed = self._is_stopping = False

    def start(self, login: Login, plan: Message) -> None:
        self._cleanup.callback(login.close)
        self._logins.append(login)
        for pipe in (login.process.stdout, login.process.stderr):
            assert pipe
            self._selector.register(pipe, selectors.EVENT_READ, login)
        login.send(plan)

    def _are_all_ready(self) -> bool:
        return len(self._stores) == len(self._logins)

    def _on_news(self, login: Login, news: Message) -> None:
        if "output" in news:
            self._console.write(news["is_error"], news["output"])
        elif "ready" in news:
            self._stores[login] = news["ready"]
        elif "failures" in news:
            self._failures[login] = [FailedRank(*fields).on(login.host) for fields in news["failures"]]
        else:
            self._problems[login] = f"host {login.host} cannot run the job: {plain(news['problem'])}"

    def _on_end(self, login: Login) -> None:
        self._has_failed |= login.process.wait() != 0 or login not in self._failures
        if login not in self._failures and not self._is_stopping:
            self._problems.setdefault(login, login.why_it_ended())

    def _relay_until(self, is_done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while self._selector.get_map() and not is_done() and time.monotonic() < deadline:
            for key, _ in self._selector.select(0.1):
                login, data = key.data, os.read(key.fd, 1 << 16)
                if not data:
                    self._selector.unregister(key.fileobj)
                    if all(other.data is not login for other in self._selector.get_map().values()):
                        self._on_end(login)
                elif key.fileobj is login.process.stdout:
                    for news in login.hear(data):
                        self._on_news(login, news)
                else:
                    login.note_errors(data)
                    for line in data.splitlines():
                        self._console.write(True, b"[%s] %s\n" % (login.host.encode(), line))

    def _signal(self, number: int) -> None:
        for login in self._logins:
            login.send({"signal": int(number)})

    def _stop(self, number: int | None, seconds: float) -> None:
        """Stop the ranks by that signal, or else as after a failure."""
        self._is_stopping = True
        if number:
            self._signal(number)
        else:
            for login in self._logins:
                login.hang_up()
        self._relay_until(lambda: False, seconds + _SLACK_SECONDS)

    def _run(self) -> None:
        self._relay_until(lambda: self._has_failed or self._are_all_ready(), _START_SECONDS)
        if not self._has_failed and self._are_all_ready():
            for login in self._logins:
                login.send({"store": self._stores[self._logins[0]]})
            self._relay_until(lambda: self._has_failed)
        elif not self._has_failed:
            for login in set(self._logins) - self._stores.keys():
                text = f"host {login.host} has not started within {_START_SECONDS:g} s"
                self._problems[login] = f"{text}; `ssh {login.host} true` must work with no question"
        self._stop(None, KILL_SECONDS if self._are_all_ready() else 0)

    def finish(self) -> tuple[int, bool]:
        """Run the job to its end. Give the status, and tell whether its ranks were started."""
        try:
            with attempts.signals_reaching(self._signal, self._console, self._launch.grace):
                self._run()
        except KeyboardInterrupt:
            self._stop(signal.SIGINT, KILL_SECONDS)
            raise
        except Stopped:
            self._stop(signal.SIGTERM, self._launch.grace)
            raise
        failures = sorted(itertools.chain(*self._failures.values()))
        most = self._launch.tolerated if self._has_failed else len(failures)
        self._console.tell_of([one for one in failures if not (one.is_echo and self._problems)], most)
        for problem in self._problems.values():
            self._console.say(problem)
        has_started = self._are_all_ready()
        if self._problems or (self._has_failed and not failures):
            return 1, has_started
        return attempts.status_of(failures, most) if self._has_failed else 0, has_started


def _plans(launch: LocalLaunch, hosts: Hosts, env: Mapping[str, str], tracker: Tracker) -> Iterator[Message]:
    size, addresses = sum(hosts.values()), [*linux.addresses_of_this_host(), "127.0.0.1"]
    ours = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith("NUMBACOLL_") and name not in _OF_A_LAUNCH) or name == "PYTHONPATH"
    }
    ours |= {**env, "NUMBACOLL_TOKEN": tracker.worker_args()["token"], "NUMBACOLL_WORLD_SIZE": str(size)}
    plan = {
        "release": RELEASE,
        "directory": os.getcwdb(),
        "command": list(map(os.fsencode, launch.command)),
        "env": [[os.fsencode(name), os.fsencode(value)] for name, value in ours.items()],
        "tracker": [addresses, sockets.parse_address(tracker.address)[1]],
        **{"size": size, "tolerated": launch.tolerated, "replaced": launch.replaced, "grace": launch.grace},
    }
    for node, ranks in enumerate(itertools.pairwise(itertools.accumulate(hosts.values(), initial=0))):
        yield plan | {"ranks": ranks, "node": [node, len(hosts)]}


def run(
    launch: LocalLaunch, hosts: Hosts, ssh: Sequence[str], env: Mapping[str, str], job: str, max_restarts: int
) -> int:
    """Run the ranks, and all of them again after each failure. Give the status."""
    silence, restarts = NetworkSettings.of().silence, 0
    try:
        tracker = Tracker.on_all_addresses(sockets.ports_in(None), os.environ.get("NUMBACOLL_TOKEN") or None)
    except OSError as error:
        raise errors.Error(f"the tracker cannot listen: {error}") from error
    with tracker:
        while True:
            name = f"{job}-restart-{restarts}" if restarts else job
            own = {**env, "NUMBACOLL_JOB": name, "NUMBACOLL_RESTARTS": str(restarts)}
            own |= torch_variables.of_attempt(job, restarts, max_restarts)
            with contextlib.ExitStack() as cleanup:
                attempt = _Attempt(launch, cleanup)
                for host, plan in zip(hosts, _plans(launch, hosts, own, tracker)):
                    attempt.start(Login(ssh, host, silence), plan)
                status, has_started = attempt.finish()
            if not status or restarts == max_restarts or not has_started:
                return status
            restarts += 1
            launch.console.say(f"restart {restarts} of {max_restarts}")
