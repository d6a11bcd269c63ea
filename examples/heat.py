"""A 2-D heat solver whose whole time loop, halo exchange included, is one cached Numba function.

numbacoll run -n 2 examples/heat.py
"""

import sys

import numba
import numpy as np

import numbacoll as nc

SIZE, TOLERANCE, MOST_STEPS = 64, 1e-3, 20_000


@numba.njit(cache=True)
def relax(u: np.ndarray, new: np.ndarray) -> int:
    """One explicit step. It counts the cells that are still changing."""
    changing = 0
    for i in range(u.shape[0] - 2):
        for j in range(u.shape[1] - 2):
            mean = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])
            changing += abs(mean - u[i + 1, j + 1]) > TOLERANCE
            new[i + 1, j + 1] = mean
    return changing


@numba.njit(cache=True)
def solve(
    comm: nc.Communicator, u: np.ndarray, above: int | None, below: int | None, most: int
) -> tuple[np.ndarray, int]:
    """`u` has this rank's rows between two more: halos, or the plate's edges."""
    new = u.copy()
    for step in range(1, most + 1):
        from_above, from_below = comm.irecv(u[0], above), comm.irecv(u[-1], below)
        up, down = comm.isend(u[1], above), comm.isend(u[-2], below)
        from_above.wait(), from_below.wait(), up.wait(), down.wait()
        changing = comm.allreduce(relax(u, new))
        u, new = new, u
        if not changing:
            return u, step
    return u, most


def plate(rank: int, size: int) -> tuple[np.ndarray, int | None, int | None]:
    """A rank's part of one with a hot top edge and a warm left one, and its neighbours."""
    whole = np.zeros((SIZE + 2, SIZE + 2))
    whole[0], whole[:, 0] = 100, 50
    rows = np.array_split(np.arange(1, SIZE + 1), size)[rank]
    return (
        whole[rows[0] - 1 : rows[-1] + 2].copy(),
        rank - 1 if rank else None,
        rank + 1 if rank + 1 < size else None,
    )


def temperatures(comm: nc.Communicator) -> tuple[np.ndarray, int]:
    u, steps = solve(comm, *plate(comm.rank, comm.world_size), MOST_STEPS)
    return np.concatenate(comm.allgatherv(u[1:-1])), steps


if __name__ == "__main__":
    with nc.init() as world, world.split(world.rank) as alone:
        (together, steps), (expected, _) = temperatures(world), temperatures(alone)
    matches = np.array_equal(together, expected)
    if world.rank == 0:
        print(f"steady after {steps} steps, with {together[SIZE // 2, SIZE // 2]:.2f} degrees in the middle")
        print("matches the single-process result" if matches else "DIFFERS from the single-process result")
    sys.exit(not matches)
