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

from . import errors, recording
from .backends.cpu import Plan, arrays_of, remember
from .background import Worker
from .calls import messages
from .calls.request import Request, Shortcut, Uneven, World
from .execution import Executor
from .recording import RECORDERS, Step
from .transport.native import words as w

Call = Callable[..., Request | Uneven]

_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Handle:
    """A call that is running in the background."""

    def __init__(self, dispatcher: "Dispatcher | None", future: concurrent.futures.Future[Any]) -> None:
        self._dispatcher, self._future = dispatcher, future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Any:
        """Give what the blocking call would have returned, or raise what it would have raised."""
        with self._dispatcher.interruptible() if self._dispatcher else contextlib.nullcontext():
            return self._future.result()


class _Repeat(NamedTuple):
    schedule: np.ndarray
    plan: Plan
    rebind: Any  # None for a shortcut, which has the other two fields
    fresh: Any = None
    returns: bool = True


class Dispatcher:
    def __init__(self, world: World, executor: Executor) -> None:
        self.world, self.executor, self.channel = world, executor, executor.channel
        self.repeats: dict[Any, _Repeat] = {}
        self.unusable: str | None = None
        self._run, self._fingerprint = self.channel.run, executor.cpu.fingerprint
        self._lock = threading.Lock()
        self._enter, self._leave = self._lock.acquire, self._lock.release
        self._worker: Worker | None = None
        self._started: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        _dispatchers.add(self)

    # The hot paths. A call whose arguments are laid out as before needs no second look at them.

    def call(self, call: Call, op: Any, root: Any, x: Any, out: Any) -> Any:
        try:
            schedule, plan, rebind, fresh, returns = self.repeats[call, op, root, self._fingerprint(x, out)]
        except (KeyError, TypeError):
            rebind = True
        if rebind or RECORDERS or self._started or not self._enter(False):
            return self.call_with(call, op, root, x, out)
        try:
            target = out if out is not None else x if fresh is None else np.empty(*fresh)
            status = self._run(schedule, x, target)
            if status == 0 or self.executor.cpu.attend(plan, (x, target), status):
                return target if returns else None
            return self._general(call, op, root, (x, out), failed=True)
        except BaseException as error:
            self._interrupted(error)
            raise
        finally:
            self._leave()

    def call_with(self, call: Call, op: Any, root: Any, *args: Any) -> Any:
        try:
            repeat = self.repeats.get((call, op, root, self._fingerprint(*args)))
        except TypeError:
            repeat = None
        if repeat is None or repeat.rebind is None or RECORDERS or self._started or not self._enter(False):
            if recorder := recording.current():
                return self._record(recorder, call, op, root, args)
            with self.turn():
                return self._general(call, op, root, args)
        try:
            arrays, finish = repeat.rebind(*args)
            status = self._run(repeat.schedule, *arrays)
            if status == 0 or self.executor.cpu.attend(repeat.plan, arrays, status):
                return finish()
            return self._general(call, op, root, args, failed=True)
        except BaseException as error:
            self._interrupted(error)
            raise
        finally:
            self._leave()

    def message(self, x: Any, dst: Any, out: Any, src: Any) -> None:
        try:
            repeat = self.repeats.get((dst, src, self._fingerprint(x, out)))
        except TypeError:
            repeat = None
        if repeat is None or RECORDERS or self._started or not self._enter(False):
            return self._general_message(x, dst, out, src)
        try:
            status = self._run(repeat.schedule, x, out)
            if status != 0 and not self.executor.cpu.attend(repeat.plan, (x, out), status):
                self.executor.message(messages.check(self.world, x, dst, out, src), repeat.plan)
        except BaseException as error:
            self._interrupted(error)
            raise
        finally:
            self._leave()

    # Everything else

    def _general(self, call: Call, op: Any, root: Any, args: tuple[Any, ...], failed: bool = False) -> Any:
        name = call.__name__
        request = self.executor.checked(name, lambda: call(self.world, op, root, *args))
        prepared = self.executor.collective(name, request, failed)
        if prepared.repeatable:
            how, plan = prepared.request.repeat, prepared.plan
            if plan.schedule[w.PLAN_COUNTS // 8] == 0:  # it followed a discovery, which was the one counted
                plan = plan._replace(schedule=plan.schedule.copy())
                plan.schedule[w.PLAN_COUNTS // 8] = 1
            repeat = (
                _Repeat(plan.schedule, plan, None, *how)
                if isinstance(how, Shortcut)
                else _Repeat(plan.schedule, plan, how)
            )
            with contextlib.suppress(TypeError):  # a root that cannot be hashed, such as an array
                remember(self.repeats, (call, op, root, self._fingerprint(*args)), repeat)
        return prepared.request.finish()

    def _general_message(self, x: Any, dst: Any, out: Any, src: Any) -> None:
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
            if plan and all(type(a) is np.ndarray or peer is None for a, peer in ((x, dst), (out, src))):
                remember(
                    self.repeats,
                    (message.dst, message.src, self._fingerprint(x, out)),
                    _Repeat(plan.schedule, plan, None),
                )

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

    def _interrupted(self, error: BaseException) -> None:
        """Ctrl-C may fall between two steps of a call, after which this rank is out of step."""
        if not isinstance(error, Exception) or self.channel.context[w.RESUME_AT]:
            self.channel.give_up(error)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.channel.abort("KeyboardInterrupt")  # the background call sees it, and unwinds itself
            raise

    @contextlib.contextmanager
    def turn(self, name: str = "", *, healthy: bool = True, queued: bool = False) -> Iterator[None]:
        """Hold the communicator. Unless the work will be `queued`, started calls finish first."""
        if name and RECORDERS:
            self.unrecordable(name)
        if self.unusable:
            raise errors.Error(f"the communicator {self.unusable}")
        if not self._enter(False):
            raise errors.Error("the communicator is in use by another thread; it serves one at a time")
        try:
            with self.interruptible():
                while self._started and (not queued or self._started[0].done()):
                    self._started[0].exception()
                    self._started.popleft()
            if healthy:
                self.channel.check()
            try:
                yield
            except BaseException as error:
                if not queued:
                    self._interrupted(error)
                raise
        finally:
            self._leave()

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
            self.repeats.clear()
            if self._worker:
                self._worker.close()
            self.executor.router.close()
            self.executor.cpu.plans.clear()
            self.channel.close()


def _disown_after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher.unusable = "belongs to the parent of this forked process"
        dispatcher.repeats.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
