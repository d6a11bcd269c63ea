"""From the arguments of each collective that moves buffers to one of the engine's calls.

Each planner takes the communicator's context first. Calls of fixed size within one group go to the engine's
algorithms. All others are a **swap**, in which each pair of ranks has a block of its own.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..calls.operations import BARRIER
from ..numerics.ops import signature
from . import bind_collectives as bind
from .constants import ERR_COMM, ERR_ROOT, ERR_TOPOLOGY, PROC_NULL, ROOT
from .contexts import CommContext
from .exceptions import MPIError
from .ops import misfit
from .spans import Span, copy, equal_spans, is_in_place, span_of, typed_spans, vector_spans

Splitter = Callable[[Any, bool, int], list[Span]]
_swap_named = functools.cache(bind.swap_named)


class CollectivePlan(NamedTuple):
    call: tuple[Any, ...]  # an operation, and its arguments
    finish: Callable[[], None] | None = None  # it completes the result, once the call has run


@functools.lru_cache(256)
def note(text: str) -> tuple[str, int]:
    return text, signature(text)


def swap(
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


def takes_in_place(context: CommContext, spec: Any) -> bool:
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


def barrier(context: CommContext) -> CollectivePlan:
    return CollectivePlan((BARRIER,))


def bcast(context: CommContext, buf: Any, root: int = 0) -> CollectivePlan:
    part = Rooted.of(context, root)
    if not context.is_inter:
        return CollectivePlan((bind.BCAST, span_of(buf, not part.is_root), None, None, part.peer, None))
    sends = zip(context.remote, itertools.repeat(span_of(buf, False))) if part.is_root else ()
    return CollectivePlan(
        swap("Bcast", sends, [] if part.peer is None else [(part.peer, span_of(buf, True))])
    )


def _gather(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any, root: int = 0
) -> CollectivePlan:
    part = Rooted.of(context, root)
    blocks = split(recvbuf, True, len(context.remote)) if part.is_root else []
    receives, sends = dict(zip(context.remote, blocks)), []
    if part.is_root and part.peer is not None and takes_in_place(context, sendbuf):
        del receives[part.peer]
    elif part.peer is not None:
        sends = [(part.peer, span_of(sendbuf, False))]
    return CollectivePlan(swap(name, sends, receives.items(), part.root))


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
    if part.is_root and part.peer is not None and takes_in_place(context, recvbuf):
        del sends[part.peer]
    elif part.peer is not None:
        receives = [(part.peer, span_of(recvbuf, True))]
    return CollectivePlan(swap(name, sends.items(), receives, part.root))


def _allgather(
    name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any
) -> CollectivePlan:
    receives = dict(zip(context.remote, split(recvbuf, True, len(context.remote))))
    own = receives.pop(context.rank) if takes_in_place(context, sendbuf) else span_of(sendbuf, False)
    return CollectivePlan(swap(name, [(rank, own) for rank in receives], receives.items()))


def allgather(context: CommContext, sendbuf: Any, recvbuf: Any) -> CollectivePlan:
    if context.is_inter:
        return _allgather("Allgather", equal_spans, context, sendbuf, recvbuf)
    target = span_of(recvbuf, True, len(context.local))
    source = _own_block(context, target) if is_in_place(sendbuf) else span_of(sendbuf, False)
    return _for_the_engine(bind.ALLGATHER, source, target, len(context.local))


def _alltoall(name: str, split: Splitter, context: CommContext, sendbuf: Any, recvbuf: Any) -> CollectivePlan:
    receives = split(recvbuf, True, len(context.remote))
    sends = receives if takes_in_place(context, sendbuf) else split(sendbuf, False, len(context.remote))
    return CollectivePlan(swap(name, zip(context.remote, sends), zip(context.remote, receives)))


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
    return CollectivePlan(swap(f"Neighbor_{name}", sent, received))


neighbor_allgather = functools.partial(_among_neighbors, "allgather", equal_spans)
neighbor_allgatherv = functools.partial(_among_neighbors, "allgatherv", vector_spans)
neighbor_alltoall = functools.partial(_among_neighbors, "alltoall", equal_spans)
neighbor_alltoallv = functools.partial(_among_neighbors, "alltoallv", vector_spans)
neighbor_alltoallw = functools.partial(_among_neighbors, "alltoallw", typed_spans)
