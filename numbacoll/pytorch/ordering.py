"""`GroupQueue`: a group's collectives run in the order of their calling, whichever threads call them.

One that has been started runs on the line's thread, or on a thread that waits for it and comes first.

A future's callback may make calls too, as PowerSGD's do. It takes its place in the line where it is attached,
and its calls run there and then. So their order is the program's, whenever the future may finish.
"""

import collections
import queue
import threading
import weakref
from collections.abc import Callable

from .. import errors
from ..calls import from_python
from ..calls.dispatcher import Dispatcher
from .failures import Identity
from .plans import BoundCall
from .work import Work


class GroupQueue:
    def __init__(self, dispatcher: Dispatcher, identity: Identity) -> None:
        self._dispatcher, self._channel, self._identity = dispatcher, dispatcher.channel, identity
        self._call, self._validate = (
            dispatcher.call,
            from_python.validate.builtin(dispatcher.comm_state.address),
        )
        self._turn = threading.RLock()  # held for a call and its futures' callbacks
        self._in_callbacks: int | None = None  # the thread that is
        self._started: collections.deque[tuple[BoundCall, Work]] = collections.deque()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._awaited: set[Work] = set()
        self._last: Callable[[], Work | None] = lambda: None  # a weak reference to the last one started
        self._thread = threading.Thread(target=self._serve, name="numbacoll-collectives", daemon=True)
        self._thread.start()

    def run(self, plan: BoundCall) -> None:
        with self._turn:
            while self._started and not self._in_callbacks:
                self._run_first()
            self._make(plan)

    def start(self, plan: BoundCall) -> Work:
        """Bad arguments raise at once. The call still takes its place, to tell the other ranks."""
        work = Work(plan.results, self._wait_for, self._callback_barrier)
        if self._dispatcher.unusable:
            raise self._identity.translated(self._dispatcher.unavailable())
        try:
            self._validate(*plan.call)
        finally:
            if self._in_callbacks == threading.get_ident():
                self._run_started(plan, work)
            else:
                self._started.append((plan, work))
                self._last = weakref.ref(work)
                self._wakeups.put(True)
        return work

    def _callback_barrier(self) -> object:
        """Give the `Barrier` of its futures.

        Within a callback, calls have run by the time that they return.
        """
        is_inside = self._in_callbacks == threading.get_ident()
        return None if is_inside or not (last := self._last()) else last.next_promise()

    def _make(self, plan: BoundCall) -> None:
        try:
            if plan.seconds:
                self._make_within(plan, plan.seconds)
            else:
                self._call(*plan.call)
        except errors.Error as error:
            raise self._identity.translated(error) from None
        if plan.finish:
            plan.finish()

    def _make_within(self, plan: BoundCall, seconds: float) -> None:
        usual, self._channel.timeout = self._channel.timeout, seconds
        try:
            self._call(*plan.call)
        finally:
            self._channel.timeout = usual

    def _run_first(self) -> None:
        self._run_started(*self._started.popleft())

    def _run_started(self, plan: BoundCall, work: Work) -> None:
        error = None
        try:
            self._make(plan)
        except Exception as own:
            error = own
        except BaseException as interruption:
            self._dispatcher.give_up(interruption)
            error = self._identity.translated(self._dispatcher.failure())
            raise
        finally:
            outer, self._in_callbacks = self._in_callbacks, threading.get_ident()
            try:
                work.finish(error)
            finally:
                self._in_callbacks = outer

    def _serve(self) -> None:
        engine = self._dispatcher.engine
        while self._wakeups.get():
            if self._started:
                with self._turn:
                    engine.in_background = not self._awaited
                    if self._started:
                        self._run_first()
                    engine.in_background = False

    def _wait_for(self, work: Work, seconds: float | None) -> None:
        if self._dispatcher.unusable and not work.is_finished:  # as in a forked child
            raise self._identity.translated(self._dispatcher.unavailable())
        while seconds is None and not work.is_finished and self._turn.acquire(blocking=False):
            try:
                if not work.is_finished:
                    self._run_first()
            finally:
                self._turn.release()
        if work.is_finished:
            return
        self._awaited.add(work)
        try:
            self._dispatcher.engine.in_background = False  # this thread's core is free
            work.sleep_until_finished(seconds)
        finally:
            self._awaited.discard(work)
        late = [] if work.is_finished else self._channel.late_ranks()
        if not work.is_finished:
            text = f"wait() gave up after {seconds:g} s; the call goes on"
            awaited = f", and waits for {self._channel.names(late)}" * bool(late)
            raise self._identity.translated(errors.CollectiveTimeoutError(text + awaited, late))

    def close(self) -> None:
        """End the thread, once the started calls have run."""
        with self._turn:
            while self._started:
                self._run_first()
        self._wakeups.put(False)
        if not self._in_callbacks:
            self._thread.join()
