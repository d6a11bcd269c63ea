"""`Communicator`: the calls that users make."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .arrays.dtype_text import check_movable
from .calls import programs
from .calls.addressing import ANY
from .calls.background import Handle
from .calls.bind.messages import PROBE, RECV, RECV_OBJECT, SEND, SEND_OBJECT, SENDRECV
from .calls.bind.moves import ALLGATHER, ALLTOALL, BARRIER, BROADCAST, BROADCAST_AGAIN, GATHER
from .calls.bind.objects import ALLGATHER_OBJECT, BROADCAST_OBJECT
from .calls.bind.reductions import ALLREDUCE, ALLREDUCE_SCALED_ADD, REDUCE, REDUCE_AGAIN, REDUCE_SCATTER, SCAN
from .calls.bind.shared_outputs import OnlyInputsDiffer
from .calls.bind.vector import ALLGATHERV, ALLTOALLV, GATHERV, SCATTER, SCATTERV
from .calls.dispatcher import Dispatcher, PythonCall
from .calls.lifetime import Lifetime
from .calls.njit.context import ContextOwner
from .calls.posting import IRECV, ISEND
from .numerics import dtypes
from .numerics.ops import Op
from .p2p.diagnostics import Envelope

T = TypeVar("T")
Out = TypeVar("Out")
Rank = SupportsIndex
Tag = SupportsIndex
ScalarT = TypeVar("ScalarT", bound=np.generic)


class _Membership(Protocol):
    """A rank's place in a world, as `world.membership` makes it."""

    dispatcher: Dispatcher
    parent_ranks: list[Any] | None

    def split(self, color: Any, key: Any, wrap: Callable[[Self], T], label: str = ...) -> T | None: ...

    def shrink(self, min_size: int) -> Self: ...

    def grow(self, max_size: Any) -> Self: ...

    def close(self) -> None: ...


