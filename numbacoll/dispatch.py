"""`Dispatcher`: lets one thread at a time in, and sends a repeated call straight to its compiled plan."""

import collections
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import errors
from .backends.cpu import Plan, arrays_of, remember
from .backends.worker import Worker
from .calls import messages
from .calls.request import Request, Uneven, World
from .execution import Executor, Prepared
from .fused import recording
from .fused.recording import RECORDERS, Step
from .kernels.cpu import loader
from .transport.native import words as w

Call = Callable[..., Request | Uneven]

_ARRAY = np.ndarray
_PLAIN = {int, type(None)}  # roots and peers that a key can hold by value
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Handle:
    """A call that is running in the background."""

    def __init__(self, dispatcher: "Dispatcher | None", future: concurrent.futures.Future[Any]) -> None:
        self._dispatcher, self._future = dispatcher, future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Any:
        """Give what the blocking call would have returned, or raise what it would have raised."""
        try:
            self._future.exception()
        except KeyboardInterrupt as error:
            if self._dispatcher:
                self._dispatcher.abort(error)
            raise
        return self._future.result()


class _Busy(errors.Error):
    pass


class _Entry(NamedTuple):
    """The compiled `repeat` reads the first four fields."""

    schedule: np.ndarray
    fresh: tuple[Any, ...] | None
    result: int
    cuts: tuple[slice, ...]
    plan: Plan
    named: tuple[Any, ...]  # the call, op and root, whose addresses are in the key


def load_hot_path() -> list[Callable[..., Any]]:
    return [loader.builtin("transport.native.repeats", name) for name in ("repeat", "claim")]


