"""Messages from Python beside mpi4py, and calls from `@njit` code beside numba-mpi, which has no float32."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import numbacoll as nc
from environment import ROOT

from .patterns import Workload, is_ours, mpi
from .report import size_name

REPEATS, HEAT_STEPS = 200, 200  # of one compiled run
SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]


@functools.cache
def _grid(size: int) -> np.ndarray:
    """The libraries share it, since where malloc puts an array sways a copy by a quarter."""
    return np.ones((4, size // 8))


def _rows(comm: Any, size: int, sides: int) -> tuple[list[np.ndarray], Callable[..., Workload]]:
    """Two rows between two halos, and what makes a workload of their exchange with the other rank."""
    grid = _grid(size)

    def workload(run: Callable[[], Any], calls: int = 1) -> Workload:
        def is_right() -> bool:
            grid[...] = np.arange(4)[:, None] + 10 * comm.rank
            run()
            return (grid[0] == 12 - 10 * comm.rank).all() and (
                sides == 1 or (grid[3] == 11 - 10 * comm.rank).all()
            )

        return Workload(run, is_right, calls)

    return list(grid), workload


def ping_pong(comm: Any, size: int) -> Workload:
    """One round trip."""
    (x, back, *_), peer = _grid(size), 1 - comm.rank
    send, receive = (comm.send, comm.recv) if is_ours(comm) else (comm.Send, comm.Recv)

    def serve() -> None:
        send(x, peer)
        receive(back, peer)

    def answer() -> None:
        receive(back, peer)
        send(back, peer)

    def is_right() -> bool:
        x.fill(7), back.fill(0)
        run()
        return (back == 7).all()

    run = answer if comm.rank else serve
    return Workload(run, is_right)


def halo(comm: Any, size: int, sides: int = 1) -> Workload:
    """With two sides, the line is periodic, and the other rank is both neighbours."""
    (top, first, last, bottom), workload = _rows(comm, size, sides)
    peer = 1 - comm.rank
    if is_ours(comm):
        receive, send, wait_all = comm.irecv, comm.isend, nc.wait_all
    else:
        receive, send, wait_all = comm.Irecv, comm.Isend, mpi().Request.Waitall

    def one_side() -> None:
        wait_all([receive(top, peer), send(last, peer)])

    def two_sides() -> None:
        wait_all(
            [
                receive(top, peer, tag=1),
                receive(bottom, peer, tag=2),
                send(last, peer, tag=1),
                send(first, peer, tag=2),
            ]
        )

    return workload(one_side if sides == 1 else two_sides)


def _numba_mpi() -> Any:
    import numba_mpi

    return numba_mpi


def compiled_allreduce(comm: Any, size: int) -> Workload:
    x, out = np.full(size // 8, comm.rank + 1, np.float64), np.zeros(size // 8, np.float64)
    allreduce = None if is_ours(comm) else _numba_mpi().allreduce

    @numba.njit
    def ours(comm: Any, x: np.ndarray, out: np.ndarray) -> None:
        for _ in range(REPEATS):
            comm.allreduce(x, out=out)

    @numba.njit
    def theirs(x: np.ndarray, out: np.ndarray) -> None:
        for _ in range(REPEATS):
            allreduce(x, out)

    run = functools.partial(ours, comm, x, out) if is_ours(comm) else functools.partial(theirs, x, out)
    return Workload(run, lambda: (out.fill(0), run(), (out == 3).all())[-1], REPEATS)


def compiled_halo(comm: Any, size: int, sides: int = 1) -> Workload:
    rows, workload = _rows(comm, size, sides)
    their = None if is_ours(comm) else _numba_mpi()

    @numba.njit
    def ours(comm: Any, peer: int, top: Any, first: Any, last: Any, bottom: Any) -> None:
        for _ in range(REPEATS):
            a, b = comm.irecv(top, peer, tag=1), comm.isend(last, peer, tag=1)
            if sides == 2:
                c, d = comm.irecv(bottom, peer, tag=2), comm.isend(first, peer, tag=2)
                c.wait(), d.wait()
            a.wait(), b.wait()

    @numba.njit
    def theirs(peer: int, top: Any, first: Any, last: Any, bottom: Any) -> None:
        for _ in range(REPEATS):
            a, b = their.irecv(top, peer, 1)[1], their.isend(last, peer, 1)[1]
            if sides == 2:
                c, d = their.irecv(bottom, peer, 2)[1], their.isend(first, peer, 2)[1]
                their.wait(c), their.wait(d)
            their.wait(a), their.wait(b)

    run = functools.partial(functools.partial(ours, comm) if is_ours(comm) else theirs, 1 - comm.rank, *rows)
    return workload(run, REPEATS)


def heat(comm: Any, is_compiled: bool) -> Workload:
    """A step of the example's solver. With mpi4py, the loop is Python's, around the same kernel."""
    sys.path.insert(0, str(ROOT / "examples"))
    from heat import plate, relax, solve

    their, peer = None if is_ours(comm) else _numba_mpi(), 1 - comm.rank
    halo_row, own_row = (0, 1) if comm.rank else (-1, -2)

    @numba.njit
    def with_numba_mpi(u: np.ndarray) -> np.ndarray:
        new, mine, changing = u.copy(), np.empty(1, np.int64), np.empty(1, np.int64)
        for _ in range(HEAT_STEPS):
            a, b = their.irecv(u[halo_row], peer, 0)[1], their.isend(u[own_row], peer, 0)[1]
            their.wait(a), their.wait(b)
            mine[0] = relax(u, new)
            their.allreduce(mine, changing)
            u, new = new, u
        return u

    def with_mpi4py(u: np.ndarray) -> np.ndarray:
        new, changing, in_place = u.copy(), np.empty(1, np.int64), mpi().IN_PLACE
        for _ in range(HEAT_STEPS):
            comm.Sendrecv(u[own_row], peer, 0, u[halo_row], peer)
            changing[0] = relax(u, new)
            comm.Allreduce(in_place, changing)
            u, new = new, u
        return u

    start, *neighbours = plate(comm.rank, 2)

    def run() -> np.ndarray:
        if is_ours(comm):
            return solve(comm, start.copy(), *neighbours, HEAT_STEPS)[0]
        return (with_numba_mpi if is_compiled else with_mpi4py)(start.copy())

    def is_right() -> bool:
        u, new = plate(0, 1)[0], plate(0, 1)[0]
        for _ in range(HEAT_STEPS):
            relax(u, new)
            u, new = new, u
        return np.array_equal(run()[1:-1], np.array_split(u[1:-1], 2)[comm.rank])

    return Workload(run, is_right, HEAT_STEPS)


def _at(
    sizes: list[int], label: str, pattern: Callable[..., Workload]
) -> dict[str, Callable[[Any], Workload]]:
    return {f"{label}, {size_name(size)}": functools.partial(pattern, size=size) for size in sizes}


FROM_PYTHON = {
    **_at(SIZES, "Ping-pong", ping_pong),
    **_at(SIZES, "Halo exchange", halo),
    **_at(SIZES[:1], "Halo exchange on two sides", functools.partial(halo, sides=2)),
}
COMPILED = {
    **_at(SIZES[:2], "Compiled `allreduce`", compiled_allreduce),
    **_at(SIZES[:2], "Compiled halo exchange", compiled_halo),
    **_at(SIZES[:1], "Compiled halo exchange on two sides", functools.partial(compiled_halo, sides=2)),
    "A step of the heat solver, beside numba-mpi": functools.partial(heat, is_compiled=True),
    "A step of the heat solver, beside mpi4py": functools.partial(heat, is_compiled=False),
}
