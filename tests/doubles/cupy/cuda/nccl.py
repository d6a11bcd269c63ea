"""Like NCCL, it waits for ever for a peer that has died, until it is aborted."""

import contextlib
import ctypes
import os
import socket
import threading
import time

import numpy as np

from numbacoll.numerics import dtypes

from . import runtime

NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)

_DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"]
_OPS = [np.add, np.multiply, np.fmax, np.fmin, np.add]

_group = threading.local()
calls = []


def get_version():
    return 23000


def get_unique_id():
    return os.urandom(128)


def groupStart():
    _group.depth = getattr(_group, "depth", 0) + 1
    vars(_group).setdefault("transfers", [])


def groupEnd():
    """Groups nest, and only the outermost one enqueues."""
    _group.depth -= 1
    if _group.depth:
        return
    transfers = _group.__dict__.pop("transfers")
    (stream,) = {stream for stream, _ in transfers}
    runtime.enqueue(stream, lambda: _together([job for _, job in transfers]))


def _together(jobs):
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _array(pointer, count, datatype):
    dtype = dtypes.named(_DTYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert len(commId) == 128
        self._rank, self._size, self._peers, self._ended = rank, ndev, {}, threading.Event()
        name = f"\0nccl-double-{commId[:16].hex()}-"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{name}{rank}")
            listener.listen()
            for peer in range(rank):
                self._peers[peer] = socket.socket(socket.AF_UNIX)
                while self._peers[peer].connect_ex(f"{name}{peer}"):
                    time.sleep(0.005)
                self._peers[peer].sendall(bytes([rank]))
            for _ in range(rank + 1, ndev):
                connection = listener.accept()[0]
                self._peers[connection.recv(1)[0]] = connection
        calls.append("init")

    def _mover(self, peer, array, sends):
        def move():
            data, sock = array.view(np.uint8), self._peers[peer]
            with contextlib.suppress(OSError):
                if sends:
                    return sock.sendall(data.nbytes.to_bytes(8, "little") + data.tobytes())
                announced = sock.recv(8, socket.MSG_WAITALL)
                if announced and int.from_bytes(announced, "little") != data.nbytes:
                    os._exit(71)
                if announced and sock.recv_into(data, 0, socket.MSG_WAITALL) == data.nbytes:
                    return
            self._ended.wait()

        return move

    def _called(self, name):
        if self._ended.is_set():
            raise RuntimeError("NCCL_ERROR_INVALID_ARGUMENT")
        calls.append(name)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._called("send")
        _group.transfers.append((stream, self._mover(peer, _array(sendbuf, count, datatype), True)))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._called("recv")
        _group.transfers.append((stream, self._mover(peer, _array(recvbuf, count, datatype), False)))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._called("broadcast")
        array, sends = _array(recvbuff, count, datatype), self._rank == root
        assert sendbuff == recvbuff
        runtime.enqueue(
            stream,
            lambda: _together([self._mover(p, array, sends) for p in (self._peers if sends else [root])]),
        )

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._called("allReduce")

        def reduce():
            mine = _array(sendbuf, count, datatype)
            parts = [mine.copy() for _ in range(self._size)]
            _together([self._mover(p, a, a is mine) for p in self._peers for a in (mine, parts[p])])
            with np.errstate(all="ignore"):
                total = _OPS[op].reduce(parts[::-1], dtype=mine.dtype)  # not the defined order
                _array(recvbuf, count, datatype)[...] = total / self._size if op == NCCL_AVG else total

        runtime.enqueue(stream, reduce)

    def check_async_error(self):
        self._called("check")

    def _end(self, how):
        self._called(how)
        self._ended.set()
        for sock in self._peers.values():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def abort(self):
        self._end("abort")

    def destroy(self):
        self._end("destroy")
