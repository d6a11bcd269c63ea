"""The collective benchmarks: inputs, right answers and bandwidths, in the manner of nccl-tests."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..communicator import Communicator
from ..numerics import dtypes
from .timing import seconds_per_call

_SPLIT = ("reduce_scatter", "alltoall", "alltoallv", "scatter", "scatterv")
CALLS = (
    *("allreduce", "reduce", "broadcast", "allgather", "allgatherv", "gather", "gatherv"),
    *(*_SPLIT, "sendrecv", "allreduce_scaled_add"),
)


class Case(NamedTuple):
    """`size` is the bytes of one rank's `x`. The root is rank 0, and `sendrecv` goes round a ring."""

    call: str
    size: int
    dtype: str = "float32"
    shared: bool = False

    def input(self, rank: int, ranks: int) -> np.ndarray:
        """Give a rank's input: small whole numbers, so that any order of summing is exact."""
        dtype = dtypes.named(self.dtype)
        count = max(1, self.size // dtype.itemsize)
        shape = (ranks, max(1, count // ranks)) if self.call in _SPLIT else (count,)
        return np.resize(((np.arange(1021) + rank) % 5).astype(dtype), shape)

    def arrays(self, rank: int, ranks: int) -> tuple[np.ndarray, np.ndarray]:
        """Give `x`, and an `out` for the calls that take one."""
        x = self.input(rank, ranks)
        shapes = {"allgather": (ranks, *x.shape), "reduce_scatter": (1, *x.shape[1:])}
        return x, np.zeros(shapes.get(self.call, x.shape), x.dtype)

    def expected(self, rank: int, ranks: int) -> np.ndarray | None:
        inputs = (self.input(r, ranks) for r in range(ranks))
        match self.call:
            case "reduce" | "gather" | "gatherv" if rank:
                return None
            case "allreduce" | "reduce" | "allreduce_scaled_add":
                return functools.reduce(np.add, inputs)
            case "reduce_scatter":
                return functools.reduce(np.add, (x[rank] for x in inputs))
            case "broadcast":
                return next(inputs)
            case "scatter" | "scatterv":
                return next(inputs)[rank]
            case "alltoall" | "alltoallv":
                return np.stack([x[rank] for x in inputs])
            case "sendrecv":
                return self.input((rank - 1) % ranks, ranks)
        return np.stack(list(inputs))

    def bus_factor(self, ranks: int) -> float:
        """Give the factor from bytes of `x` to bytes over the busiest link."""
        if self.call.startswith("allreduce"):
            return 2 * (ranks - 1) / ranks
        return ranks - 1 if "gather" in self.call else (ranks - 1) / ranks if self.call in _SPLIT else 1


class Result(NamedTuple):
    seconds: float
    wrong: int


class Trial(NamedTuple):
    """One library's way of making a case's call. `call` works on `x`, and gives its result."""

    x: Any
    call: Callable[[], Any]


def measure(
    case: Case,
    rank: int,
    ranks: int,
    trial: Trial,
    slowest: Callable[[float], float],
    budget: float,
    synchronize: Callable[[], object] = lambda: None,
) -> Result:
    """Time the call, then refill `x` and check what that same call gives."""
    seconds = seconds_per_call(trial.call, budget, slowest, synchronize)
    return Result(seconds, int(slowest(float(wrong_elements(case, rank, ranks, trial, synchronize)))))


def wrong_elements(
    case: Case, rank: int, ranks: int, trial: Trial, synchronize: Callable[[], object] = lambda: None
) -> int:
    fresh = case.input(rank, ranks)
    trial.x.set(fresh) if hasattr(trial.x, "set") else np.copyto(trial.x, fresh)
    result, expected = trial.call(), case.expected(rank, ranks)
    synchronize()
    wrong = 0
    if expected is not None:
        parts = [
            np.ravel(p.get() if hasattr(p, "get") else p)
            for p in (result if isinstance(result, list) else [result])
        ]
        wrong = int(np.count_nonzero(np.concatenate(parts) != expected.ravel()))
    return wrong


def trial_of(comm: Communicator, case: Case, x: Any, out: Any) -> Trial:
    rank, ranks = comm.rank, comm.world_size
    if case.shared:
        x, values = comm.empty(x.shape, x.dtype), x
        x[...] = values
    parts = list(x) if case.call in _SPLIT else []
    whole, pieces = (None, None) if rank else (x, parts)
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    calls: dict[str, Callable[[], Any]] = {
        "allreduce": lambda: comm.allreduce(x),
        "reduce": lambda: comm.reduce(x),
        "broadcast": lambda: comm.broadcast(x),
        "allgather": lambda: comm.allgather(x, out=out),
        "allgatherv": lambda: comm.allgatherv(x),
        "gather": lambda: comm.gather(x),
        "gatherv": lambda: comm.gatherv(x),
        "reduce_scatter": lambda: comm.reduce_scatter(x, out=out),
        "alltoall": lambda: comm.alltoall(x, out=out),
        "alltoallv": lambda: comm.alltoallv(parts),
        "scatter": lambda: comm.scatter(whole),
        "scatterv": lambda: comm.scatterv(pieces),
        "sendrecv": lambda: comm.sendrecv(x, after, out, before),
        "allreduce_scaled_add": lambda: comm.allreduce_scaled_add(out, x, a=0),
    }
    return Trial(x, calls[case.call])


def run(comm: Communicator, cases: Sequence[Case], budget: float, gpu: bool = False) -> list[Result]:
    place: Callable[[np.ndarray], Any] = np.asarray
    if gpu:
        import cupy

        cupy.cuda.Device(comm.local_rank % cupy.cuda.runtime.getDeviceCount()).use()
        place = cupy.asarray

    def slowest(value: float) -> float:
        return comm.allreduce(value, "max")

    synchronize = comm.synchronize if gpu else lambda: None
    rank, ranks, results = comm.rank, comm.world_size, []
    for case in cases:
        trial = trial_of(comm, case, *map(place, case.arrays(rank, ranks)))
        results.append(measure(case, rank, ranks, trial, slowest, budget, synchronize))
    return results
