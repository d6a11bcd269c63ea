"""The grids and graphs that a communicator's ranks may form."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from .constants import CART, DIST_GRAPH, ERR_ARG, ERR_DIMS, ERR_RANK, GRAPH, PROC_NULL
from .datatypes import integers
from .exceptions import MPIError

T = TypeVar("T")


class Neighborhood:
    """A rank's neighbors. As it is, it is a distributed graph."""

    kind = DIST_GRAPH

    def __init__(self, sources: list[int], destinations: list[int], weights: Any = None) -> None:
        self.sources, self.destinations, self.weights = sources, destinations, weights

    def in_order_of_sending(self, by_source: list[T]) -> list[T]:
        """Order one item for each source so that those of a repeated one are as it sends them."""
        return by_source


class WholeGraph(Neighborhood):
    kind = GRAPH

    def __init__(self, index: list[int], edges: list[int], rank: int) -> None:
        self.index, self.edges = index, edges
        super().__init__(self.neighbors_of(rank), self.neighbors_of(rank))

    def neighbors_of(self, rank: int) -> list[int]:
        if not 0 <= rank < len(self.index):
            raise MPIError(ERR_RANK, f"a graph of {len(self.index)} has no rank {rank}")
        return self.edges[[0, *self.index][rank] : self.index[rank]]


class Grid(Neighborhood):
    kind = CART

    def __init__(self, dims: list[int], periods: list[int], rank: int) -> None:
        self.dims, self.periods = dims, periods
        self.coords = self.coords_of(rank)
        neighbors = [self.shifted(axis, step) for axis in range(len(dims)) for step in (-1, 1)]
        super().__init__(neighbors, neighbors)

    def in_order_of_sending(self, by_source: list[T]) -> list[T]:
        """A neighbor sends downwards first, and that arrives from above."""
        return [by_source[i ^ 1] for i in range(len(by_source))]

    def coords_of(self, rank: int) -> list[int]:
        if not 0 <= rank < math.prod(self.dims):
            raise MPIError(ERR_RANK, f"a grid of {self.dims} has no rank {rank}")
        return [rank // math.prod(self.dims[axis + 1 :]) % length for axis, length in enumerate(self.dims)]

    def rank_at(self, coords: Sequence[int]) -> int:
        """Give the rank there, or PROC_NULL beyond an edge that does not wrap."""
        rank = 0
        for at, length, wraps in zip(integers(coords, len(self.dims)), self.dims, self.periods):
            if not wraps and not 0 <= at < length:
                return PROC_NULL
            rank = rank * length + at % length
        return rank

    def shifted(self, axis: int, step: int) -> int:
        if not 0 <= axis < len(self.dims):
            raise MPIError(ERR_DIMS, f"a grid of {self.dims} has no axis {axis}")
        return self.rank_at([at + step * (own == axis) for own, at in enumerate(self.coords)])


def _factorings(number: int, count: int, most: int) -> Iterator[list[int]]:
    """List the ways to write a number as that many factors that never grow, the most even first."""
    if count == 0 and number == 1:
        yield []
    for first in range(1, min(number, most) + 1) if count else ():
        if number % first == 0 and first**count >= number:
            yield from ([first, *rest] for rest in _factorings(number // first, count - 1, first))


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill in the zeros of `dims` with factors that are as close as can be. An integer is that many zeros."""
    given = (
        integers(dims)
        if isinstance(dims, Sequence) or hasattr(dims, "__len__")
        else [0] * operator.index(dims)
    )
    fixed = math.prod(filter(None, given))
    if nnodes < 1 or min(given, default=0) < 0:
        raise MPIError(ERR_ARG, f"there is no grid of {given} for {nnodes} ranks")
    found = None if nnodes % fixed else next(_factorings(nnodes // fixed, given.count(0), nnodes), None)
    if found is None:
        raise MPIError(ERR_DIMS, f"{nnodes} ranks cannot form a grid of {given}")
    return [length or found.pop(0) for length in given]
