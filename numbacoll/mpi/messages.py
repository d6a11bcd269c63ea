"""A communicator's messages, and `Message`, which is one that a probe has claimed."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

from . import bind_messages as bind
from .bind_messages import IPROBE, PROBE, RECV, RECV_OBJECT, SEND, SENDRECV, OwnTag
from .constants import ANY_SOURCE, ANY_TAG, ERR_COMM, ERR_REQUEST, PROC_NULL
from .contexts import CommContext, runtime
from .exceptions import MPIError, leave_out
from .handles import Attributed, MpiHandle, Referent
from .pickling import pickle
from .requests import RECEIVE, Pending, Prequest, Request
from .requests import SEND as SENDING
from .spans import span_of
from .status import Status

_TAGS = 1 << 29  # for each use of `own_tag`
MEETING, REDUCING, _CLAIMING = range(3)
_claims = itertools.count()


def own_tag(use: int, number: int = 0) -> OwnTag:
    return OwnTag(-3 - use * _TAGS - number % _TAGS)


def _is_null(*args: Any) -> NoReturn:
    runtime.world()
    raise MPIError(ERR_COMM, "it is COMM_NULL, or has been freed")


def _declined(*args: Any) -> bool:
    return False


def _loaded(data: Any) -> Any:
    return pickle.loads(data) if data else None


def _dumped(obj: Any, dest: int) -> bytes:
    return b"" if dest == PROC_NULL else pickle.dumps(obj)


class PointToPoint(Attributed):
    """The methods in upper case take buffers, and those in lower case any object that can be pickled."""

    _kind, _error_class = "COMM", ERR_COMM

    def _refer_to(self, state: CommContext | None) -> None:
        """`_quick` is for collectives whose arguments the engine may take as they are."""
        self._state, self._peers = state, state.peers.address if state else 0
        self._call: Callable[..., Any] = state.call if state else _is_null
        self._quick: Callable[..., Any] = state.call if state and not state.is_inter else _declined

    def _valid(self) -> Any:
        return self._state or _is_null()

    def _post(self, operation: int, buf: Any, peer: int, tag: int, kind: int, finish: Any = None) -> Request:
        context, request = self._state or self._valid(), object.__new__(Request)
        handle = context.dispatcher.post(operation, buf, peer, tag, self._peers, context)
        request._state = Pending(context, handle, kind, finish)
        return request

    # Buffers

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._call(SEND, buf, dest, tag, self._peers)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._call(bind.SSEND, buf, dest, tag, self._peers)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """Send a copy, and never wait. It needs no attached buffer."""
        self._post(
            bind.ISEND, None if dest == PROC_NULL else span_of(buf, False).packed(), dest, tag, SENDING
        )

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        self._call(RECV, buf, source, tag, self._peers, status)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self._call(SENDRECV, recvbuf, source, recvtag, self._peers, status, sendbuf, dest, sendtag)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self._call(SENDRECV, buf, source, recvtag, self._peers, status, buf, dest, sendtag)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return self._post(bind.ISEND, buf, dest, tag, SENDING)

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return self._post(bind.ISSEND, buf, dest, tag, SENDING)

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        PointToPoint.Bsend(self, buf, dest, tag)
        return self._post(bind.ISEND, None, PROC_NULL, 0, SENDING)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._post(bind.IRECV, buf, source, tag, RECEIVE)

    def _persistent(self, start: Callable[..., Request], buf: Any, peer: int, tag: int) -> Prequest:
        span = None if peer == PROC_NULL else span_of(buf, start is PointToPoint.Irecv)
        return Prequest._made_by(
            self._valid(), functools.partial(start, self._of(self._state), span, peer, tag)
        )

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(PointToPoint.Isend, buf, dest, tag)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(PointToPoint.Issend, buf, dest, tag)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(PointToPoint.Ibsend, buf, dest, tag)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._persistent(PointToPoint.Irecv, buf, source, tag)

    Rsend, Irsend, Rsend_init = Send, Isend, Send_init

    # Objects

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._call(SEND, b"" if dest == PROC_NULL else pickle.dumps(obj), dest, tag, self._peers)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._call(bind.SSEND, _dumped(obj, dest), dest, tag, self._peers)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._post(bind.ISEND, _dumped(obj, dest), dest, tag, SENDING)

    def recv(
        self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        if buf is not None:
            warnings.warn("recv makes its own room, so its `buf` is not used", stacklevel=2)
        data = self._call(RECV_OBJECT, None, source, tag, self._peers, status)
        return pickle.loads(data) if data else None

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        sending = _dumped(sendobj, dest), dest, sendtag
        return _loaded(self._call(bind.SENDRECV_OBJECT, None, source, recvtag, self._peers, status, *sending))

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._post(bind.ISEND, _dumped(obj, dest), dest, tag, SENDING)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._post(bind.ISSEND, _dumped(obj, dest), dest, tag, SENDING)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        PointToPoint.bsend(self, obj, dest, tag)
        return self._post(bind.ISEND, None, PROC_NULL, 0, SENDING)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Post the receive of an object of any size. It makes its own room, so `buf` is not used."""
        return self._post(bind.IRECV_OBJECT, None, source, tag, RECEIVE, _loaded)

    # Probes

    def Probe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return self._call(PROBE, 0, source, tag, self._peers, status)

    def Iprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return self._call(IPROBE, 0, source, tag, self._peers, status)

    def Mprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Any:
        return Message.Probe(self, source, tag, status)

    def Improbe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Any:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe


