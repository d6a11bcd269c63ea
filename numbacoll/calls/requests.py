"""Python's side of posted messages: their handles, waiting for several, and those that nobody waits for."""

import contextlib
import functools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .. import errors
from ..buffers import views
from ..jit.structs import PyObject, layout_of
from ..p2p import requests
from ..p2p.blocking import NO_PEER
from ..p2p.descriptions import Envelope, text_of
from ..p2p.messenger import Messenger
from ..p2p.protocol import ANY_SOURCE, OBJECT, RECEIVES
from ..p2p.state import CANCELLED, MATCHED, MISMATCHED, UNDECIDED, Request
from . import handles as entries
from . import mismatch
from .background import Background, Handle, call_in
from .bind import posted
from .call import Call, CommState

T = TypeVar("T")

_IS_TAKEN = layout_of(Call).fields["is_taken"][0] + 7 * (sys.byteorder == "big")
_REVIEW_BYTES = 8 << 20
DROPPED_BYTES = 32 << 20  # that unfinished sends without a handle may keep alive


def _request_in(held: list[Any]) -> Request:
    return Request(call_in(held).argument if held else 0)


class RequestTable:
    """Any thread may use it. A call is known here by the list that keeps it alive."""

    def __init__(self, comm_state: CommState, messenger: Messenger, background: Background) -> None:
        self._comm_state, self._messenger, self._background = comm_state, messenger, background
        self.channel = messenger.channel
        self.losses: list[str] = []
        # As in MPI: any number of sends may lack a handle, the close waits for all, and polling never raises
        # for a peer that has closed.
        self.is_patient = False
        self._untaken = 0  # messages that came to receives whose handles were then dropped
        self._sent: MessageHandle[None] = MessageHandle()
        self._sent._call, self._sent._owner = [], self
        comm_state.request_table, comm_state.sent = PyObject(id(self)), PyObject(id(self._sent))
        comm_state.handle_type = PyObject(id(MessageHandle))
        comm_state.allocating_handle_type = PyObject(id(_AllocatingHandle))
        comm_state.review_at = _REVIEW_BYTES

    @functools.cached_property
    def wait(self) -> Callable[..., int]:
        return entries.wait.builtin(self._comm_state.address)

    @functools.cached_property
    def results_of(self) -> Callable[..., list[Any] | None]:
        return entries.results_of.builtin(self._comm_state.address)

    def _note_error(self, call: Call) -> None:
        if (request := Request(call.argument)).match == MISMATCHED and not call.error:
            error = mismatch.of_message(self._messenger.describe_mismatch(request), self.channel.node.name)
            self._background.failed(call, error)

    def error_of(self, held: list[Any]) -> BaseException:
        """Give the error of a message that has finished, and not matched."""
        self._note_error(call := call_in(held))
        posted.forget(call)
        self._background.forget(call.error.value)
        return call.error.value

    def cannot_come(self, held: list[Any]) -> bool:
        """Tell whether every rank that could finish a message has left."""
        if self.is_patient or not (departed := self.channel.liveness.departed):
            return False
        peer = request.peer if (request := _request_in(held)) and not request.done.value else NO_PEER
        return len(departed) == self.channel.size - 1 if peer == ANY_SOURCE else peer in departed

    def cancel(self, held: list[Any]) -> bool:
        request = _request_in(held)
        is_waiting = request and request.match == UNDECIDED and not self._comm_state.unusable
        if is_waiting and requests.cancel(self._comm_state.engine, request):
            posted.forget(call_in(held))
        return bool(request) and request.match == CANCELLED

    def drop(self, held: list[Any]) -> None:
        """Cancel a receive whose result nobody can get at any more, or else count its message as lost."""
        if (
            self._messenger.matcher.lock.value == threading.get_ident()
        ):  # the collector has interrupted a pass
            threading.Thread(target=self.drop, args=(held,), name="numbacoll-cancel", daemon=True).start()
        elif not self.cancel(held) and _request_in(held).match == MATCHED:
            self._untaken += 1

    def _posted(self) -> list[list[Any]]:
        """List the calls that are posted, the newest first."""
        found: list[list[Any]] = []
        if self._comm_state.posted:
            posted.list_posted(self._comm_state, PyObject(id(found)))
        return found

    def unfinished(self) -> list[Request]:
        return [request for held in self._posted() if not (request := _request_in(held)).done.value]

    def last_sends(self) -> list[Request]:
        """List the sends that the close waits for. Their caller may take overtaken ones to have gone."""
        if self.is_patient:
            return [request for request in self.unfinished() if not request.flags & RECEIVES]
        return self._messenger.overtaken_sends()

    def note_errors(self) -> None:
        """Let go of the messages that have finished, and keep their errors."""
        for held in reversed(self._posted()):
            if _request_in(held).done.value:
                self._note_error(call := call_in(held))
                if call.finish:
                    with contextlib.suppress(errors.Error):  # the communicator has then failed
                        posted.deliver_arrived(call)
                posted.forget(call)

    def review(self, kept: list[object]) -> Request:
        """Give a send to wait for, if those without a handle keep too much alive. `kept` then holds it."""
        self.note_errors()
        total, middle = 0, list[Any]()
        for held in self._posted():
            if (call := call_in(held)).handle and call.handle.value() is None:
                total += call.weight
                middle = middle or (held if total > DROPPED_BYTES // 2 else [])
        held_bytes = self._comm_state.posted_bytes
        self._comm_state.review_at = held_bytes + max(_REVIEW_BYTES, held_bytes // 2)
        kept[:] = [middle] * (total > DROPPED_BYTES and not self.is_patient)
        return _request_in(middle if kept else [])

    def close(self) -> None:
        """Let go of everything, once the messenger has stopped."""
        self.note_errors()
        if unfinished := self._posted()[::-1]:
            texts = "; ".join(text_of(_request_in(held)) for held in unfinished[:3])
            self.note_loss(f"posted messages unfinished: {len(unfinished)} ({texts})")
        for held in unfinished:
            posted.forget(call_in(held))
        if unreceived := self._messenger.clear() + self._untaken:
            self.note_loss(f"messages that it never received: {unreceived}")

    def note_loss(self, text: str) -> None:
        if not self.channel.liveness.failure:
            self.losses.append(text)

    def warn_of_losses(self) -> None:
        if self.losses:
            text = f"rank {self.channel.rank} closed its communicator with {' and '.join(self.losses)}"
            warnings.warn(text, RuntimeWarning, 4)


class MessageHandle(Handle[T]):
    __slots__ = ()
    _owner: RequestTable

    def done(self) -> bool:
        if not self._call:
            return True
        try:
            operation = entries.WAIT_ANY if self._owner.cannot_come(self._call) else entries.POLL
            return self._owner.wait(operation, (self,)) == 0
        except errors.Busy:  # another thread is trying to close the communicator
            return False
        except errors.Error:  # `wait` raises it too
            return True

    _can_return = done

    def wait(self) -> T:
        results_of = self._owner.results_of
        if results := results_of(entries.WAIT_ALL, (self,)):
            return results[0]
        raise self._owner.error_of(self._call)

    def cancel(self) -> bool:
        return self._owner.cancel(self._call)

    @property
    def envelope(self) -> Envelope | None:
        request = _request_in(self._call)
        if not (request and request.flags & RECEIVES and request.done.value and request.match == MATCHED):
            return None
        if request.flags & OBJECT:
            return Envelope(request.matched_peer, request.matched_tag, None, None)
        shape, dtype = views.shape_of(request.buffer), request.buffer.element.dtype.value
        return Envelope(request.matched_peer, request.matched_tag, shape, dtype)


class _AllocatingHandle(MessageHandle[T]):
    """The handle of a receive that makes its own result, to which nothing else leads."""

    __slots__ = ()

    def __del__(self) -> None:
        if not self._call[0][_IS_TAKEN]:  # the list begins with the call's own bytes
            self._owner.drop(self._call)


_LONGEST_SLEEP = 0.002


def _poll(handles: Sequence[Handle[Any]], wants_all: bool) -> list[bool]:
    """Give which are done, once all or any are. After the shortest timeout, it waits for the first left.

    For all, it is enough that their `wait` can return, since that orders the streams behind any GPU work.
    """
    if others := [handle for handle in handles if not isinstance(handle, Handle)]:
        raise TypeError(f"only handles can be waited for, not {type(others[0]).__name__}")
    began = time.monotonic()
    timeout = min(handle._timeout() or math.inf for handle in handles)
    while not (all if wants_all else any)(
        done := [h._can_return() if wants_all else h.done() for h in handles]
    ):
        waited = time.monotonic() - began
        if waited > timeout:
            handles[done.index(False)].wait()
        time.sleep(min(waited / 8, _LONGEST_SLEEP))
    return done


def wait_all(handles: Iterable[Handle[T]]) -> list[T]:
    """Wait for every handle.

    Args:
        handles: Those of started calls and posted messages, of any communicators.

    Returns:
        Their results, in order.

    Raises:
        Error: The first that a handle's `wait` raises. The rest can still be waited for.

    Example:
        nc.wait_all([comm.irecv(halo, left), comm.isend(edge, right)])
    """
    given = tuple(handles)
    if not given:
        return []
    first = given[0]
    if isinstance(first, MessageHandle):
        results_of = first._owner.results_of
        if results := results_of(entries.WAIT_ALL, given):
            return results
    _poll(given, wants_all=True)
    return [handle.wait() for handle in given]


def wait_any(handles: Iterable[Handle[Any]]) -> int:
    """Wait until one of the handles has finished.

    Args:
        handles: Those of started calls and posted messages, of any communicators.

    Returns:
        The index of the first that has finished, whose `wait` then returns or raises at once.

    Raises:
        ValueError: If there are no handles.

    Example:
        result = handles.pop(nc.wait_any(handles)).wait()
    """
    if not (given := tuple(handles)):
        raise ValueError("wait_any needs at least one handle")
    tables = {handle._owner if isinstance(handle, MessageHandle) else None for handle in given}
    if (request_table := tables.pop()) and not tables:
        return request_table.wait(entries.WAIT_ANY, given)
    return _poll(given, wants_all=False).index(True)
