"""`Channel`: one rank's connection to its world. It sees a wait through to a result or a named failure."""

import concurrent.futures
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message

from .. import errors
from ..jit.structs import Atomic, Inline, Struct
from ..system.linux import SECOND
from ..system.resources import Shortage
from . import paths, stall_diagnosis
from .agreement import Agreement, Decision
from .job import Job
from .liveness import Failure, Liveness
from .node import Node
from .stall_diagnosis import Activity
from .waits import Waits, where
from .wire import Wire

T = TypeVar("T")

TICK = 0.05  # how often a wait looks for signals and for news of failures
TICK_NANOSECONDS = int(TICK * SECOND)
_TICK_AFTER_A_DEATH = 1_000_000  # time enough for what the living have sent already to arrive
_LONG_TICK = 0.25  # of a wait in Python, which signals and failures end by themselves
_AGREEING = _SHRINK, _GROW = "shrink()", "grow()"
_LOST_HOST_SECONDS = 5  # beyond its silence, for an agreement to try a lost host's other ranks
_CAUSE_SECONDS = 0.5  # for the first cause to arrive, once a data connection has broken


class SharedStatus(Struct):
    """What the engine and the control thread both need to know."""

    failed: Inline[Atomic]  # set by any thread; no further call starts
    tick: Inline[Atomic]  # in nanoseconds
    entered: int  # collectives begun


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, Shortage) else f"{type(error).__name__} {error}".strip()


def _await_either(first: Future[Any], second: Future[Any], seconds: float | None) -> None:
    concurrent.futures.wait([first, second], seconds, concurrent.futures.FIRST_COMPLETED)


