"""A relay on loopback, through which all TCP connections of this process pass. It records, and may tamper."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from unittest import mock

_connect = socket.socket.connect


class Relay:
    def __init__(self, tamper: Callable[[bytes], bytes] = lambda data: data) -> None:
        self.streams: list[bytearray] = []
        self._tamper, self._lock = tamper, threading.Lock()

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        self.streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with self._lock:
                    stream += data
                    data = self._tamper(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def _serve(self, listener: socket.socket, far: socket.socket) -> None:
        listener.settimeout(10)
        with contextlib.suppress(OSError), listener, far, listener.accept()[0] as near:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=self._pump, args=(far, near), daemon=True)).start()
            self._pump(near, far)
            back.join()

    @contextlib.contextmanager
    def installed(self) -> Iterator["Relay"]:
        def connect(sock: socket.socket, address: tuple[str, int]) -> None:
            if sock.family == socket.AF_INET and sock.type == socket.SOCK_STREAM:
                with contextlib.ExitStack() as undo:
                    _connect(far := undo.enter_context(socket.socket()), address)
                    undo.pop_all()
                address = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
                threading.Thread(target=self._serve, args=(listener, far), daemon=True).start()
            _connect(sock, address)

        with mock.patch.object(socket.socket, "connect", connect):
            yield self
