"""`Channel`: one rank's connection to its world. It sees a wait through to a result or a named failure."""

import concurrent.futures
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message

from .. import errors
from ..control import stall_diagnosis
from ..control.agreement import Agreement, Decision
from ..control.liveness import Failure, Liveness
from ..control.node import Node
from ..control.stall_diagnosis import Activity
from ..control.wire import PEER_ERRORS, Wire
from ..kernels.cpu import cores, loader
from . import fabric, topology
from .links import Links
from .memory import Mapping, Words
from .native import words as w

T = TypeVar("T")

TICK = w.PAUSE_NANOSECONDS / 1e9
_SHRINK = "shrink()"
_CAUSE_SECONDS = 0.5  # for the first cause to arrive, once a data connection has broken


def load_engine() -> Callable[..., int]:
    return loader.builtin("transport.native.engine", "run")


class Channel:
    fabric: fabric.Fabric

    def __init__(self, node: Node, timeout: float | None) -> None:
        """`node` has its place. Nothing waits for another rank until `connect`."""
        self.node, self.timeout = node, timeout
        self.rank, self.size = node.rank, node.size
        self.run = load_engine()
        self.context = Words(w.CONTEXT_BYTES)
        self.context[w.ENTERED] = -2  # joining takes two collectives
        self.failure_hooks: list[Callable[[], None]] = []
        self.liveness = Liveness(node, self._on_failure)
        self.links = Links(node)
        self.agreement = Agreement(node, self.liveness)
        self._waiting: tuple[str | None, int | None] = (None, None)
        self._news: tuple[Failure | None, dict[int, int]] = (None, {})
        self._asked_at = -float("inf")
        self._shares = 0
        node.handlers["status"] = self._on_status
        node.open()

    def connect(self, share_memory: bool, complete: bool) -> None:
        """`complete` says that the node knows every member already."""
        self.wait(self.node.post(self.liveness.assemble(complete)), "joining", self.liveness.unlinked)
        machines = [self.node.members[rank].machine for rank in range(self.size)]
        self.machines = topology.Topology(self.rank, machines)
        self.topology = (
            self.machines
            if share_memory and sys.platform == "linux"
            else topology.Topology(self.rank, range(self.size))
        )
        segment = self.share(fabric.segment_bytes(len(self.topology.local)), "joining")
        crowded = len(self.machines.local) > max(
            cores.available(), (os.cpu_count() or 1) * (cores.available() == 1)
        )
        self.fabric = fabric.Fabric(self.topology, self.context, self.links.table, segment, crowded)

    def share(self, size: int, call: str) -> Mapping:
        """The same memory on every rank of this host."""
        local = self.topology.local
        if len(local) == 1:
            return Mapping(size)
        self._shares += 1
        try:
            return self.wait(self.node.post(self.links.share(self._shares, size, local)), call)
        except (*PEER_ERRORS, MemoryError) as error:
            if isinstance(error, ConnectionError):
                raise self.cause(local[0]) from None
            raise self.abort(f"cannot share memory: {error}").error() from error

    # Failures

    def _on_failure(self) -> None:
        self.context[w.FAILED] = 1
        for hook in self.failure_hooks:
            hook()

    def check(self) -> None:
        if self.liveness.failure:
            raise self.liveness.failure.error()

    def _fail(self, kind: type[errors.RankError], text: str, ranks: Sequence[int]) -> errors.RankError:
        return self.liveness.fail(Failure.of(kind, text, ranks)).error()

    def abort(self, reason: str) -> Failure:
        text = f"{self.node.name(self.rank)} aborted: {reason}"
        return self.liveness.fail(Failure.of(errors.AbortedError, text, [self.rank]))

    def names(self, ranks: Sequence[int]) -> str:
        shown = ", ".join(map(self.node.name, ranks[:16]))
        return shown if len(ranks) <= 16 else f"{shown} and {len(ranks) - 16} more"

    def cause(self, suspect: int) -> errors.RankError:
        """Why a peer's connection broke: it may only have given up because of another rank."""
        self.liveness.watch(suspect)
        deadline = time.monotonic() + _CAUSE_SECONDS
        while not self.liveness.failure and time.monotonic() < deadline:
            if suspect in self.liveness.departed:
                return self._left([suspect], "a transfer")
            time.sleep(0.001)
        return self.liveness.lose(suspect).error()

    def blame(self, problem: str) -> errors.RankError:
        """For an error that names no rank: the failure behind it, or else this rank's abort."""
        deadline = time.monotonic() + _CAUSE_SECONDS
        while not self.liveness.failure and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.abort(problem).error()

    def _left(self, ranks: Sequence[int], call: str) -> errors.RankError:
        text = f"{self.names(ranks)} closed the communicator or exited, but {call} needs it"
        return self._fail(errors.RankFailedError, text, ranks)

    # Waiting

    def activity(self) -> Activity:
        failure = self.liveness.failure
        return Activity(self.context[w.ENTERED], *self._waiting, failure.text if failure else None)

    async def _on_status(self, peer: Wire, request: Message) -> None:
        if request.get("timed_out"):
            self._asked_at = time.monotonic()
        await peer.send(self.activity()._asdict())

    def _survey(self) -> dict[int, Activity | None]:
        others = {rank: self.node.address(rank) for rank in list(self.node.members) if rank != self.rank}
        return self.node.post(stall_diagnosis.survey(others, self.node.key, timed_out=True)).result()

    def stalled(
        self, call: str, since: float, peer: int | None, suspects: Callable[[], list[int]] = list
    ) -> None:
        """Raise if a wait that has made no progress `since` then cannot end. A message names its `peer`.

        Only news from before the last look counts: a rank may do its part and leave just after it.
        """
        self._waiting = call, peer
        (failure, departed), self._news = self._news, (self.liveness.failure, dict(self.liveness.departed))
        if failure:
            raise failure.error()
        if departed:
            entered = self.context[w.ENTERED]
            needed = [r for r, done in departed.items() if (done < entered if peer is None else r == peer)]
            if needed:
                raise self._left(sorted(needed), call)
            for rank in suspects():
                self.liveness.watch(rank)
        now = time.monotonic()
        # Ranks take turns, and hold back for one that is asking already, so a large world asks once.
        if (
            self.timeout is not None
            and now - since > self.timeout + min(self.rank, 50) * 0.005
            and now - self._asked_at > 3
        ):
            late = (
                stall_diagnosis.culprits(self._survey() | {self.rank: self.activity()}, self.rank)
                or suspects()
            )
            where = (
                call
                if peer is not None or self.context[w.ENTERED] < 1
                else f"collective #{self.context[w.ENTERED]}, {call},"
            )
            self.liveness.lost.update(late)
            awaited = self.names(late) or "work that every rank has begun"
            text = f"{where} waited {self.timeout:g} s for {awaited}"
            raise self._fail(errors.CollectiveTimeoutError, text, late)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around any wait. A rank that leaves one half done can never be in step again."""
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self._waiting = None, None

    def give_up(self, error: BaseException) -> None:
        self.abort(f"{type(error).__name__} {error}".strip())
        self.context[w.RESUME_AT] = 0
        if hasattr(self, "fabric"):
            self.fabric.abandon()

    def wait(
        self, future: concurrent.futures.Future[T], call: str, suspects: Callable[[], list[int]] = list
    ) -> T:
        since = time.monotonic()
        with self.waiting():
            while not concurrent.futures.wait([future], TICK).done:
                self.stalled(call, since, None, suspects)
        return future.result()

    def attend(
        self, schedule: np.ndarray, arrays: Sequence[Any], status: int, call: str, message: bool
    ) -> bool:
        """See through a schedule that returned `status`. False if the ranks turned out to disagree."""
        context, progress, since = self.context, None, 0.0
        with self.waiting():
            while status not in (w.DONE, w.MISMATCH):
                peer = context[w.AWAITED]
                if status == w.PAUSED_IN_SYNC:
                    peer = self.topology.local[peer]
                if status == w.UNLINKED:
                    self.node.post(
                        self.links.open(fabric.MESSAGES if message else fabric.COLLECTIVES, peer)
                    ).result()
                elif status == w.BROKEN:
                    raise self.cause(peer)
                elif status == w.REFUSED:
                    raise self.blame("another rank of this host gave up")
                elif status > w.REFUSED:
                    raise RuntimeError(f"the reducer of {call} raised an exception")
                elif progress != (
                    progress := [context[f] for f in (w.EPOCH, w.MOVED, w.RESUME_AT, w.ITERATION)]
                ):
                    since = time.monotonic() - TICK
                    self._news = self.liveness.failure, dict(self.liveness.departed)
                else:
                    self.stalled(call, since, peer if message else None, [peer].copy)
                status = self.run(schedule, *arrays)
        return status == w.DONE

    def await_survivors(self, member: Member) -> Decision:
        """Agree on who is left. `member` is this rank's address in the next world."""
        self.abort("it called shrink()")  # the first cause stands; without one, this gets the others here
        self._waiting = _SHRINK, None
        agreeing = self.node.post(self.agreement.agree(member))
        try:
            if concurrent.futures.wait([agreeing], self.timeout).done:
                return agreeing.result()
            answers = self._survey()
            late = sorted(rank for rank, doing in answers.items() if doing is None or doing.call != _SHRINK)
            raise errors.CollectiveTimeoutError(
                f"shrink() waited {self.timeout:g} s for {self.names(late)}", late
            )
        finally:
            agreeing.cancel()

    def close(self) -> None:
        if not self.liveness.failure:
            self.links.drain()
        self.node.post(self.liveness.leave(self.context[w.ENTERED])).result()
        self.node.close()
        self.links.close()
        self.__dict__.pop("fabric", None)
