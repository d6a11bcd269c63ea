"""From the arguments of each reduction of buffers to the engine's calls.

The engine reduces with its own kernels where it has them. Otherwise it moves the values, and the op folds
them here, in the same fixed tree.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..calls.bind import composite
from . import bind_collectives as bind
from .contexts import CommContext
from .datatypes import integers
from .handles import referent
from .memory import IN_PLACE
from .ops import SUM, Op, described, require_alike
from .plans import CollectivePlan, Rooted, note, require_one_group, swap, takes_in_place
from .spans import Span, copy, is_in_place, span_of

GATHERED_BYTES = 1 << 20  # up to here in all, a rank gets every value of a reduction, in one step


def _has_kernel(context: CommContext, op: Op, span: Span) -> bool:
    """Check an op, and tell whether the engine can reduce that type with it."""
    definition = referent(op, Op)
    definition.check(span.typemap)
    return not context.is_inter and (
        definition.is_logical or op._dtypes >> span.typemap.record.element.index & 1 == 1
    )


def _by_the_engine(
    operation: int, source: Span, target: Span | None, op: Op, root: Any = None, text: str = ""
) -> CollectivePlan:
    """Plan a reduction that has a kernel. A logical op of integers works on bools."""
    dtype, noted = source.typemap.dtype, note(text) if text else None
    if not op._state.is_logical or dtype.kind == "b":
        return CollectivePlan((operation, source, target, op, root, noted))
    results = np.empty(target.size // dtype.itemsize if target else 0, bool)
    truths = span_of(source.packed().owner.view(dtype) != 0, False)
    call = operation, truths, span_of(results, True), op, root, noted
    return CollectivePlan(call, (lambda: target.fill(results.astype(dtype))) if target else None)


def _in_python(
    name: str,
    sends: Iterable[tuple[int, Span]],
    senders: Sequence[int],
    target: Span | None,
    op: Op,
    root: int | None = None,
) -> CollectivePlan:
    """Plan a reduction that has no kernel. Each rank gets the values for its own result, and folds them."""
    definition, rows = op._state, [Span.new(target.items, target.typemap) for _ in senders] if target else []
    call = swap(name, sends, zip(senders, rows), root, described(name, op, root))
    if not (target and target.size and rows):
        return CollectivePlan(call)
    return CollectivePlan(call, lambda: copy(target, definition.reduce(rows)))


def _is_large(context: CommContext, source: Span) -> bool:
    """Tell whether all ranks' values would take more than the two that a rank holds in a tree."""
    size = len(context.local)
    return not context.is_inter and size > 2 and size * source.size > GATHERED_BYTES


def _up_a_tree(
    name: str, context: CommContext, source: Span, target: Span | None, op: Op, root: int | None = None
) -> CollectivePlan:
    """Plan a large reduction that has no kernel. The op always sees whole buffers, and never a part."""
    definition, rank, size = op._state, context.rank, len(context.local)

    def run(dispatcher: Any) -> None:
        copy(value := Span.new(source.items, source.typemap), source)
        spare = Span.new(source.items, source.typemap)
        for distance in (1 << level for level in range((size - 1).bit_length())):
            place = rank % (2 * distance)
            sends = [(rank - distance, value)] if place == distance else []
            receives = [(rank + distance, spare)] if place == 0 and rank + distance < size else []
            dispatcher.inner(*swap(name, sends, receives))
            if receives:
                value, spare = definition.reduce([value, spare]), value
        if root is None:
            dispatcher.inner(bind.BCAST, value, None, None, 0, None)
        elif root:
            sends, receives = [(root, value)] * (rank == 0), [(0, value)] * (rank == root)
            dispatcher.inner(*swap(name, sends, receives))
        if target:
            copy(target, value)

    text = f"{described(name, op, root)} {source.typemap.dtype}[{source.size // source.typemap.basic.size}]"
    return CollectivePlan((composite.PYTHON_COLLECTIVE, *note(text), run))


def _operands(context: CommContext, sendbuf: Any, recvbuf: Any) -> tuple[Span, Span]:
    target = span_of(recvbuf, True)
    source = target if takes_in_place(context, sendbuf) else span_of(sendbuf, False)
    if not context.is_inter:
        require_alike(source, target)
    return source, target


