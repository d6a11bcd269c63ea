"""From the arguments of each collective on buffers to one of the engine's calls.

Each planner takes the communicator's context first. Calls of fixed size within one group go to the engine's
algorithms. All others are a **swap**, in which each pair of ranks has a block of its own.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..calls.bind import composite
from ..calls.operations import BARRIER
from ..numerics.ops import signature
from . import bind_collectives as bind
from .constants import ERR_COMM, ERR_ROOT, ERR_TOPOLOGY, PROC_NULL, ROOT
from .contexts import CommContext
from .datatypes import integers
from .exceptions import MPIError
from .handles import referent
from .memory import IN_PLACE
from .ops import SUM, Op, misfit, require_alike
from .spans import Span, copy, equal_spans, is_in_place, span_of, typed_spans, vector_spans

Splitter = Callable[[Any, bool, int], list[Span]]
_swap_named = functools.cache(bind.swap_named)


class CollectivePlan(NamedTuple):
    call: tuple[Any, ...]  # an operation, and its arguments
    finish: Callable[[], None] | None = None  # it completes the result, once the call has run


@functools.lru_cache(256)
def note(text: str) -> tuple[str, int]:
    return text, signature(text)


def _swap(
    name: str,
    sends: Iterable[tuple[int, Span]],
    receives: Iterable[tuple[int, Span]],
    root: int | None = None,
    text: str = "",
) -> tuple[Any, ...]:
    """Make the call that moves spans to and from the engine's ranks. Those of one rank are joined."""
    sent: dict[int, list[Span]] = {}
    received: dict[int, list[Span]] = {}
    written = [(rank, span) for rank, span in receives if span.size]
    for rank, span in written:
        received.setdefault(rank, []).append(span)
    bounds = [bound for _, span in written for bound in span.bounds()]
    low, high, copies = min(bounds, default=0), max(bounds, default=0), dict[int, Span]()
    for rank, span in list(sends):
        if span.size and (own := span.bounds())[0] < high and low < own[1]:
            span = copies.get(id(span)) or copies.setdefault(id(span), span.packed())
        if span.size:
            sent.setdefault(rank, []).append(span)
    return _swap_named(name), sent, received, note(text) if text else None, root


class Rooted(NamedTuple):
    """This rank's part in a call with a root."""

    is_root: bool
    peer: int | None  # the root, as the engine's rank, if this rank has a block for it or from it
    root: int | None  # for the check, if all ranks give the same

    @classmethod
    def of(cls, context: CommContext, root: int) -> "Rooted":
        root = operator.index(root)
        if context.is_inter and root in (ROOT, PROC_NULL):
            return cls(root == ROOT, None, None)
        if not 0 <= root < len(context.remote):
            raise MPIError(
                ERR_ROOT, f"root={root} is out of range; the ranks are 0 to {len(context.remote) - 1}"
            )
        peer = context.remote[root]
        return cls(peer == context.comm.rank, peer, None if context.is_inter else root)


def require_one_group(context: CommContext, what: str) -> None:
    if context.is_inter:
        raise MPIError(ERR_COMM, f"an intercommunicator has no {what}")


def _in_place(context: CommContext, spec: Any) -> bool:
    if spec is not None and is_in_place(spec):
        require_one_group(context, "IN_PLACE")
    return is_in_place(spec) and not context.is_inter


def _fits(source: Span, target: Span, blocks: int) -> bool:
    """Tell whether a target is that many times a source, as the engine's algorithms need."""
    dtypes = source.typemap.dtype, target.typemap.dtype
    is_alike = not source.size or dtypes[0] == dtypes[1] or dtypes[0].itemsize == dtypes[1].itemsize == 1
    return is_alike and target.size == blocks * source.size


