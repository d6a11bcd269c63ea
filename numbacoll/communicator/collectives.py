"""The collectives that wait for all ranks."""

from collections.abc import Sequence
from typing import Any, overload

from numpy.typing import NDArray

from ..calls.operations import (
    ALLGATHER,
    ALLGATHER_OBJECT,
    ALLGATHERV,
    ALLREDUCE,
    ALLREDUCE_SCALED_ADD,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    BROADCAST,
    BROADCAST_OBJECT,
    COMPRESSED_ALLREDUCE,
    COMPRESSED_SCALED_ADD,
    GATHER,
    GATHER_OBJECT,
    GATHERV,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
    SCATTER_OBJECT,
    SCATTERV,
)
from ..calls.quantizer import Quantizer
from ..numerics.ops import Op
from .base import Base, Out, Rank, ScalarT, T


class Collectives(Base):
    # Reductions

    @overload
    def allreduce(self, x: T, op: Op = ..., *, out: None = None, compress: Quantizer | None = None) -> T: ...
    @overload
    def allreduce(self, x: Any, op: Op = ..., *, out: Out, compress: Quantizer | None = None) -> Out: ...
    def allreduce(self, x: Any, op: Op = "sum", *, out: Any = None, compress: Quantizer | None = None) -> Any:
        """Combine `x` over all ranks, and give every rank the same bits.

        Args:
            x: An array, a number, or dicts, lists and tuples of them.
            op: A name such as "sum", "max" or "avg", or a function decorated with `nc.reducer`.
            out: Where the result goes, so that `x` is left alone.
            compress: An `nc.Quantizer`, to send a sum or an average of floats between hosts in fewer bits.

        Returns:
            `x`, which then holds the result, or `out`. For a number or an immutable array, a new one.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            comm.allreduce(gradient, "avg")
        """
        if compress is None:
            return self._call(ALLREDUCE, x, op, out)
        return self._call(COMPRESSED_ALLREDUCE, x, op, out, compress)

    @overload
    def reduce(self, x: T, op: Op = ..., *, root: Rank = ..., out: None = None) -> T | None: ...
    @overload
    def reduce(self, x: Any, op: Op = ..., *, root: Rank = ..., out: Out) -> Out | None: ...
    def reduce(self, x: Any, op: Op = "sum", *, root: Rank = 0, out: Any = None) -> Any:
        """Combine `x` over all ranks, for one of them.

        Args:
            x: An array, a number, or dicts, lists and tuples of them.
            op: A name such as "sum", "max" or "avg", or a function decorated with `nc.reducer`.
            root: The rank that gets the result.
            out: Where the result goes, so that `x` is left alone.

        Returns:
            What `allreduce` would on `root`. Elsewhere it is None, and nothing is written.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            total = comm.reduce(count)
        """
        return self._call(REDUCE, x, op, root, out)

    @overload
    def scan(self, x: T, op: Op = ..., *, exclusive: bool = ..., out: None = None) -> T: ...
    @overload
    def scan(self, x: Any, op: Op = ..., *, exclusive: bool = ..., out: Out) -> Out: ...
    def scan(self, x: Any, op: Op = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """Combine `x` over the ranks up to this one.

        Args:
            x: An array, a number, or dicts, lists and tuples of them.
            op: A name such as "sum", "max" or "avg", or a function decorated with `nc.reducer`.
            exclusive: Whether to leave this rank out, so that rank 0 gets the op's identity.
            out: Where the result goes, so that `x` is left alone.

        Returns:
            What `allreduce` would in a world of those ranks.

        Raises:
            TypeError: If the scan is exclusive, and the op has no identity.
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            first_row = comm.scan(len(rows), exclusive=True)
        """
        return self._call(SCAN, x, op, exclusive, out)

    @overload
    def reduce_scatter(self, x: T, op: Op = ..., *, out: None = None) -> T: ...
    @overload
    def reduce_scatter(self, x: Any, op: Op = ..., *, out: Out) -> Out: ...
    def reduce_scatter(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """Combine `x` over all ranks, and give each a part of the first axis.

        Args:
            x: An array with at least one axis.
            op: A name such as "sum", "max" or "avg", or a function decorated with `nc.reducer`.
            out: Where the result goes. By default it is a new array.

        Returns:
            This rank's part, as `np.array_split` cuts them.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            shard = comm.reduce_scatter(gradient)
        """
        return self._call(REDUCE_SCATTER, x, op, out)

    def allreduce_scaled_add(
        self, x: T, y: Any, *, a: Any = 1, b: Any = 1, op: Op = "sum", compress: Quantizer | None = None
    ) -> T:
        """Set `x` to `a*x + b*allreduce(y)` in one pass, with one rounding.

        Args:
            x: The array to update. It may differ by rank, and so may its dtype and the scales.
            y: An array of the same shape, which is left unchanged.
            a: A number, or an array of one element.
            b: Likewise.
            op: A name such as "sum", "max" or "avg", or a function decorated with `nc.reducer`.
            compress: An `nc.Quantizer` for `y`, as in `allreduce`.

        Returns:
            `x`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            comm.allreduce_scaled_add(weights, gradient, b=-rate, op="avg")
        """
        if compress is None:
            return self._call(ALLREDUCE_SCALED_ADD, x, y, a, b, op)
        return self._call(COMPRESSED_SCALED_ADD, x, y, a, b, op, compress)

    # Moving arrays

    def barrier(self) -> None:
        """Wait until every rank has called this.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.
        """
        self._call(BARRIER)

    def broadcast(self, x: T, *, root: Rank = 0) -> T:
        """Overwrite `x` with one rank's.

        Args:
            x: An array, a number, or dicts, lists and tuples of them.
            root: The rank that sends.

        Returns:
            `x`. For a number or an immutable array, a new one.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            comm.broadcast(weights)
        """
        return self._call(BROADCAST, x, root)

    @overload
    def allgather(self, x: NDArray[ScalarT] | ScalarT, *, out: None = None) -> NDArray[ScalarT]: ...
    @overload
    def allgather(self, x: complex, *, out: None = None) -> NDArray[Any]: ...  # type: ignore[overload-overlap]
    @overload
    def allgather(self, x: T, *, out: None = None) -> T: ...
    @overload
    def allgather(self, x: Any, *, out: Out) -> Out: ...
    def allgather(self, x: Any, *, out: Any = None) -> Any:
        """Stack every rank's `x` along a new first axis.

        Args:
            x: An array or a number.
            out: Where the result goes. By default it is a new array.

        Returns:
            An array of shape `(world_size, *x.shape)`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            losses = comm.allgather(loss)
        """
        return self._call(ALLGATHER, x, out)

    @overload
    def gather(
        self, x: NDArray[ScalarT] | ScalarT, *, root: Rank = ..., out: None = None
    ) -> NDArray[ScalarT] | None: ...
    @overload
    def gather(self, x: complex, *, root: Rank = ..., out: None = None) -> NDArray[Any] | None: ...  # type: ignore[overload-overlap]
    @overload
    def gather(self, x: T, *, root: Rank = ..., out: None = None) -> T | None: ...
    @overload
    def gather(self, x: Any, *, root: Rank = ..., out: Out) -> Out | None: ...
    def gather(self, x: Any, *, root: Rank = 0, out: Any = None) -> Any:
        """Stack every rank's `x` along a new first axis, on one rank.

        Args:
            x: An array or a number.
            root: The rank that gets the result.
            out: Where the result goes. By default it is a new array.

        Returns:
            What `allgather` would on `root`. Elsewhere it is None, and nothing is written.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            losses = comm.gather(loss)
        """
        return self._call(GATHER, x, root, out)

    def scatter(self, x: Any, *, root: Rank = 0) -> Any:
        """Give each rank its entry of one rank's array.

        Args:
            x: On `root`, an array with an entry for each rank. The others pass None.
            root: The rank that sends.

        Returns:
            The root's `x[rank]`, which like any index may give a scalar.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            mine = comm.scatter(table if comm.rank == 0 else None)
        """
        return self._call(SCATTER, x, root)

    @overload
    def alltoall(self, x: T, *, out: None = None) -> T: ...
    @overload
    def alltoall(self, x: Any, *, out: Out) -> Out: ...
    def alltoall(self, x: Any, *, out: Any = None) -> Any:
        """Send each rank its entry of `x`.

        Args:
            x: An array with an entry for each rank.
            out: Where the result goes. By default it is a new array.

        Returns:
            An array whose entry `r` is rank `r`'s `x[rank]`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            incoming = comm.alltoall(outgoing)
        """
        return self._call(ALLTOALL, x, out)

    def allgatherv(self, x: T) -> list[T]:
        """Collect every rank's `x`, whose lengths are discovered.

        Args:
            x: An array whose first axis may differ by rank.

        Returns:
            A list by rank, of views of one new array.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            rows = np.concatenate(comm.allgatherv(my_rows))
        """
        return self._call(ALLGATHERV, x)

    def gatherv(self, x: T, *, root: Rank = 0) -> list[T] | None:
        """Collect every rank's `x` on one rank. Their lengths are discovered.

        Args:
            x: An array whose first axis may differ by rank.
            root: The rank that gets the result.

        Returns:
            What `allgatherv` would on `root`, and None elsewhere.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            parts = comm.gatherv(my_rows)
        """
        return self._call(GATHERV, x, root)

    @overload
    def scatterv(self, parts: None, *, root: Rank = ...) -> Any: ...
    @overload
    def scatterv(self, parts: Sequence[T] | None, *, root: Rank = ...) -> T: ...
    def scatterv(self, parts: Any, *, root: Rank = 0) -> Any:
        """Give each rank its part of one rank's list.

        Args:
            parts: On `root`, an array for each rank, whose first axes may differ. The others pass None.
            root: The rank that sends.

        Returns:
            A copy of the root's `parts[rank]`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            mine = comm.scatterv(np.array_split(rows, comm.world_size) if comm.rank == 0 else None)
        """
        return self._call(SCATTERV, parts, root)

    def alltoallv(self, parts: Sequence[T]) -> list[T]:
        """Send each rank its part, whose length is discovered.

        Args:
            parts: An array for each rank, whose first axes may differ.

        Returns:
            A list whose entry `r` is rank `r`'s `parts[rank]`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            arrivals = comm.alltoallv([rows[owner == r] for r in range(comm.world_size)])
        """
        return self._call(ALLTOALLV, parts)

    # Moving objects

    def broadcast_object(self, obj: Any, *, root: Rank = 0, pickle: bool = False) -> Any:
        """Give every rank a copy of one rank's object.

        Args:
            obj: On `root`, plain data: None, numbers, text, bytes, arrays, dtypes, and containers of them.
            root: The rank that sends.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            The copy, on `root` too.

        Raises:
            TypeError: If it is not plain data.
            ValueError: If it is past 1 GiB, or 64 levels.
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            config = comm.broadcast_object(config)
        """
        return self._call(BROADCAST_OBJECT, obj, root, pickle)

    def allgather_object(self, obj: T, *, pickle: bool = False) -> list[T]:
        """Collect a copy of every rank's object.

        Args:
            obj: See `broadcast_object`.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A list by rank.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            hosts = comm.allgather_object(socket.gethostname())
        """
        return self._call(ALLGATHER_OBJECT, obj, pickle)

    def gather_object(self, obj: T, *, root: Rank = 0, pickle: bool = False) -> list[T] | None:
        """Collect a copy of every rank's object on one rank.

        Args:
            obj: See `broadcast_object`.
            root: The rank that gets the result.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A list by rank on `root`, and None elsewhere.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            reports = comm.gather_object({"loss": loss})
        """
        return self._call(GATHER_OBJECT, obj, root, pickle)

    def scatter_object(self, objs: Sequence[Any] | None, *, root: Rank = 0, pickle: bool = False) -> Any:
        """Give each rank a copy of its item of one rank's list.

        Args:
            objs: On `root`, an object for each rank; see `broadcast_object`. The others pass None.
            root: The rank that sends.
            pickle: Whether any object may go, which all ends must ask for.

        Returns:
            A copy of the root's `objs[rank]`.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            task = comm.scatter_object(tasks if comm.rank == 0 else None)
        """
        return self._call(SCATTER_OBJECT, objs, root, pickle)
