"""Python's side of posted messages: their handles, and what becomes of those that nobody waits for."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .. import errors
from ..jit.structs import PyObject
from ..p2p.blocking import NO_PEER
from ..p2p.diagnostics import text_of
from ..p2p.state import ANY_SOURCE, MISMATCHED, Request
from ..transport.connections import Connections
from ..transport.shm import abort_flag
from . import handles, mismatch, posting
from .background import Background, Handle, call_in
from .call import Call, CommState

T = TypeVar("T")

_REVIEW_BYTES = 8 << 20
DROPPED_BYTES = 32 << 20  # that unfinished sends without a handle may keep alive


class RequestTable:
    def __init__(self, comm_state: CommState, connections: Connections, background: Background) -> None:
        self._comm_state, self._post, self._background = comm_state, connections.diagnostics, background
        self.channel = connections.channel
        self._losses: list[str] = []
        comm_state.request_table, comm_state.handle_type = PyObject(id(self)), PyObject(id(MessageHandle))
        self._sent: MessageHandle[None] = MessageHandle()
        self._sent._call, self._sent._owner = [], self
        comm_state.sent = PyObject(id(self._sent))
        comm_state.review_at = _REVIEW_BYTES
        self.attend: Callable[..., int] = handles.attend.lazy_builtin(comm_state.address, self, "attend")
        self.results_of: Callable[..., list[Any] | None] = handles.results_of.lazy_builtin(
            comm_state.address, self, "results_of"
        )

    def _note_error(self, call: Call) -> None:
        if (request := Request(call.argument)).match == MISMATCHED and not call.error:
            error = mismatch.of_message(self._post.notes_on(request), self.channel.node.name)
            self._background.failed(call, error)

    def error_of(self, held: list[Any]) -> BaseException:
        """Of a message that has finished, and not matched."""
        self._note_error(call := call_in(held))
        posting.forget(call)
        self._background.forget(call.error.value)
        return call.error.value

    def is_over(self, held: list[Any]) -> bool:
        request = Request(call_in(held).argument)
        return not request or bool(request.done.value)

    def peer_of(self, held: list[Any]) -> int:
        """Of a message that has finished."""
        return Request(call_in(held).argument).peer_state.peer

    def cannot_come(self, held: list[Any]) -> bool:
        """Whether every rank that could finish it has left."""
        if not (departed := self.channel.liveness.departed):
            return False
        peer = NO_PEER if self.is_over(held) else Request(call_in(held).argument).peer
        return len(departed) == self.channel.size - 1 if peer == ANY_SOURCE else peer in departed

    # For the communicator's holder

    def _posted(self) -> list[Call]:
        """The newest first."""
        calls = [self._comm_state.posted]
        while calls[-1]:
            calls.append(calls[-1].next)
        return calls[:-1]

    def note_errors(self) -> None:
        """Let go of the messages that have finished, and keep their errors."""
        for call in reversed(self._posted()):
            if Request(call.argument).done.value:
                self._note_error(call)
                if call.finish:
                    with contextlib.suppress(errors.Error):  # the communicator has then failed
                        posting.deliver_arrived(call)
                posting.forget(call)

    def review(self) -> Request:
        """A send to wait for, if those without a handle keep too much alive. Null otherwise."""
        self.note_errors()
        total, middle = 0, Request(0)
        for call in self._posted():
            if call.handle and call.handle.value() is None:
                total += call.weight
                if not middle and total > DROPPED_BYTES // 2:
                    middle = Request(call.argument)
        held_bytes = self._comm_state.posted_bytes
        self._comm_state.review_at = held_bytes + max(_REVIEW_BYTES, held_bytes // 2)
        return middle if total > DROPPED_BYTES else Request(0)

    def close(self) -> None:
        """Once nothing runs the engine any more."""
        self.note_errors()
        if self._post.has_single_copy_pending():
            abort_flag.declare(self._comm_state.engine)
        if unfinished := self._posted()[::-1]:
            texts = "; ".join(text_of(Request(call.argument)) for call in unfinished[:3])
            self.note_loss(f"posted messages unfinished: {len(unfinished)} ({texts})")
        for call in unfinished:
            posting.forget(call)
        if unreceived := self._post.clear():
            self.note_loss(f"messages that it never received: {unreceived}")

    def note_loss(self, text: str) -> None:
        if not self.channel.liveness.failure:
            self._losses.append(text)

    def warn_of_losses(self) -> None:
        if self._losses:
            text = f"rank {self.channel.rank} closed its communicator with {' and '.join(self._losses)}"
            warnings.warn(text, RuntimeWarning, 4)


class MessageHandle(Handle[T]):
    __slots__ = ()
    _owner: RequestTable

    def done(self) -> bool:
        if not self._call:
            return True
        request_table = self._owner
        try:
            method = posting.WAIT_ANY if request_table.cannot_come(self._call) else posting.POLL
            return request_table.attend(method, (self,)) == 0
        except errors.Busy:
            return request_table.is_over(self._call) and not call_in(self._call).finish
        except errors.Error:  # `wait` raises it too
            return True

    def _can_return(self) -> bool:
        return self.done()

    def wait(self) -> T:
        results_of = self._owner.results_of
        if results := results_of(posting.WAIT_ALL, (self,)):
            return results[0]
        raise self._owner.error_of(self._call)


_LONGEST_SLEEP = 0.002


def _poll(handles: Sequence[Handle[Any]], wants_all: bool) -> list[bool]:
    """Give which are done, once all or any are. After the shortest timeout, it waits for the first left.

    For all, it is enough that their `wait` can return, since that orders the streams behind any GPU work.
    """
    if strangers := [handle for handle in handles if not isinstance(handle, Handle)]:
        raise TypeError(f"only handles can be waited for, not {type(strangers[0]).__name__}")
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
    """Every handle's result, in order. It raises the first error, and the rest can still be waited for."""
    given = tuple(handles)
    if not given:
        return []
    first = given[0]
    if type(first) is MessageHandle:
        results_of = first._owner.results_of
        if results := results_of(posting.WAIT_ALL, given):
            return results
    _poll(given, wants_all=True)
    return [handle.wait() for handle in given]


def wait_any(handles: Iterable[Handle[Any]]) -> int:
    """The index of the first that has finished, whose `wait()` then returns at once."""
    if not (given := tuple(handles)):
        raise ValueError("wait_any needs at least one handle")
    tables = {handle._owner if type(handle) is MessageHandle else None for handle in given}
    if (request_table := tables.pop()) and not tables:
        return request_table.attend(posting.WAIT_ANY, given)
    return _poll(given, wants_all=False).index(True)
