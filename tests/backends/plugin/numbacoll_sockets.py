"""A whole back end over a mesh of Unix sockets, and one for a device that numbacoll knows nothing of."""

import concurrent.futures
import contextlib
import ctypes
import socket

import numpy as np

from numbacoll.backends import Backend


class SocketBackend(Backend):
    def __init__(self, setup):
        super().__init__(setup)
        self._listener, self._peers = socket.socket(socket.AF_UNIX), {}
        self._listener.bind("")
        self._listener.listen()
        self._names = setup.allgather(self._listener.getsockname())

    def connect(self):
        for peer in range(self.rank):
            self._peers[peer] = socket.socket(socket.AF_UNIX)
            self._peers[peer].connect(self._names[peer])
            self._peers[peer].sendall(bytes([self.rank]))
        for _ in range(self.rank + 1, self.world_size):
            connection = self._listener.accept()[0]
            self._peers[connection.recv(1)[0]] = connection

    def exchange(self, sends, receives, stream):
        with concurrent.futures.ThreadPoolExecutor(self.world_size) as pool:
            sent = [pool.submit(self._peers[peer].sendall, buffer) for peer, buffer in sends]
            for peer, buffer in receives:
                if self._peers[peer].recv_into(buffer, 0, socket.MSG_WAITALL) < buffer.size:
                    raise ConnectionError("a peer hung up")
            for future in sent:
                future.result()

    def abort(self):
        for sock in self._peers.values():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        for sock in (self._listener, *self._peers.values()):
            sock.close()


def _on_host(buffer):
    return np.frombuffer((ctypes.c_char * buffer.nbytes).from_address(buffer.pointer), buffer.dtype)


class AcceleratorBackend(SocketBackend):
    device_kind = "dlpack:12"

    def exchange(self, sends, receives, stream):
        super().exchange(*([(peer, _on_host(b)) for peer, b in pairs] for pairs in (sends, receives)), stream)

    def copy(self, target, source):
        _on_host(target)[...] = _on_host(source)


class AcceleratorArray:
    """Host memory that says, through DLPack, that it is on device type 12."""

    def __init__(self, memory):
        self.memory = memory

    def __dlpack_device__(self):
        return 12, 0

    def __dlpack__(self):
        capsule = self.memory.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 12
        return capsule
