"""Several tasks under one check, with the small ones packed to travel together."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.intake import Array
from ..numerics import dtypes, formulas
from ..transport.schedule import Builder, Span
from . import moves, opening
from .reductions import Reduction, Sink
from .tasks import Copy, Move, Reduce, Task

_SMALL = 16 << 10  # bytes; up to here, two more copies cost less than a call of its own
_PACK = 256 << 10


def _pack_key(task: Task) -> tuple[Any, int] | None:
    """What tasks must share to be packed, and this one's bytes. The same on every rank."""
    if isinstance(task, Move) and task.kind == "broadcast" and task.sizes[task.root] <= _SMALL:
        return task.root, task.sizes[task.root]
    if isinstance(task, Reduce) and not (task.parts or task.scales) and task.source.nbytes <= _SMALL:
        return (task.root, task.op, task.source.dtype), task.source.nbytes
    return None


def _packs(tasks: Sequence[Task]) -> list[list[Task]]:
    packs: list[list[Task]] = []
    filling: dict[Any, tuple[list[Task], int]] = {}
    for task in tasks:
        key, size = _pack_key(task) or (None, _PACK + 1)
        pack, used = filling.get(key, ([], _PACK + 1))
        if used + size > _PACK:
            pack, used = [], 0
            packs.append(pack)
        pack.append(task)
        filling[key] = pack, used + size
    return packs


def lay_out(b: Builder, stages: Sequence[Sequence[Task]], span: Callable[[Array], Span]) -> None:
    """Stages run in order. The tasks of one stage do not depend on each other."""
    for stage in stages:
        for pack in _packs(stage):
            with b.scope():
                if len(pack) > 1:
                    _packed(b, pack, span)
                elif isinstance(pack[0], Copy):
                    b.copy_all(span(pack[0].target), span(pack[0].source), pack[0].source.nbytes)
                elif isinstance(pack[0], Move):
                    moves.move(b, pack[0], span)
                else:
                    _reduce(b, pack[0], span)
    opening.check(b)


def _reduce(b: Builder, task: Reduce, span: Callable[[Array], Span]) -> None:
    dtype = task.source.dtype
    reduction = Reduction(b, span(task.source), dtype, task.op)
    if task.target is None:
        sink = Sink(None, dtype)
    elif task.parts:
        return reduction.scatter(task.parts, span(task.target))
    elif task.scales:
        wide, x, (first, second) = dtypes.widened(dtype), task.target.dtype, task.scales
        formula = formulas.scaled("scaled_add", x, wide, first.dtype, second.dtype, x)
        sink = Sink(span(task.target), wide, (formula, span(first), span(second)))
    else:
        sink = Sink(span(task.target), dtype)
    reduction.to(task.root, task.source.size, sink)


def _packed(b: Builder, pack: Sequence[Task], span: Callable[[Array], Span]) -> None:
    sizes = [(task.reads or task.writes)[0].nbytes for task in pack]
    *starts, total = itertools.accumulate(sizes, initial=0)
    packed = b.scratch(total)
    for task, start in zip(pack, starts):
        for array in task.reads:
            b.copy(packed.plus(start), span(array), array.nbytes)
    first = pack[0]
    assert not isinstance(first, Copy)
    if isinstance(first, Reduce):
        dtype = first.source.dtype
        sink = Sink(packed if first.writes else None, dtype)
        Reduction(b, packed, dtype, first.op).to(first.root, total // dtype.itemsize, sink, shareable=False)
    elif opening.rides(b.topology, offered := [total * (r == first.root) for r in range(b.topology.size)]):
        packed = opening.publish(b, [(packed, offered[b.topology.rank])], offered)[first.root]
    else:
        moves.broadcast(b, packed, total, first.root)
    for task, start in zip(pack, starts):
        for array in task.writes:
            b.copy(span(array), packed.plus(start), array.nbytes)
