"""NCCL, through CuPy."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy as np

from .. import errors
from ..arrays import gpu
from ..arrays.device import CUDA
from ..control import host
from ..kernels.cuda import streams
from ..numerics import dtypes
from .interface import Backend, Setup

_TYPES = {
    **{name: f"NCCL_{name.upper()}" for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")},
    **{name: f"NCCL_{name.upper()}" for name in ("float16", "bfloat16", "float32", "float64")},
}
_OPS = {"sum": "NCCL_SUM", "prod": "NCCL_PROD", "min": "NCCL_MIN", "max": "NCCL_MAX", "avg": "NCCL_AVG"}


def library() -> Any:
    gpu.cupy()
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise errors.missing_extra("GPU collectives need NCCL (for CUDA 12, use cu12)", "cu13") from error
    return nccl


class NcclBackend(Backend):
    device_kind = CUDA

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._nccl, self._device = library(), setup.device
        self._lock = threading.Lock()  # ends the communicator once, whichever thread gets there
        self._comm: Any = None
        self._ended = False
        # Making the id starts a listener in this process, which is why the tracker cannot do it.
        identity = self._nccl.get_unique_id() if self.rank == 0 else None
        seat = [
            os.environ.get("NCCL_HOSTID") or host.identity(),
            gpu.cupy().cuda.runtime.deviceGetPCIBusId(self._device),
        ]
        sharing = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        entries = [
            msgpack.unpackb(blob) for blob in setup.allgather(msgpack.packb([identity, seat, sharing]))
        ]
        self._identity = entries[0][0]
        seats: dict[Any, int] = {}
        for rank, (_, seat, sharing) in enumerate(entries):
            if (other := seats.setdefault(tuple(seat), rank)) != rank and not sharing:
                raise errors.UnanimousError(
                    f"ranks {other} and {rank} are both on the GPU at {seat[1]}, which NCCL refuses; give "
                    "each rank its own device, or for testing give each process its own NCCL_HOSTID and "
                    "set NCCL_SOCKET_IFNAME=lo (or, from NCCL 2.30, set NCCL_MULTI_RANK_GPU_ENABLE=1)"
                )

    def connect(self) -> None:
        with streams.using(self._device, None):
            self._comm = self._nccl.NcclCommunicator(self.world_size, self._identity, self.rank)
        with self._lock:
            if self._ended:
                self._comm.abort()

    @classmethod
    def reduces(cls, dtype: np.dtype[Any], op: str) -> bool:
        drops_nan = op in ("min", "max") and dtypes.kind(dtype) == "f"
        return dtypes.name(dtype) in _TYPES and op in _OPS and not drops_nan

    def allreduce(self, source: Any, target: Any, op: str, stream: int) -> None:
        kind, operation = (
            getattr(self._nccl, _TYPES[dtypes.name(source.dtype)]),
            getattr(self._nccl, _OPS[op]),
        )
        self._comm.allReduce(source.pointer, target.pointer, source.size, kind, operation, stream)

    def broadcast(self, buffer: Any, root: int, stream: int) -> None:
        self._comm.broadcast(buffer.pointer, buffer.pointer, buffer.size, self._nccl.NCCL_UINT8, root, stream)

    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        with self.group():
            for method, transfers in ((self._comm.send, sends), (self._comm.recv, receives)):
                for peer, buffer in transfers:
                    method(buffer.pointer, buffer.size, self._nccl.NCCL_UINT8, peer, stream)

    @classmethod
    @contextlib.contextmanager
    def group(cls) -> Iterator[None]:
        _LIBRARY.groupStart()
        try:
            yield
        finally:
            _LIBRARY.groupEnd()

    def check(self) -> None:
        with self._lock:
            if self._comm is not None and not self._ended:
                self._comm.check_async_error()

    def _end(self, how: str) -> None:
        with self._lock:
            ended, self._ended = self._ended, True
            if self._comm is not None and not ended:
                with streams.using(self._device, None):
                    getattr(self._comm, how)()

    def abort(self) -> None:
        self._end("abort")

    def close(self) -> None:
        self._end("destroy")


_LIBRARY = library()
