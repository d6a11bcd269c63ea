"""`Request` and `Prequest`, on the engine's handles."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from .. import errors
from ..calls.background import Handle, call_in
from ..calls.handles import WAIT_ALL
from ..calls.requests import wait_any
from ..p2p import state as p2p
from .constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, PROC_NULL, SUCCESS, UNDEFINED
from .contexts import CommContext
from .exceptions import MPIError, leave_out
from .handles import MpiHandle, Referent
from .status import Status

Statuses = list[Status] | None
SEND, RECEIVE, COLLECTIVE = range(3)


class Pending(Referent):
    """What a request refers to."""

    restart: "Callable[[], Pending] | None" = None  # of a persistent one
    tag: int | None = None  # of a message that has another in the engine
    _result: Any = None

    def __init__(
        self, context: CommContext, handle: Handle[Any] | None, kind: int, finish: Any = None
    ) -> None:
        """With no `handle` it is inactive. `finish` turns the engine's result into the program's."""
        self.context, self.handle, self.kind, self.finish = context, handle, kind, finish

    def wait(self, status: Status | None) -> Any:
        """Give its result once it has finished. It may be asked again."""
        assert self.handle
        try:
            result = self.handle.wait()
        except errors.Error as own:
            error = self.context.reworded(own, self.kind == COLLECTIVE)
            if status is not None:
                self._describe(status)
                status.error = int(error)  # type: ignore[call-overload]
            raise error from None
        if status is not None:
            self._describe(status)
        if finish := self.finish:
            self.finish = None
            self._result = finish(result)
        return self._result

    def is_taken(self) -> bool:
        """Take a message that nobody wants, if it has come, and tell whether it has."""
        assert self.handle
        if is_done := self.handle.done():
            self.handle.wait()
        return is_done

    def _describe(self, status: Status) -> None:
        _clear(status)
        if self.kind != RECEIVE or not self.handle:
            return
        if not (request := p2p.Request(call_in(self.handle._call).argument)):
            status.source = PROC_NULL
        elif request.match == p2p.CANCELLED:
            status.cancelled = True
        elif request.match != p2p.UNDECIDED:
            status.source, status.count = (
                request.matched_peer - self.context.remote.start,
                request.matched_length,
            )
            status.tag = request.matched_tag if self.tag is None else self.tag


def _clear(status: Status | None) -> None:
    if status is not None:
        status.source, status.tag, status.error = ANY_SOURCE, ANY_TAG, SUCCESS
        status.count, status.cancelled = 0, False


def _fitted(statuses: Statuses, count: int) -> Sequence[Status | None]:
    """Give a status or None for each of that many requests. A list that is too short grows."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(count - len(statuses))]
    return [*(statuses or ()), *[None] * count]


def _active(requests: Sequence["Request"]) -> list[int]:
    return [i for i, request in enumerate(requests) if request._state is not None and request._state.handle]


def _await_any(requests: Sequence["Request"], active: list[int]) -> int:
    states = [requests[i]._state for i in active]
    try:
        return active[wait_any([state.handle for state in states])]
    except errors.Error as error:
        raise states[0].context.reworded(error, False) from None


def _all(requests: Sequence["Request"], statuses: Sequence[Status | None], keeps: bool = False) -> list[Any]:
    """Finish all of them, and only then raise the first error."""
    results, first = [], None
    for request, status in zip(requests, statuses):
        try:
            results.append(request._finish(status, keeps))
        except MPIError as error:
            first = error if first is None else first
    if first is not None:
        raise first
    return results


def _wait_plainly(requests: Sequence["Request"]) -> bool:
    """Finish a halo exchange's requests in one call, or give False unless all are such, and succeed."""
    handles = []
    for request in requests:
        if (state := request._state) is None or state.finish or not state.handle:
            return False
        handles.append(state.handle)
    if not handles or not state.context.dispatcher.request_table.results_of(WAIT_ALL, tuple(handles)):
        return False
    for request in requests:
        if (state := request._state) is not None and state.restart:
            state.handle = None
        else:
            request._state = None
    return True


def _any(
    requests: Sequence["Request"], status: Status | None, waits: bool, keeps: bool = False
) -> tuple[int, bool, Any]:
    if not (active := _active(requests)):
        _clear(status)
        return UNDEFINED, True, None
    index = _await_any(requests, active) if waits else next((i for i in active if requests[i]._is_done()), -1)
    return (UNDEFINED, False, None) if index < 0 else (index, True, requests[index]._finish(status, keeps))


def _some(
    requests: Sequence["Request"], statuses: Statuses, waits: bool, keeps: bool = False
) -> tuple[Any, Any]:
    if not (active := _active(requests)):
        return None, None
    first = _await_any(requests, active) if waits else -1
    done = [i for i in active if i == first or requests[i]._is_done()]
    return done, _all([requests[i] for i in done], _fitted(statuses, len(done)), keeps)


