"""Hands a few bytes to this host's processes of the same user, over an abstract Unix socket."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

from numbacoll_tracker import sockets
from numbacoll_tracker.protocol import Refused

from ..control.wire import check_same_user

_MOST_BYTES = 1024


def _address(name: str) -> str:
    return f"\0numbacoll-{os.geteuid()}-{name}"


@contextlib.contextmanager
def answering(listener: socket.socket, answer: Callable[[socket.socket], None]) -> Iterator[None]:
    """Answer each caller of a listener on a thread, until the block ends."""

    def serve() -> None:
        with contextlib.suppress(OSError):  # the listener has been shut down
            while True:
                with listener.accept()[0] as peer, contextlib.suppress(OSError, Refused):
                    answer(peer)

    listener.setblocking(True)
    (thread := threading.Thread(target=serve, name="numbacoll-launch", daemon=True)).start()
    try:
        yield
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


@contextlib.contextmanager
def offering(name: str, data: bytes) -> Iterator[None]:
    """Offer the bytes until the block ends. It raises `OSError` if the name is taken."""

    def answer(peer: socket.socket) -> None:
        check_same_user(peer)
        peer.sendall(data)

    with sockets.own(socket.socket(socket.AF_UNIX)) as listener:
        listener.bind(_address(name))
        listener.listen(4096)
        with answering(listener, answer):
            yield


def fetch(name: str, timeout: float | None) -> bytes:
    """Give the bytes of that name, or none if this user does not offer any now."""
    with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(OSError, Refused):
        peer.settimeout(timeout)
        peer.connect(_address(name))
        check_same_user(peer)
        return peer.recv(_MOST_BYTES)
    return b""
