"""`HostStaged`: takes NCCL's place where two ranks are on one GPU, or where data must be encrypted.

It moves the data by way of the host, over our own links.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..arrays.device import CUDA
from ..control.channel import Channel
from . import staging
from .interface import Backend, Setup


class Links(Protocol):
    """numbacoll's own calls, on NumPy arrays, as parts of the call that is under way."""

    channel: Channel

    def swap(self, mine: Any, dst: int | None, theirs: Any, src: int | None) -> None: ...

    def on_host(self, name: str, *args: Any) -> Any: ...


class HostStaged(Backend):
    """Its calls wait for the GPU and for the other ranks, and need the thread that has the engine."""

    device_kind = CUDA

    def __init__(self, setup: Setup, links: Links, ranks: Sequence[int]) -> None:
        """Make the back end over the given links.

        `ranks` has the communicator's number for each of its own.
        """
        super().__init__(setup)
        self._links, self._ranks = links, ranks

    @contextlib.contextmanager
    def _staged(self, read: Sequence[Any], written: Sequence[Any], stream: int) -> Iterator[list[np.ndarray]]:
        """Give the host's arrays for those that are read, and then for those that are written."""
        hosts = [np.empty(array.shape, array.dtype) for array in (*read, *written)]
        staging.copy(self._links.channel, list(zip(read, hosts)), stream, inward=False)
        yield hosts
        staging.copy(self._links.channel, list(zip(written, hosts[len(read) :])), stream, inward=True)

    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        """Move them in rounds, each between ranks that are equally far apart, so none wait in a circle."""
        with self._staged([array for _, array in sends], [array for _, array in receives], stream) as hosts:
            out = {peer: host for (peer, _), host in zip(sends, hosts)}
            into = {peer: host for (peer, _), host in zip(receives, hosts[len(sends) :])}
            for distance in range(1, self.world_size):
                dst, src = ((self.rank + step) % self.world_size for step in (distance, -distance))
                if dst in out or src in into:
                    to, of = (
                        self._ranks[dst] if dst in out else None,
                        self._ranks[src] if src in into else None,
                    )
                    self._links.swap(out.get(dst), to, into.get(src), of)

    def allreduce(self, source: Any, target: Any, op: str, stream: int) -> None:
        with self._staged([source], [target], stream) as (mine, result):
            self._links.on_host("allreduce", mine, op, result)

    def reduce(self, source: Any, target: Any, op: str, root: int, stream: int) -> None:
        with self._staged([source], [target] * (self.rank == root), stream) as (mine, *result):
            self._links.on_host("reduce", mine, op, root, result[0] if result else None)

    def reduce_scatter(self, source: Any, target: Any, op: str, stream: int) -> None:
        with self._staged([source], [target], stream) as (mine, result):
            self._links.on_host("reduce_scatter", mine, op, result)

    def allgather(self, source: Any, target: Any, stream: int) -> None:
        with self._staged([source], [target], stream) as (mine, result):
            self._links.on_host("allgather", mine, result.reshape(self.world_size, -1))

    def broadcast(self, buffer: Any, root: int, stream: int) -> None:
        is_root = self.rank == root
        with self._staged([buffer] * is_root, [buffer] * (not is_root), stream) as (host,):
            self._links.on_host("broadcast", host, root)