class _Claim(Referent):
    """A message that has been given a tag of our own, so that only its `Message` can receive it."""

    def __init__(self, context: CommContext | None, source: int, tag: int, own: int) -> None:
        self.context, self.source, self.tag, self.own = context, source, tag, own


class Message(MpiHandle):
    _kind, _error_class = "MESSAGE", ERR_REQUEST

    @classmethod
    def _claim(cls, operation: int, comm: PointToPoint, source: int, tag: int, status: Status | None) -> Any:
        own, found = own_tag(_CLAIMING, next(_claims)), Status() if status is None else status
        if not comm._call(operation, own, source, tag, comm._peers, found):
            return None
        return cls._of(_NO_PROC if source == PROC_NULL else _Claim(comm._state, found.source, found.tag, own))

    @classmethod
    def Probe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self:
        return cls._claim(PROBE, comm, source, tag, status)

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self | None:
        return cls._claim(IPROBE, comm, source, tag, status)

    probe, iprobe = Probe, Iprobe

    def _receive(self, operation: int, buf: Any, finish: Any = None) -> Request:
        claim = self._valid()
        comm = PointToPoint._of(claim.context or runtime.world())
        request = comm._post(operation, buf, claim.source, claim.own, RECEIVE, finish)
        request._state.tag, self._state = claim.tag, claim if self._constant else None
        return request

    def Irecv(self, buf: Any) -> Request:
        return self._receive(bind.IRECV, buf)

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self._receive(bind.IRECV, buf).Wait(status)

    def irecv(self) -> Request:
        return self._receive(bind.IRECV_OBJECT, None, _loaded)

    def recv(self, status: Status | None = None) -> Any:
        return self._receive(bind.IRECV_OBJECT, None, _loaded).wait(status)


leave_out(PointToPoint, "partitioned messages", "Psend_init Precv_init")
leave_out(PointToPoint, "calls of MPI 4", "Isendrecv Isendrecv_replace")
leave_out(PointToPoint, "calls of MPI 4", "Attach_buffer Detach_buffer Flush_buffer Iflush_buffer")
_NO_PROC = Message._predefine("MESSAGE_NO_PROC", _Claim(None, PROC_NULL, ANY_TAG, 0))._state
Message._predefine("MESSAGE_NULL")
