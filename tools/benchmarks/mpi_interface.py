"""The same mpi4py code on `numbacoll.mpi` and on real mpi4py with Open MPI, in the same processes."""

import functools
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import environment
from numbacoll.bench.timing import race

from .peers import MPIS
from .report import size_name, table

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]
Timed = tuple[Callable[[], Any], Callable[[], bool]]  # a call, and what checks its result


@functools.cache
def _arrays(size: int) -> np.ndarray:
    """The libraries share them, since where malloc puts an array sways a copy."""
    return np.ones((2, size // 8))


def _allreduce(MPI: Any, size: int, is_typed: bool) -> Timed:
    comm, (x, out) = MPI.COMM_WORLD, _arrays(size)

    def plain() -> None:
        comm.Allreduce(x, out)

    def typed() -> None:
        comm.Allreduce([x, MPI.DOUBLE], [out, MPI.DOUBLE], op=MPI.SUM)

    run = typed if is_typed else plain
    return run, lambda: (x.fill(comm.rank + 1), out.fill(0), run(), (out == 3).all())[-1]


def _ping_pong(MPI: Any, size: int) -> Timed:
    comm, (x, back) = MPI.COMM_WORLD, _arrays(size)

    def serve() -> None:
        comm.Send(x, dest=1)
        comm.Recv(back, source=1)

    def answer() -> None:
        comm.Recv(back, source=0)
        comm.Send(back, dest=0)

    run = answer if comm.rank else serve
    return run, lambda: (x.fill(7), back.fill(0), run(), (back == 7).all())[-1]


def _ping_pong_of_objects(MPI: Any, obj: Any) -> Timed:
    comm, status = MPI.COMM_WORLD, MPI.Status()

    def serve() -> Any:
        comm.send(obj, dest=1, tag=3)
        return comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)

    def answer() -> Any:
        got = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
        comm.send(got, dest=status.Get_source(), tag=status.Get_tag())
        return got

    run = answer if comm.rank else serve
    return run, lambda: np.all(run() == obj) and (status.source, status.tag) == (1 - comm.rank, 3)


def _halo(MPI: Any, size: int) -> Timed:
    comm, (x, halo) = MPI.COMM_WORLD, _arrays(size)
    peer = 1 - comm.rank

    def run() -> None:
        MPI.Request.Waitall([comm.Irecv(halo, peer), comm.Isend(x, peer)])

    return run, lambda: (x.fill(comm.rank), run(), (halo == peer).all())[-1]


def _allgatherv(MPI: Any) -> Timed:
    comm, out = MPI.COMM_WORLD, np.zeros(30)
    x = np.ones(10 + 10 * comm.rank)

    def run() -> None:
        comm.Allgatherv(x, [out, [10, 20], [0, 10], MPI.DOUBLE])

    return run, lambda: (out.fill(0), run(), out.all())[-1]


def _of_objects(MPI: Any, name: str, obj: Any, expected: Any) -> Timed:
    run = functools.partial(getattr(MPI.COMM_WORLD, name), obj)
    return run, lambda: run() == expected


def _at(label: str, case: Callable[..., Timed], sizes: list[int] = SIZES, **more: Any) -> dict[str, Any]:
    return {f"{label}, {size_name(size)}": functools.partial(case, size=size, **more) for size in sizes}


_TASK = {"id": 17, "name": "task", "x": [0.5, 1.5]}
CASES = {
    **_at("`Allreduce`", _allreduce, is_typed=False),
    **_at("`Allreduce` of `[x, MPI.DOUBLE]`", _allreduce, is_typed=True),
    **_at("Ping-pong", _ping_pong),
    "Ping-pong with a `Status`, a small dict": functools.partial(_ping_pong_of_objects, obj=_TASK),
    "The same, a pickled array of 1 MiB": functools.partial(_ping_pong_of_objects, obj=np.ones(1 << 17)),
    **_at("`Irecv`, `Isend` and `Waitall`", _halo, SIZES[::3]),
    "`Allgatherv`, 240 B": _allgatherv,
    "`bcast` of a small dict": functools.partial(_of_objects, name="bcast", obj=_TASK, expected=_TASK),
    "`allreduce` of a number": functools.partial(_of_objects, name="allreduce", obj=1.5, expected=3),
}


def _measure(rounds: int, seconds: float, chosen: list[str]) -> None:
    from mpi4py import MPI as real

    from numbacoll.mpi import MPI as ours

    rows, slowest = [], functools.partial(real.COMM_WORLD.allreduce, op=real.MAX)
    for name, case in CASES.items():
        if any(part in name for part in chosen or [""]):
            calls, checks = zip(case(ours), case(real))
            times = [race(calls, seconds, slowest) for _ in range(rounds)]
            assert all(check() for check in checks), name
            medians = [1e6 * statistics.median(own) for own in zip(*times)]
            rows.append([name, *medians, statistics.median(theirs / own for own, theirs in times)])
    if real.COMM_WORLD.rank == 0:
        table("mpi4py's interface on two ranks, in µs", ["Case", "numbacoll", "Open MPI", "Ratio"], rows)


def mpi4py(options: Namespace) -> None:
    line = [*MPIS["Open MPI"].launcher, "-n", 2, sys.executable, "-m", "mpi4py", "-m", __spec__.name]
    env = os.environ | {"LD_LIBRARY_PATH": str(environment.prepare("peers").parent / "lib")}
    line += [options.rounds, options.seconds, *(options.calls or ())]
    subprocess.run(list(map(str, line)), env=env, check=True, stdin=subprocess.DEVNULL)


if __name__ == "__main__":
    _measure(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
