"""How the ranks of a launch on several hosts find the tracker that rank 0 runs.

While rank 0 joins, a beacon on a port that follows from the launch's identity tells the tracker's port. Rank
0's host is one that the launcher names, or else is in a note in the user's home. Nothing here is secret, and
nothing is trusted: the tracker must still prove the token.
"""

import contextlib
import functools
import hashlib
import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numbacoll_tracker import Tracker, protocol, sockets
from numbacoll_tracker.protocol import ProtocolError, field, plain

from ..errors import RendezvousError
from ..system import linux
from . import handoff, home

_FIRST_PORT, _PORT_COUNT, _TRIES = 20_000, 10_000, 8  # below those that Linux hands out by itself
_ANSWER_SECONDS = 1.0


@functools.cache
def _tracker_port(pid: int, token: str, ports: range) -> int:
    """Start a tracker that lasts as long as this process."""
    return sockets.parse_address(Tracker.on_all_addresses(ports, token).address)[1]


class Beacon(NamedTuple):
    identity: str
    ports: range  # the user's, or `range(1)` for any
    token: str
    fingerprint: str  # of a token that is the user's secret, and so cannot be guessed from this

    @classmethod
    def of(cls, identity: str, ports: range, token: str) -> "Beacon":
        if token:
            return cls(identity, ports, token, "")
        return cls(identity, ports, secret := home.secret(), hashlib.sha256(secret.encode()).hexdigest()[:16])

    def _places(self) -> Sequence[int]:
        first = _FIRST_PORT + int(self.identity, 16) % (_PORT_COUNT - _TRIES)
        return self.ports[:_TRIES] if self.ports.start else range(first, first + _TRIES)

    @contextlib.contextmanager
    def shown(self) -> Iterator[str]:
        """Give rank 0 its tracker's address, and tell the others of it until the block ends."""
        with contextlib.ExitStack() as stack:
            try:
                listener = stack.enter_context(sockets.listen(sockets.wildcard(), self._places()))
                port = _tracker_port(os.getpid(), self.token, self.ports)
            except OSError as error:
                raise RendezvousError(f"rank 0 cannot start a tracker: {error}") from error
            frame = protocol.encode({"launch": self.identity, "port": port, "fingerprint": self.fingerprint})
            stack.enter_context(handoff.answering(listener, lambda peer: peer.sendall(frame)))
            stack.enter_context(
                home.noting(f"launch-{self.identity}", " ".join(linux.addresses_of_this_host()))
            )
            yield sockets.format_address("127.0.0.1", port)

    def _ask(self, host: str, port: int) -> str | None:
        reader = protocol.FrameReader(protocol.MAX_GREETING)
        with socket.create_connection((host, port), _ANSWER_SECONDS) as peer:
            while (reply := reader.next()) is None:
                if not (data := peer.recv(protocol.MAX_GREETING)):
                    return None
                reader.feed(data)
        if reply.get("launch") != self.identity:
            return None
        if reply.get("fingerprint") != self.fingerprint:
            raise RendezvousError(
                f"host {plain(socket.gethostname())} does not share {home.SECRET} with rank 0's, "
                f"{plain(host)}; set NUMBACOLL_TOKEN to the same random text on all hosts, or copy that file"
            )
        return sockets.format_address(host, field(reply, "port", int))

    def look_for(self, named_host: str) -> str | None:
        """Give the tracker's address, if rank 0 shows it now."""
        hosts = [host for host in (named_host, *home.note(f"launch-{self.identity}").split()) if host]
        for port in self._places():
            for host in list(hosts):
                try:
                    if address := self._ask(host, port):
                        return address
                except (ConnectionError, ProtocolError):
                    pass
                except (OSError, UnicodeError):  # its other ports would take as long
                    hosts.remove(host)
        return None
