"""One rank of a job that times libraries on subjects in turn: `python -m benchmarks.rank PLAN RESULTS`."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbacoll as nc
from numbacoll.bench import collectives
from numbacoll.bench.collectives import Case, Trial
from numbacoll.bench.timing import race

from .messages import COMPILED, FROM_PYTHON
from .patterns import PATTERNS, Workload
from .programs import PROGRAMS


class Library(NamedTuple):
    rank: int
    size: int
    slowest: Callable[[float], float]  # the largest of all ranks' numbers
    trial: Callable[[Case, np.ndarray, np.ndarray], Trial]  # given `x` and `out`
    comm: Any = None  # for the patterns and programs

    def workload(self, case: Case, x: np.ndarray, out: np.ndarray) -> Workload:
        trial = self.trial(case, x, out)

        def is_right() -> bool:
            out.fill(0)
            return not collectives.wrong_elements(case, self.rank, self.size, trial)

        return Workload(trial.call, is_right)


def workloads_for(subject: Any, libraries: list[Library]) -> list[Workload]:
    """Libraries share a case's arrays, since where malloc puts one sways a copy by a quarter."""
    if isinstance(subject, str):
        return [
            (PATTERNS | PROGRAMS | FROM_PYTHON | COMPILED)[subject](library.comm) for library in libraries
        ]
    case = Case(*subject)
    arrays = case.arrays(libraries[0].rank, libraries[0].size)
    return [library.workload(case, *arrays) for library in libraries]


def numbacoll(backend: str) -> Library:
    comm = nc.init(backend=backend)
    trial = functools.partial(collectives.trial_of, comm)
    return Library(comm.rank, comm.world_size, lambda v: comm.allreduce(v, "max"), trial, comm)


def mpi() -> Library:
    """Buffer calls, not pickle. Where our call allocates its result, so does this one; sizes are given."""
    from mpi4py import MPI

    comm, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
    rank, size = comm.rank, comm.size

    def trial(case: Case, x: np.ndarray, out: np.ndarray) -> Trial:
        stacked, row = (size, *x.shape), x.shape[1:]
        wholes, rows = [x.size] * size, [x.size // size] * size
        after, before = (rank + 1) % size, (rank - 1) % size

        def new(shape: Any, call: Callable[[Any], None], here: bool = True) -> Any:
            call(result := np.empty(shape, x.dtype) if here else None)
            return result

        calls = {
            "allreduce": lambda: comm.Allreduce(in_place, x) or x,
            "reduce": lambda: comm.Reduce(x, None) if rank else comm.Reduce(in_place, x) or x,
            "broadcast": lambda: comm.Bcast(x) or x,
            "allgather": lambda: comm.Allgather(x, out) or out,
            "allgatherv": lambda: new(stacked, lambda r: comm.Allgatherv(x, [r, wholes])),
            "gather": lambda: new(stacked, lambda r: comm.Gather(x, r), rank == 0),
            "gatherv": lambda: new(
                stacked, lambda r: comm.Gatherv(x, None if rank else [r, wholes]), rank == 0
            ),
            "reduce_scatter": lambda: comm.Reduce_scatter_block(x, out) or out,
            "alltoall": lambda: comm.Alltoall(x, out) or out,
            "alltoallv": lambda: new(x.shape, lambda r: comm.Alltoallv([x, rows], [r, rows])),
            "scatter": lambda: new(row, lambda r: comm.Scatter(None if rank else x, r)),
            "scatterv": lambda: new(row, lambda r: comm.Scatterv(None if rank else [x, rows], r)),
            "sendrecv": lambda: comm.Sendrecv(x, after, 0, out, before) or out,
        }
        return Trial(x, calls[case.call])

    return Library(rank, size, lambda v: comm.allreduce(v, MPI.MAX), trial, comm)


def gloo() -> Library:
    import torch
    import torch.distributed as dist

    from numbacoll.launch.torch import TrackerStore

    store = TrackerStore()
    dist.init_process_group("gloo", store=store, rank=store.rank, world_size=store.world_size)

    def slowest(value: float) -> float:
        dist.all_reduce(tensor := torch.tensor([value], dtype=torch.float64), dist.ReduceOp.MAX)
        return tensor.item()

    def trial(case: Case, x: np.ndarray, out: np.ndarray) -> Trial:
        tensor = torch.from_numpy(x)
        return Trial(x, lambda: dist.all_reduce(tensor) or x)

    return Library(store.rank, store.world_size, slowest, trial)


def xgboost() -> Library:
    from xgboost import collective

    collective.init(**json.loads(os.environ["XGBOOST_TRACKER"]))
    rank, size, add = collective.get_rank(), collective.get_world_size(), collective.Op.SUM

    def trial(case: Case, x: np.ndarray, out: np.ndarray) -> Trial:
        return Trial(x, lambda: collective.allreduce(x, add))

    return Library(
        rank, size, lambda v: float(collective.allreduce(np.array([v]), collective.Op.MAX)[0]), trial
    )


LIBRARIES: dict[str, Callable[[], Library]] = {
    "numbacoll": lambda: numbacoll("auto"),
    "numbacoll-tcp": lambda: numbacoll("tcp"),
    "mpi": mpi,
    "gloo": gloo,
    "xgboost": xgboost,
}

if __name__ == "__main__":
    budget, names, subjects = json.loads(sys.argv[1])
    joined = {name: LIBRARIES[name]() for name in names}
    first = joined[names[0]]
    np.seterr(all="ignore")
    measured = []
    for subject in subjects:
        workloads = workloads_for(subject, list(joined.values()))
        seconds = race([workload.run for workload in workloads], budget, first.slowest)
        measured.append([1e6 * time / workload.calls for time, workload in zip(seconds, workloads)])
        for name, workload in zip(names, workloads):
            if not workload.is_right():
                raise SystemExit(f"{name} gave a wrong result for {subject}")
    if first.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(measured))
    if "xgboost" in joined:
        sys.modules["xgboost"].collective.finalize()
    if "gloo" in joined:
        sys.modules["torch"].distributed.destroy_process_group()