class Communicator:
    """One rank's end of a world. `init`, `split`, `shrink` and `grow` make them.

    Every collective waits for all ranks, and returns the array that it wrote.
    """

    __slots__ = ("__dict__", "__weakref__", "_call")  # a method call finds a slot in half the time

    rank: int
    world_size: int
    local_rank: int
    """This rank's index among those of its host."""
    parent_ranks: list[Any] | None
    """After `split`, `shrink` or `grow`: for each rank, the rank that it had before; None for a newcomer."""

    def __init__(self, membership: _Membership) -> None:
        self._membership, self._dispatcher = membership, membership.dispatcher
        self._channel, self._call = self._dispatcher.channel, self._dispatcher.call
        self.rank, self.world_size = self._channel.rank, self._channel.size
        self.local_rank, self.parent_ranks = (
            self._dispatcher.connections.machines.index,
            membership.parent_ranks,
        )
        self._lifetime = Lifetime(self, self._dispatcher, membership.close)

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.world_size}>"

    @property
    def _numba_type_(self) -> object:
        from .calls.njit.numba_types import COMMUNICATOR

        return COMMUNICATOR

    @functools.cached_property
    def _njit_handle(self) -> int:
        self._njit_context = ContextOwner(self, self._dispatcher)
        return self._njit_context.context.address

    # Reductions

    @overload
    def allreduce(self, x: T, op: Op = ..., *, out: None = None) -> T: ...
    @overload
    def allreduce(self, x: Any, op: Op = ..., *, out: Out) -> Out: ...
    def allreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """Reduce `x` over all ranks: in place, or into `out`. It may be a number, or a nest of arrays."""
        return self._call(ALLREDUCE, x, op, out)

    @overload
    def reduce(self, x: T, op: Op = ..., *, root: Rank = ..., out: None = None) -> T | None: ...
    @overload
    def reduce(self, x: Any, op: Op = ..., *, root: Rank = ..., out: Out) -> Out | None: ...
    def reduce(self, x: Any, op: Op = "sum", *, root: Rank = 0, out: Any = None) -> Any:
        """`allreduce` on `root`. Elsewhere it gives None and writes nothing."""
        try:
            return self._call(REDUCE, x, op, root, out)
        except OnlyInputsDiffer:
            return self._call(REDUCE_AGAIN, x, op, root, out)

    @overload
    def scan(self, x: T, op: Op = ..., *, exclusive: bool = ..., out: None = None) -> T: ...
    @overload
    def scan(self, x: Any, op: Op = ..., *, exclusive: bool = ..., out: Out) -> Out: ...
    def scan(self, x: Any, op: Op = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """`allreduce` over the ranks up to this one; if `exclusive`, over those before it."""
        return self._call(SCAN, x, op, out, exclusive)

    @overload
    def reduce_scatter(self, x: T, op: Op = ..., *, out: None = None) -> T: ...
    @overload
    def reduce_scatter(self, x: Any, op: Op = ..., *, out: Out) -> Out: ...
    def reduce_scatter(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """This rank's part of the reduced first axis, split as `np.array_split` does."""
        return self._call(REDUCE_SCATTER, x, op, out)

    def allreduce_scaled_add(self, x: T, y: Any, *, a: Any = 1, b: Any = 1, op: Op = "sum") -> T:
        """`x = a*x + b*allreduce(y)` in one pass. `y` is unchanged, and `x` is rounded once."""
        return self._call(ALLREDUCE_SCALED_ADD, x, y, a, b, op)

    @overload
    def iallreduce(self, x: T, op: Op = ..., *, out: None = None) -> Handle[T]: ...
    @overload
    def iallreduce(self, x: Any, op: Op = ..., *, out: Out) -> Handle[Out]: ...
    def iallreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Handle[Any]:
        """`allreduce` in the background. Leave the arrays alone until the handle's `wait()` returns."""
        return self._dispatcher.start(ALLREDUCE, x, op, out)

    # Moving data

    def barrier(self) -> None:
        self._call(BARRIER)

    def broadcast(self, x: T, *, root: Rank = 0) -> T:
        """Overwrite `x` with `root`'s. It may be a number, or a nest of arrays."""
        try:
            return self._call(BROADCAST, x, root)
        except OnlyInputsDiffer:
            return self._call(BROADCAST_AGAIN, x, root)

    @overload
    def allgather(self, x: NDArray[ScalarT] | ScalarT, *, out: None = None) -> NDArray[ScalarT]: ...
    @overload
    def allgather(self, x: complex, *, out: None = None) -> NDArray[Any]: ...  # type: ignore[overload-overlap]
    @overload
    def allgather(self, x: T, *, out: None = None) -> T: ...
    @overload
    def allgather(self, x: Any, *, out: Out) -> Out: ...
    def allgather(self, x: Any, *, out: Any = None) -> Any:
        """Every rank's `x`, along a new first axis."""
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
        """`allgather` on `root`. Elsewhere it gives None and writes nothing."""
        return self._call(GATHER, x, root, out)

    def scatter(self, x: Any, *, root: Rank = 0) -> Any:
        """`root`'s `x[rank]`, which like any index may give a scalar. The other ranks pass None."""
        return self._call(SCATTER, x, root)

    @overload
    def alltoall(self, x: T, *, out: None = None) -> T: ...
    @overload
    def alltoall(self, x: Any, *, out: Out) -> Out: ...
    def alltoall(self, x: Any, *, out: Any = None) -> Any:
        """Entry `r` of the result is rank `r`'s `x[rank]`."""
        return self._call(ALLTOALL, x, out)

    def allgatherv(self, x: T) -> list[T]:
        """A list of every rank's `x`, whose first axes may differ."""
        return self._call(ALLGATHERV, x)

    def gatherv(self, x: T, *, root: Rank = 0) -> list[T] | None:
        """`allgatherv` on `root`, and None elsewhere."""
        return self._call(GATHERV, x, root)

    @overload
    def scatterv(self, parts: None, *, root: Rank = ...) -> Any: ...
    @overload
    def scatterv(self, parts: Sequence[T] | None, *, root: Rank = ...) -> T: ...
    def scatterv(self, parts: Any, *, root: Rank = 0) -> Any:
        """`root`'s `parts[rank]`, whose first axes may differ. The other ranks pass None."""
        return self._call(SCATTERV, parts, root)

    def alltoallv(self, parts: Sequence[T]) -> list[T]:
        """Entry `r` of the result is rank `r`'s `parts[rank]`; first axes may differ."""
        return self._call(ALLTOALLV, parts)

    # Messages

    def send(self, x: Any, dst: Rank | None, *, tag: Tag = 0) -> None:
        """Wait until `dst` has received it, whatever the size."""
        self._call(SEND, x, dst, None, None, tag)

    @overload
    def recv(self, out: None, src: Rank | None, *, tag: Tag = ...) -> Any: ...
    @overload
    def recv(self, out: Out, src: Rank | None, *, tag: Tag = ...) -> Out: ...
    def recv(self, out: Any, src: Rank | None, *, tag: Tag = 0) -> Any:
        """With None for `out`, into a new NumPy array. `src` and `tag` may be `ANY`."""
        return self._call(RECV, None, None, out, src, tag)

    @overload
    def sendrecv(self, x: Any, dst: Rank | None, out: None, src: Rank | None, *, tag: Tag = ...) -> Any: ...
    @overload
    def sendrecv(self, x: Any, dst: Rank | None, out: Out, src: Rank | None, *, tag: Tag = ...) -> Out: ...
    def sendrecv(self, x: Any, dst: Rank | None, out: Any, src: Rank | None, *, tag: Tag = 0) -> Any:
        """Both at once, so a chain or ring cannot deadlock. A peer of None skips that half."""
        return self._call(SENDRECV, x, dst, out, src, tag)

    def isend(self, x: Any, dst: Rank | None, *, tag: Tag = 0) -> Handle[None]:
        """Post a send. Leave `x` alone until the handle's `wait()` returns."""
        send = self._dispatcher.send
        return send(ISEND, x, dst, tag, self)

    @overload
    def irecv(self, out: None, src: Rank | None, *, tag: Tag = ...) -> Handle[Any]: ...
    @overload
    def irecv(self, out: Out, src: Rank | None, *, tag: Tag = ...) -> Handle[Out]: ...
    def irecv(self, out: Any, src: Rank | None, *, tag: Tag = 0) -> Handle[Any]:
        """Post a receive. Leave `out` alone until the handle's `wait()` returns."""
        post = self._dispatcher.post
        return post(IRECV, out, src, tag, self)

    @overload
    def probe(self, src: Rank = ..., *, tag: Tag = ..., wait: Literal[True] = ...) -> Envelope: ...
    @overload
    def probe(self, src: Rank = ..., *, tag: Tag = ..., wait: bool) -> Envelope | None: ...
    def probe(self, src: Rank = ANY, *, tag: Tag = ANY, wait: bool = True) -> Envelope | None:
        """The next such message, which is left to be received. Without `wait`, None if there is none yet."""
        return self._call(PROBE, src, tag, wait)

    def send_object(self, obj: Any, dst: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> None:
        """Plain data; see `broadcast_object`. A small one does not wait for its receive."""
        self._call(SEND_OBJECT, obj, dst, None, None, tag, pickle)

    def recv_object(self, src: Rank | None, *, tag: Tag = 0, pickle: bool = False) -> Any:
        return self._call(RECV_OBJECT, None, None, None, src, tag, pickle)

    # Plain data

    def broadcast_object(self, obj: Any, *, root: Rank = 0, pickle: bool = False) -> Any:
        """`root`'s plain data: None, numbers, text, bytes, arrays, dtypes, and containers of them.

        If every rank passes `pickle=True`, it may be any object.
        """
        return self._call(BROADCAST_OBJECT, obj, pickle, root)

    def allgather_object(self, obj: T, *, pickle: bool = False) -> list[T]:
        """A list of every rank's object; see `broadcast_object`."""
        return self._call(ALLGATHER_OBJECT, obj, pickle)

    # Memory, programs and GPU work

    @overload
    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: type[ScalarT] | np.dtype[ScalarT]
    ) -> NDArray[ScalarT]: ...
    @overload
    def empty(self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike) -> NDArray[Any]: ...
    def empty(self, shape: Any, dtype: Any) -> NDArray[Any]:
        """Collective. An array in shared memory, which calls read and write where it lies."""

        def make(call: PythonCall) -> NDArray[Any]:
            lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
            kind = dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
            check_movable(kind, "the array")
            ordinary = np.empty(
                lengths, kind
            )  # raises for a shape that is negative, or too large for this host
            call.agree(f"empty {kind}{list(lengths)}")
            connections = self._dispatcher.connections
            if ordinary.size == 0 or len(connections.topology.hosts) > 1 or self.world_size == 1:
                return ordinary
            return connections.shared_bytes(ordinary.nbytes).view(kind).reshape(lengths)

        return self._dispatcher.collectively("empty", make)

    def record(self) -> contextlib.AbstractContextManager[programs.Program]:
        """Collective. Record this thread's calls into a program, instead of running them."""
        return programs.recorded(self._dispatcher)

    def synchronize(self) -> None:
        """Wait for started calls and for this communicator's GPU work, and raise any failure."""

        def wait() -> None:
            self._channel.check()
            self._dispatcher.request_table.note_errors()
            self._dispatcher.background.raise_unreported()
            self._dispatcher.router.synchronize()
            self._dispatcher.router.check_functions()

        self._dispatcher.locally("synchronize", wait)

    # New worlds, and the end of this one

    @overload
    def split(self, color: SupportsIndex, key: SupportsIndex | None = None) -> "Communicator": ...
    @overload
    def split(self, color: None, key: SupportsIndex | None = None) -> None: ...
    def split(self, color: SupportsIndex | None, key: SupportsIndex | None = None) -> "Communicator | None":
        """A communicator for each color, ordered by `key` and then by rank. None for no color."""
        return self._membership.split(color, key, Communicator)

    def shrink(self, *, min_size: int | None = None) -> "Communicator":
        """After a failure, a communicator of the survivors. All of them call it; this one is then closed.

        It raises if fewer than `min_size` are left, by default a majority.
        """
        if min_size is not None and not 1 <= operator.index(min_size) <= self.world_size:
            raise ValueError(f"min_size must be from 1 to {self.world_size}, not {min_size}")
        self._dispatcher.background.failure_is_known = True
        return self._followed_by(self._membership.shrink(min_size or self.world_size // 2 + 1))

    def grow(self, *, max_size: int | None = None) -> "Communicator":
        """Collective. Let in the newcomers that wait for an elastic job, up to `max_size` ranks in all.

        If there are none, it gives this communicator. Otherwise it closes it, and gives a new one.
        """
        return self._followed_by(self._membership.grow(max_size))

    def _followed_by(self, membership: _Membership) -> "Communicator":
        if membership is self._membership:
            return self
        try:
            self.close()
            return Communicator(membership)
        except BaseException as error:  # the others are in the new world already
            membership.dispatcher.give_up(error)
            membership.close()
            raise

    def abort(self, reason: object) -> None:
        """Make every rank's present and later calls raise `AbortedError`. Any thread may call it."""
        self._lifetime.abort(reason)

    def close(self) -> None:
        """Leave. Other ranks fail only in calls that still need this one.

        It first waits for any GPU work. It raises that work's error, or a started call's, if nothing has yet.
        """
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._lifetime.end(error)