def allreduce(context: CommContext, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> CollectivePlan:
    source, target = _operands(context, sendbuf, recvbuf)
    if _has_kernel(context, op, source):
        return _by_the_engine(bind.ALLREDUCE, source, target, op)
    if _is_large(context, source):
        return _up_a_tree("Allreduce", context, source, target, op)
    return _in_python("Allreduce", [(rank, source) for rank in context.remote], context.remote, target, op)


def reduce(context: CommContext, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> CollectivePlan:
    part, target = Rooted.of(context, root), None
    if part.peer is None:
        source = target = span_of(recvbuf if part.is_root else None, True)
    elif part.is_root:
        source, target = _operands(context, sendbuf, recvbuf)
    else:
        source = span_of(recvbuf if sendbuf is IN_PLACE else sendbuf, False)
    if (part.is_root or part.peer is not None) and _has_kernel(context, op, source):
        return _by_the_engine(bind.REDUCE, source, target, op, part.peer)
    if _is_large(context, source):
        return _up_a_tree("Reduce", context, source, target, op, part.root)
    sends = [] if part.peer is None else [(part.peer, source)]
    return _in_python("Reduce", sends, context.remote, target, op, part.root)


def _scan(
    is_exclusive: bool, context: CommContext, sendbuf: Any, recvbuf: Any, op: Op = SUM
) -> CollectivePlan:
    require_one_group(context, "scans")
    if is_exclusive and context.rank == 0:  # its buffer stays as it is
        source = span_of(recvbuf if is_in_place(sendbuf) else sendbuf, False)
        target = Span.new(source.items, source.typemap)
    else:
        source, target = _operands(context, sendbuf, recvbuf)
    if _has_kernel(context, op, source):
        return _by_the_engine(bind.EXSCAN if is_exclusive else bind.SCAN, source, target, op)
    sends = [(rank, source) for rank in context.local[context.rank + is_exclusive :]]
    name = "Exscan" if is_exclusive else "Scan"
    return _in_python(name, sends, context.local[: context.rank + 1 - is_exclusive], target, op)


scan, exscan = functools.partial(_scan, False), functools.partial(_scan, True)


def _reduce_scatter(
    context: CommContext, source: Span, target: Span, counts: list[int], op: Op
) -> CollectivePlan:
    """`counts` are those of the ranks that get the result."""
    starts = list(itertools.accumulate(counts, initial=0))
    if starts[-1] != source.items:
        raise ValueError(f"the counts add up to {starts[-1]}, but the send buffer has {source.items} items")
    if not _has_kernel(context, op, source):
        sends = zip(context.remote, map(source.part, starts, counts))
        return _in_python("Reduce_scatter", sends, context.remote, target, op)
    require_alike(source.part(0, counts[context.rank]), target)
    if len(set(counts)) == 1:
        return _by_the_engine(bind.REDUCE_SCATTER, source, target, op)
    whole, text = Span.new(source.items, source.typemap), f"Reduce_scatter({op._state.label}, {counts})"
    call, finish_whole = _by_the_engine(
        bind.ALLREDUCE, source, whole, op, text=f"{text} {source.typemap.dtype}"
    )

    def finish() -> None:
        if finish_whole:
            finish_whole()
        copy(target, whole.part(starts[context.rank], target.items))

    return CollectivePlan(call, finish)


def reduce_scatter_block(context: CommContext, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> CollectivePlan:
    size = len(context.local)
    if takes_in_place(context, sendbuf):
        source = span_of(recvbuf, True, size)
        target = source.part(0, source.items // size)
    else:
        source, target = span_of(sendbuf, False, size), span_of(recvbuf, True)
    if context.is_inter:
        return _with_unknown_counts(context, source, target, op)
    return _reduce_scatter(context, source, target, [source.items // size] * size, op)


def reduce_scatter(
    context: CommContext, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> CollectivePlan:
    target = span_of(recvbuf, True)
    source, size = target if takes_in_place(context, sendbuf) else span_of(sendbuf, False), len(context.local)
    if recvcounts is not None and not context.is_inter:
        counts = integers(recvcounts, size)
        if source is target:
            source, target = (
                source.part(0, min(sum(counts), source.items)),
                target.part(0, counts[context.rank]),
            )
        return _reduce_scatter(context, source, target, counts, op)
    if source is target:
        raise ValueError("with IN_PLACE, Reduce_scatter needs its recvcounts")
    return _with_unknown_counts(context, source, target, op)


def _with_unknown_counts(context: CommContext, source: Span, target: Span, op: Op) -> CollectivePlan:
    """Plan a `Reduce_scatter` whose ranks lack the others' counts. They are shared beside the sum."""
    whole, counts = Span.new(source.items, source.typemap), list[int]()
    (operation, *arguments), finish_whole = allreduce(context, source, whole, op)
    require_alike(source.part(0, target.items), target)

    def run(dispatcher: Any) -> None:
        counts.extend(dispatcher.share("counts", target.items)[context.local.start : context.local.stop])
        dispatcher.inner(operation, *arguments)

    def finish() -> None:
        if sum(counts) != source.items:
            raise ValueError(
                f"the receive buffers have {sum(counts)} items, but a send buffer {source.items}"
            )
        if finish_whole:
            finish_whole()
        copy(target, whole.part(sum(counts[: context.rank]), target.items))

    text = f"{described('Reduce_scatter', op)} {source.typemap.dtype}[{source.items}]"
    return CollectivePlan((composite.PYTHON_COLLECTIVE, *note(text), run), finish)
