"""Python's side of started calls: their handles, their thread, and the errors that no handle has raised."""

import collections
import ctypes
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from ..control.channel import Channel
from ..jit.structs import PyObject
from ..p2p.descriptions import Envelope
from . import queue
from .call import Call, CommState

T = TypeVar("T", covariant=True)


def call_in(held: list[Any]) -> Call:
    """Give the call that a handle's list keeps alive."""
    return Call(ctypes.addressof(ctypes.c_char.from_buffer(held[0])))


class Handle(Generic[T]):
    """A call that is running in the background, or a message that has been posted."""

    __slots__ = ("__weakref__", "_call", "_communicator", "_owner")
    _call: list[Any]
    _communicator: object  # which stays open while this is held
    _owner: Any  # its `Background`, or for a message its `RequestTable`

    def _timeout(self) -> float | None:
        return self._owner.channel.timeout

    def cancel(self) -> bool:
        """Take back a posted receive that no message has matched, and tell whether it is cancelled.

        Its `wait` then gives None. A send or a collective cannot be cancelled.
        """
        return False

    @property
    def envelope(self) -> "Envelope | None":
        """The sender, tag, shape and dtype of a finished receive's message; otherwise None."""
        return None

    def done(self) -> bool:
        """Tell whether the call has finished, on the GPU too if it has work there."""
        return self._can_return() and self._owner.is_off_the_gpu(self._call)

    def _can_return(self) -> bool:
        """Tell whether `wait` would return at once."""
        if not (finished := queue.is_finished(PyObject(id(self._call)))):
            self._owner.hurry()
        return finished

    def wait(self) -> T:
        """Give what the blocking call would have returned, or raise what it would have raised."""
        try:
            return self._owner.result_of(self._call)
        except BaseException as error:
            self._owner.raised(error, queue.is_finished(PyObject(id(self._call))))
            raise


class _Unreported(NamedTuple):
    error: BaseException
    handle: Callable[[], Handle[Any] | None] | None


class Background:
    def __init__(
        self, comm_state: CommState, channel: Channel, give_up: Callable[[BaseException], None]
    ) -> None:
        self._comm_state, self.channel, self._give_up = comm_state, channel, give_up
        self._owners: list[list[Any]] = []
        self._unreported: list[_Unreported] = []
        self._callbacks: dict[int, collections.deque[Callable[[], object]]] = {}  # by the call's number
        self._asking = threading.Lock()
        self.calling_back: int | None = None  # the thread that is in a callback
        self._thread: threading.Thread | None = None
        self.failure_is_known = False  # the caller has seen that the communicator failed, or caused it
        comm_state.queue.owners = PyObject(id(self._owners))

    def start_thread(self) -> None:
        self.result_of = queue.result_of.builtin(self._comm_state.address)
        thread = threading.Thread(
            target=queue.serve, args=(self._comm_state.queue,), name="numbacoll-calls", daemon=True
        )
        self._thread = self._thread or thread
        if not self._thread.ident:
            self._thread.start()
        self._comm_state.queue.has_thread = True

    def is_its_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def hurry(self) -> None:
        """Have the started calls run now. It raises if nothing ever will, as in a forked child."""
        if self._comm_state.unusable:
            raise self._comm_state.owner.value.failure()
        self._wake()

    def _wake(self) -> None:
        queue.wake(self._comm_state.queue)

    def after(self, held: list[Any], callback: Callable[[], object]) -> bool:
        """Have a function called once a started call has run, and before the next. False if that is past.

        It runs on the thread that has the queue, and may make calls through `Dispatcher.call_in_callback`.
        """
        call = call_in(held)
        with self._asking:  # so the runner, which has seen the request, finds the function
            if is_in_time := queue.ask_for_callbacks(call):
                self._callbacks.setdefault(call.number, collections.deque()).append(callback)
        return is_in_time

    def is_idle(self) -> bool:
        return self._comm_state.queue.finished.value == self._comm_state.queue.started.value

    def last_started(self) -> list[Any] | None:
        """Give the newest started call, unless all have finished."""
        return next(iter(self._owners[-1:]), None)

    def _next_callback(self, number: int) -> Callable[[], object] | None:
        with self._asking:
            if callbacks := self._callbacks.get(number):
                return callbacks.popleft()
            self._callbacks.pop(number, None)
            return None

    def call_back(self, number: int) -> None:
        """Run a call's callbacks. An exception fails the communicator, and the rest still run."""
        try:
            self.calling_back = threading.get_ident()
            while callback := self._next_callback(number):
                callback()
        except BaseException as error:
            self._give_up(error)
            if not self.is_its_thread():
                raise
            self.call_back(number)
        finally:
            self.calling_back = None

    def error_of(self, held: list[Any]) -> BaseException | None:
        """Take the error of a call that has run, if it has one. Unlike `wait`, a callback may do so."""
        if not (error := call_in(held).error):
            return None
        self.raised(error.value, True)
        return error.value

    def is_off_the_gpu(self, held: list[Any]) -> bool:
        router = self._comm_state.router.value
        return not router.unjoined or router.gpu.started.is_finished(call_in(held).number)

    def failed(self, call: Call, error: BaseException) -> None:
        """Keep a started call's error for its handle."""
        call.arena.held.value.append(error)
        call.error = PyObject(id(error))
        self._unreported.append(_Unreported(error, call.handle.value if call.handle else None))
        self._comm_state.has_unreported = True

    def forget(self, error: BaseException) -> None:
        self._unreported = [entry for entry in self._unreported if entry.error is not error]
        self._comm_state.has_unreported = bool(self._unreported)

    def raised(self, error: BaseException, finished: bool) -> None:
        """Note that a handle's `wait` has raised.

        Leaving an unfinished call fails it, as with a blocking one.
        """
        self.forget(error)
        if not finished:
            self._give_up(error)
        self.failure_is_known |= bool(self._comm_state.engine.status.failed.value)

    def _raise_first(self, entries: list[_Unreported]) -> None:
        if entries and not self.failure_is_known:
            for entry in entries:
                self.forget(entry.error)
            entries[0].error.add_note(
                "This is the error of a started call or posted message, whose handle was not waited for."
            )
            raise entries[0].error

    def raise_dropped(self) -> None:
        """Raise the errors whose handles are gone, so that nothing else could raise them."""
        self._raise_first([entry for entry in self._unreported if entry.handle and entry.handle() is None])

    def raise_unreported(self) -> None:
        self._raise_first(list(self._unreported))

    def close(self) -> None:
        if self._thread and self._thread.ident:
            self._comm_state.queue.closing.value = 1
            self._wake()
            self._thread.join()
