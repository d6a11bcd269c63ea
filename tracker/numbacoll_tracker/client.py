"""A blocking connection to a tracker."""

import contextlib
import select
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from . import protocol, sockets
from .handshake import Responder
from .membership import Member, Newcomer
from .protocol import Message, ProtocolError, Refused, accepted, field
from .release import RELEASE
from .settings import NetworkSettings
from .store import check_entry

if TYPE_CHECKING:
    from . import tls

REPLY_SECONDS = 30.0  # for an answer that depends on the tracker alone
_LIST_SECONDS = 1.0  # for the list of newcomers, which a tracker sends to a new rank 0 at once
QUIET_SECONDS, REMINDER_SECONDS = 10.0, 60.0  # before a wait first says for whom, and then again


class Place(NamedTuple):
    """What the tracker hands to a worker."""

    rank: int
    world_size: int
    world: bytes
    neighbours: dict[int, Member]


class Reminder:
    """Says on standard error what a long wait is for."""

    def __init__(self) -> None:
        self.due = time.monotonic() + QUIET_SECONDS

    def is_due(self) -> bool:
        if due := time.monotonic() >= self.due:
            self.due = time.monotonic() + REMINDER_SECONDS
        return due

    @staticmethod
    def say(text: str) -> None:
        print(f"numbacoll: still waiting: {text}", file=sys.stderr, flush=True)


