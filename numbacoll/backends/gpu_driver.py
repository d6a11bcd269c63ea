"""`GpuDriver`: runs a library that enqueues its work on CUDA streams, and sees that work through."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .. import errors
from ..arrays import gpu
from ..control.channel import TICK
from ..control.stall_diagnosis import Activity
from ..jit.structs import cell_of
from ..kernels.cuda import alarms, streams
from ..kernels.cuda.alarms import Alarm
from ..kernels.cuda.graphs import Graph
from ..kernels.cuda.streams import Handles, Route
from ..kernels.cuda.timeline import Timeline
from ..numerics.dtypes import BYTE
from . import driver, staging
from .driver import Driver
from .interface import Backend
from .joining import Peers
from .plans import Plan, Values
from .started import Started, StartedCalls
from .watchdog import Watchdog, WorkLabel

_CALL_SECONDS = 2.0  # for a library's call to return, before it counts as stuck
_SCRATCH_UNIT = 1 << 20
_GRAPH = WorkLabel("a program", None)


class GpuDriver(Driver):
    def __init__(
        self,
        peers: Peers,
        name: str,
        kind: type[Backend],
        device: int,
        exact: bool | None,
        unjoined: list[Started],
    ) -> None:
        self._timeline, self._entered = Timeline(), cell_of(peers.channel.status, "entered")
        self.started = StartedCalls(device, unjoined, peers.channel.job)
        self.has_lost_work = False  # some work has failed, or was unfinished when the communicator did
        self._devices_alarm, self._tickets = alarms.of_device(device), self.started.order.newest
        self._plain_route: Route | None = None  # the last one for CuPy's arrays alone
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._in_library = threading.RLock()  # held around calls, groups and captures, and by an abort
        self._is_aborted = False
        self._reducers_alarm = Alarm(device)
        super().__init__(peers, name, kind, device, exact, self._reducers_alarm)
        self._watchdog = Watchdog(self.channel, device, self._timeline, self._check_work)

    # Preparing a call, on the caller's thread

    def temporary(self, size: int) -> Any:
        """Give bytes on the GPU. Their last user may still be at work, on the stream of their pool."""
        with gpu.selected(self.device):
            memory = gpu.empty((size,), BYTE, self.device)
            self._timeline.follow(gpu.cuda().get_current_stream(self.device).ptr)
        return memory

    def route(self, handles: Handles) -> Route:
        route = self._plain_route
        if handles:
            route = Route(self.device, handles)
        elif route is None or route.owner is not gpu.cuda().get_current_stream(self.device):
            route = self._plain_route = Route(self.device, None)
        if route.stream or route.others:  # the legacy stream cannot be captured
            route.refuse_capture()
        if self._devices_alarm.word.value:
            self._devices_alarm.check()
        return self.in_order(route) if self._tickets else route

    def in_order(self, route: Route) -> Route:
        """Give the route of a call that is made now, behind other communicators' started calls."""
        route = route.on(route.stream, route.others)
        route.earlier = self.started.earlier()
        return route

    def start(self, caller: Route, job_on: Callable[[Route], Callable[[], None]]) -> Callable[[], None]:
        """Give what runs the next started call. `job_on` makes its job, given the route that it takes."""
        return self.started.add(self._peers.started_count(), caller, job_on(self.started.route_for(caller)))

    def job(
        self,
        plan: Plan,
        values: Values,
        given: object,
        made: object,
        route: Route | None,
        started: bool = False,
    ) -> Callable[[], None]:
        """Memory from the pool of one of the route's streams is reused in their order, so it is not kept."""
        if started and route:
            return self.start(route, functools.partial(self.job, plan, values, (given, made), None))
        if plan.scratch_bytes or plan.temporaries:
            scratch, temporaries = (
                self._scratch_of(plan.scratch_bytes),
                list(map(self.temporary, plan.temporaries)),
            )
            values = [
                *values,
                scratch.data.ptr if plan.scratch_bytes else 0,
                *(x.data.ptr for x in temporaries),
            ]
            is_in_order = route and route.stream == route.owner.ptr
            given, made = (given, scratch, None if is_in_order else temporaries), (made, temporaries)
        return functools.partial(self._run, plan, values, given, made, route)

    def _scratch_of(self, size: int) -> Any:
        """Give the scratch memory, which at least doubles when it grows. Earlier jobs keep the old one."""
        present = 0 if self._scratch is None else self._scratch.nbytes
        if size > present:
            self._scratch = self.temporary(max(-(-size // _SCRATCH_UNIT) * _SCRATCH_UNIT, 2 * present))
        return self._scratch

    # Running it

    def _run(self, plan: Plan, values: Values, keep: object, made: object, route: Route | None) -> None:
        try:
            joined = self.libraries
            library = joined.world or self._join(plan)
            has_run = plan.library is library
            plan.aim(library, values)
            route = route or streams.route_for(self.device, None)
            if not has_run:
                name = self._peers.describe_call().partition(" ")[0]  # the plan serves other shapes too
                plan.label = WorkLabel(name if plan.peers is None else "a message", plan.peers)
            # Ranks that go by way of the host wait for each other there, and never on a stream.
            if joined.has_host_staged and joined.is_staged(plan.peers):
                return self.enqueue(plan.run, keep, route, plan.label)
            if route.earlier:
                self._await_earlier(route)
            # A library waits for its peers only to connect, which it does on a plan's first run.
            if has_run or route.is_ours:
                return self.enqueue(plan.run, keep, route, plan.label)
            # If the caller gives up meanwhile, the worker may yet enqueue, so then everything is kept.
            job = functools.partial(self.enqueue, plan.run, (keep, made), route.for_any_thread(), plan.label)
            return self._watched(job, self._peers.describe_call())
        except errors.Error:
            raise
        except Exception as error:
            raise self._blame(error) from error

    def _await_earlier(self, route: Route) -> None:
        for ticket in route.earlier:
            if not ticket.done():
                call = "a call behind another communicator's on the GPU"
                self.channel.wait(ticket, call, [self.channel.rank].copy)

    def _claim(self) -> None:
        """Take the library for this thread. Only after a failure does another thread have the library."""
        if self._in_library.acquire(False):
            if not self._is_aborted:  # read under the lock, or a whole abort could pass in between
                return
            self._in_library.release()
        raise self.channel.blame(f"{self.name} has been aborted")

    def enqueue(self, action: Callable[[int], object], keep: object, route: Route, label: object) -> None:
        timeline, stream = self._timeline, route.stream
        self._claim()
        try:
            if route.is_ours:
                action(stream)
                return
            before = route.enter()
            try:
                events = timeline.begin(stream)
                try:
                    action(stream)
                finally:
                    timeline.end(stream, events, (keep, route), self._entered.value, label)
            finally:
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

    def launch(self, graph: Graph, route: Route) -> None:
        self._await_earlier(route)
        self.enqueue(graph.launch, graph, route, _GRAPH)

    # Seeing it through

    def _check_work(self) -> bool:
        """Tell whether the GPU has done all of the work. If any has failed, so does the communicator."""
        try:
            for backend in self.libraries.all():
                backend.check()
            is_done = self._timeline.done()
            self._reducers_alarm.check()
        except Exception as error:
            self.has_lost_work = True
            raise self._blame(error) from error
        return is_done

    def synchronize(self) -> None:
        """Wait for the work. The watchdog holds it to the timeout."""
        since = checked = self._watchdog.awaited_since = time.monotonic()
        try:
            with self.channel.waiting(), self._blaming(), gpu.selected(self.device):
                while not self._check_work():
                    now = time.monotonic()
                    if now - checked > TICK:
                        checked = now
                        self.channel.stalled(Activity(self._entered.value, "synchronize()"), now)
                    staging.sleep_after(now - since)
                self.channel.check()  # an abort also ends the work, with no result
        finally:
            self._watchdog.awaited_since = None

    # The end

    def _note_lost_work(self) -> None:
        """Look before the abort, after which unfinished work would seem to be done."""
        with contextlib.suppress(RuntimeError):
            if self._timeline.done():
                return
        self.has_lost_work = True

    def _wait_for_the_present_call(self) -> bool:
        """Tell whether it has returned. If not, only an abort can free the caller's thread or the GPU."""
        while not self._in_library.acquire(timeout=_CALL_SECONDS):
            if not self._is_watched or self._timeline.is_busy():
                return False
        return True

    def _end_all(self, how: Callable[[Backend], None]) -> None:
        """End the graphs, and then the communicators. A communicator does not end before its graphs have."""
        for graph in list(self._graphs):
            graph.release()
        super()._end_all(how)

    def _abort(self) -> None:
        with gpu.selected(self.device):
            self._note_lost_work()
            if self.has_lost_work:  # an aborted kernel may pass on garbage, so its peers must hear first
                time.sleep(TICK)
            is_held = (
                self._wait_for_the_present_call()
                if self.kind.abort_frees
                else self._in_library.acquire(False)
            )
            self._is_aborted = True
            self.has_lost_work |= not is_held
            try:
                self._note_lost_work()
                super()._abort()
            finally:
                if is_held:
                    self._in_library.release()

    def _release(self) -> None:
        """Memory is kept while the GPU needs it."""
        with gpu.selected(self.device):
            super()._release()
            while self._timeline.is_busy():
                time.sleep(TICK)
            self._timeline.done()
            self._timeline.close()
        self._reducers_alarm.close()
        self._plain_route = None

    def close(self) -> None:
        """Wait for the work, unless the communicator has failed. `has_lost_work` then has the outcome."""
        if not self.channel.liveness.failure:
            with contextlib.suppress(errors.Error):
                self.synchronize()
        self._watchdog.close(driver.CLOSE_SECONDS)
        with contextlib.suppress(RuntimeError), gpu.selected(self.device):  # CUDA's errors may be sticky
            self._note_lost_work()
            self.started.close()
        super().close()
