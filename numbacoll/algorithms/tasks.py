"""Tasks: what every collective comes down to, for any back end to carry out."""

from collections.abc import Sequence
from typing import NamedTuple

from ..arrays.intake import Array
from ..numerics.ops import Op


class Reduce(NamedTuple):
    source: Array
    target: Array | None  # None on a rank that gets no result
    op: Op
    root: int | None = None  # None for every rank
    parts: Sequence[int] | None = None  # for reduce_scatter: each rank's count of elements
    scales: tuple[Array, Array] | None = None  # a and b, for `target = a*target + b*result`

    @property
    def reads(self) -> list[Array]:
        return [
            self.source,
            *((self.target, *self.scales) if self.scales and self.target is not None else ()),
        ]

    @property
    def writes(self) -> list[Array]:
        return [] if self.target is None else [self.target]


class Run(NamedTuple):
    """Bytes of one of this rank's arrays, counted in C order, that go to or come from a peer."""

    peer: int
    array: Array
    offset: int
    length: int
    position: int = 0  # for a receive: where they are among all the bytes that the peer offers


class Move(NamedTuple):
    """Each rank offers its `sources`, `sizes[rank]` bytes in all; `sends` and `receives` include itself."""

    kind: str  # the call's name
    sources: Sequence[Array]
    sizes: Sequence[int]
    sends: Sequence[Run]
    receives: Sequence[Run]
    root: int = 0
    fresh: bool = True  # the targets have just been allocated, so their pages arrive in the cache

    @property
    def reads(self) -> list[Array]:
        return list(self.sources)

    @property
    def writes(self) -> list[Array]:
        return list({id(run.array): run.array for run in self.receives}.values())


class Copy(NamedTuple):
    """A private copy of an input that the call would otherwise overwrite before reading it."""

    source: Array
    target: Array

    @property
    def reads(self) -> list[Array]:
        return [self.source]

    @property
    def writes(self) -> list[Array]:
        return [self.target]


Task = Reduce | Move | Copy


def broadcast(rank: int, size: int, array: Array, root: int) -> Move:
    sizes = [array.nbytes * (r == root) for r in range(size)]
    if rank == root:
        return Move(
            "broadcast",
            [array],
            sizes,
            [Run(r, array, 0, array.nbytes) for r in range(size) if r != root],
            [],
            root,
        )
    return Move("broadcast", [], sizes, [], [Run(root, array, 0, array.nbytes)], root, False)


def gather(size: int, source: Array, target: Array | None, root: int | None) -> Move:
    """To every rank if there is no root."""
    length = source.nbytes
    sends = [Run(r, source, 0, length) for r in (range(size) if root is None else [root])]
    receives = [] if target is None else [Run(r, target, r * length, length) for r in range(size)]
    return Move("allgather" if root is None else "gather", [source], [length] * size, sends, receives)
