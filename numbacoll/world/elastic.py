"""`elastic`: a loop of steps that goes on through deaths, and takes newcomers in.

A step counts once a collective has shown that every rank has finished it. Survivors may have seen that for
different steps, so after each change of the world, all take the state of one that is furthest.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .. import errors
from ..communicator import Communicator
from . import joining
from .membership import Membership, checked_size
from .snapshots import Snapshot

State = TypeVar("State", bound=dict[Any, Any])

# What a rank holds. Each step that counts adds 1.
_NOTHING, _OWN_START, _COMMON_START = -1, 0, 1
# What it says at the end of a step.
_NOT_DONE, _SOMEONE_WAITS = 1, 2


class _Run:
    def __init__(
        self, state: Any, min_size: int | None, max_size: int | None, request: joining.JoinRequest
    ) -> None:
        self._state, self._snapshot = state, Snapshot(state)
        self._min_size, self._max_size = min_size or 1, max_size
        terms = {"min_size": str(min_size), "max_size": str(max_size)} | self._snapshot.description()
        self._call = f"elastic {{{', '.join(f'{name}: {text}' for name, text in sorted(terms.items()))}}}"
        self._membership = joining.join(request, terms)
        self.comm = Communicator(self._membership)
        self._progress = _OWN_START if self.comm.parent_ranks is None else _NOTHING
        self._is_finished = False

    def _align(self) -> None:
        comm, mine = self.comm, (self._progress, self._is_finished)
        everyone = comm._dispatcher.collectively("elastic", lambda call: call.share(self._call, mine))
        progress, is_finished = furthest = max(everyone)
        if progress == _NOTHING:
            raise errors.Error("every rank that had the job's state has died")
        if progress == _OWN_START or min(everyone) != furthest:
            self._hand_over(everyone.index(furthest))
        self._progress, self._is_finished = max(progress, _COMMON_START), is_finished
        comm._channel.job.tell("resume", f"{comm.world_size} ranks go on after {self._progress - 1} steps")

    def _hand_over(self, root: int) -> None:
        """Broadcast the root's state into the state itself, so that the snapshot is whole if this fails."""
        comm = self.comm
        outline = comm.broadcast_object(self._snapshot.outline() if comm.rank == root else None, root=root)
        fitting = self._snapshot.fit(outline, comm._dispatcher.router.device)
        received = [comm.broadcast(arrays, root=root) for arrays in fitting.arrays()]
        comm.synchronize()
        fitting.install(received)
        self._snapshot.take()

    def _steps(self, step: Callable[[Communicator, Any], object]) -> None:
        """Run steps until the job is finished, or a newcomer has come in."""
        comm, state, snapshot, reception = self.comm, self._state, self._snapshot, self._membership.reception
        router = comm._dispatcher.router
        assert reception
        admits = comm.rank == 0 and (self._max_size is None or comm.world_size < self._max_size)
        while not self._is_finished:
            news = 0 if step(comm, state) else _NOT_DONE
            if router.drivers:  # a GPU's results count only once they are there
                comm.synchronize()
            news = comm.allreduce(news | _SOMEONE_WAITS if admits and reception.waiting() else news, "bor")
            snapshot.take()
            self._progress, self._is_finished = self._progress + 1, not news & _NOT_DONE
            if news == _NOT_DONE | _SOMEONE_WAITS:
                self._move_to(self._membership.grow(self._max_size))
                if self.comm is not comm:
                    return

    def _move_to(self, membership: Membership) -> None:
        old, self.comm, self._membership = self.comm, self.comm._followed_by(membership), membership
        if self.comm.world_size < self._min_size:
            gone = [rank for rank in range(old.world_size) if rank not in (self.comm.parent_ranks or [])]
            text = f"fewer than min_size={self._min_size} ranks are left without {old._channel.names(gone)}"
            raise errors.RankFailedError(text, gone)

    def _recover(self, error: errors.RankError) -> None:
        """Raise unless the world has lost a rank. The error itself may be of a communicator from `split`."""
        old = self.comm
        failure = old._channel.awaited_failure()
        cause = failure and type(failure.error())
        if not failure or cause not in (errors.RankFailedError, errors.CollectiveTimeoutError):
            raise error
        for channel in old._channel.job.others(old._channel):  # a rank may be waiting there for this one
            channel.abort(f"its world has failed: {failure.text}")
        old._dispatcher.background.failure_is_known = True
        self._move_to(self._membership.shrink(None))
        if cause is errors.CollectiveTimeoutError and self.comm.world_size == old.world_size:
            raise error  # the step was only slow, and would be again

    def finish(self, step: Callable[[Communicator, Any], object]) -> None:
        if self._progress == _OWN_START and self.comm.world_size < self._min_size:
            raise ValueError(
                f"min_size is {self._min_size}, but the job starts with {self.comm.world_size} ranks"
            )
        while True:
            try:
                self._align()
                if self._is_finished:
                    return self.comm.barrier()  # no rank leaves while another may still need its state
                self._steps(step)
            except errors.RankError as error:
                try:
                    self._recover(error)
                except errors.RankFailedError:
                    if self._is_finished:  # then the others may only have left
                        return None
                    raise
                finally:
                    self._snapshot.restore()


def elastic(
    step: Callable[[Communicator, State], object],
    state: State,
    *,
    min_size: int | None = None,
    max_size: int | None = None,
    **init_kwargs: Any,
) -> State:
    """Join a job, and call `step(comm, state)` until it returns true on all ranks.

    If a rank dies, the rest go back to the last step that all have finished. A later worker with the same job
    name gets that state, and joins in.

    Args:
        step: It updates `state` in place, to the same on all ranks.
        state: Dicts, lists and tuples of arrays and plain data.
        min_size: The fewest ranks that may go on. By default they must be a quorum.
        max_size: The most ranks that the job grows to.
        **init_kwargs: Arguments of `init`.

    Returns:
        The final state.

    Raises:
        Error: If the job cannot be joined, or cannot go on. An exception of `step` is raised as it is.

    Example:
        state = nc.elastic(step, {"weights": weights, "step": 0})
    """
    if not callable(step):
        raise TypeError(f"step must be a function of (comm, state), not {type(step).__name__}")
    least, most = (
        None if size is None else checked_size(size, name)
        for name, size in (("min_size", min_size), ("max_size", max_size))
    )
    if least and most and least > most:
        raise ValueError(f"min_size={least} is more than max_size={most}")
    arguments = inspect.signature(joining.init).bind(**init_kwargs | {"elastic": True})
    arguments.apply_defaults()
    run = _Run(state, least, most, joining.JoinRequest(**arguments.arguments))
    try:
        run.finish(step)
    except BaseException as error:
        run.comm.__exit__(type(error), error, None)
        raise
    run.comm.close()
    return state