def _all_if_done(requests: Sequence["Request"], statuses: Statuses, keeps: bool = False) -> tuple[bool, Any]:
    fitted = _fitted(statuses, len(requests))
    is_done = all(request._is_done() for request in requests)
    return is_done, _all(requests, fitted, keeps) if is_done else None


class Request(MpiHandle):
    """The methods in lower case also give the objects that have been received."""

    _kind, _error_class = "REQUEST", ERR_REQUEST

    def _is_done(self) -> bool:
        return (state := self._state) is None or not state.handle or state.handle.done()

    def _finish(self, status: Status | None, keeps: bool = False) -> Any:
        """Wait for it. Unless it `keeps` it, it is then null, or inactive if it is persistent."""
        if (state := self._state) is None or not state.handle:
            return _clear(status)
        try:
            return state.wait(status)
        finally:
            if not keeps and state.restart:
                state.handle = None
            elif not keeps:
                self._state = None

    def Wait(self, status: Status | None = None) -> bool:
        self._finish(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return self._finish(status)

    def Test(self, status: Status | None = None) -> bool:
        return self._is_done() and Request.Wait(self, status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self._finish(status)) if self._is_done() else (False, None)

    def Get_status(self, status: Status | None = None) -> bool:
        if is_done := self._is_done():
            self._finish(status, True)
        return is_done

    @classmethod
    def Waitall(cls, requests: Sequence[Self], statuses: Statuses = None) -> bool:
        if statuses is not None or not _wait_plainly(requests):
            _all(requests, _fitted(statuses, len(requests)))
        return True

    @classmethod
    def waitall(cls, requests: Sequence[Self], statuses: Statuses = None) -> list[Any]:
        return _all(requests, _fitted(statuses, len(requests)))

    @classmethod
    def Testall(cls, requests: Sequence[Self], statuses: Statuses = None) -> bool:
        return _all_if_done(requests, statuses)[0]

    @classmethod
    def testall(cls, requests: Sequence[Self], statuses: Statuses = None) -> tuple[bool, Any]:
        return _all_if_done(requests, statuses)

    @classmethod
    def Get_status_all(cls, requests: Sequence[Self], statuses: Statuses = None) -> bool:
        return _all_if_done(requests, statuses, True)[0]

    @classmethod
    def Waitany(cls, requests: Sequence[Self], status: Status | None = None) -> int:
        return _any(requests, status, True)[0]

    @classmethod
    def waitany(cls, requests: Sequence[Self], status: Status | None = None) -> tuple[int, Any]:
        return _any(requests, status, True)[::2]

    @classmethod
    def Testany(cls, requests: Sequence[Self], status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, False)[:2]

    @classmethod
    def testany(cls, requests: Sequence[Self], status: Status | None = None) -> tuple[int, bool, Any]:
        return _any(requests, status, False)

    @classmethod
    def Get_status_any(cls, requests: Sequence[Self], status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, False, True)[:2]

    @classmethod
    def Waitsome(cls, requests: Sequence[Self], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, True)[0]

    @classmethod
    def waitsome(cls, requests: Sequence[Self], statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, True)

    @classmethod
    def Testsome(cls, requests: Sequence[Self], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, False)[0]

    @classmethod
    def testsome(cls, requests: Sequence[Self], statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, False)

    @classmethod
    def Get_status_some(cls, requests: Sequence[Self], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, False, True)[0]

    def Cancel(self) -> None:
        """Take back a receive that no message has matched. A send goes on, as MPI allows."""
        if handle := self._valid().handle:
            handle.cancel()

    def _release(self) -> None:
        if (state := self._state).handle and state.kind == RECEIVE and state.finish:
            waiting = state.context.freed_receives
            waiting[:] = [own for own in (*waiting, state) if not own.is_taken()]

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all, get_status_some = Get_status_any, Get_status_all, Get_status_some


class Prequest(Request):
    @classmethod
    def _made_by(cls, context: CommContext, start: Callable[[], Request]) -> Self:
        """Make an inactive one, each start of which is that of the request which a function gives."""
        pending = Pending(context, None, SEND)
        pending.restart = lambda: start()._state
        return cls._of(pending)

    def Start(self) -> None:
        if not (state := self._valid()).restart or state.handle:
            raise MPIError(ERR_REQUEST, "only a persistent request that is inactive can be started")
        vars(state).update(vars(state.restart()))

    @classmethod
    def Startall(cls, requests: Sequence[Self]) -> None:
        for request in requests:
            Prequest.Start(request)


class Grequest(Request):
    """Only a null one can be made."""


leave_out(Prequest, "partitioned messages", "Pready Pready_range Pready_list Parrived")
leave_out(Grequest, "generalized requests", "Start Complete complete")
Request._predefine("REQUEST_NULL")
