"""`Communicator`: the calls that users make."""

import atexit
import contextlib
import math
import operator
import sys
from types import TracebackType
from typing import Any, Self

import numpy as np

from numbacoll_tracker.protocol import plain

from . import errors, program, worlds
from .arrays import objects
from .calls import nested, regular, uneven
from .dispatch import Dispatcher, Handle
from .fused.recording import RECORDERS
from .kernels.cuda import streams
from .numerics import dtypes
from .numerics.ops import Op

MAX_REASON = 2000

_open: set["Communicator"] = set()


class Communicator:
    """One rank's end of a world. `init`, `split` and `shrink` make them.

    Every collective waits for all ranks, and returns the array that it wrote.
    """

    rank: int
    world_size: int
    local_rank: int
    """This rank's index among those of its host."""
    parent_ranks: list[int] | None
    """After `split` or `shrink`: for each rank, the rank that it had before."""

    def __init__(self, membership: worlds.Membership) -> None:
        self._membership, self._channel = membership, membership.channel
        self._dispatcher: Dispatcher = membership.dispatcher
        self._executor = self._dispatcher.executor
        self._call, self._call_with = self._dispatcher.call, self._dispatcher.call_with
        self.rank, self.world_size = self._channel.rank, self._channel.size
        self.local_rank, self.parent_ranks = self._channel.machines.index, membership.parent_ranks
        _open.add(self)

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.world_size}>"

    # Reductions

    def allreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """Reduce `x` over all ranks: in place, or into `out`. It may be a number, or a nest of arrays."""
        return self._call(nested.allreduce, op, None, x, out)

    def reduce(self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Any:
        """`allreduce` on `root`. Elsewhere it gives None and writes nothing."""
        return self._call(nested.reduce, op, root, x, out)

    def reduce_scatter(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """This rank's part of the reduced first axis, split as `np.array_split` does."""
        return self._call(regular.reduce_scatter, op, None, x, out)

    def allreduce_scaled_add(self, x: Any, y: Any, *, a: Any = 1, b: Any = 1, op: Op = "sum") -> Any:
        """`x = a*x + b*allreduce(y)` in one pass. `y` is unchanged, and `x` is rounded once."""
        return self._call_with(regular.allreduce_scaled_add, op, None, x, y, a, b)

    def iallreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Handle:
        """`allreduce` in the background. Leave the arrays alone until the handle's `wait()` returns."""

        def prepare() -> Any:
            request = nested.allreduce(self._dispatcher.world, op, None, x, out)
            return streams.carried(
                [array for task in request.tasks for array in task.reads],
                lambda: self._executor.collective("allreduce", request).request.finish(),
            )

        return self._dispatcher.start("allreduce", prepare)

    # Moving data

    def barrier(self) -> None:
        self._call(regular.barrier, None, None, None, None)

    def broadcast(self, x: Any, *, root: int = 0) -> Any:
        """Overwrite `x` with `root`'s. It may be a number, or a nest of arrays."""
        return self._call(nested.broadcast, None, root, x, None)

    def allgather(self, x: Any, *, out: Any = None) -> Any:
        """Every rank's `x`, along a new first axis."""
        return self._call(regular.allgather, None, None, x, out)

    def gather(self, x: Any, *, root: int = 0) -> Any:
        """`allgather` on `root`, and None elsewhere."""
        return self._call(regular.gather, None, root, x, None)

    def scatter(self, x: Any, *, root: int = 0) -> Any:
        """`root`'s `x[rank]`. The other ranks pass None."""
        return self._call(uneven.scatter, None, root, x, None)

    def alltoall(self, x: Any, *, out: Any = None) -> Any:
        """Entry `r` of the result is rank `r`'s `x[rank]`."""
        return self._call(regular.alltoall, None, None, x, out)

    def allgatherv(self, x: Any) -> list[Any]:
        """A list of every rank's `x`, whose first axes may differ."""
        return self._call(uneven.allgatherv, None, None, x, None)

    def gatherv(self, x: Any, *, root: int = 0) -> list[Any] | None:
        """`allgatherv` on `root`, and None elsewhere."""
        return self._call(uneven.gatherv, None, root, x, None)

    def scatterv(self, parts: Any, *, root: int = 0) -> Any:
        """`root`'s `parts[rank]`, whose first axes may differ. The other ranks pass None."""
        return self._call_with(uneven.scatterv, None, root, *uneven.spread(parts))

    def alltoallv(self, parts: Any) -> list[Any]:
        """Entry `r` of the result is rank `r`'s `parts[rank]`; first axes may differ."""
        return self._call_with(uneven.alltoallv, None, None, *uneven.spread(parts))

    # Messages

    def send(self, x: Any, dst: int | None) -> None:
        """Wait for `dst`'s `recv`, whatever the size."""
        if RECORDERS:
            self._dispatcher.unrecordable("send")
        self._call(None, dst, None, x, None)

    def recv(self, out: Any, src: int | None) -> Any:
        if RECORDERS:
            self._dispatcher.unrecordable("recv")
        self._call(None, None, src, None, out)
        return out

    def sendrecv(self, x: Any, dst: int | None, out: Any, src: int | None) -> Any:
        """Both at once, so a chain or ring cannot deadlock. A peer of None skips that half."""
        self._call(None, dst, src, x, out)
        return out

    # Plain data

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """`root`'s object: None, numbers, text, bytes, NumPy arrays, and lists, tuples and dicts of them."""

        def prepare() -> tuple[int, bytes]:
            sender = self._dispatcher.world.peer(root, "root")
            return sender, objects.encode(obj) if sender == self.rank else b""

        with self._dispatcher.turn("broadcast_object"):
            sender, blob = self._executor.checked("broadcast_object", prepare)
            return objects.decode(self._executor.share(f"broadcast_object(root={sender})", blob)[sender])

    def allgather_object(self, obj: Any) -> list[Any]:
        """A list of every rank's object; see `broadcast_object`."""
        with self._dispatcher.turn("allgather_object"):
            blob = self._executor.checked("allgather_object", lambda: objects.encode(obj))
            return list(map(objects.decode, self._executor.share("allgather_object()", blob)))

    # Memory, programs and GPU work

    def empty(self, shape: Any, dtype: Any) -> np.ndarray:
        """Collective. An array in shared memory, which calls read and write where it lies."""

        def prepare() -> tuple[tuple[int, ...], dtypes.DType]:
            lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
            kind = dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
            dtypes.check(kind, "the array")
            np.empty(lengths, kind)  # raises for a shape that is negative, or too large for this host
            return lengths, kind

        with self._dispatcher.turn("empty"):
            lengths, kind = self._executor.checked("empty", prepare)
            self._executor.agree(f"empty {kind.name}{list(lengths)}")
            size = math.prod(lengths) * kind.itemsize
            if size == 0 or len(self._channel.topology.hosts) > 1 or self.world_size == 1:
                return np.empty(lengths, kind)
            self._dispatcher.forget()
            return self._executor.cpu.empty(size).view(kind).reshape(lengths)

    def record(self) -> contextlib.AbstractContextManager[program.Program]:
        """Collective. Record this thread's calls into a program, instead of running them."""
        return program.recorded(self._dispatcher)

    def synchronize(self) -> None:
        """Wait for started calls and for this communicator's GPU work, and raise any failure."""
        with self._dispatcher.turn("synchronize"):
            self._executor.router.synchronize()

    # New worlds, and the end of this one

    def split(self, color: int | None, key: int | None = None) -> "Communicator | None":
        """A communicator for each color, ordered by `key` and then by rank. None for no color."""
        with self._dispatcher.turn("split"):
            membership = worlds.split(self._membership, color, key)
        return Communicator(membership) if membership else None

    def shrink(self, *, min_size: int | None = None) -> "Communicator":
        """After a failure, a communicator of the survivors. All of them call it; this one is then closed.

        It raises if fewer than `min_size` are left, by default a majority.
        """
        if min_size is not None and not 1 <= operator.index(min_size) <= self.world_size:
            raise ValueError(f"min_size must be from 1 to {self.world_size}, not {min_size}")
        with self._dispatcher.turn("shrink", healthy=False):
            membership = worlds.shrink(self._membership, min_size or self.world_size // 2 + 1)
        self.close()
        return Communicator(membership)

    def abort(self, reason: object) -> None:
        """Make every rank's present and later calls raise `AbortedError`. Any thread may call it."""
        if not self._dispatcher.unusable:
            self._channel.abort(plain(str(reason)[:MAX_REASON]))

    def close(self) -> None:
        """Leave. Other ranks fail only in calls that still need this one."""
        if not self._dispatcher.unusable:
            self._membership.close()
        _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))
        self.close()


@atexit.register
def _close_at_exit() -> None:
    for communicator in list(_open):
        with contextlib.suppress(errors.Error):  # a daemon thread is still inside a call
            communicator._end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
