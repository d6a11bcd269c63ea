"""The built-in back end: plans over shared memory and TCP. Every other back end's calls are checked here."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import errors
from ..algorithms import batches, messages, tasks
from ..algorithms.tasks import Move, Run, Task
from ..arrays import intake
from ..arrays.intake import Array
from ..kernels.cpu import catalogue
from ..transport import fabric
from ..transport.channel import Channel
from ..transport.memory import Words
from ..transport.native import words as w
from ..transport.schedule import Builder

MAX_PLANS = 1024
_ENVELOPE = 240  # bytes of each rank's blob that go with the check


def signature(text: str) -> int:
    """Positive, since 0 stands for disagreement and negative numbers for a refusal."""
    return (
        int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little") >> 1
        | 1
    )


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= MAX_PLANS:
        del cache[next(iter(cache))]
    cache[key] = value


class Plan(NamedTuple):
    schedule: np.ndarray
    text: str
    replies: dict[int, Words] | None  # for a message: the header that each peer sent
    keep: object


def arrays_of(stages: Sequence[Sequence[Task]]) -> list[Array]:
    return list(
        {id(a): a for stage in stages for task in stage for a in (*task.reads, *task.writes)}.values()
    )


class CpuBackend:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.fingerprint = catalogue.fingerprint()
        self.plans: dict[Any, Plan] = {}
        self._envelope = np.zeros(8 + _ENVELOPE, np.uint8)
        self._envelopes = np.zeros((channel.size, 8 + _ENVELOPE), np.uint8)

    def plan(
        self,
        text: str,
        stages: Sequence[Sequence[Task]],
        arrays: Sequence[Any],
        detail: str | None = "",
        counts: bool = True,
    ) -> Plan:
        """Ranks agree if their `text` and `detail` do. With no detail, this rank agrees with none."""
        # The text does not say which array plays which part, or tell two closures of one reducer apart.
        places = {id(array): i for i, array in enumerate(arrays)}
        parts = [
            (getattr(task, "op", None), *(places[id(array)] for array in (*task.reads, *task.writes)))
            for stage in stages
            for task in stage
        ]
        key = (text, detail, counts, self.fingerprint(*arrays), *parts)
        if (plan := self.plans.get(key)) is None:
            plan = self.build(text, stages, arrays, detail, counts)
            remember(self.plans, key, plan)
        return plan

    def build(
        self,
        text: str,
        stages: Sequence[Sequence[Task]],
        arrays: Sequence[Any],
        detail: str | None,
        counts: bool,
    ) -> Plan:
        b = Builder(
            self.channel.fabric, 0 if detail is None else signature(f"{text}\0{detail}"), arrays, counts
        )
        spans = {id(array): span for array, span in zip(arrays, b.spans)}
        batches.lay_out(b, stages, lambda array: spans[id(array)])
        schedule, keep = b.finish()
        return Plan(schedule, text, None, keep)

    def run(self, plan: Plan, arrays: Sequence[Any] = ()) -> bool:
        """False if the ranks disagree; all of them then know it."""
        status = self.channel.run(plan.schedule, *arrays)
        return status == w.DONE or self.attend(plan, arrays, status)

    def attend(self, plan: Plan, arrays: Sequence[Any], status: int) -> bool:
        return self.channel.attend(plan.schedule, arrays, status, plan.text, plan.replies is not None)

    def dissent(self, text: str, counts: bool = True) -> None:
        """Take part in the check, so that no rank is left waiting, and make it fail."""
        self.run(self.plan(text, [], [], None, counts))

    def share(self, text: str, blob: bytes, counts: bool = True) -> list[bytes] | None:
        """Every rank's bytes; None if the ranks disagree on `text`."""
        mine, everyone, size = self._envelope, self._envelopes, self.channel.size
        mine.data[: 8 + min(len(blob), _ENVELOPE)] = len(blob).to_bytes(8, "little") + blob[:_ENVELOPE]
        if (plan := self.plans.get((text, counts))) is None:
            plan = self.build(
                text, [[tasks.gather(size, mine, everyone, None)]], [mine, everyone], "bytes", counts
            )
            remember(self.plans, (text, counts), plan)
        if not self.run(plan, (mine, everyone)):
            return None
        data, starts = everyone.tobytes(), range(8, everyone.size, 8 + _ENVELOPE)
        lengths = [int.from_bytes(data[start - 8 : start], "little") for start in starts]
        if max(lengths) <= _ENVELOPE:
            return [data[start : start + length] for start, length in zip(starts, lengths)]

        source, targets = np.frombuffer(blob, np.uint8), [np.empty(length, np.uint8) for length in lengths]
        holders = [rank for rank, length in enumerate(lengths) if length]
        if len(holders) == 1:
            targets[self.channel.rank] = source
            task = tasks.broadcast(self.channel.rank, size, targets[holders[0]], holders[0])
        else:
            sends = [Run(rank, source, 0, source.size) for rank in range(size)]
            task = Move(
                "gatherv", [source], lengths, sends, [Run(r, t, 0, t.size) for r, t in enumerate(targets)]
            )
        arrays = arrays_of([[task]])
        self.run(self.plan(text, [[task]], arrays, str(lengths), False), arrays)
        return [target.tobytes() for target in targets]

    def empty(self, size: int) -> np.ndarray:
        """Bytes in shared memory. Every rank calls this with the same size."""
        channel = self.channel
        mapping = channel.share(fabric.region_bytes(len(channel.topology.local), size), "empty()")
        if not channel.fabric.regions_made:
            self.plans.clear()  # from now on they look for shared arrays
        return channel.fabric.add_region(mapping, size)

    def message_plan(
        self,
        text: str,
        source: Array | None,
        dst: int | None,
        target: Array | None,
        src: int | None,
        carry: bool,
    ) -> Plan:
        """One round, on the arrays `(source, target)`. Unless it is to `carry` them, it only compares notes.

        A half that has a peer but no array is a refusal.
        """
        arrays = (source, target) if carry else (None, None)
        key = (text, dst, src, carry, self.fingerprint(*arrays))
        if (plan := self.plans.get(key)) is None:
            b = Builder(self.channel.fabric, 1, arrays, counts=False)
            halves = [
                None
                if peer is None
                else messages.Half(peer, messages.REFUSAL, span, 0)
                if array is None
                else messages.Half(peer, signature(intake.describe(array)), span, array.nbytes * carry)
                for peer, array, span in zip((dst, src), (source, target), b.spans)
            ]
            replies = messages.converse(b, text, *halves)
            schedule, keep = b.finish()
            plan = Plan(schedule, f"a call that {text}", replies, keep)
            remember(self.plans, key, plan)
        return plan

    def unmatched(
        self, plan: Plan, source: Array | None, dst: int | None, target: Array | None, src: int | None
    ) -> tuple[list[bool], errors.MismatchError | None]:
        """After a round that failed: which halves did go through, and the error unless the other may yet.

        A peer that sends and then receives meets a `sendrecv` one half at a time.
        """
        assert plan.replies is not None
        halves = [(dst, source, w.WANT), (src, target, w.OFFER)]
        answers = [0 if peer is None else plan.replies[peer][field] for peer, _, field in halves]
        met = [
            array is not None and answer == signature(intake.describe(array))
            for (_, array, _), answer in zip(halves, answers)
        ]
        if dst == src and any(met) and 0 in answers:
            return met, None
        peers = sorted({peer for (peer, *_), done in zip(halves, met) if peer is not None and not done})
        notes = {self.channel.rank: plan.text.removeprefix("a call that ")} | {
            peer: messages.note_of(plan.replies[peer]) for peer in peers
        }
        lines = [f"\n  {self.channel.node.name(rank)}: {note}" for rank, note in sorted(notes.items())]
        return met, errors.MismatchError("the two ends of a message disagree" + "".join(lines), notes)