class Channel:
    def __init__(self, node: Node, timeout: float | None, job: Job, label: str = "") -> None:
        """Make the channel of a node that has its place.

        Nothing waits for another rank, or serves one, until `connect`. The `label` tells it from the job's
        other communicators; the whole world has none.
        """
        self.node, self.timeout, self.job, self.label = node, timeout, job, label
        self.identity = hashlib.sha256(node.world).hexdigest()[:16]
        self.rank, self.size = node.rank, node.size
        self.status = SharedStatus.new()
        self.status.tick.value = TICK_NANOSECONDS
        self.failure_hooks: list[Callable[[], None]] = []
        self.wake: Callable[[], None] = lambda: None  # a call that is asleep
        self.is_replaced = False  # every survivor is in the next world, so none needs a goodbye
        self.is_superseded = False  # this rank has its place in that world
        self.is_tentative = False  # it is to succeed another, and may yet fail through nobody's fault
        self._is_closing = False
        self.before_goodbye, self.after_goodbye = contextlib.ExitStack(), contextlib.ExitStack()
        self.liveness = Liveness(node, self._on_failure, self._tell_of)
        self.agreement = Agreement(node, self.liveness)
        self.waits = Waits(self.liveness, job, self.identity, label)
        self.on_gpu: Activity | None = None  # the last collective that its GPU has begun, and any it is in
        self._agreeing: Activity | None = None
        self._news: dict[int, tuple[Failure | None, dict[int, int]]] = {}  # by thread, at its last tick
        self._asked_at = -float("inf")
        self._failed, self._trouble = Future[None](), Future[BaseException]()
        node.handlers["status"], node.on_trouble = self._on_status, self._on_trouble
        node.server.handlers["query"], node.server.query = job.on_query, job.query
        job.adopt(self)

    def connect(self, complete: bool) -> Callable[[], None]:
        """Begin to link up with the other ranks, and give what waits for that.

        `complete` says that the node knows every member already. Otherwise it does after that wait.
        """
        self.node.open()
        if complete and not self.liveness.unlinked():
            return lambda: None
        linking = self.node.post(self.liveness.assemble(complete))
        return lambda: self.wait(linking, "joining", self.liveness.awaited)

    # Failures

    def _on_trouble(self, error: BaseException) -> None:
        self.give_up(error)
        if not (trouble := self._trouble).done():
            trouble.set_result(error)

    def _on_failure(self, failure: Failure) -> None:
        self.status.failed.value = 1
        if failure.kind == errors.RankFailedError.__name__:
            self.status.tick.value = _TICK_AFTER_A_DEATH
            self.wake()
        self._failed.set_result(None)
        for hook in self.failure_hooks:
            hook()

    def _tell_of(self, failure: Failure) -> None:
        if not self.is_superseded and not self.is_tentative:  # the former's other ranks only close it
            where = f" in {self.label}" * bool(self.label)
            self.job.tell("failure", f"{failure.kind}{where}: {failure.text}", logging.WARNING)

    def check(self) -> None:
        if self.liveness.failure:
            raise self.liveness.failure.error()

    def _fail(self, kind: type[errors.RankError], text: str, ranks: Sequence[int]) -> errors.RankError:
        return self.liveness.fail(Failure.of(kind, text, ranks)).error()

    def abort(self, reason: str) -> Failure:
        return self.liveness.fail(self.own_failure(reason))

    def own_failure(self, reason: str) -> Failure:
        return Failure.of(errors.AbortedError, f"{self.node.name(self.rank)} aborted: {reason}", [self.rank])

    def names(self, ranks: Sequence[int]) -> str:
        shown = ", ".join(map(self.node.name, ranks[:16]))
        return shown if len(ranks) <= 16 else f"{shown} and {len(ranks) - 16} more"

    def cause(self, suspect: int) -> errors.RankError:
        """Why a peer's connection broke: it may only have given up because of another rank."""
        self.liveness.watch(suspect)
        if not self.awaited_failure(unless_left=suspect) and suspect in self.liveness.departed:
            return self._left([suspect], "a transfer")
        is_alive = not self.liveness.failure and self._answers(suspect) and not self.awaited_failure()
        return self.liveness.lose(suspect, paths.cut() if is_alive else None).error()

    def _answers(self, rank: int) -> bool:
        asking = stall_diagnosis.survey({rank: self.node.destination(rank)}, self.node.server.key)
        with contextlib.suppress(Shortage):
            return self.node.post(asking).result().get(rank) is not None
        return False

    def awaited_failure(self, unless_left: int | None = None) -> Failure | None:
        """Give the first cause, if it is known or comes soon, and before that rank's goodbye."""
        liveness, deadline = self.liveness, time.monotonic() + _CAUSE_SECONDS
        while not liveness.failure and unless_left not in liveness.departed and time.monotonic() < deadline:
            time.sleep(0.001)
        return liveness.failure

    def blame(self, problem: str) -> errors.RankError:
        """Give for a problem that names no rank the failure behind it, or else this rank's abort."""
        return (self.awaited_failure() or self.abort(problem)).error()

    def _left(self, ranks: Sequence[int], call: str) -> errors.RankError:
        text = f"{self.names(ranks)} closed the communicator or exited, but {call} needs it"
        return self._fail(errors.RankFailedError, text, ranks)

    # Waiting

    def activity(self) -> Activity:
        failure, doing = (
            self.liveness.failure,
            self._agreeing or self.waits.activity() or Activity(self.status.entered),
        )
        return doing._replace(failure=failure.text if failure else None)

    def is_held_up(self) -> bool:
        return bool(self.waits.by_thread) or self._is_closing

    async def _on_status(self, peer: Wire, request: Message) -> None:
        if request.get("on_gpu"):
            self._asked_at = time.monotonic()
            return await peer.send((self.on_gpu or Activity(0))._asdict())
        activity, held_up = self.activity(), [other for other in self.job.others(self) if other.is_held_up()]
        for other in held_up:
            if (doing := other.activity()).call:
                activity = activity._replace(elsewhere=f"{other.label or 'the world'}, {doing.wait}")
        if request.get("timed_out"):
            self._asked_at = time.monotonic()
            if activity.call is None and held_up:  # then a silent rank is to blame
                activity = activity._replace(call="another communicator")
        return await peer.send(activity._asdict())

    def _survey(self, on_gpu: bool = False) -> dict[int, Activity | None]:
        others = {
            rank: (self.node.remote(rank), self.node.contexts[rank])
            for rank in list(self.node.members)
            if rank != self.rank
        }
        try:
            asking = stall_diagnosis.survey(others, self.node.server.key, timed_out=True, on_gpu=on_gpu)
            return self.node.post(asking).result()
        except Shortage as error:
            reason = f"it waited {self.timeout:g} s, and cannot ask for whom: {error}"
            self.abort(reason)
            raise self.own_failure(reason).error() from None

    def late_ranks(self) -> list[int]:
        """List the ranks that hold up the present call."""
        return stall_diagnosis.culprits(self._survey() | {self.rank: self.activity()}, self.rank)

    def hurry_if_dead(self, awaited: int) -> None:
        """Shorten the last poll if the awaited rank is dead, since nothing more will come."""
        if self.status.tick.value == _TICK_AFTER_A_DEATH and awaited in self.liveness.lost:
            self.status.tick.value = 0

    def note_progress(self) -> None:
        """Note that this thread's wait has moved on, and what is known of the other ranks by now."""
        self._news[threading.get_ident()] = self.liveness.failure, dict(self.liveness.departed)
        self.waits.end()

    def end_wait(self) -> None:
        self._news.pop(threading.get_ident(), None)
        self.waits.end()

    def _without(self, departed: dict[int, int], doing: Activity) -> Activity:
        """Raise if the wait needs ranks that have left."""
        if doing.needs is None:
            needed = [rank for rank, done in departed.items() if done < doing.entered]
        else:
            others = [set(group) - {self.rank} for group in doing.needs]
            needed = [rank for group in others if group <= departed.keys() for rank in group]
            doing = doing._replace(needs=[[r for r in group if r not in departed] for group in doing.needs])
        if needed:
            raise self._left(sorted(set(needed)), str(doing.call))
        return doing

    def stalled(
        self, doing: Activity, since: float, suspects: Callable[[], list[int]] = list, timeout: float = 0
    ) -> None:
        """Raise if a wait that has made no progress `since` then cannot end. It may have its own `timeout`.

        Only news from before the last look counts: a rank may do its part and leave just after it.
        """
        failure, departed = self._news.get(threading.get_ident(), (None, {}))
        self._news[threading.get_ident()] = self.liveness.failure, dict(self.liveness.departed)
        if failure:
            raise failure.error()
        doing = self._without(departed, doing) if departed else doing
        if departed or (self.node.context and doing.entered < 1):  # a rank may never have come to a split
            for rank in set(suspects()).union(*doing.needs or ()) - {self.rank}:
                self.liveness.watch(rank)
        self.waits.note(doing, next(iter(suspects()), self.rank), since)
        if self.is_overdue(since, timeout):
            suspected, answers = suspects(), self._survey() | {self.rank: self.activity()}
            late = stall_diagnosis.culprits(answers, self.rank) or suspected
            if any(answer and answer.failure for answer in answers.values()) and self.awaited_failure():
                self.check()  # another rank has timed out a moment before
            if late_gpus := self._gpus_holding_up(late):
                raise self._time_out(
                    where(doing, ","), f"the GPU of {self.names(late_gpus)}", late_gpus, timeout
                )
            awaited = self.names(late) or "work that every rank has begun"
            if (
                len(late) == 1
                and self.is_on_another_host(late[0])
                and (theirs := answers.get(late[0]))
                and theirs.call
            ):
                awaited += f", which waits too; its link to {self.node.name(self.rank)} may have lost bytes"
            raise self._time_out(where(doing, ","), awaited, late, timeout)

    def is_on_another_host(self, rank: int) -> bool:
        return self.node.members.get(rank, self.node.member).machine != self.node.member.machine

    def _gpus_holding_up(self, late: list[int]) -> list[int]:
        """Find the GPUs that those ranks' own wait for, since a rank that reads a result waits too."""
        if self.on_gpu is None or self.size == 1:
            return []
        answers = self._survey(on_gpu=True) | {self.rank: self.on_gpu}
        return sorted({rank for waiter in late for rank in stall_diagnosis.culprits(answers, waiter)})

    def is_overdue(self, since: float, own: float = 0) -> bool:
        """Tell whether a wait that has stood still since then is over its `own` timeout, or the usual one.

        Ranks take turns, and hold back for one that is asking already, so a large world asks once.
        """
        if not (timeout := own or self.timeout):
            return False
        now = time.monotonic()
        return now - since > timeout + min(self.rank, 50) * 0.005 and now - self._asked_at > 3

    def _time_out(self, call: str, awaited: str, late: Sequence[int], own: float = 0) -> errors.RankError:
        self.liveness.lost.update(late)
        return self._fail(
            errors.CollectiveTimeoutError, f"{call} waited {own or self.timeout:g} s for {awaited}", late
        )

    def time_out_on_gpu(self, doing: Activity, has_begun: bool) -> None:
        """Fail for work that this rank's GPU has not finished, and name the ranks whose GPUs hold it up."""
        if self.liveness.failure:
            return
        answers = self._survey(on_gpu=True) | {self.rank: doing} if self.size > 1 else {}
        late = sorted([*stall_diagnosis.culprits(answers, self.rank), *[self.rank] * (not has_begun)])
        nobody = "work that every rank's GPU has begun; NCCL_DEBUG=INFO shows the links between them"
        self._time_out(where(doing, ","), f"the GPU of {self.names(late)}" if late else nobody, late)

    def time_out_for_own_gpu(self) -> errors.RankError:
        return self._time_out(
            "a copy by way of the host", f"the GPU of {self.names([self.rank])}", [self.rank]
        )

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Abort the communicator if an exception leaves this wait, since the rank is then out of step."""
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self.end_wait()

    def give_up(self, error: BaseException) -> None:
        self.abort(reason_for(error))

    def wait(self, future: Future[T], call: str, suspects: Callable[[], list[int]] = list) -> T:
        since = time.monotonic()
        with self.waiting():
            while True:
                if self._failed.done():
                    concurrent.futures.wait([future], self.status.tick.value / SECOND)
                else:
                    _await_either(future, self._failed, _LONG_TICK)
                if future.done():
                    break
                self.stalled(Activity(self.status.entered, call), since, suspects)
        return future.result()

    def _may_have_lost_a_host(self) -> bool:
        """Tell whether a rank of another host is silent.

        Until its connections break, a silent host looks just like a stopped process.
        """
        remote = list(filter(self.is_on_another_host, list(self.node.members)))
        answers = self._survey() if remote and not self._trouble.done() else {}
        return any(rank in answers and answers[rank] is None for rank in remote)

    def await_survivors(self, member: Member, joiners: Sequence[Member] | None = None) -> Decision:
        """Agree on who is left, and on any `joiners`. `member` is this rank's address in the next world."""
        if joiners is None:  # the first cause stands; without one, this gets the others here
            self.abort("it called shrink()")
        # From now on, since a rank that times out calls it again.
        self._agreeing = Activity(self.status.entered, call := _SHRINK if joiners is None else _GROW)
        self._trouble = Future()
        agreeing = self.node.post(self.agreement.agree(member, joiners))
        try:
            waited, least = self.timeout, self.node.server.settings.silence + _LOST_HOST_SECONDS
            _await_either(agreeing, self._trouble, waited)
            if not agreeing.done() and waited and waited < least and self._may_have_lost_a_host():
                _await_either(agreeing, self._trouble, least - waited)
                waited = least
            if agreeing.done():
                return agreeing.result()
            if self._trouble.done():
                self._agreeing = None
                raise self.own_failure(reason_for(self._trouble.result())).error()
            answers = self._survey()
            late = sorted(r for r, doing in answers.items() if doing is None or doing.call not in _AGREEING)
            text = f"{call} waited {waited:g} s for {self.names(late)}"
            raise errors.CollectiveTimeoutError(text, late)
        finally:
            agreeing.cancel()

    def close(self) -> None:
        self._is_closing = True
        self.before_goodbye.close()
        if not self.is_replaced:
            self.node.server.finish(self.liveness.leave(self.status.entered))
        self.node.stop(self.status.entered)
        try:
            self.after_goodbye.close()
        finally:
            self.node.close(None if self.is_replaced else self.liveness.lost)