class Dispatcher:
    def __init__(self, world: World, executor: Executor) -> None:
        self.world, self.executor, self.channel = world, executor, executor.channel
        self.unusable: str | None = None
        self._entries: dict[int, _Entry] = {}
        self._lone_numbers: dict[int, tuple[Prepared, Any]] = {}
        self._worker: Worker | None = None
        self._started: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._context = context = self.channel.context
        context[w.FINGERPRINT] = loader.function("kernels.cpu.objects", "fingerprint")
        context[w.RUN] = loader.function("transport.native.engine", "run")
        self._repeat, self._claim = load_hot_path()
        self._state = (context.array, self._entries, RECORDERS, self._started, np.empty)
        _dispatchers.add(self)

    def forget(self) -> None:
        self._entries.clear()
        self._lone_numbers.clear()

    def call(self, call: Call | None, op: Any, root: Any, x: Any, out: Any) -> Any:
        """A quicker `call_with`. A message has no call, and has its peers as op and root."""
        try:
            result = self._repeat(self._state, call, op, root, x, out)
            if type(result) is _ARRAY or result is None or type(result) is list:
                return result
            return self._go_on(result, call, op, root, (x, out))
        except BaseException as error:
            self._let_go(error)
            raise

    def call_with(self, call: Call, op: Any, root: Any, *args: Any) -> Any:
        try:
            result = self._repeat(self._state, call, op, root, *args)
            if type(result) is not int and type(result) is not tuple:
                return result
            return self._go_on(result, call, op, root, args)
        except BaseException as error:
            self._let_go(error)
            raise

    def _let_go(self, error: BaseException) -> None:
        """If `repeat` left the communicator held, the call broke off where no other rank can follow."""
        if self._context[w.HOLDER] == threading.get_ident() and not isinstance(error, _Busy):
            self.channel.give_up(error)
            self._context[w.HOLDER] = 0

    def _go_on(self, state: Any, call: Call | None, op: Any, root: Any, args: tuple[Any, ...]) -> Any:
        """From what `repeat` gave, if that was not the result."""
        if type(state) is tuple:
            status, entry, result = state
            with self._holding():
                if self.executor.cpu.attend(entry.plan, (), status):
                    return result
                if call is None:
                    self.executor.message(messages.check(self.world, args[0], op, args[1], root), entry.plan)
                    return None
                return self._collective(None, call, op, root, args)
        if call is None:
            return self._message(state, args[0], op, args[1], root)
        if RECORDERS and (recorder := recording.current()):
            return self._record(recorder, call, op, root, args)
        if state in self._lone_numbers:
            return self.in_turn(self._lone_number, self._lone_numbers[state][0], args[0])
        return self.in_turn(self._collective, state, call, op, root, args)

    def _lone_number(self, prepared: Prepared, x: Any) -> Any:
        assert prepared.request.refill
        finish = prepared.request.refill(x)
        return finish() if prepared.run() else self.executor.disagree(prepared.request.text)

    def _collective(self, key: int | None, call: Call, op: Any, root: Any, args: tuple[Any, ...]) -> Any:
        """With no `key`, a repeat of the call has failed its check already."""
        name = call.__name__
        request = self.executor.checked(name, lambda: call(self.world, op, root, *args))
        prepared = self.executor.collective(name, request, args, failed=key is None)
        if key is None:
            key = self._repeat(self._state, call, op, root, *args)  # we hold the turn, so it only looks
        if prepared.repetition and type(root) in _PLAIN:
            plan = prepared.plan
            if plan.schedule[w.PLAN_COUNTS // 8] == 0:  # it followed a discovery, which was the one counted
                plan = plan._replace(schedule=plan.schedule.copy())
                plan.schedule[w.PLAN_COUNTS // 8] = 1
            remember(
                self._entries, key, _Entry(plan.schedule, *prepared.repetition[1:], plan, (call, op, root))
            )
        elif prepared.request.refill:
            remember(self._lone_numbers, key, (prepared, op))
        result, cuts = prepared.request.finish(), prepared.request.cuts
        return [result[cut] for cut in cuts] if cuts else result

    def _message(self, key: int, x: Any, dst: Any, out: Any, src: Any) -> None:
        if recorder := self._own_recorder("sendrecv"):
            message = messages.check(self.world, x, dst, out, src)
            if dst is not None and np.isscalar(x):
                raise TypeError("a scalar cannot be recorded, since it would be frozen; use an array")
            reads = arrays_of([message.copies]) + [a for a in [message.source] if a is not None]
            recorder.steps.append(Step(message, reads, [a for a in [message.target] if a is not None]))
            return
        with self.turn():
            try:
                message = messages.check(self.world, x, dst, out, src)
                self.executor.router.driver([a for a in (message.source, message.target) if a is not None])
            except Exception as error:
                self.executor.refuse_message(error, *messages.valid_peers(self.world, dst, src))
                raise
            plan = self.executor.message(message)
            if plan and {type(x), type(out)} <= {_ARRAY, type(None)} and {type(dst), type(src)} <= _PLAIN:
                remember(self._entries, key, _Entry(plan.schedule, None, w.RESULT_NONE, (), plan, (dst, src)))

    def unrecordable(self, name: str) -> None:
        if recording.current():
            raise TypeError(f"{name} cannot be recorded; call it outside the record() block")

    def _own_recorder(self, name: str) -> recording.Recorder | None:
        recorder = recording.current()
        if recorder and recorder.owner is not self:
            raise TypeError(f"{name} cannot be recorded here; record it with its own communicator's record()")
        return recorder

    def _record(
        self, recorder: recording.Recorder, call: Call, op: Any, root: Any, args: tuple[Any, ...]
    ) -> Any:
        self._own_recorder(call.__name__)
        request = call(self.world, op, root, *args)
        if isinstance(request, Uneven):
            raise TypeError(f"{call.__name__} cannot be recorded, since it discovers its sizes when it runs")
        if request.scalars:
            raise TypeError(
                f"{call.__name__} of a scalar cannot be recorded, since it would be frozen; use an array"
            )
        tasks = [*request.copies, *request.tasks]
        recorder.steps.append(
            Step(request, [a for t in tasks for a in t.reads], [a for t in tasks for a in t.writes])
        )
        return request.finish()

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Ends this thread's hold. Ctrl-C between two parts of a call leaves the rank out of step."""
        try:
            yield
        except BaseException as error:
            if self._started:
                if not isinstance(error, Exception):
                    self.abort(error)
            elif not isinstance(error, Exception) or self._context[w.RESUME_AT]:
                self.channel.give_up(error)  # a signal handler may raise anything into a paused schedule
            raise
        finally:
            self._context[w.HOLDER] = 0

    def abort(self, error: BaseException) -> None:
        """For an interruption while a call runs in the background. That call sees it, and unwinds itself."""
        self.channel.abort(type(error).__name__)

    @contextlib.contextmanager
    def turn(self, name: str = "", *, healthy: bool = True, queued: bool = False) -> Iterator[None]:
        """Hold the communicator. Unless the work will be `queued`, started calls finish first."""
        if name and RECORDERS:
            self.unrecordable(name)
        if self.unusable:
            raise errors.Error(f"the communicator {self.unusable}")
        if not self._claim(self._context.array):
            raise _Busy("the communicator is in use by another thread; it serves one at a time")
        with self._holding():
            while self._started and (not queued or self._started[0].done()):
                self._started[0].exception()
                self._started.popleft()
            if healthy:
                self.channel.check()
            yield

    def in_turn(self, job: Callable[..., Any], *args: Any) -> Any:
        """`job(*args)` within `turn()`, whose microseconds are saved where it has nothing to do."""
        if self._started or self.unusable or self._context[w.FAILED] or not self._claim(self._context.array):
            with self.turn():
                return job(*args)
        try:
            result = job(*args)
        except BaseException:
            with self._holding():
                raise
        self._context[w.HOLDER] = 0
        return result

    def start(self, name: str, prepare: Callable[[], Callable[[], Any]]) -> Handle:
        """Check the arguments now with `prepare`, and run what it gives in the background."""
        with self.turn(f"a non-blocking {name}", queued=True):
            self._worker = worker = self._worker or Worker("numbacoll-calls")
            try:
                job = prepare()
            except Exception as error:
                refusal = error
                self._started.append(worker.submit(lambda: self.executor.refuse(name, refusal)))
                raise
            self._started.append(worker.submit(job))
            return Handle(self, self._started[-1])

    def close(self) -> None:
        with self.turn(healthy=False):
            self.unusable = "is closed"
            self.forget()
            if self._worker:
                self._worker.close()
            self.executor.router.close()
            self.executor.cpu.plans.clear()
            self.channel.close()


def _disown_after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher.unusable = "belongs to the parent of this forked process"
        dispatcher.forget()


os.register_at_fork(after_in_child=_disown_after_fork)
