"""`Driver`: runs another library's back end so that, like ours, it cannot hang."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import errors
from ..arrays import gpu
from ..arrays.device import CPU, CUDA, DeviceArray
from ..arrays.intake import Array
from ..control.channel import TICK
from ..control.stall_diagnosis import Activity
from ..kernels.cuda import streams
from ..kernels.cuda.graphs import Graph
from ..kernels.cuda.streams import Handles, Route
from ..kernels.cuda.timeline import Timeline
from ..numerics.dtypes import BYTE
from .interface import Backend
from .joining import Libraries, Peers
from .lowering import SCRATCH_BYTES, Lowering
from .plans import Plan, Values
from .tasks import Task
from .worker import Worker

_CLOSE_SECONDS = 2.0  # for a library to let go after a failure
_CALL_SECONDS = 2.0  # for a library's call to return, before it counts as stuck
_MAX_PLANS = 1024


def _run_keeping(action: Callable[[int], object], keep: object) -> None:
    """`keep` lives as long as the call, even if its caller has given up."""
    action(0)


class Driver:
    def __init__(self, peers: Peers, name: str, kind: type[Backend], device: int, exact: bool) -> None:
        self.name, self.kind, self.device, self.exact = name, kind, device, exact
        self._peers, self._channel = peers, peers.channel
        self.size = self._channel.size
        self.plans: dict[Hashable, Plan] = {}
        self._timeline = Timeline() if kind.device_kind == CUDA else None
        self._libraries = Libraries(peers, name, kind, device, self._watched)
        self._scratch: Array | None = None
        self._plain_route: Route | None = None  # the last one for CuPy's arrays alone
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._in_library = threading.RLock()  # held around calls, groups and captures, and by an abort
        self._is_watched = self._is_aborted = False
        self._worker = Worker(f"numbacoll-{name}")
        self._aborter = threading.Thread(target=self._abort, name="numbacoll-abort", daemon=True)
        self._channel.failure_hooks.append(self._aborter.start)

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return gpu.selected(self.device) if self._timeline else contextlib.nullcontext()

    def _blame(self, error: Exception) -> errors.Error:
        """A library's error is usually the echo of a rank's failure, which is the better thing to report."""
        return self._channel.blame(f"{self.name} failed with {type(error).__name__}: {error}")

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
        self._channel.wait(self._worker.submit(job), call)
        self._is_watched = False

    def connect(self) -> None:
        """Collective."""
        with self._blaming():
            self._libraries.join_world()

    # Preparing a call, on the caller's thread

    def temporary(self, size: int) -> Any:
        """Bytes on the GPU. Their last user may still be at work, on the stream whose pool they come from."""
        assert self._timeline
        with self._selected():
            memory = gpu.empty((size,), BYTE, self.device)
            self._timeline.follow(gpu.cuda().get_current_stream(self.device).ptr)
        return memory

    def _scratch_memory(self) -> Array:
        if self._scratch is None and self._timeline is None:
            self._scratch = np.empty(SCRATCH_BYTES, BYTE)
        elif self._scratch is None:
            memory = self.temporary(SCRATCH_BYTES)
            self._scratch = DeviceArray(
                memory, memory.data.ptr, memory.shape, None, BYTE, (CUDA, self.device)
            )
        return self._scratch

    def plan(self, key: Hashable, tasks: Iterable[Task], values: int, peers: tuple[int, ...] | None) -> Plan:
        plan = Plan(values, peers)
        Lowering(plan, self.kind, self._channel.rank, self.size, self.exact, self._scratch_memory).add(tasks)
        if self.kind.device_kind != CPU:  # a NumPy array cannot be pointed elsewhere
            if len(self.plans) >= _MAX_PLANS:
                self.plans.clear()
            self.plans[key] = plan
        return plan

    def route(self, handles: Handles, started: bool) -> Route | None:
        if self._timeline is None:
            return None
        route = self._plain_route
        if handles:
            route = Route(self.device, handles)
        elif route is None or route.owner is not gpu.cuda().get_current_stream(self.device):
            route = self._plain_route = Route(self.device, None)
        if route.stream or route.others:  # the legacy stream cannot be captured
            route.refuse_capture()
        return route.for_any_thread() if started else route

    def job(self, plan: Plan, values: Values, keep: object, route: Route | None) -> Callable[[], None]:
        """For after the check. One for a program has no route of its own."""
        if plan.temporaries:
            temporaries = list(map(self.temporary, plan.temporaries))
            values, keep = values + [memory.data.ptr for memory in temporaries], (keep, temporaries)
        return functools.partial(self._run, plan, values, keep, route)

    # Running it

    def _run(self, plan: Plan, values: Values, keep: object, route: Route | None) -> None:
        try:
            joined = self._libraries
            library = joined.world or (
                joined.join_world() if plan.peers is None else joined.join_pairs(plan.peers)
            )
            action, has_run = plan.run, plan.library is library
            plan.aim(library, values)
            if self._timeline is None:
                return self._watched(
                    functools.partial(_run_keeping, action, keep), self._peers.describe_call()
                )
            route = route or streams.route_for(self.device, None)
            # A GPU library waits for its peers only to connect, which it does on a plan's first run.
            if has_run or route.is_ours:
                return self.enqueue(action, keep, route)
            elsewhere = functools.partial(self.enqueue, action, keep, route.for_any_thread())
            return self._watched(elsewhere, self._peers.describe_call())
        except errors.Error:
            raise
        except Exception as error:
            raise self._blame(error) from error

    def _claim(self) -> None:
        """Only after a failure does another thread have the library."""
        if self._in_library.acquire(False):
            if not self._is_aborted:  # read under the lock, or a whole abort could pass in between
                return
            self._in_library.release()
        raise self._channel.blame(f"{self.name} has been aborted")

    def enqueue(self, action: Callable[[int], object], keep: object, route: Route) -> None:
        timeline, stream = self._timeline, route.stream
        assert timeline
        self._claim()
        try:
            if route.is_ours:
                action(stream)
                return
            before = route.enter()
            try:
                timeline.begin(stream)
                action(stream)
            finally:
                timeline.end(stream, (keep, route))
                route.leave(before)
        finally:
            self._in_library.release()

    def capture(self, steps: Sequence[Callable[[], object]]) -> Graph:
        self._claim()
        try:
            self._graphs.add(graph := Graph(self.device, steps))
            return graph
        finally:
            self._in_library.release()

    def synchronize(self) -> None:
        if self._timeline is None:
            return
        since = checked = time.monotonic()
        with self._channel.waiting(), self._blaming(), self._selected():
            while not self._timeline.done():
                now = time.monotonic()
                if now - checked > TICK:
                    checked = now
                    self._channel.stalled(Activity(self._channel.standing.entered, "synchronize()"), since)
                    for backend in self._libraries.all():
                        backend.check()
                time.sleep(min((now - since) / 8, 0.005))
            self._channel.check()  # an abort also ends the work, with no result

    # The end

    def _wait_for_the_present_call(self) -> bool:
        """Whether it has returned. If not, only an abort can free the caller's thread or the GPU."""
        while not self._in_library.acquire(timeout=_CALL_SECONDS):
            if not self._is_watched or (self._timeline and self._timeline.is_busy()):
                return False
        return True

    def _end_all(self, how: Callable[[Backend], None]) -> None:
        """A communicator does not end before its graphs have, and may wait for the others."""
        for graph in list(self._graphs):
            graph.release()
        with self.kind.group():
            for backend in self._libraries.all():
                how(backend)

    def _abort(self) -> None:
        with self._selected():
            is_held = self.kind.abort_frees and self._wait_for_the_present_call()
            self._is_aborted = True
            try:
                self._end_all(lambda backend: backend.abort())
            finally:
                if is_held:
                    self._in_library.release()

    def _shut_down(self) -> None:
        """On the worker, after any call that is stuck there. Memory is kept while the GPU needs it."""
        if self._aborter.ident:
            self._aborter.join()
        with self._selected():
            self._end_all(lambda backend: backend.close())
            if self._timeline:
                while self._timeline.is_busy():
                    time.sleep(TICK)
                self._timeline.done()
                self._timeline.close()
        self._libraries.forget()
        self._scratch = self._plain_route = None
        self.plans.clear()

    def close(self) -> None:
        if not self._channel.liveness.failure:
            with contextlib.suppress(errors.Error):
                self.synchronize()
        self._channel.failure_hooks.clear()
        self._worker.submit(self._shut_down)
        self._worker.close(_CLOSE_SECONDS)
