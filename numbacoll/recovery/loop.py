"""`elastic`, with its loop of steps, and what it does between one world and the next."""

import contextlib
import inspect
import math
import numbers
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from numbacoll_tracker.client import Reminder

from .. import errors
from ..calls.dispatcher import PythonCall
from ..communicator import Communicator
from ..launch.slots import LaunchSlot
from ..state import comparison
from ..state.snapshot import Snapshot
from ..world import joining, launchers
from ..world.membership import Membership, checked_size
from . import transfers
from .alignment import Alignment, Misfit
from .saving import Saver, gather
from .versions import History, StateVersion

State = TypeVar("State", bound=dict[Any, Any])

# What a rank says at the end of a step. The ranks' words are joined by an or. Each also has the hash of its
# shared entries and that hash's complement, so the hashes are equal if no bit is then set in both.
_NOT_DONE, _SOMEONE_WAITS, _CHECKPOINT_DUE, _STILL_WRITING = 1, 2, 4, 8
_FLAG_BITS, _HASH_BITS = 4, 29
_HASH_MASK = (1 << _HASH_BITS) - 1
_POLL_SECONDS = 0.05  # between two looks for a replacement


class _Settings(NamedTuple):
    min_size: int | None
    max_size: int | None
    checkpoint: Path | None
    checkpoint_every: float


