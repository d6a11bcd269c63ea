"""The GPU collectives' benchmarks, beside bare NCCL through CuPy."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..arrays import gpu
from ..backends import nccl
from ..communicator import Communicator
from ..numerics import dtypes
from .gpu import download, upload
from .math import Row
from .timing import race

# In per cent of bare NCCL's speed: for its own allreduce, and for the defined value of halves.
AIM, EXACT_AIM = 95, 83
_AIMED_BYTES = 16 << 20  # below this, the host's check takes longer than the transfer
_SMALL_ARRAYS, _SMALL_COUNT = 100, 512


class _Bench:
    def __init__(self, comm: Communicator, budget: float) -> None:
        self._comm, self._budget, self._library = comm, budget, nccl.library()
        gpu.cuda().Device(comm.local_rank % gpu.device_count()).use()
        self._has_own_gpu = gpu.device_count() >= comm.world_size
        if not self._has_own_gpu:  # NCCL then takes sockets, which proves results and says nothing of speed
            os.environ["NCCL_HOSTID"] = f"rank{comm.rank}"
        identity = comm.broadcast_object(self._library.get_unique_id() if comm.rank == 0 else None)
        self.bare = self._library.NcclCommunicator(comm.world_size, identity, comm.rank)

    def _row(
        self,
        case: str,
        dtype: str,
        counts: list[int],
        prepare: Callable[..., Callable[[], Any]],
        aim: int | None,
    ) -> Row:
        """Time an average. `prepare(sources, targets)` gives our call, and NCCL gets one group."""
        comm, library, kind = self._comm, self._library, dtypes.named(dtype)
        sources = [upload(np.full(count, 2 * comm.rank, kind)) for count in counts]
        targets = [upload(np.zeros(count, kind)) for count in counts]
        ours, code = prepare(sources, targets), getattr(library, f"NCCL_{dtype.upper()}")

        def bare() -> None:
            library.groupStart()
            for source, target in zip(sources, targets):
                self.bare.allReduce(source.data.ptr, target.data.ptr, source.size, code, library.NCCL_AVG, 0)
            library.groupEnd()

        synchronize = gpu.cuda().runtime.deviceSynchronize
        seconds = race([bare, ours], self._budget, lambda time: comm.allreduce(time, "max"), synchronize)
        for target in targets:
            target.data.memset_async(0, target.nbytes)
        ours()
        right = (np.isclose(download(target).astype("f4"), comm.world_size - 1) for target in targets)
        wrong = sum(int(np.count_nonzero(~matches)) for matches in right)
        return Row(
            case, dtype, dict(zip(("nccl", "numbacoll"), seconds)), wrong, aim if self._has_own_gpu else None
        )

    def rows(self, sizes: list[int]) -> Iterator[Row]:
        comm, small = self._comm, [_SMALL_COUNT] * _SMALL_ARRAYS

        def directly(sources: list[Any], targets: list[Any]) -> Callable[[], Any]:
            x, out = (sources, targets) if len(sources) > 1 else (sources[0], targets[0])
            return lambda: comm.allreduce(x, "avg", out=out)

        def as_a_graph(sources: list[Any], targets: list[Any]) -> Callable[[], Any]:
            with comm.record() as program:
                directly(sources, targets)()
            return program.run

        for dtype, aim in (("float32", AIM), ("bfloat16", EXACT_AIM)):
            for size in sizes:
                counts = [max(1, size // dtypes.named(dtype).itemsize)]
                yield self._row(f"{size:,} B", dtype, counts, directly, aim if size >= _AIMED_BYTES else None)
            yield self._row(f"{_SMALL_ARRAYS} small arrays", dtype, small, directly, None)
            yield self._row("the same as a graph", dtype, small, as_a_graph, None)


def allreduce(comm: Communicator, sizes: list[int], budget: float) -> list[Row]:
    rows = list((bench := _Bench(comm, budget)).rows(sizes))
    bench.bare.destroy()
    return rows
