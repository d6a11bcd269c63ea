"""Like NCCL, it waits for ever for a peer that has died, until it is aborted."""

import contextlib
import ctypes
import functools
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

calls = []  # the name of each; an abort is listed once it has returned
groups = []  # the names of the calls in each outermost group


class _Group(threading.local):
    def __init__(self):
        self.depth, self.entries, self.ending = 0, [], []


_group = _Group()


def get_version():
    return 23000


def get_unique_id():
    return os.urandom(128)


def groupStart():
    _group.depth += 1


def groupEnd():
    """Groups nest, and only the outermost one does anything."""
    _group.depth -= 1
    if _group.depth:
        return
    entries, ending, _group.entries, _group.ending = _group.entries, _group.ending, [], []
    if entries:
        _launch(entries)
    if ending:
        groups.append([how for _, how in ending])
    for communicator, how in ending:
        while runtime.is_in_a_graph(communicator):
            time.sleep(0.01)
        calls.append(how)


def _launch(entries):
    """The first use of a peer holds the host up until that peer has come too."""
    names, communicators, peers, streams, jobs = zip(*entries)
    groups.append(list(names))
    links = {
        (comm, peer) for comm, some in zip(communicators, peers) for peer in some if peer not in comm._met
    }
    for comm in communicators:
        comm._is_in_a_call = True
    for comm, peer in links:
        comm._met.add(peer)
        with contextlib.suppress(OSError):
            comm._greetings[peer].send(b"!")
    for comm, peer in links:
        comm._meet(peer)
    for comm in communicators:
        comm._is_in_a_call = False
    (stream,) = set(streams)
    lanes = {}  # only the sends to one peer, and the receives from it, keep their order
    for name, comm, some, job in zip(names, communicators, peers, jobs):
        lanes.setdefault((name, comm, *some) if name in ("send", "recv") else None, []).append(job)
    jobs = [lambda lane=lane: [job() for job in lane] for lane in lanes.values()]
    runtime.enqueue(stream, lambda: _together(jobs), communicators)


def _together(jobs):
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _array(pointer, count, datatype):
    dtype = dtypes.named(_DTYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)


@np.errstate(all="ignore")
def _combined(parts, op):
    """As in NCCL, each step rounds to the dtype, and an average scales first. The order is its own."""
    factor = parts[0].dtype.type(1 / len(parts))
    return functools.reduce(_OPS[op], [part * factor if op == NCCL_AVG else part for part in parts[::-1]])


def _mesh(name, size, rank):
    peers = {}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{name}{rank}")
        listener.listen()
        for peer in range(rank):
            peers[peer] = socket.socket(socket.AF_UNIX)
            while peers[peer].connect_ex(f"{name}{peer}"):
                time.sleep(0.005)
            peers[peer].sendall(bytes([rank]))
        for _ in range(rank + 1, size):
            connection = listener.accept()[0]
            peers[connection.recv(1)[0]] = connection
    return peers


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert len(commId) == 128
        runtime._use_context()
        self._rank, self._size, self._ended = rank, ndev, threading.Event()
        self._met, self._is_in_a_call = set(), False
        self._peers, self._greetings = (
            _mesh(f"\0nccl-double-{commId[:16].hex()}-{use}-", ndev, rank) for use in ("data", "greetings")
        )
        calls.append("init")

    def _meet(self, peer):
        with contextlib.suppress(OSError):
            if self._greetings[peer].recv(1):
                return
        self._ended.wait()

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

    def _add(self, name, peers, stream, job):
        if self._ended.is_set():
            raise RuntimeError("NCCL_ERROR_INVALID_ARGUMENT")
        calls.append(name)
        groupStart()
        _group.entries.append((name, self, peers, stream, job))
        groupEnd()

    def _collective(self, name, stream, outgoing, senders, result, combine):
        """Send each rank what `outgoing` has for it, and combine the senders' parts into the result."""
        sample = next(iter(outgoing.values()), result)

        def job():
            parts = {r: outgoing[r].copy() if r == self._rank else np.empty_like(sample) for r in senders}
            moves = [(r, x, True) for r, x in outgoing.items()] + [(r, x, False) for r, x in parts.items()]
            _together([self._mover(*move) for move in moves if move[0] != self._rank])
            if parts:
                result[...] = combine(list(parts.values()))

        self._add(name, self._peers, stream, job)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._add("send", [peer], stream, self._mover(peer, _array(sendbuf, count, datatype), True))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._add("recv", [peer], stream, self._mover(peer, _array(recvbuf, count, datatype), False))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        outgoing = dict.fromkeys(range(self._size * (self._rank == root)), _array(sendbuff, count, datatype))
        self._collective(
            "broadcast", stream, outgoing, [root], _array(recvbuff, count, datatype), np.concatenate
        )

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        ranks, result = range(self._size), _array(recvbuf, self._size * count, datatype)
        outgoing = dict.fromkeys(ranks, _array(sendbuf, count, datatype))
        self._collective("allGather", stream, outgoing, ranks, result, np.concatenate)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        ranks, result = range(self._size), _array(recvbuf, count, datatype)
        outgoing = dict.fromkeys(ranks, _array(sendbuf, count, datatype))
        self._collective("allReduce", stream, outgoing, ranks, result, lambda parts: _combined(parts, op))

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        senders, result = range(self._size * (self._rank == root)), _array(recvbuf, count, datatype)
        outgoing = {root: _array(sendbuf, count, datatype)}
        self._collective("reduce", stream, outgoing, senders, result, lambda parts: _combined(parts, op))

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        ranks, result = range(self._size), _array(recvbuf, recvcount, datatype)
        outgoing = dict(enumerate(np.split(_array(sendbuf, self._size * recvcount, datatype), self._size)))
        self._collective("reduceScatter", stream, outgoing, ranks, result, lambda parts: _combined(parts, op))

    def check_async_error(self):
        assert not self._ended.is_set()

    def _end(self, how):
        assert not self._ended.is_set()
        self._ended.set()
        for sock in (*self._peers.values(), *self._greetings.values()):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        groupStart()
        _group.ending.append((self, f"{how} during a call" if self._is_in_a_call else how))
        groupEnd()

    def abort(self):
        self._end("abort")

    def destroy(self):
        self._end("destroy")
