"""`Driver`: runs another library's back end so that, like ours, it cannot hang."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from .. import errors
from ..arrays.device import CPU
from ..kernels.cuda.alarms import Alarm
from ..kernels.cuda.streams import Handles, Route
from ..numerics.dtypes import BYTE
from .actions import Actions
from .combining import HOST_SCRATCH_BYTES, World
from .interface import Backend
from .joining import Libraries, Peers
from .lowering import Lowering
from .plans import Plan, Values
from .tasks import Task
from .worker import Worker

CLOSE_SECONDS = 2.0  # for a library to let go after a failure
_MAX_PLANS = 1024


def _run_keeping(action: Callable[[int], object], keep: object) -> None:
    """Run it while `keep` stays alive, even if the caller has given up."""
    action(0)


class Driver:
    """It serves a library whose calls finish before they return. `GpuDriver` serves one that enqueues."""

    def __init__(
        self,
        peers: Peers,
        name: str,
        kind: type[Backend],
        device: int,
        exact: bool | None,
        alarm: Alarm | None = None,
    ) -> None:
        """Prepare to drive one back end on one device.

        On a GPU, a reducer's exception sets the `alarm` off.
        """
        self.name, self.kind, self.device = name, kind, device
        self._peers, self.channel = peers, peers.channel
        self.size, self._world = self.channel.size, World(self.channel.rank, peers.hosts(), exact)
        self.plans: dict[Hashable, Plan] = {}
        self.libraries = Libraries(peers, name, kind, device, self._watched)
        self._alarm = alarm
        self._scratch: Any = None
        self._is_watched = False
        self._worker = Worker(f"numbacoll-{name}")
        self._aborter = threading.Thread(target=self._abort, name="numbacoll-abort", daemon=True)
        self.channel.failure_hooks.append(self._aborter.start)

    def _blame(self, error: Exception) -> errors.Error:
        """Give the error to raise for a library's.

        A library's error is usually the echo of a rank's failure, which is the better thing to report.
        """
        return self.channel.blame(f"{self.name} failed with {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except errors.Error:
            raise
        except Exception as error:
            raise self._blame(error) from error

    def _watched(self, job: Callable[[], object], call: str) -> None:
        self._is_watched = True
        self.channel.wait(self._worker.submit(job), call)
        self._is_watched = False

    def connect(self) -> None:
        """Join the library's world, which is collective."""
        with self._blaming():
            self.libraries.join_world()

    # Preparing a call, on the caller's thread

    def plan(self, key: Hashable, tasks: Iterable[Task], values: int, peers: tuple[int, ...] | None) -> Plan:
        on_host = self.kind.device_kind == CPU
        if on_host and self._scratch is None:
            self._scratch = np.empty(HOST_SCRATCH_BYTES, BYTE)
        plan = Plan(values, peers, self._scratch if on_host else (self.kind.device_kind, self.device))
        Lowering(Actions(plan, self.kind, self.channel.rank, self._alarm), self._world).add(tasks)
        if not on_host:  # a NumPy array cannot be pointed elsewhere
            if len(self.plans) >= _MAX_PLANS:
                self.plans.clear()
            self.plans[key] = plan
        return plan

    def route(self, handles: Handles) -> Route | None:
        """Give the streams of a call that is made now, if its device has any."""
        return None

    def job(
        self,
        plan: Plan,
        values: Values,
        given: object,
        made: object,
        route: Route | None,
        started: bool = False,
    ) -> Callable[[], None]:
        """Give what runs a plan after the check. One for a program has no route of its own.

        `given` keeps the caller's arrays alive, and `made` those that the call has made.
        """
        return functools.partial(self._run_on_worker, plan, values, (given, made))

    # Running it

    def _join(self, plan: Plan) -> object:
        """Give the library's communicator for that plan, and join it if this is its first use."""
        joined = self.libraries
        return joined.world or (joined.join_world() if plan.peers is None else joined.join_pairs(plan.peers))

    def _run_on_worker(self, plan: Plan, values: Values, keep: object) -> None:
        with self._blaming():
            plan.aim(self._join(plan), values)
            self._watched(functools.partial(_run_keeping, plan.run, keep), self._peers.describe_call())

    # The end

    def _end_all(self, how: Callable[[Backend], None]) -> None:
        """End them in one group, since each may wait for the others."""
        with self.kind.group():
            for backend in self.libraries.all():
                how(backend)

    def _abort(self) -> None:
        self._end_all(lambda backend: backend.abort())

    def _shut_down(self) -> None:
        """Close the library, on the worker, after any call that is stuck there."""
        if self._aborter.ident:
            self._aborter.join()
        self._release()
        self.libraries.forget()
        self._scratch = None
        self.plans.clear()

    def _release(self) -> None:
        self._end_all(lambda backend: backend.close())

    def close(self) -> None:
        self.channel.failure_hooks.clear()
        self._worker.submit(self._shut_down)
        self._worker.close(CLOSE_SECONDS)