def _for_the_engine(
    operation: int, source: Span, target: Span | None, blocks: int, root: Any = None
) -> CollectivePlan:
    """Plan a gather or an alltoall. One buffer may be of bytes, and then counts as the other's type."""
    if target and not _fits(source, target, blocks):
        if target.size != blocks * source.size or 1 not in (
            x.typemap.dtype.itemsize for x in (source, target)
        ):
            raise misfit(source, target)
        whole, basic = target, source.typemap.basic
        target = Span.new(target.size // basic.size, basic)
        return CollectivePlan(
            (operation, source, target, None, root, None), functools.partial(copy, whole, target)
        )
    return CollectivePlan((operation, source, target, None, root, None))


# Moving data


def barrier(context: CommContext) -> CollectivePlan:
    return CollectivePlan((BARRIER,))


def bcast(context: CommContext, buf: Any, root: int = 0) -> CollectivePlan:
    part = Rooted.of(context, root)
    if not context.is_inter:
        return CollectivePlan((bind.BCAST, span_of(buf, not part.is_root), None, None, part.peer, None))
    sends = zip(context.remote, itertools.repeat(span_of(buf, False))) if part.is_root else ()
    return CollectivePlan(
        _swap("Bcast", sends, [] if part.peer is None else [(part.peer, span_of(buf, True))])
    )


def _gather(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any, root: int = 0
) -> CollectivePlan:
    part = Rooted.of(context, root)
    blocks = split(recvbuf, True, len(context.remote)) if part.is_root else []
    receives, sends = dict(zip(context.remote, blocks)), []
    if part.is_root and part.peer is not None and _in_place(context, sendbuf):
        del receives[part.peer]
    elif part.peer is not None:
        sends = [(part.peer, span_of(sendbuf, False))]
    return CollectivePlan(_swap(name, sends, receives.items(), part.root))


def _own_block(context: CommContext, whole: Span) -> Span:
    items = whole.items // len(context.local)
    return whole.part(context.rank * items, items)


def gather(context: CommContext, sendbuf: Any, recvbuf: Any, root: int = 0) -> CollectivePlan:
    if context.is_inter:
        return _gather("Gather", equal_spans, context, sendbuf, recvbuf, root)
    part, size = Rooted.of(context, root), len(context.local)
    target = span_of(recvbuf, True, size) if part.is_root else None
    source = _own_block(context, target) if target and is_in_place(sendbuf) else span_of(sendbuf, False)
    return _for_the_engine(bind.GATHER, source, target, size, part.peer)


def _scatter(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any, root: int = 0
) -> CollectivePlan:
    part = Rooted.of(context, root)
    sends = dict(zip(context.remote, split(sendbuf, False, len(context.remote)) if part.is_root else []))
    receives = []
    if part.is_root and part.peer is not None and _in_place(context, recvbuf):
        del sends[part.peer]
    elif part.peer is not None:
        receives = [(part.peer, span_of(recvbuf, True))]
    return CollectivePlan(_swap(name, sends.items(), receives, part.root))


def _allgather(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any
) -> CollectivePlan:
    receives = dict(zip(context.remote, split(recvbuf, True, len(context.remote))))
    own = receives.pop(context.rank) if _in_place(context, sendbuf) else span_of(sendbuf, False)
    return CollectivePlan(_swap(name, [(rank, own) for rank in receives], receives.items()))


def allgather(context: CommContext, sendbuf: Any, recvbuf: Any) -> CollectivePlan:
    if context.is_inter:
        return _allgather("Allgather", equal_spans, context, sendbuf, recvbuf)
    target = span_of(recvbuf, True, len(context.local))
    source = _own_block(context, target) if is_in_place(sendbuf) else span_of(sendbuf, False)
    return _for_the_engine(bind.ALLGATHER, source, target, len(context.local))


def _alltoall(name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any) -> CollectivePlan:
    receives = split(recvbuf, True, len(context.remote))
    sends = receives if _in_place(context, sendbuf) else split(sendbuf, False, len(context.remote))
    return CollectivePlan(_swap(name, zip(context.remote, sends), zip(context.remote, receives)))


def alltoall(context: CommContext, sendbuf: Any, recvbuf: Any) -> CollectivePlan:
    if context.is_inter:
        return _alltoall("Alltoall", equal_spans, context, sendbuf, recvbuf)
    target = span_of(recvbuf, True, len(context.local))
    source = target if is_in_place(sendbuf) else span_of(sendbuf, False, len(context.local))
    return _for_the_engine(bind.ALLTOALL, source, target, 1)


gatherv = functools.partial(_gather, "Gatherv", vector_spans)
scatter = functools.partial(_scatter, "Scatter", equal_spans)
scatterv = functools.partial(_scatter, "Scatterv", vector_spans)
allgatherv = functools.partial(_allgather, "Allgatherv", vector_spans)
alltoallv = functools.partial(_alltoall, "Alltoallv", vector_spans)
alltoallw = functools.partial(_alltoall, "Alltoallw", typed_spans)


def topology_of(context: CommContext) -> Any:
    if not context.topology:
        raise MPIError(ERR_TOPOLOGY, "the communicator has no topology")
    return context.topology


def _among_neighbors(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any
) -> CollectivePlan:
    topology = topology_of(context)
    sources, targets = topology.sources, topology.destinations
    sends = (
        [span_of(sendbuf, False)] * len(targets) if "gather" in name else split(sendbuf, False, len(targets))
    )
    receives = topology.in_order_of_sending(list(zip(sources, split(recvbuf, True, len(sources)))))
    sent, received = (
        [own for own in side if own[0] != PROC_NULL] for side in (zip(targets, sends), receives)
    )
    return CollectivePlan(_swap(f"Neighbor_{name}", sent, received))


neighbor_allgather = functools.partial(_among_neighbors, "allgather", equal_spans)
neighbor_allgatherv = functools.partial(_among_neighbors, "allgatherv", vector_spans)
neighbor_alltoall = functools.partial(_among_neighbors, "alltoall", equal_spans)
neighbor_alltoallv = functools.partial(_among_neighbors, "alltoallv", vector_spans)
neighbor_alltoallw = functools.partial(_among_neighbors, "alltoallw", typed_spans)


# Reductions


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
    text = f"{name}({definition.label}{'' if root is None else f', root={root}'})"
    call = _swap(name, sends, zip(senders, rows), root, text)
    has_result = target is not None and target.size and rows
    return CollectivePlan(
        call, (lambda: copy(target, definition.reduce(rows))) if target and has_result else None
    )


def _operands(context: CommContext, sendbuf: Any, recvbuf: Any) -> tuple[Span, Span]:
    target = span_of(recvbuf, True)
    source = target if _in_place(context, sendbuf) else span_of(sendbuf, False)
    if not context.is_inter:
        require_alike(source, target)
    return source, target


def allreduce(context: CommContext, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> CollectivePlan:
    source, target = _operands(context, sendbuf, recvbuf)
    if _has_kernel(context, op, source):
        return _by_the_engine(bind.ALLREDUCE, source, target, op)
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
    if _in_place(context, sendbuf):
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
    source, size = target if _in_place(context, sendbuf) else span_of(sendbuf, False), len(context.local)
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

    text = f"Reduce_scatter({op._state.label}) {source.typemap.dtype}[{source.items}]"
    return CollectivePlan((composite.PYTHON_COLLECTIVE, *note(text), run), finish)