class _Run:
    def __init__(self, history: History, settings: _Settings, request: joining.JoinRequest) -> None:
        self._history, self._settings = history, settings
        self._terms = {"min_size": str(settings.min_size), "max_size": str(settings.max_size)}
        self._terms |= {"local": str(history.local), "sharded": str(history.sharded)}
        self._terms["checkpoint"] = "given" if settings.checkpoint else "None"
        self._membership = joining.join(request, self._terms)
        self.comm = Communicator(self._membership)
        path, job = settings.checkpoint, self._membership.channel.job
        self.saver = Saver(path, settings.checkpoint_every, history, job) if path else None
        self._alignment = Alignment(history, self.saver)
        if self.comm.parent_ranks is None:
            self._alignment.begin(self._membership.dispatcher)
        self._slots: set[LaunchSlot] = set()  # of the launchers' processes that have been ranks
        self._vacant: set[LaunchSlot] = set()
        self._gone, self._gone_names = list[int](), ""  # the ranks that the last failure took
        self._retried_step: int | None = None  # on new connections
        self._waiting_since: float | None = None
        self._is_leaving = False  # every rank has the final state, and this one knows that

    # Steps

    def _mend_rounding(self) -> Snapshot:
        """Give all ranks rank 0's rounding, or raise for a larger difference."""
        (shared := self._history.capture(reuses=False)[0]).fill()
        comparison.equalize(self._membership.dispatcher, shared, self._history.describe_rows(shared))
        self._history.install_shared(shared)
        return shared

    def _replicate(self, call: PythonCall) -> dict[int, transfers.Part]:
        call.agree("elastic, copying the rows")
        history, part = self._history, self._history.copy_rows()
        kept = transfers.replicate(
            self._membership.dispatcher, self._alignment.rounds, part, history.spare[1:]
        )
        return kept | {self.comm.rank: part}

    def _count(self, news: int) -> int:
        """Let a step count once every rank has finished it with the same state, and give their news."""
        comm, history, last = self.comm, self._history, self._history.counted
        shared, local = history.capture()
        digest = shared.digest() >> 16 & _HASH_MASK
        version = StateVersion(
            last.number + 1, *last[1:4], last.step + 1, False, shared, local, last.parts, ()
        )
        history.pending = None if history.sharded else version
        news = comm.allreduce(news | (digest << _HASH_BITS | digest ^ _HASH_MASK) << _FLAG_BITS, "bor")
        differs = news >> _FLAG_BITS + _HASH_BITS & news >> _FLAG_BITS
        if differs or history.sharded:
            history.pending = None
            if differs:
                version = version._replace(shared=self._mend_rounding())
            if history.sharded:
                parts = self._membership.dispatcher.collectively("elastic", self._replicate)
                version = version._replace(
                    parts=parts, given_rows=[history.state[n] for n in history.sharded]
                )
            history.pending = version
            comm.allreduce(0, "bor")
        history.commit(not news & _NOT_DONE)
        return news

    def _steps(self, step: Callable[[Communicator, Any], object]) -> None:
        """Run steps until the job is finished, or a newcomer has come in."""
        comm, state, saver, reception = self.comm, self._history.state, self.saver, self._membership.reception
        router, most = self._membership.dispatcher.router, self._settings.max_size
        assert reception
        admits = comm.rank == 0 and (most is None or comm.world_size < most)
        self._waiting_since = None
        while self.comm is comm and not self._history.counted.is_finished:
            self._alignment.is_dirty = True
            news = 0 if step(comm, state) else _NOT_DONE
            if router.drivers:  # a GPU's results count only once they are there
                comm.synchronize()
            news |= _SOMEONE_WAITS if admits and reception.waiting() else 0
            if saver:
                news |= _STILL_WRITING if saver.is_busy() else _CHECKPOINT_DUE * saver.is_due()
            news = self._count(news)
            self._alignment.is_dirty = False
            if saver and news & (_NOT_DONE | _CHECKPOINT_DUE | _STILL_WRITING) == _NOT_DONE | _CHECKPOINT_DUE:
                saver.start()
            if news & _NOT_DONE and news & _SOMEONE_WAITS:
                self._move_to(self._membership.grow(most))

    # Worlds

    def _move_to(self, membership: Membership) -> None:
        old, self.comm, self._membership = self._membership, self.comm._followed_by(membership), membership
        ranks = membership.parent_ranks or []
        if old is not membership and (
            gone := [rank for rank in range(old.channel.size) if rank not in ranks]
        ):
            self._gone, self._gone_names = gone, old.channel.names(gone)

    def _introduce(self) -> bool:
        """Learn of the other ranks' launchers, and tell whether all ranks are leaving."""
        terms = ", ".join(f"{name}={text}" for name, text in self._terms.items())
        own, known = LaunchSlot.of_this_process(), sorted(self._slots) * (self.comm.rank == 0)
        slots, earlier, leaving = zip(
            *gather(self._membership.dispatcher, terms, (own, known, self._is_leaving))
        )
        present = {LaunchSlot(*slot) for slot in slots if slot}
        self._slots = present | {LaunchSlot(*slot) for slot in earlier[0]}
        self._vacant, self._is_leaving = self._slots - present, all(leaving)
        return self._is_leaving

    def _outlook(self, is_short: bool) -> str:
        """Say on rank 0 whether a newcomer has come, one may yet come, or none will."""
        reception, tracker, timeout = (
            self._membership.reception,
            self._membership.tracker,
            self._membership.channel.timeout,
        )
        self._waiting_since = self._waiting_since or time.monotonic()
        if not reception or not tracker or time.monotonic() > self._waiting_since + (timeout or math.inf):
            return "none"
        is_expected = any(slot.is_expected(tracker, by_a_scheduler=is_short) for slot in self._vacant)
        return (
            "come" if (is_short or is_expected) and reception.waiting() else "wait" if is_expected else "none"
        )

    def _await_newcomer(self, is_short: bool) -> bool:
        """Let in a replacement that a launcher can give, and tell whether one has come.

        A world that `is_short` of its least size needs one. Otherwise it is owed the final state.
        """
        comm, reminder = self.comm, Reminder()
        while self.comm is comm and (is_short or self._vacant):
            outlook = gather(
                self._membership.dispatcher, "a replacement", comm.rank or self._outlook(is_short)
            )[0]
            if outlook == "none":
                break
            if outlook == "come":
                self._move_to(self._membership.grow(self._settings.max_size if is_short else None))
            if self.comm is comm:
                time.sleep(_POLL_SECONDS)
            if comm.rank == 0 and reminder.is_due():
                reminder.say(f"the job has lost {self._gone_names or 'a rank'}, and waits for a replacement")
        return self.comm is not comm

    def _quotes_a_failure(self, error: Exception) -> bool:
        """Tell whether an error is ours as another library has reworded it, as DDP's backward pass does."""
        failures = (channel.activity().failure for channel in self._membership.channel.job.channels)
        return any(text and text.partition("\n")[0] in str(error) for text in failures)

    def _recover(self, error: Exception) -> None:
        """Raise unless the world has lost a rank. The error itself may be of a communicator from `split`."""
        old = self._membership
        failure = old.channel.awaited_failure()
        cause = failure and type(failure.error())
        if not failure or cause not in (errors.RankFailedError, errors.CollectiveTimeoutError):
            raise error
        for channel in old.channel.job.others(old.channel):  # a rank may be waiting there for this one
            channel.abort(f"its world has failed: {failure.text}")
        old.dispatcher.background.failure_is_known = True
        self._move_to(old.shrink(None))
        if self.comm.world_size == old.channel.size:  # so the step was slow, or a link has failed
            step = self._history.counted.step
            if cause is errors.CollectiveTimeoutError or step == self._retried_step:
                raise error  # and it would be so again
            self._retried_step = step

    def _leave(self) -> bool:
        """End a finished job, unless a replacement comes in first. No rank goes while another needs it."""
        if self.saver:
            self.saver.finish(self._membership.dispatcher)
        if self._await_newcomer(is_short=False):
            return False
        launchers.note_leaving()
        self.comm.barrier()
        self._is_leaving = True
        self.comm.barrier()
        return True

    def _in_this_world(self, step: Callable[[Communicator, Any], object]) -> bool:
        """Go on until the world changes, or else the job is over, and tell which."""
        comm, history, least = self.comm, self._history, self._settings.min_size or 1
        if self._introduce():
            return True
        self._alignment.run(self._membership.dispatcher, self._gone)
        job = self._membership.channel.job
        job.tell("resume", f"{comm.world_size} ranks go on after {history.counted.step} steps")
        if comm.world_size < least and not history.counted.is_finished:
            if self._await_newcomer(is_short=True):
                return False
            text = f"fewer than min_size={least} ranks are left without {self._gone_names}"
            raise errors.RankFailedError(text, self._gone)
        self._steps(step)
        return self.comm is comm and self._leave()

    def finish(self, step: Callable[[Communicator, Any], object]) -> None:
        least = self._settings.min_size or 1
        if self.comm.parent_ranks is None and self.comm.world_size < least:
            raise ValueError(f"min_size is {least}, but the job starts with {self.comm.world_size} ranks")
        while True:
            try:
                if self._in_this_world(step):
                    return
            except Exception as error:
                if not isinstance(error, errors.RankError) and not self._quotes_a_failure(error):
                    raise
                try:
                    self._recover(error)
                except errors.RankFailedError:
                    if not self._is_leaving:  # otherwise the others may only have left
                        raise
                    return

    def abandon(self, error: BaseException) -> None:
        """Leave the job, save what can be saved, and put the state of the last step that counted back."""
        history, device = self._history, self._membership.dispatcher.router.device
        try:
            # A newcomer that does not fit only leaves, so that the job goes on.
            self.comm.close() if isinstance(error, Misfit) else self.comm.__exit__(type(error), error, None)
        finally:
            if history.is_copying:
                history.commit(False)
            try:
                if self.saver and not isinstance(error, Misfit):
                    self.saver.save_now()
            finally:
                if self._alignment.is_dirty:
                    history.restore(history.counted, device)


