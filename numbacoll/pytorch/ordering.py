"""`GroupQueue`: a group's collectives run in the order of their calling, whichever threads call them.

Started ones go into the communicator's own queue. A future's callback may make calls too, as PowerSGD's do.
It takes its place in that queue where it is attached, and its calls run there and then. So their order is the
program's, whenever the future may finish.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import errors
from ..calls.background import Handle, call_in
from ..calls.dispatcher import Dispatcher
from .failures import Identity
from .plans import BoundCall
from .work import Work


class GroupQueue:
    def __init__(self, dispatcher: Dispatcher, identity: Identity) -> None:
        self.dispatcher, self.background, self.identity = dispatcher, dispatcher.background, identity
        self.turn = threading.RLock()  # a communicator refuses a second thread, and a group makes it wait
        dispatcher.comm_state.queue.leaves_core = True  # the backward pass needs it

    def is_in_callback(self) -> bool:
        return self.background.calling_back == threading.get_ident()

    def run(self, plan: BoundCall, seconds: float = 0) -> None:
        """Make a call and wait for it. Any `seconds` take the place of the group's timeout."""
        if seconds:
            self.start(plan, seconds).wait()
            return
        try:
            if self.background.calling_back and self.is_in_callback():
                self.dispatcher.call_in_callback(*plan.call)
            else:
                with self.turn:
                    self.dispatcher.call(*plan.call)
        except errors.Error as error:
            raise self.identity.translated(error) from None
        if plan.finish:
            plan.finish()

    def start(self, plan: BoundCall, seconds: float = 0) -> Work:
        """Start a call. Bad arguments raise at once, and a failure of the group belongs to the work."""
        try:
            if not self.is_in_callback():
                return self._enqueue(plan, seconds)
            if seconds:
                raise ValueError("a call in a future's callback cannot have a timeout of its own")
            self.run(plan)
            work = Work(plan.results)
        except errors.Error as error:
            if self.dispatcher.unusable:
                raise self.identity.translated(error) from None
            work = Work(plan.results, self.identity.translated(error))
        work._barrier = self.barrier
        return work

    def _enqueue(self, plan: BoundCall, seconds: float) -> Work:
        with self.turn:
            work = _StartedWork(self, plan.results, handle := self.dispatcher.start(*plan.call))
            if seconds:
                call_in(handle._call).timeout = seconds
            if finish := plan.finish:

                def finish_unless_failed() -> None:
                    if not call_in(handle._call).error:
                        finish()

                if not self.background.after(handle._call, finish_unless_failed):
                    finish_unless_failed()
        return work

    def barrier(self) -> object:
        """Give a future that ends after the calls and callbacks so far, or None if those have all run."""
        if self.is_in_callback() or not (last := self.background.last_started()):
            return None
        promise = torch.futures.Future()
        return promise if self.background.after(last, lambda: promise.set_result(None)) else None


class _StartedWork(Work):
    def __init__(self, queue: GroupQueue, results: list[torch.Tensor], handle: Handle[Any]) -> None:
        super().__init__(results)
        self._queue, self._barrier = queue, queue.barrier
        self._handle: Handle[Any] | None = handle  # until it has finished

    def is_completed(self) -> bool:
        return not (handle := self._handle) or handle.done()

    def _when_finished(self, callback: Callable[[], object]) -> bool:
        handle = self._handle
        return handle is not None and self._queue.background.after(handle._call, callback)

    def _await(self, seconds: float | None) -> None:
        if not (handle := self._handle):
            return
        queue, error = self._queue, None
        if queue.is_in_callback():
            if call_in(handle._call).number > queue.dispatcher.comm_state.queue.finished.value:
                raise RuntimeError("a future's callback cannot wait for a call that was started after it")
            error = queue.background.error_of(handle._call)
        else:
            if seconds is not None and not handle.done():
                self._sleep(seconds)
            try:
                handle.wait()
            except errors.Error as own:
                error = own
        self._error, self._handle = queue.identity.translated(error) if error else None, None

    def _sleep(self, seconds: float) -> None:
        has_run, channel = threading.Event(), self._queue.dispatcher.channel
        if self._when_finished(has_run.set) and not has_run.wait(seconds):
            late = channel.late_ranks()
            if not has_run.is_set():
                text = f"wait() gave up after {seconds:g} s; the call goes on"
                awaited = f", and waits for {channel.names(late)}" * bool(late)
                raise self._queue.identity.translated(errors.CollectiveTimeoutError(text + awaited, late))
