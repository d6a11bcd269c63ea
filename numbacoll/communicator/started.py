"""The started form of each collective."""

from collections.abc import Sequence
from typing import Any, overload

from ..calls.background import Handle
from ..calls.operations import (
    ALLGATHER,
    ALLGATHERV,
    ALLREDUCE,
    ALLREDUCE_SCALED_ADD,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    BROADCAST,
    COMPRESSED_ALLREDUCE,
    COMPRESSED_SCALED_ADD,
    GATHER,
    GATHERV,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
    SCATTERV,
)
from ..calls.quantizer import Quantizer
from ..numerics.ops import Op
from .base import Base, Out, Rank, T


class StartedCollectives(Base):
    """Each takes the arguments of the collective without the `i`, and raises at once for bad ones.

    Started calls run one at a time in the background, in the order of their starting, and a blocking
    collective waits for them. Leave their arrays alone until the handle's `wait` has returned.
    """

    def ibarrier(self) -> Handle[None]:
        """Start `barrier`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(BARRIER)

    @overload
    def iallreduce(
        self, x: T, op: Op = ..., *, out: None = None, compress: Quantizer | None = None
    ) -> Handle[T]: ...
    @overload
    def iallreduce(
        self, x: Any, op: Op = ..., *, out: Out, compress: Quantizer | None = None
    ) -> Handle[Out]: ...
    def iallreduce(
        self, x: Any, op: Op = "sum", *, out: Any = None, compress: Quantizer | None = None
    ) -> Handle[Any]:
        """Start `allreduce`. The handle's `wait` gives its result, or raises its error."""
        if compress is None:
            return self._dispatcher.start(ALLREDUCE, x, op, out)
        return self._dispatcher.start(COMPRESSED_ALLREDUCE, x, op, out, compress)

    @overload
    def ireduce(self, x: T, op: Op = ..., *, root: Rank = ..., out: None = None) -> Handle[T | None]: ...
    @overload
    def ireduce(self, x: Any, op: Op = ..., *, root: Rank = ..., out: Out) -> Handle[Out | None]: ...
    def ireduce(self, x: Any, op: Op = "sum", *, root: Rank = 0, out: Any = None) -> Handle[Any]:
        """Start `reduce`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(REDUCE, x, op, root, out)

    @overload
    def iscan(self, x: T, op: Op = ..., *, exclusive: bool = ..., out: None = None) -> Handle[T]: ...
    @overload
    def iscan(self, x: Any, op: Op = ..., *, exclusive: bool = ..., out: Out) -> Handle[Out]: ...
    def iscan(self, x: Any, op: Op = "sum", *, exclusive: bool = False, out: Any = None) -> Handle[Any]:
        """Start `scan`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(SCAN, x, op, exclusive, out)

    @overload
    def ireduce_scatter(self, x: T, op: Op = ..., *, out: None = None) -> Handle[T]: ...
    @overload
    def ireduce_scatter(self, x: Any, op: Op = ..., *, out: Out) -> Handle[Out]: ...
    def ireduce_scatter(self, x: Any, op: Op = "sum", *, out: Any = None) -> Handle[Any]:
        """Start `reduce_scatter`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(REDUCE_SCATTER, x, op, out)

    def iallreduce_scaled_add(
        self, x: T, y: Any, *, a: Any = 1, b: Any = 1, op: Op = "sum", compress: Quantizer | None = None
    ) -> Handle[T]:
        """Start `allreduce_scaled_add`. The handle's `wait` gives its result, or raises its error."""
        if compress is None:
            return self._dispatcher.start(ALLREDUCE_SCALED_ADD, x, y, a, b, op)
        return self._dispatcher.start(COMPRESSED_SCALED_ADD, x, y, a, b, op, compress)

    def ibroadcast(self, x: T, *, root: Rank = 0) -> Handle[T]:
        """Start `broadcast`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(BROADCAST, x, root)

    def iallgather(self, x: Any, *, out: Any = None) -> Handle[Any]:
        """Start `allgather`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(ALLGATHER, x, out)

    def igather(self, x: Any, *, root: Rank = 0, out: Any = None) -> Handle[Any]:
        """Start `gather`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(GATHER, x, root, out)

    def iscatter(self, x: Any, *, root: Rank = 0) -> Handle[Any]:
        """Start `scatter`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(SCATTER, x, root)

    @overload
    def ialltoall(self, x: T, *, out: None = None) -> Handle[T]: ...
    @overload
    def ialltoall(self, x: Any, *, out: Out) -> Handle[Out]: ...
    def ialltoall(self, x: Any, *, out: Any = None) -> Handle[Any]:
        """Start `alltoall`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(ALLTOALL, x, out)

    def iallgatherv(self, x: T) -> Handle[list[T]]:
        """Start `allgatherv`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(ALLGATHERV, x)

    def igatherv(self, x: T, *, root: Rank = 0) -> Handle[list[T] | None]:
        """Start `gatherv`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(GATHERV, x, root)

    def iscatterv(self, parts: Sequence[Any] | None, *, root: Rank = 0) -> Handle[Any]:
        """Start `scatterv`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(SCATTERV, parts, root)

    def ialltoallv(self, parts: Sequence[T]) -> Handle[list[T]]:
        """Start `alltoallv`. The handle's `wait` gives its result, or raises its error."""
        return self._dispatcher.start(ALLTOALLV, parts)
