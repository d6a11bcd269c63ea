"""The order of a program's steps, in which small independent collectives travel together."""

from collections.abc import Hashable, Sequence
from typing import Any

from ..arrays import layout
from ..buffers import views
from ..buffers.buffer import Buffer, Buffers
from ..collectives.tree_reduce import ReduceStep
from ..fused.recording import Recorded
from ..pyobjects.arena import join
from ..pyobjects.work import StepList, add_check, listed, relink
from ..transport import steps
from ..transport.steps import Step
from . import mismatch
from .bind import shared_outputs
from .bind.pytrees import SMALL_BYTES
from .call import COLLECTIVE, MESSAGE, Call


def has_scope(recorded: Recorded, scope: int) -> bool:
    """Tell whether a recorded call is of that scope. An elementwise call has none."""
    return isinstance(recorded.work, Call) and recorded.work.operation.scope == scope


def _dependencies(calls: Sequence[Recorded]) -> list[set[int]]:
    """Give for each call the earlier ones that it must follow. Nothing passes a message or a barrier."""
    uses: dict[Hashable, tuple[Any, list[tuple[int, bool]]]] = {}
    for i, call in enumerate(calls):
        for written, buffers in ((False, call.reads), (True, call.writes)):
            for array in map(views.layout_of, buffers):
                key = array.pointer, array.shape, array.strides, array.itemsize, array.device
                uses.setdefault(key, (array, []))[1].append((i, written))
    arrays, users = [array for array, _ in uses.values()], [calls_of for _, calls_of in uses.values()]
    earlier: list[set[int]] = [set() for _ in calls]
    for a, b in [(k, k) for k in range(len(arrays))] + layout.overlapping_pairs(arrays):
        for i, i_writes in users[a]:
            for j, j_writes in users[b]:
                if i != j and (i_writes or j_writes):
                    earlier[max(i, j)].add(min(i, j))
    fence = None
    for i, call in enumerate(calls):
        if has_scope(call, MESSAGE) or not (call.reads or call.writes):
            earlier[i].update(range(fence or 0, i))
            fence = i
        elif fence is not None:
            earlier[i].add(fence)
    return earlier


def _joining_key(step: Step, op: Hashable) -> Hashable:
    """Give what steps must share to travel together. It is the same on every rank."""
    buffer = step.source or step.target
    if step.kind == steps.BROADCAST and (buffer.part_count or buffer.size <= SMALL_BYTES):
        return step.kind, step.root
    if step.kind == steps.REDUCE and (buffer.part_count or buffer.size <= SMALL_BYTES):
        is_plain = not (ReduceStep(step.address).update or ReduceStep(step.address).wire_format)
        return (step.root, op, buffer.element.index) if is_plain else step.address
    return step.address


def _joined(work: StepList, buffers: list[Buffer]) -> Buffer:
    parts = [part for buffer in buffers for part in views.parts_of(buffer)]
    if not parts:
        return Buffer(0)
    work.arena.held.value.append(array := Buffers.of_length(len(parts)))
    for i, part in enumerate(parts):
        array[i] = part
    return join(work.arena, array, len(parts))


def _as_one(work: StepList, group: list[Step]) -> Step:
    step = group[0]
    if len(group) > 1:
        if step.kind == steps.REDUCE:
            ReduceStep(step.address).count = sum(ReduceStep(other.address).count for other in group)
        step.source, step.target = (
            _joined(work, [other.source for other in group]),
            _joined(work, [other.target for other in group]),
        )
    return step


class Schedule:
    """A level runs its collectives together, and then its other calls in their order."""

    def __init__(self, calls: Sequence[Recorded]) -> None:
        self._calls, self._earlier = calls, _dependencies(calls)
        self._collectives = [i for i, call in enumerate(calls) if has_scope(call, COLLECTIVE)]
        bound = [Call(calls[i].work.address) for i in self._collectives]
        self.texts, self._bound = list(map(mismatch.without_sharing, bound)), bound
        self.sharing = list(map(shared_outputs.pairs_of, bound))
        # Reducers that read alike may differ, so calls travel together only if they share one on every rank.
        numbers: dict[int, int] = {}
        self.groups = [numbers.setdefault(call.op.address, len(numbers)) for call in bound]
        self._place(dict.fromkeys(self._collectives, 0))

    def first_unlike_sharing(self, everyone: Sequence[Sequence[Any]]) -> str | None:
        """Describe the first collective that the ranks' `sharing` makes a mismatch."""
        for i, (call, *pairs) in enumerate(zip(self._bound, *everyone)):
            if any(own != pairs[0] for own in pairs) and not shared_outputs.is_harmless(call, pairs):
                return f"record [{i}] {mismatch.text_of(call)}"
        return None

    def _place(self, floors: dict[int, int]) -> None:
        self._levels: list[int] = []
        for i, before in enumerate(self._earlier):
            lowest = [self._levels[j] + (i in floors) for j in before]
            self._levels.append(max([floors.get(i, 0), *lowest]))
        self.collective_levels = [self._levels[i] for i in self._collectives]

    def agree_on_levels(self, everyone: Sequence[list[int]]) -> bool:
        """Tell whether the ranks' `collective_levels` are the same. If not, raise this rank's levels."""
        floors = [max(column) for column in zip(*everyone)]
        self._place(dict(zip(self._collectives, floors)))
        return all(theirs == floors for theirs in everyone)

    def link(self, work: StepList, groups: Sequence[Hashable]) -> None:
        """Make the calls' steps those of `work`. `groups` has every rank's group of each collective."""
        ops = dict(zip(self._collectives, groups))
        by_level: dict[int, list[int]] = {0: []}
        for i, level in enumerate(self._levels):
            by_level.setdefault(level, []).append(i)
        ordered: list[Step] = []
        for level, members in sorted(by_level.items()):
            together: dict[Hashable, list[Step]] = {}
            for i in filter(ops.__contains__, members):
                for step in listed(self._calls[i].work.first):
                    if step.kind == steps.COPY:
                        ordered.append(step)
                    else:
                        together.setdefault(_joining_key(step, ops[i]), []).append(step)
            ordered += [_as_one(work, group) for group in together.values()]
            if level == 0 and not together:  # nothing may be written before the check
                ordered.append(add_check(work))
            for i in members:
                ordered += [] if i in ops else listed(self._calls[i].work.first)
        relink(work, ordered)
