"""Started calls on a GPU. They run on a stream of their own, so the caller's later kernels overlap them."""

import functools
import threading
from collections.abc import Callable

from ..arrays import gpu
from ..control.job import Job
from ..kernels.cuda import order, streams
from ..kernels.cuda.order import Ticket
from ..kernels.cuda.streams import Route

_HIGH_PRIORITY = -1  # so that the caller's kernels do not keep the other ranks waiting


class Started:
    """One call, from its start until the caller's streams have been made to wait for it."""

    def __init__(self, number: int, caller: Route, ticket: Ticket, job: Callable[[], object]) -> None:
        self.number, self.caller, self.ticket = number, caller.for_any_thread(), ticket
        self.job = job  # it keeps the call's arrays alive
        self.before = [streams.mark(stream) for stream in (caller.stream, *caller.others)]
        self.after: int | None = None  # an event, once it has been launched


class StartedCalls:
    """Those of one communicator. `unjoined` is in their order, and compiled code looks at its length."""

    def __init__(self, device: int, unjoined: list[Started], job: Job) -> None:
        self.job = job
        self._device, self._unjoined, self.order = device, unjoined, order.of_device(device)
        self._runtime, self._stream = gpu.cuda().runtime, 0
        self._lock = threading.RLock()  # any thread may wait for a handle

    def earlier(self) -> list[Ticket]:
        """Give what a call must wait for, if it is made now. Ranks that are threads are separate programs."""
        return [
            ticket
            for other, ticket in self.order.tickets()
            if other is not self and (other.job is self.job or other.job.identity != self.job.identity)
        ]

    def route_for(self, caller: Route) -> Route:
        """Give the route that a call takes instead of its caller's."""
        if not self._stream:
            with gpu.selected(self._device):
                runtime = self._runtime
                self._stream = runtime.streamCreateWithPriority(runtime.streamNonBlocking, _HIGH_PRIORITY)
        return caller.on(self._stream)

    def add(self, number: int, caller: Route, job: Callable[[], object]) -> Callable[[], None]:
        """Give what runs that job, which takes `route_for(caller)`, after the caller's work so far."""
        with self._lock, gpu.selected(self._device):
            while self._unjoined and self._is_over(self._unjoined[0]):
                self._drop(self._unjoined[0])
            self._unjoined.append(started := Started(number, caller, self.order.take(self), job))
        return functools.partial(self._run, started)

    def _run(self, started: Started) -> None:
        try:
            with gpu.selected(self._device):
                for event in started.before:
                    self._runtime.streamWaitEvent(self._stream, event)
                try:
                    started.job()
                finally:
                    started.after = streams.mark(self._stream)
        finally:
            self.order.give_back(self, started.ticket)

    def _is_over(self, started: Started) -> bool:
        return started.ticket.done() and (started.after is None or streams.has_happened(started.after))

    def _drop(self, started: Started) -> None:
        self._unjoined.remove(started)
        self.order.give_back(self, started.ticket)
        for event in (*started.before, *[started.after] * (started.after is not None)):
            self._runtime.eventDestroy(event)

    def _numbered(self, number: int) -> Started | None:
        return next((started for started in reversed(self._unjoined) if started.number == number), None)

    def cancel(self, number: int) -> None:
        """Give up the place of a call that has failed."""
        with self._lock:
            if started := self._numbered(number):
                self.order.give_back(self, started.ticket)

    def is_finished(self, number: int) -> bool:
        """Tell whether the GPU has done that call, which the host has."""
        with self._lock, gpu.selected(self._device):
            return not (started := self._numbered(number)) or self._is_over(started)

    def join(self, count: int) -> None:
        """Let the callers' streams wait for the first `count` calls, which the host has finished."""
        with self._lock, gpu.selected(self._device):
            while self._unjoined and (started := self._unjoined[0]).number < count:
                try:
                    for stream in (started.caller.stream, *started.caller.others):
                        if started.after is not None:
                            self._runtime.streamWaitEvent(stream, started.after)
                finally:
                    self._drop(started)

    def close(self) -> None:
        """Let go of everything. CUDA keeps the stream until its work is done."""
        with self._lock, gpu.selected(self._device):
            while self._unjoined:
                self._drop(self._unjoined[0])
            if self._stream:
                self._runtime.streamDestroy(self._stream)
                self._stream = 0
