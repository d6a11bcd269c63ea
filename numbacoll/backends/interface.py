"""`Backend`: what a communication library must supply. Checking, failures and most algorithms stay ours."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np


class Setup(NamedTuple):
    rank: int
    world_size: int
    device: int  # the index of this rank's device
    address: str  # an IP address at which the other ranks can reach this one
    allgather: Callable[[bytes], list[bytes]]  # collective; for use in `__init__` only


class GpuIsShared(Exception):
    """Setting NCCL up raises this on every rank. Its arguments are two ranks, and their GPU's bus id."""


class Backend(abc.ABC):
    """One rank's end of a library's communicator.

    Buffers are contiguous and one-dimensional: NumPy arrays for "cpu", and `DeviceArray`s otherwise.
    Calls are made only once all ranks have agreed on them, and one at a time. They may block, since
    numbacoll watches for failures meanwhile. A "cuda" back end enqueues on `stream`; others finish
    before they return, and get stream 0.
    """

    device_kind: ClassVar[str] = "cpu"
    """One of "cpu", "cuda", or "dlpack:N" for DLPack's device type N."""

    # These two, and `is_exact` with the three calls after it, are not in the manual, and may change.
    abort_frees: ClassVar[bool] = False  # so it must not come during a call
    gathers: ClassVar[bool] = False  # it has `allgather`

    def __init__(self, setup: Setup) -> None:
        """Exchange addresses or ids with `setup.allgather`. Wait for nothing else."""
        self.rank, self.world_size = setup.rank, setup.world_size

    def connect(self) -> None:  # noqa: B027
        """Join the other ranks."""

    @abc.abstractmethod
    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        """Move these `(peer, bytes)` all at once. No peer is this rank, or twice in one list."""

    @classmethod
    def reduces(cls, dtype: np.dtype[Any], op: str) -> bool:
        """Tell whether `allreduce` takes these. What it does not take is combined by numbacoll's kernels."""
        return False

    def allreduce(self, source: Any, target: Any, op: str, stream: int) -> None:
        """Enqueue the reduction of all ranks' sources into each rank's target.

        `target` may be the same memory as `source`.
        """
        raise NotImplementedError

    @classmethod
    def is_exact(cls, dtype: np.dtype[Any], op: str, world_size: int) -> bool:
        """Tell whether `allreduce`, `reduce` and `reduce_scatter` take these, and give the defined value."""
        return False

    def reduce(self, source: Any, target: Any, op: str, root: int, stream: int) -> None:
        """Enqueue the reduction of all ranks' sources. Only the root's target is written."""
        raise NotImplementedError

    def reduce_scatter(self, source: Any, target: Any, op: str, stream: int) -> None:
        """Enqueue a reduction of which each rank gets one part. All ranks' parts are equally long."""
        raise NotImplementedError

    def allgather(self, source: Any, target: Any, stream: int) -> None:
        raise NotImplementedError

    def broadcast(self, buffer: Any, root: int, stream: int) -> None:
        if self.rank == root:
            self.exchange([(peer, buffer) for peer in range(self.world_size) if peer != root], [], stream)
        else:
            self.exchange([], [(root, buffer)], stream)

    @classmethod
    def group(cls) -> contextlib.AbstractContextManager[object]:
        """Give a context for calls, on one communicator or several, that the library may enqueue as one."""
        return contextlib.nullcontext()

    def copy(self, target: Any, source: Any) -> None:
        """Needed only on a device that numbacoll has no kernels for."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027
        """Raise if enqueued work has failed."""

    def abort(self) -> None:  # noqa: B027
        """Called from another thread after a failure: make the present call and enqueued work end."""

    def close(self) -> None:  # noqa: B027
        """Called once, after `abort` if there was a failure."""
