"""NCCL, through CuPy."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy as np

from ..arrays import gpu
from ..arrays.device import CUDA
from ..control import host
from ..numerics import dtypes
from .interface import Backend, GpuIsShared, Setup


def library() -> Any:
    gpu.cupy()
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise gpu.missing("GPU collectives need NCCL") from error
    return nccl


_LIBRARY = library()
_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
_OPS = {op: getattr(_LIBRARY, f"NCCL_{op.upper()}") for op in ("sum", "prod", "min", "max", "avg")}


@functools.cache
def _type(dtype: np.dtype[Any]) -> int:
    return getattr(_LIBRARY, f"NCCL_{dtypes.name(dtype).upper()}")


class NcclBackend(Backend):
    device_kind = CUDA
    abort_frees = gathers = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._device = setup.device
        self._lock = threading.Lock()  # ends the communicator once, whichever thread gets there
        self._comm: Any = None
        self._ended = False
        self._check_gpus(setup)
        # Making the id starts a listener in this process, which is why the tracker cannot do it.
        identity = _LIBRARY.get_unique_id() if self.rank == 0 else None
        self._identity = msgpack.unpackb(setup.allgather(msgpack.packb(identity))[0])

    def _check_gpus(self, setup: Setup) -> None:
        """Raise if two ranks are on one GPU, unless NCCL has been told to put up with that."""
        machine = os.environ.get("NCCL_HOSTID") or host.identity()
        bus = gpu.cuda().runtime.deviceGetPCIBusId(self._device)
        mine = machine, bus, os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        users: dict[tuple[str, str], int] = {}
        for rank, blob in enumerate(setup.allgather(msgpack.packb(mine))):
            machine, bus, is_allowed = msgpack.unpackb(blob)
            if (other := users.setdefault((machine, bus), rank)) != rank and not is_allowed:
                raise GpuIsShared([other, rank], bus)

    def connect(self) -> None:
        with gpu.selected(self._device):
            comm = _LIBRARY.NcclCommunicator(self.world_size, self._identity, self.rank)
            with self._lock:
                self._comm = comm
                if self._ended:
                    comm.abort()

    @classmethod
    def reduces(cls, dtype: np.dtype[Any], op: str) -> bool:
        drops_nan = op in ("min", "max") and dtypes.kind(dtype) == "f"
        return dtypes.name(dtype) in _TYPES and op in _OPS and not drops_nan

    @classmethod
    def is_exact(cls, dtype: np.dtype[Any], op: str, world_size: int) -> bool:
        """Integers have no order. One sum or product of two halves rounds as it would by way of float32."""
        in_any_order = dtype.kind in "iu" or (world_size <= 2 and op in ("sum", "prod"))
        return in_any_order and cls.reduces(dtype, op)

    def allreduce(self, source: Any, target: Any, op: str, stream: int) -> None:
        self._comm.allReduce(
            source.pointer, target.pointer, source.size, _type(source.dtype), _OPS[op], stream
        )

    def reduce(self, source: Any, target: Any, op: str, root: int, stream: int) -> None:
        kind = _type(source.dtype)
        self._comm.reduce(source.pointer, target.pointer, source.size, kind, _OPS[op], root, stream)

    def reduce_scatter(self, source: Any, target: Any, op: str, stream: int) -> None:
        kind = _type(source.dtype)
        self._comm.reduceScatter(source.pointer, target.pointer, target.size, kind, _OPS[op], stream)

    def allgather(self, source: Any, target: Any, stream: int) -> None:
        self._comm.allGather(source.pointer, target.pointer, source.size, _LIBRARY.NCCL_UINT8, stream)

    def broadcast(self, buffer: Any, root: int, stream: int) -> None:
        self._comm.broadcast(buffer.pointer, buffer.pointer, buffer.size, _LIBRARY.NCCL_UINT8, root, stream)

    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        with self.group():
            for method, transfers in ((self._comm.send, sends), (self._comm.recv, receives)):
                for peer, buffer in transfers:
                    method(buffer.pointer, buffer.size, _LIBRARY.NCCL_UINT8, peer, stream)

    @classmethod
    @contextlib.contextmanager
    def group(cls) -> Iterator[None]:
        _LIBRARY.groupStart()
        try:
            yield
        finally:
            _LIBRARY.groupEnd()

    def check(self) -> None:
        if self._lock.acquire(blocking=False):  # or else it is being ended, which may take long
            try:
                if self._comm is not None and not self._ended:
                    self._comm.check_async_error()
            finally:
                self._lock.release()

    def _end(self, how: str) -> None:
        with self._lock:
            ended, self._ended = self._ended, True
            if self._comm is not None and not ended:
                with gpu.selected(self._device):
                    getattr(self._comm, how)()

    def abort(self) -> None:
        self._end("abort")

    def close(self) -> None:
        self._end("destroy")