class Client:
    """Raises `OSError`, `ProtocolError` or `Refused`."""

    def __init__(
        self, address: str, token: str, timeout: float | None, settings: NetworkSettings | None = None
    ) -> None:
        """Keep dialling for `timeout` seconds, since a tracker may start after its workers."""
        self.settings = settings or NetworkSettings.of()
        self.address, self.token, target = address, token, sockets.parse_address(address)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._lock = threading.Lock()
        self._newcomers: list[Newcomer] = []
        self._is_list_due = self._is_lost = self._may_have_lists = False
        pause, reminder = 0.01, Reminder()
        while True:
            try:
                self._greet(target, token, max(1.0, min(REPLY_SECONDS, deadline - time.monotonic())))
                return
            except OSError as error:
                unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
                if unknown or time.monotonic() + pause > deadline:
                    raise
                if reminder.is_due():
                    reminder.say(f"the tracker at {protocol.plain(address)} does not answer ({error})")
                time.sleep(pause)
                pause = min(2 * pause, 0.5)

    def _greet(self, target: tuple[str, int], token: str, timeout: float) -> None:
        self._sock = sockets.own(socket.create_connection(target, timeout))
        try:
            if self._sock.getsockname() == self._sock.getpeername():
                raise ConnectionRefusedError("nothing listens there")  # TCP met its own SYN
            sockets.watch_liveness(self._sock, self.settings.silence)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.local_host = sockets.unmapped(self._sock.getsockname()[0])
            self.tracker_host = sockets.unmapped(self._sock.getpeername()[0])
            self._reader = protocol.FrameReader(protocol.MAX_GREETING)
            self._tls: tls.Session | None = None
            challenge = self._receive(timeout)
            if challenge.get("busy"):
                raise ConnectionRefusedError(protocol.plain(str(challenge.get("error"))))
            is_near = self.tracker_host == self.local_host or sockets.is_loopback(self.tracker_host)
            responder = Responder(token.encode(), "tracker", challenge, self.settings.encrypts(not is_near))
            self.send(responder.response | {"silence": float(self.settings.silence)})
            welcome = self._receive(timeout)
            responder.verify(welcome)
            if responder.session and not self._reader.is_empty():
                raise ProtocolError("plain text follows the handshake")
            self._reader.limit, self._tls = protocol.MAX_FRAME, responder.session
            self.wildcard: str | None = field(welcome, "wildcard", str, None)
            self._news = select.poll()
            self._news.register(self._sock, select.POLLIN)
        except BaseException:
            self._sock.close()
            raise

    def send(self, message: Message) -> None:
        frame = protocol.encode(message)
        self._sock.sendall(self._tls.seal(frame) if self._tls else frame)

    def _receive(self, timeout: float | None) -> Message:
        self._sock.settimeout(timeout)
        while (message := self._reader.next()) is None:
            data = self._sock.recv(1 << 16)
            if not data:
                raise ConnectionResetError("the tracker closed the connection")
            self._reader.feed(self._tls.open(data) if self._tls else data)
        return message

    def _ask(self, request: Message, timeout: float = REPLY_SECONDS) -> Message:
        with self._lock:
            self.send(request)
            while "newcomers" in (reply := self._receive(timeout)):
                self._newcomers, self._is_list_due = list(map(Newcomer.parse, reply["newcomers"])), False
            self._may_have_lists = True  # behind the reply, where `poll` does not see them
            return accepted(reply)

    def _await_place(self, timeout: float | None) -> Message:
        deadline, reminder = time.monotonic() + (timeout or float("inf")), Reminder()
        while (now := time.monotonic()) < deadline:
            if reminder.is_due():
                self.send({"op": "progress"})
            try:
                return self._next_reply(min(deadline, reminder.due) - now)
            except TimeoutError as error:
                if error.errno:  # it is the kernel's: the tracker's host has fallen silent
                    raise
        self.send({"op": "give_up"})
        return self._next_reply(2.0)

    def _next_reply(self, timeout: float) -> Message:
        deadline = time.monotonic() + timeout
        while "progress" in (message := self._receive(max(deadline - time.monotonic(), 0.001))):
            Reminder.say(protocol.plain(str(message["progress"])))
        return message

    def join(self, member: Member, timeout: float | None, backend: str, **terms: Any) -> Place:
        place = self.join_or_wait(member, timeout, backend, **terms)
        if not isinstance(place, Place):
            raise ProtocolError("the tracker gave no place")
        return place

    def join_or_wait(
        self, member: Member, timeout: float | None, backend: str, **terms: Any
    ) -> Place | bytes:
        """Join a job; or if it is elastic and running already, give a newcomer's ticket."""
        terms |= {"release": RELEASE, "backend": backend, "encrypt": self.settings.encrypt}
        self.send({"op": "join", "member": member, **terms})
        reply = self._await_place(timeout)
        if "ticket" in accepted(reply):
            return field(reply, "ticket", bytes)
        try:
            near = {int(rank): Member.parse(fields) for rank, fields in field(reply, "neighbours", list)}
        except (TypeError, ValueError) as error:
            raise ProtocolError("malformed neighbours") from error
        return Place(
            field(reply, "rank", int), field(reply, "world_size", int), field(reply, "world", bytes), near
        )

    def moved(self, rank: int, world_size: int, world: bytes, member: Member) -> None:
        """Tell the tracker of this worker's new place.

        Only `status` and growing need this news, so a tracker that is gone does not matter.
        """
        self._is_list_due = rank == 0
        with contextlib.suppress(OSError, ProtocolError):
            self.send(
                {"op": "moved", "rank": rank, "world_size": world_size, "world": world, "member": member}
            )

    def check_ticket(self) -> None:
        """Raise if it is void, since the job or the tracker has ended. It does not wait."""
        with contextlib.suppress(BlockingIOError):
            accepted(self._receive(0))

    def newcomers(self) -> list[Newcomer]:
        """List the newcomers, for rank 0 of an elastic job, whom the tracker keeps informed.

        There are none once the tracker is gone.
        """
        if not self._is_lost and (self._is_list_due or self._may_have_lists or self._news.poll(0)):
            timeout, self._is_list_due, self._may_have_lists = _LIST_SECONDS * self._is_list_due, False, False
            try:
                while True:
                    self._newcomers = list(
                        map(Newcomer.parse, field(self._receive(timeout), "newcomers", list))
                    )
                    timeout = 0
            except (BlockingIOError, TimeoutError):
                self._sock.settimeout(_LIST_SECONDS)  # for `moved`
            except (OSError, ProtocolError):
                self._newcomers, self._is_lost = [], True
        return self._newcomers

    def status(self) -> list[Message]:
        return field(self._ask({"op": "status"}), "jobs", list)

    def lease(self, topic: str, key: str, value: bytes) -> bool:
        """Set a value until this connection ends, and tell whether its key was free or this one's."""
        return self._ask({"op": "lease", "topic": topic, "key": key, "value": value})["result"]

    def leases(self, topic: str) -> dict[str, bytes]:
        return self._ask({"op": "leases", "topic": topic})["result"]

    def store(self, action: str, key: str, **arguments: Any) -> Any:
        check_entry(key, max(arguments.get("value", b""), arguments.get("expected", b""), key=len))
        return self._ask({"op": "store", "action": action, "key": key, **arguments})["result"]

    def sharing_the_store(self, world: bytes) -> "Client":
        """Make another connection with the store of the world that has this id, so that both can wait."""
        other = Client(self.address, self.token, 0, self.settings)
        try:
            other._ask({"op": "share_store", "world": world})
            return other
        except BaseException:
            other.close()
            raise

    def get(self, key: str, timeout: float) -> bytes:
        """Give the key's value, as soon as some worker has set it."""
        check_entry(key, b"")
        request = {"op": "get", "key": key, "milliseconds": int(timeout * 1000)}
        value = self._ask(request, timeout + REPLY_SECONDS)["result"]
        if value is None:
            raise Refused(f"no worker set key {key!r} within {timeout:g} s")
        return value

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        self._sock.close()
