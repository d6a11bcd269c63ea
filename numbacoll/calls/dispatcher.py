"""`Dispatcher`: Python's side of a communicator's calls, which compiled code turns to when one goes wrong."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import errors
from ..backends.routing import Options, Router
from ..collectives.check import Disagreement
from ..collectives.engine import Engine
from ..fused import recording
from ..jit.functions import load_with_callees
from ..jit.structs import PyObject, Words
from ..numerics.ops import signature
from ..p2p import polling
from ..p2p.blocking import MessageDisagreement, exchange
from ..p2p.messenger import Messenger
from ..pyobjects.arena import keep
from ..pyobjects.pytrees import PyTree
from ..pyobjects.work import add_python
from ..system.resources import is_shortage
from ..tracing.recorder import OwnedTrack
from ..transport import steps
from ..transport.shm import abort_flag
from ..transport.state import Waiter
from . import from_python, handles, mismatch, operations, queue, tracing
from .background import Background, Handle
from .bind import composite, messages, objects, shared_outputs
from .call import (
    BINDING,
    COLLECTIVE,
    IN_STEP,
    MESSAGE,
    OPEN,
    OUTSIDE,
    STARTED,
    Call,
    CommState,
    Operation,
)
from .requests import RequestTable

T = TypeVar("T")

_CLOSING_SECONDS = 0.1  # for other threads to leave their calls on requests
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class _Description(NamedTuple):
    """What a rank says of its call after a check has failed."""

    text: str
    refuses: bool = False
    sharing: str = ""  # the rest of the text
    pairs: Sequence[Sequence[int]] = ()  # of the leaves that share memory


class PythonCall:
    """A call that Python puts together. Until its first exchange, an exception refuses the call."""

    def __init__(self, dispatcher: "Dispatcher", call: Call) -> None:
        self._dispatcher, self._call = dispatcher, call

    def _open(self, text: str) -> None:
        call = self._call
        keep(call.arena, PyObject(id(text)))
        call.engine.status.entered += call.uncounted
        call.text, call.uncounted, call.stage = PyObject(id(text)), False, OPEN

    def agree(self, text: str) -> None:
        self._open(text)
        self._dispatcher.agree(text)

    def share(self, text: str, value: Any) -> list[Any]:
        self._open(text)
        return self._dispatcher.share(text, value)

    def end(self) -> None:
        """Note that every rank has seen all of the call, so that a later exception is only its result."""
        self._call.stage = IN_STEP

    def prepare_again(self) -> None:
        """Let an exception refuse the call again, until the next exchange."""
        self._call.stage = BINDING


class Dispatcher:
    def __init__(
        self, engine: Engine, connections: Messenger, options: Options, first_local_rank: int
    ) -> None:
        self.engine, self.connections, self.channel = engine, connections, connections.channel
        self.comm_state = comm_state = CommState.new()
        comm_state.owner, comm_state.engine = PyObject(id(self)), engine
        self.router = Router(self, options, first_local_rank)
        comm_state.router, comm_state.drivers = PyObject(id(self.router)), PyObject(id(self.router.drivers))
        comm_state.has_backend, comm_state.unjoined = (
            self.router.takes_host_arrays,
            PyObject(id(self.router.unjoined)),
        )
        self.background = Background(comm_state, self.channel, self.give_up)
        self.request_table = RequestTable(comm_state, connections, self.background)
        self.call = from_python.blocking.builtin(comm_state.address)
        self.inner = from_python.inner.builtin(comm_state.address)
        self.unusable: str | None = None
        # An adapter may set this. It gets a call's error, and whether that is of a collective.
        self.reword: Callable[[Any, bool], Any] = lambda error, is_collective: error
        self.communicator: Callable[[], object] = lambda: None  # a weak reference; see `lifetime`
        connections.describe_call, connections.caller_is_waiting = (
            self._describe_wait,
            self._caller_is_waiting,
        )
        connections.has_background_messages = lambda: (
            comm_state.queue.finished.value < comm_state.queue.after_programs
        )
        connections.timeout_of = lambda waiter: Call(waiter.caller).timeout if waiter.caller else 0
        self.channel.waits.called = self._called
        _dispatchers.add(self)

    def trace_into(self, tracks: list[OwnedTrack]) -> None:
        self._tracks = tracks  # the call that closes them still writes there
        tracing.switch_on(self.comm_state, *(owned.track for owned in tracks))

    # Making calls

    @functools.cached_property
    def post(self) -> Callable[..., Handle[Any]]:
        return handles.post.builtin(self.comm_state.address)

    @functools.cached_property
    def send(self) -> Callable[..., Handle[None]]:
        return handles.send.builtin(self.comm_state.address)

    @functools.cached_property
    def call_in_callback(self) -> Callable[..., Any]:
        return from_python.in_callback.builtin(self.comm_state.address)

    @functools.cached_property
    def _started(self) -> Callable[..., list[Any]]:
        return from_python.started.builtin(self.comm_state.address)

    def start(self, operation: int, *args: Any) -> Handle[Any]:
        handle: Handle[Any] = Handle()
        handle._owner, handle._communicator = self.background, self.communicator()
        handle._call = self._started(operation, *args, weakref.ref(handle))
        return handle

    def collectively(self, name: str, function: Callable[[PythonCall], T]) -> T:
        """Run a collective that Python makes, as one transaction after the started calls."""
        return self.call(composite.IN_PYTHON, name, function)

    def locally(self, name: str, function: Callable[[], T]) -> T:
        """Hold the communicator, after the started calls, even if it has failed."""
        return self.call(composite.LOCALLY, name, lambda python_call: function())

    def python_call(self, call: Call) -> PythonCall:
        return PythonCall(self, call)

    # Parts of a call that is under way. They raise `Disagreement`.

    def agree(self, text: str) -> None:
        self.inner(composite.AGREE, signature(text))

    def share(self, text: str, value: Any) -> list[Any]:
        """Gather every rank's plain data."""
        return self.inner(objects.SHARE, value, signature(text))

    def swap(self, mine: Any, dst: int | None, theirs: Any, src: int | None) -> None:
        """Send and receive NumPy arrays over our own links, whatever the back end."""
        self.inner(messages.SWAP, mine, dst, theirs, src)

    def on_host(self, name: str, *args: Any) -> Any:
        """Make that collective on NumPy arrays over our own links, whatever the back end."""
        return self.inner(operations.TABLE[name].address, *args)

    # What a back end asks for

    def hosts(self) -> list[int]:
        return self.connections.machines.host_of

    def started_count(self) -> int:
        return self.comm_state.queue.started.value

    # What compiled code asks for

    def prepare_for_messages(self) -> None:
        """Root may yet become a user who cannot read the cache, so it loads their rare paths now."""
        if os.geteuid() == 0:
            load_with_callees(
                exchange,
                polling.advance,
                *(Operation(x).bind.declaration.value for x in (handles.POLL, messages.REFUSAL)),
            )
            load_with_callees(*self.connections.link_functions())

    def describe_call(self) -> str:
        return self._describe_wait(self.engine)[0]

    def _describe_wait(self, waiter: Waiter) -> tuple[str, str | None]:
        """Give the text of a call that has stalled, and the name of any algorithm that it has chosen."""
        call, algorithm = Call(waiter.caller), self.engine.algorithm
        return mismatch.text_of(call) if call else "joining", algorithm.value if algorithm else None

    def _caller_is_waiting(self, waiter: Waiter) -> bool:
        """Tell whether the user's thread is held up by a wait. Otherwise it may yet post a message."""
        return (
            not self.background.is_its_thread()
            or Call(self.engine.caller).number < self.comm_state.queue.awaited
        )

    def _called(self) -> int:
        """Count the collectives that have been called, or more while a started one is running."""
        unfinished = self.comm_state.queue.started.value - self.comm_state.queue.finished.value
        return unfinished + self.channel.status.entered

    def check_recordable(self, call: Call) -> None:
        name, reason = composite.name_of(call), call.operation.not_recordable.value
        if call.mode == STARTED:
            name, reason = f"a non-blocking {name}", OUTSIDE
        if reason:
            raise TypeError(f"{name} cannot be recorded{reason}")
        if (recorder := recording.current()) and recorder.owner is not self:
            raise TypeError(f"{name} cannot be recorded here; record it with its own communicator's record()")
        if self.unusable:
            raise self.unavailable()

    def record(self, call: Call) -> None:
        if call.has_scalars:
            name = call.operation.name.value
            raise TypeError(
                f"{name} of a scalar cannot be recorded, since it would be frozen, nor of an immutable "
                "array; use an array that can be written"
            )
        recording.add(call, [])

    def unavailable(self) -> errors.Error:
        if self.unusable:
            return self.reword(errors.Error(f"the communicator {self.unusable}"), True)
        busy = errors.Busy("the communicator is in use by another thread; it serves one at a time")
        return self.reword(busy, True)

    def failure(self) -> errors.Error:
        """Give the first cause, once the communicator has failed."""
        return self.unavailable() if self.unusable else self.channel.abort("a call was interrupted").error()

    # Exceptions

    def give_up(self, error: BaseException) -> None:
        """Abort the communicator, since a rank that leaves a call half done is never in step again."""
        if not self.unusable:
            abort_flag.declare(self.engine)
            self.channel.give_up(error)
            self.connections.stop()

    def handle_error(
        self, error: BaseException, address: int, is_queued: bool, interrupted: bool
    ) -> BaseException:
        """Decide what a call's exception means for the other ranks, and give the one to raise.

        Every exception of every call comes here. A call `is_queued` if it was being run from the queue. If
        handling is `interrupted` by another exception, that one comes here in turn.
        """
        call = Call(address)
        if call.mode == STARTED and self.router.gpu:
            self.router.gpu.started.cancel(call.number if is_queued else self.started_count())
        if interrupted:
            in_step = call.stage == IN_STEP
        else:
            error, in_step = self._bring_in_step(call, error)
        if not in_step or not isinstance(error, Exception):
            self.give_up(error)
            if is_shortage(error):  # as when the call's code could not be read from the cache
                error = self.failure()
        if call.mode != STARTED or is_queued:  # otherwise another thread may be using its waiter
            self.connections.end_stall(call.waiter)
        self.channel.job.spread_failures()
        if self.channel.liveness.failure and not self.unusable:
            self._stop_messages()  # the caller may now reuse its arrays
        if is_queued:
            own = isinstance(error, errors.Error) or self.background.is_its_thread()
            self.background.failed(call, error if own else self.failure())
        elif self.channel.liveness.failure:
            self.background.failure_is_known = True
        return error if is_queued else self.reword(error, call.operation.scope == COLLECTIVE)

    def _stop_messages(self) -> None:
        self.connections.stop()
        if self.connections.has_single_copy_pending():
            abort_flag.declare(self.engine)

    def raise_unless_harmless(self, call: Call, error: BaseException) -> None:
        """Raise a rooted call's error, unless the ranks differ only in sharing that harms no output."""
        if not isinstance(error, Disagreement):
            raise error
        if mismatched := self._explain(call):
            call.stage = IN_STEP
            raise mismatched

    def _bring_in_step(self, call: Call, error: BaseException) -> tuple[BaseException, bool]:
        """Give the error for the caller, and whether the other ranks can go on."""
        if isinstance(error, Disagreement):
            if call.codec:
                call.codec.value._forget_if_unused()
            return self._explain(call) or error, True
        if isinstance(error, MessageDisagreement):
            error = mismatch.of_message(error.args[0], self.channel.node.name)
            if call.operation.scope != COLLECTIVE:
                return error, True
            self.give_up(error)  # in a program, whose earlier steps have written their results
            return self.failure(), False
        if call.stage == BINDING and isinstance(error, Exception):
            self._refuse(call, error)
            return error, True
        return error, call.stage == IN_STEP or isinstance(error, errors.UnanimousError)

    def _descriptions(self, mine: _Description) -> list[_Description]:
        return [_Description(*description) for description in self.share("accounts", tuple(mine))]

    def _explain(self, call: Call) -> Exception | None:
        """Compare the ranks' calls after a failed check.

        Give None if they differ only in harmless sharing.
        """
        sharing = shared_outputs.text_of(call), shared_outputs.pairs_of(call)
        descriptions = self._descriptions(_Description(mismatch.without_sharing(call), False, *sharing))
        is_one_call = len({description.text for description in descriptions}) == 1
        if is_one_call and shared_outputs.is_harmless(
            call, [description.pairs for description in descriptions]
        ):
            return None
        refused = [rank for rank, description in enumerate(descriptions) if description.refuses]
        texts = [description.text + description.sharing for description in descriptions]
        return mismatch.explain(self.channel.status.entered, texts, refused, self.channel.node.name)

    def _refuse(self, call: Call, error: Exception) -> None:
        """Tell the ranks that are waiting for this call why it will not come."""
        reason = f"{type(error).__name__}: {error}"
        if call.operation.scope == MESSAGE:
            with contextlib.suppress(MessageDisagreement):
                self.inner(messages.REFUSAL, *messages.refusal_of(call, reason))
        if call.operation.scope != COLLECTIVE:
            return
        text = f"{composite.name_of(call)}: {reason}"

        def fail_check() -> None:
            with contextlib.suppress(Disagreement):
                self.inner(composite.FAIL_CHECK)
            self._descriptions(_Description(text, refuses=True))

        call.first, call.has_check, call.text = steps.Step(0), False, PyObject(id(text))
        call.resume, call.finish, call.pytree = 0, 0, PyTree(0)
        keep(call.arena, call.text)
        if call.mode == STARTED:
            add_python(call, PyObject(id(fail_check)))
            queue.add(call)
        else:
            self.channel.status.entered += call.uncounted
            fail_check()

    # The end

    def close(self) -> None:
        """Close it, on the thread that has its lock. It raises `Busy` if another is waiting for a message."""
        self._finish_last_sends()
        self._exclude_visitors()
        self._read_last_messages()
        self._disown("is closed")
        self.background.close()
        self._stop_messages()
        self.request_table.close()
        self.router.close()
        self.channel.close()

    def _finish_last_sends(self) -> None:
        if not self.channel.status.failed.value and (sends := self.request_table.last_sends()):
            addresses = Words.of([send.address for send in sends])
            try:
                self.call(handles.LAST_WAIT, addresses.address, len(sends))
            except errors.RankError as error:
                self.request_table.losses.append(f"sends that were never received ({error})")

    def _exclude_visitors(self) -> None:
        self.comm_state.unusable, began = True, time.monotonic()
        while self.comm_state.visitors.value:
            if not self.channel.status.failed.value and time.monotonic() - began > _CLOSING_SECONDS:
                self.comm_state.unusable = False
                raise self.unavailable()
            time.sleep(0.001)

    def _read_last_messages(self) -> None:
        """Read the messages that have arrived, so that the close can tell of those never received."""
        if self.connections.has_callers() and not self.channel.status.failed.value:
            with contextlib.suppress(errors.Error, OSError):
                self.inner(handles.POLL)

    def _disown(self, reason: str) -> None:
        self.unusable, self.comm_state.unusable = reason, True


def _disown_after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher._disown("belongs to the parent of this forked process")


os.register_at_fork(after_in_child=_disown_after_fork)
