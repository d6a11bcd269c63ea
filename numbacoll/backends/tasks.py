"""Tasks: a call's steps in terms of Python's arrays, for another library to carry out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..algorithms import steps
from ..algorithms.folding import ReduceStep
from ..algorithms.steps import EVERY_RANK, Step
from ..algorithms.uneven import Exchange
from ..arrays import views
from ..arrays.buffers import Buffer
from ..arrays.intake import Array
from ..numerics.ops import Op


class Reduce(NamedTuple):
    source: Array
    target: Array | None  # None on a rank that gets no result
    op: Op
    root: int | None  # None for every rank
    parts: Sequence[int] | None  # for reduce_scatter: each rank's count of elements
    scales: tuple[Array, Array] | None  # a and b, for `target = a*target + b*result`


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


Task = Reduce | Move | Broadcast | Copy


class Translation:
    """For the steps of one call, so that a buffer is the same array in all of them."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._arrays: dict[int, Array] = {}

    def array(self, buffer: Buffer) -> Array:
        if buffer.address not in self._arrays:
            self._arrays[buffer.address] = views.array_of(buffer)
        return self._arrays[buffer.address]

    def tasks(self, step: Step) -> Iterator[Task]:
        if step.kind == steps.COPY:
            yield Copy(self.array(step.source), self.array(step.target))
        elif step.kind in (steps.REDUCE, steps.REDUCE_SCATTER):
            yield from self._reductions(ReduceStep(step.address))
        elif step.kind == steps.BROADCAST:
            for part in views.parts_of(step.source or step.target):
                yield Broadcast(self.array(part), step.root)
        elif step.kind == steps.UNEVEN:
            yield self._uneven(Exchange(step.argument))
        else:
            yield self._gather(step)

    def _ranks(self, which: int) -> Sequence[int]:
        return range(self._size) if which == EVERY_RANK else [which]

    def _reductions(self, step: ReduceStep) -> Iterator[Reduce]:
        op, root = step.reduction.op.given.value, None if step.root == EVERY_RANK else step.root
        scales = (self.array(step.a), self.array(step.b)) if step.update else None
        parts = None
        if step.kind == steps.REDUCE_SCATTER:
            each, extra = divmod(step.rows, self._size)
            parts = [
                (each + (rank < extra)) * (step.count // max(step.rows, 1)) for rank in range(self._size)
            ]
        targets = iter(views.parts_of(step.target))
        for source in views.parts_of(step.source):
            target = self.array(next(targets)) if step.target else None
            yield Reduce(self.array(source), target, op, root, parts, scales)

    def _gather(self, step: Step) -> Move:
        source, length = self.array(step.source), step.source.size
        stride = length // self._size if step.kind == steps.ALLTOALL else 0
        length = stride if step.kind == steps.ALLTOALL else length
        senders = range(self._size if step.target else 0)
        return Move(
            [Run(rank, source, rank * stride, length) for rank in self._ranks(step.root)],
            [Run(rank, self.array(step.target), rank * length, length) for rank in senders],
        )

    def _uneven(self, exchange: Exchange) -> Move:
        sends = [
            (rank, exchange.sends[0 if exchange.same else rank]) for rank in self._ranks(exchange.receiver)
        ]
        receives = [(rank, exchange.receives[rank]) for rank in self._ranks(exchange.sender)]
        return Move(
            *(
                [
                    Run(r, self.array(b.buffer), b.offset, b.rows * exchange.row_bytes)
                    for r, b in blocks
                    if b.buffer
                ]
                for blocks in (sends, receives)
            )
        )
