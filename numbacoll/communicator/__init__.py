"""`Communicator` has the calls that users make. This file has its memory, programs and new worlds."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..arrays.dtype_text import check_movable
from ..calls import programs
from ..calls.dispatcher import Dispatcher, PythonCall
from ..calls.lifetime import Lifetime
from ..calls.njit.context import ContextOwner
from ..numerics import dtypes
from .base import ScalarT, T
from .collectives import Collectives
from .messages import Messages
from .started import StartedCollectives


class _Membership(Protocol):
    """A rank's place in a world, as `world.membership` makes it."""

    dispatcher: Dispatcher
    parent_ranks: list[Any] | None

    def split(self, color: Any, key: Any, wrap: Callable[[Self], T]) -> T | None: ...

    def shrink(self, min_size: int) -> Self: ...

    def grow(self, max_size: Any) -> Self: ...

    def close(self) -> None: ...


class Communicator(Collectives, StartedCollectives, Messages):
    """One rank's end of a world. `init`, `split`, `shrink` and `grow` make them.

    It serves one thread at a time, but any thread may post messages, wait for handles, probe and abort.
    Any call that involves other ranks may raise these, each of which has the `ranks` at fault:

    Raises:
        MismatchError: If the ranks differ in call, shape, dtype, op or root, or one had a bad argument, for
            which it gets its own `TypeError` or `ValueError`. Nothing is written, and the communicator works.
        RankFailedError: If a rank that the call needs has died or closed. This and those below are final.
        CollectiveTimeoutError: If a live rank is late by `timeout`, or as `DeadlockError`, ranks are stuck.
        AbortedError: If a rank has called `abort`, or has had a call cut short.
    """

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

    @functools.cached_property
    def site(self) -> int:
        """The number of this rank's site, from 0. A site is hosts that are near each other."""
        connections = self._dispatcher.connections
        return connections.sites()[connections.topology.host]

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.world_size}>"

    @property
    def _numba_type_(self) -> object:
        from ..calls.njit.numba_types import COMMUNICATOR

        return COMMUNICATOR

    @functools.cached_property
    def _njit_handle(self) -> int:
        self._njit_context = ContextOwner(self, self._dispatcher)
        return self._njit_context.context.address

    @overload
    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: type[ScalarT] | np.dtype[ScalarT]
    ) -> NDArray[ScalarT]: ...
    @overload
    def empty(self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike) -> NDArray[Any]: ...
    def empty(self, shape: Any, dtype: Any) -> NDArray[Any]:
        """Make an array in shared memory, which calls read and write where it lies. It is collective.

        Args:
            shape: The same on every rank.
            dtype: Any of fixed size.

        Returns:
            An array that is valid even after `close`. Across hosts it is an ordinary one.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            gradient = comm.empty(1 << 20, np.float32)
        """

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
        """Record this thread's calls into a program, instead of running them. It is collective.

        Returns:
            A context manager, whose `Program` can be run once the block has ended.

        Raises:
            TypeError: If a call in the block cannot be recorded.
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            with comm.record() as program: ...
        """
        return programs.recorded(self._dispatcher)

    def synchronize(self) -> None:
        """Wait for the started calls, and for this communicator's work on a GPU.

        Raises:
            Error: If one of those has failed, or a posted message has, and no `wait` has raised that yet.
        """

        def wait() -> None:
            self._channel.check()
            self._dispatcher.request_table.note_errors()
            self._dispatcher.background.raise_unreported()
            self._dispatcher.router.synchronize()
            self._dispatcher.router.check_functions()

        self._dispatcher.locally("synchronize", wait)

    @overload
    def split(self, color: SupportsIndex, key: SupportsIndex | None = None) -> "Communicator": ...
    @overload
    def split(self, color: None, key: SupportsIndex | None = None) -> None: ...
    def split(self, color: SupportsIndex | None, key: SupportsIndex | None = None) -> "Communicator | None":
        """Make a communicator for each color. It is collective, and takes no thread and no descriptor.

        Args:
            color: An integer, or None to join none.
            key: What orders the new ranks, before their old order does.

        Returns:
            The one for this color, or None for no color.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            row = comm.split(comm.rank // 4)
        """
        return self._membership.split(color, key, Communicator)

    def shrink(self, *, min_size: int | None = None) -> "Communicator":
        """Make a communicator of the survivors, after a failure. All of them call it.

        Args:
            min_size: The fewest ranks to go on with; by default a majority.

        Returns:
            The new communicator. This one is then closed.

        Raises:
            RankFailedError: If too few are left.
            CollectiveTimeoutError: If a live rank does not call it.

        Example:
            comm = comm.shrink()
        """
        if min_size is not None and not 1 <= operator.index(min_size) <= self.world_size:
            raise ValueError(f"min_size must be from 1 to {self.world_size}, not {min_size}")
        self._dispatcher.background.failure_is_known = True
        return self._followed_by(self._membership.shrink(min_size or self.world_size // 2 + 1))

    def grow(self, *, max_size: int | None = None) -> "Communicator":
        """Let in the newcomers that wait for an elastic job. It is collective.

        Args:
            max_size: The most ranks in all.

        Returns:
            This communicator if there are none. Otherwise a new one, and this one is closed.

        Raises:
            Error: If the ranks differ, or one fails; see `Communicator`.

        Example:
            comm = comm.grow(max_size=8)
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
        """Make every rank's present and later calls raise `AbortedError`. Any thread may call it.

        Args:
            reason: What their error quotes.
        """
        self._lifetime.abort(reason)

    def close(self) -> None:
        """Leave, once any work on a GPU is done. Other ranks fail only in calls that still need this one.

        Raises:
            Busy: If another thread is inside a call.
            Error: If that work or a started call has failed, and nothing has raised that yet.
        """
        self._lifetime.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._lifetime.end(error)
