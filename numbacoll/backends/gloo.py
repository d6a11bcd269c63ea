"""PyTorch's Gloo, joined through a tracker that rank 0 runs for the occasion."""

import contextlib
import datetime
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from numbacoll_tracker import Tracker
from numbacoll_tracker.client import Client
from numbacoll_tracker.membership import Member

from ..numerics import dtypes
from .interface import Backend, Setup
from .store import Store, torch

_FOR_EVER = datetime.timedelta(days=20)  # numbacoll's own timeout names the late rank, and Gloo's does not
_TYPES = ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


def _tensor(array: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore") if not array.flags.writeable else contextlib.nullcontext():
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, dtypes.name(array.dtype)))


class GlooBackend(Backend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._address, self._cleanup = setup.address, contextlib.ExitStack()
        self._group: Any = None
        own = None
        if self.rank == 0:
            token = secrets.token_hex(16)
            own = [self._cleanup.enter_context(Tracker(setup.address, token=token)).address, token]
        self._tracker, self._token = msgpack.unpackb(setup.allgather(msgpack.packb(own))[0])

    def connect(self) -> None:
        client = self._cleanup.enter_context(
            contextlib.closing(Client(self._tracker, self._token, timeout=10))
        )
        terms = {"job": "gloo", "world_size": self.world_size, "rank": self.rank}
        place = client.join(Member("", 0, "", "", 0), None, backend="gloo", exact=False, **terms)
        self._store = Store(client, place.world)  # PyTorch does not keep a Python store alive
        group = torch.distributed.ProcessGroupGloo
        options = group._Options()
        options._devices, options._timeout = [group.create_device(hostname=self._address)], _FOR_EVER
        self._group = group(self._store, self.rank, self.world_size, options)

    @classmethod
    def reduces(cls, dtype: np.dtype[Any], op: str) -> bool:
        drops_nan = op in ("min", "max") and dtypes.kind(dtype) == "f"
        return dtypes.name(dtype) in _TYPES and op in _OPS and not drops_nan

    def allreduce(self, source: Any, target: Any, op: str, stream: int) -> None:
        np.copyto(target, source)  # free when they are the same memory
        options = torch.distributed.AllreduceOptions()
        options.reduceOp = getattr(torch.distributed.ReduceOp, _OPS[op])
        self._group.allreduce([_tensor(target)], options).wait()

    def broadcast(self, buffer: Any, root: int, stream: int) -> None:
        options = torch.distributed.BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([_tensor(buffer)], options).wait()

    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        works = [self._group.recv([_tensor(buffer)], peer, 0) for peer, buffer in receives]
        works += [self._group.send([_tensor(buffer)], peer, 0) for peer, buffer in sends]
        for work in works:
            work.wait()

    def close(self) -> None:
        self._group = None
        self._cleanup.close()
