"""`CommContext`: the communicator of numbacoll's that an MPI one refers to; and the list of those."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import errors
from ..communicator import Communicator
from ..jit.structs import Struct
from ..world import joining
from ..world.membership import Membership
from .constants import ERR_OTHER, THREAD_MULTIPLE
from .exceptions import MPIError, translated
from .handles import Referent
from .info import ERRORS_RETURN

_ABORT_SECONDS = 0.05  # for the reason to reach the other ranks


class PeerRange(Struct):
    """The engine's ranks that a communicator's ranks stand for in its calls."""

    first: int
    count: int


class CommContext(Referent):
    """An intercommunicator's has the ranks of both groups, one group after the other."""

    def __init__(self, comm: Communicator, first_group: int = 0) -> None:
        """`first_group` is the size of that, if there are two."""
        self.comm, self.dispatcher, self.is_inter = comm, comm._dispatcher, first_group > 0
        self.call, self.first_group = self.dispatcher.call, first_group
        everyone = range(comm.world_size)
        sides = (everyone[:first_group], everyone[first_group:]) if first_group else (everyone, everyone)
        self.local, self.remote = sides if comm.rank in sides[0] else sides[::-1]  # as the engine's ranks
        self.rank, self.world_ranks = comm.rank - self.local.start, list(comm._channel.node.world_ranks)
        self.members = self.world_ranks[self.local.start : self.local.stop]
        self.remote_members = self.world_ranks[self.remote.start : self.remote.stop]
        self.peers = PeerRange.new()
        self.peers.first, self.peers.count = self.remote.start, len(self.remote)

        self.name, self.errhandler = "", ERRORS_RETURN._state
        self.topology: Any = None
        self.hints: dict[str, str] = {}
        self.attributes: dict[int, Any] = {}
        self.locks: dict[Any, Any] = {}  # these two are for `mpi4py.util`
        self.private: tuple[Any, ...] = ()
        self.freed_receives: list[Any] = []  # of objects, which dropping their handles would cancel

        self.dispatcher.reword, self.dispatcher.request_table.is_patient = self.reworded, True
        if runtime.thread_level == THREAD_MULTIPLE:  # any thread may yet send, however late
            self.dispatcher.connections.other_threads_seconds = math.inf
        runtime.open[self] = None

    def reworded(self, error: BaseException, is_collective: bool) -> BaseException:
        error = translated(error, is_collective)
        if isinstance(error, MPIError) and self.errhandler is not ERRORS_RETURN._state:
            runtime.abort(error.error_code, f"{self.errhandler.constant}: {error}")
        return error

    def split(self, color: int | None, key: int) -> "CommContext | None":
        """Split each group. An intercommunicator's part exists only if both groups have the color."""
        side = self.local.start > 0
        with _as_mpis():
            if not (comm := self.comm.split(color, (side << 40) + key)):
                return None
        first_group = sum(rank < self.first_group for rank in comm.parent_ranks or ())
        if self.is_inter and first_group in (0, comm.world_size):
            comm.close()
            return None
        return self.child(comm, first_group)

    def merge(self, high: bool) -> "CommContext":
        with _as_mpis():
            return self.child(self.comm.split(0, high))

    def form(self, meet: Callable[[int], Sequence[Any]], label: str) -> Communicator:
        """Form a communicator in which only its own members take part.

        `meet` takes this rank's context there, and gives each member's rank in the world and its context.
        """

        def ranks_and_contexts(own: int) -> tuple[list[int], list[int]]:
            members = meet(own)
            return [rank for rank, _ in members], [context for _, context in members]

        world = runtime.world().comm._membership
        assert isinstance(world, Membership)
        with _as_mpis():
            return Communicator(world.part(ranks_and_contexts, label, None))

    def child(self, comm: Communicator, first_group: int = 0) -> "CommContext":
        made = CommContext(comm, first_group)
        made.errhandler = self.errhandler
        return made

    def is_idle(self) -> bool:
        is_visited = self.dispatcher.comm_state.visitors.value
        return (
            self.dispatcher.background.is_idle()
            and not is_visited
            and not self.dispatcher.request_table.unfinished()
        )


@contextlib.contextmanager
def _as_mpis() -> Any:
    try:
        yield
    except errors.Error as error:
        raise translated(error) from None


class _Runtime:
    """There is one for the process."""

    def __init__(self) -> None:
        self.thread_level, self.main_thread = THREAD_MULTIPLE, threading.get_ident()
        self.open: dict[CommContext, None] = {}  # oldest first
        self.is_finalized, self.abort_status = False, 0
        self._world: CommContext | None = None
        self._freed: list[CommContext] = []  # they close once their calls have finished
        self._lock = threading.RLock()

    @property
    def is_initialized(self) -> bool:
        return self._world is not None

    def world(self) -> CommContext:
        if not self._world:
            raise MPIError(ERR_OTHER, "MPI has not been initialized; call MPI.Init()")
        return self._world

    def begin(self, thread_level: int) -> tuple[CommContext, CommContext]:
        """Join the job, and give the contexts of the world and of this rank alone."""
        if self._world:
            raise MPIError(ERR_OTHER, "MPI has been initialized already")
        self.thread_level, self.main_thread = thread_level, threading.get_ident()
        with _as_mpis():
            comm = joining.init()
        comm._channel.timeout = None  # a worker may be idle for as long as it likes
        world = self._world = CommContext(comm)
        return world, world.child(world.form(lambda own: [(world.rank, own)], "COMM_SELF"))

    def free(self, context: CommContext) -> None:
        with self._lock:
            self._freed.append(context)
            for idle in [own for own in self._freed if own.is_idle()]:
                self._freed.remove(idle)
                self._close(idle)

    def _close(self, context: CommContext) -> None:
        del self.open[context]
        with _as_mpis():
            context.comm.close()

    def end(self) -> None:
        """Close all communicators, once their sends have gone."""
        self.is_finalized = True
        self._freed.clear()
        for context in reversed(list(self.open)):
            self._close(context)

    def abort(self, status: int, reason: str) -> NoReturn:
        """End this process at once, and have the other ranks' calls raise the reason."""
        try:
            print(f"numbacoll: rank {self.world().rank} aborts: {reason}", file=sys.stderr, flush=True)
            for context in list(self.open):
                context.comm.abort(reason)
            sys.stdout.flush()
            time.sleep(_ABORT_SECONDS)
        finally:
            os._exit(status & 255 or 1)


runtime = _Runtime()