def _keys(given: Any, name: str) -> list[Any]:
    keys = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(type(key) in (str, int) for key in keys):
        raise TypeError(f"{name} must list keys of the state, which are text or integers, not {given!r:.80}")
    return sorted(set(keys), key=repr)


def _settings(min_size: Any, max_size: Any, checkpoint: Any, seconds: Any) -> _Settings:
    least, most = (
        None if size is None else checked_size(size, name)
        for name, size in (("min_size", min_size), ("max_size", max_size))
    )
    if least and most and least > most:
        raise ValueError(f"min_size={least} is more than max_size={most}")
    if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
        raise TypeError(f"checkpoint must be the path of a directory, not {checkpoint!r:.80}")
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ValueError(f"checkpoint_every must be a number of seconds, not {seconds!r:.80}")
    path = None if checkpoint is None else Path(checkpoint).expanduser().absolute()
    return _Settings(least, most, path, float(seconds))


def elastic(
    step: Callable[[Communicator, State], object],
    state: State,
    *,
    local: Iterable[Any] = (),
    sharded: Iterable[Any] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    min_size: int | None = None,
    max_size: int | None = None,
    **init_kwargs: Any,
) -> State:
    """Join a job, and call `step(comm, state)` until it returns true on all ranks.

    If a rank dies, the rest go back to the last step that all have finished. A later worker with the same job
    name gets that state, and joins in. However the call ends, `state` is that of the last step that counted.

    Args:
        step: It updates `state`, and leaves the shared entries the same on all ranks.
        state: A dict of plain data, arrays, enums, random generators, and objects with `state_dict`.
        local: The keys whose entries belong to each rank.
        sharded: The keys of arrays whose rows are spread over the ranks.
        checkpoint: A directory that all ranks share. The job saves there, and goes on from what it finds.
        checkpoint_every: The seconds between two checkpoints.
        min_size: The fewest ranks that may make a step.
        max_size: The most ranks that the job grows to.
        **init_kwargs: Arguments of `init`.

    Returns:
        `state`, as the last step has left it.

    Raises:
        TypeError: If the state holds something that could not be handed to another process.
        MismatchError: If a step leaves the shared entries different by more than rounding.
        CheckpointError: If the directory cannot be used, or its checkpoint cannot.
        Error: If the job cannot be joined, or cannot go on. An exception of `step` is raised as it is.

    Example:
        nc.elastic(step, {"model": model, "rng": rng, "step": 0}, local=["rng"], checkpoint="checkpoints")
    """
    if not callable(step):
        raise TypeError(f"step must be a function of (comm, state), not {type(step).__name__}")
    if not isinstance(state, dict):
        raise TypeError(f"state must be a dict, not {type(state).__name__}")
    settings, own, spread = (
        _settings(min_size, max_size, checkpoint, checkpoint_every),
        _keys(local, "local"),
        _keys(sharded, "sharded"),
    )
    if both := set(own) & set(spread):
        raise ValueError(f"state[{both.pop()!r}] cannot be both local and sharded")
    arguments = inspect.signature(joining.init).bind(**init_kwargs | {"elastic": True})
    arguments.apply_defaults()
    run = _Run(History(state, own, spread), settings, joining.JoinRequest(**arguments.arguments))
    with contextlib.ExitStack() as stack:
        if run.saver:
            stack.enter_context(run.saver.saving_on_sigterm())
            stack.callback(run.saver.close)
        try:
            run.finish(step)
        except BaseException as error:
            run.abandon(error)
            if isinstance(error, Misfit):
                raise errors.RendezvousError(
                    f"this worker cannot take the job's state: {error}"
                ) from error.__cause__
            raise
        if run.saver and run.comm.rank == 0:
            run.saver.directory.end()
        run.comm.close()
    return state
