"""Tasks: a call's steps in terms of Python's arrays, for another library to carry out."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..arrays.intake import Array
from ..buffers import views
from ..buffers.buffer import Buffer
from ..collectives.tree_reduce import ReduceStep
from ..collectives.vector import Blocks, Exchange
from ..numerics.ops import BoundOp
from ..pyobjects.work import listed
from ..transport import steps
from ..transport.steps import EVERY_RANK, Step
from .plans import PointerSlot


class Reduce(NamedTuple):
    source: Array
    target: Array | None  # None on a rank that gets no result
    op: BoundOp
    root: int | None  # None for every rank
    parts: Sequence[int] | None  # for reduce_scatter: each rank's count of elements
    scales: (
        tuple[Array | PointerSlot, Array | PointerSlot] | None
    )  # a and b, for `target = a*target + b*result`
    scanned: int | None  # for scan: how many ranks this one's result is of


class Run(NamedTuple):
    """Bytes of one of this rank's arrays, counted in C order, that go to or come from a peer."""

    peer: int
    array: Array
    offset: int
    length: int


class Move(NamedTuple):
    """`sends` and `receives` include this rank itself."""

    sends: Sequence[Run]
    receives: Sequence[Run]


class Broadcast(NamedTuple):
    array: Array
    root: int


class Copy(NamedTuple):
    """A private copy of an input that the call would otherwise overwrite before reading it."""

    source: Array
    target: Array


class Allgather(NamedTuple):
    source: Array
    target: Array


class Transmission(NamedTuple):
    source: Array | None
    dst: int
    target: Array | None
    src: int


Task = Reduce | Move | Broadcast | Allgather | Copy | Transmission


def array_for(buffer: Buffer) -> Array:
    if not buffer.device:
        return views.numpy_of(buffer)
    array = views.layout_of(buffer)
    array.owner = PointerSlot(buffer.slot - 1, array.pointer)
    return array


def _ranks(which: int, size: int) -> Sequence[int]:
    return range(size) if which == EVERY_RANK else [which]


def _scale(buffer: Buffer, step: Step) -> Array | PointerSlot:
    """Give a scale as a kernel's operand. For a device, a number is only a place in the call's values."""
    return PointerSlot(buffer.slot - 1, 0) if step.source.device and not buffer.device else array_for(buffer)


def _reductions(step: ReduceStep, size: int) -> Iterator[Reduce]:
    op, root = step.reduction.op.given.value, None if step.root == EVERY_RANK else step.root
    scales = (_scale(step.a, step), _scale(step.b, step)) if step.update else None
    parts = None
    if step.kind == steps.REDUCE_SCATTER:
        each, extra = divmod(step.rows, size)
        parts = [(each + (rank < extra)) * (step.count // max(step.rows, 1)) for rank in range(size)]
    for source, target in itertools.zip_longest(views.parts_of(step.source), views.parts_of(step.target)):
        array = array_for(source)
        result = None if target is None else array if target == source else array_for(target)
        yield Reduce(array, result, op, root, parts, scales, step.ranks if step.kind == steps.SCAN else None)


def _gather(step: Step, size: int) -> Move | Allgather:
    source, target = array_for(step.source), array_for(step.target) if step.target else None
    if step.kind == steps.GATHER and step.root == EVERY_RANK and target is not None:
        return Allgather(source, target)
    stride = source.nbytes // size if step.kind == steps.ALLTOALL else 0
    length = stride if step.kind == steps.ALLTOALL else source.nbytes
    return Move(
        [Run(rank, source, rank * stride, length) for rank in _ranks(step.root, size)],
        [] if target is None else [Run(rank, target, rank * length, length) for rank in range(size)],
    )


def _vector_move(exchange: Exchange, size: int) -> Move:
    array_at = functools.cache(lambda address: array_for(Buffer(address)))  # blocks may share one

    def runs(ranks: int, blocks: Blocks, same: bool) -> list[Run]:
        return [
            Run(rank, array_at(block.buffer.address), block.offset, block.rows * exchange.row_bytes)
            for rank in _ranks(ranks, size)
            if (block := blocks[0 if same else rank]).buffer
        ]

    return Move(
        runs(exchange.receiver, exchange.sends, exchange.same),
        runs(exchange.sender, exchange.receives, False),
    )


def tasks_of(first: Step, size: int) -> Iterator[Task]:
    """Yield a task for each of a collective's steps, but for those on Python's own values."""
    for step in listed(first):
        if step.internal:
            continue
        if step.kind == steps.COPY:
            yield Copy(array_for(step.source), array_for(step.target))
        elif step.kind in (steps.REDUCE, steps.REDUCE_SCATTER, steps.SCAN):
            yield from _reductions(ReduceStep(step.address), size)
        elif step.kind == steps.BROADCAST:
            for part in views.parts_of(step.source or step.target):
                yield Broadcast(array_for(part), step.root)
        elif step.kind == steps.VECTOR:
            yield _vector_move(Exchange(step.argument), size)
        else:
            yield _gather(step, size)
