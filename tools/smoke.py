"""A short check of what tends to differ between platforms. It needs only numbacoll.

With no argument it starts its own ranks. With `launched`, it is one rank of another launcher's job.
"""

import contextlib
import importlib.metadata
import platform
import sys
import threading

import numpy as np

import numbacoll as nc


def collectives(comm: nc.Communicator) -> None:
    size, ranks = comm.world_size, np.arange(comm.world_size)
    for dtype in (np.float32, np.float16, nc.bfloat16, np.int64):
        for count in (3, 400_000):
            assert (comm.allreduce(np.full(count, comm.rank + 1, dtype)) == (ranks + 1).sum()).all()
    strided = np.arange(200_000.0)[::2]
    assert (comm.allgather(strided) == strided).all()
    block = comm.sendrecv(
        np.full(1 << 18, comm.rank), (comm.rank + 1) % size, np.empty(1 << 18, int), (comm.rank - 1) % size
    )
    assert (block == (comm.rank - 1) % size).all()
    assert [len(part) for part in comm.allgatherv(np.ones(comm.rank))] == ranks.tolist()
    assert comm.allgather_object({"rank": comm.rank}) == [{"rank": rank} for rank in ranks]
    assert comm.iallreduce({"x": np.ones(2), "n": 1}).wait()["n"] == size
    posted = [comm.irecv(None, nc.ANY, tag=1), comm.isend(strided, (comm.rank + 1) % size, tag=1)]
    assert (nc.wait_all(posted)[0] == strided).all()
    assert comm.scan(1) == comm.rank + 1
    try:
        comm.allreduce(np.ones(1 + comm.rank))
    except nc.MismatchError:
        pass
    else:
        raise AssertionError("ranks that differ passed the check")


def elementwise() -> None:
    x = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    assert (nc.elementwise(lambda x: (x * 3 + 1) * 0.7)(x) == (x * 3 + 1) * 0.7).all()
    rate, table = 0.5, np.arange(3.0)
    function = nc.elementwise(lambda x, sign=True: np.where(x > 0, round(x) * rate, table[-1]) if sign else x)
    for rate in (0.25, 2.0):
        assert (function(x) == np.where(x > 0, np.round(x) * rate, table[-1])).all()
    halves = x.astype(np.float16)
    assert (
        nc.scaled_add(halves.copy(), halves, b=2) == (3 * halves.astype(np.float32)).astype(np.float16)
    ).all()


def threads_take_turns() -> None:
    """A call is either refused or right."""
    results = []

    def call(comm: nc.Communicator, value: int) -> None:
        for _ in range(3000):
            with contextlib.suppress(nc.Error):
                results.append(comm.allgather(np.full(50, value)).tolist() == [[value] * 50])

    with nc.init() as comm:
        threads = [threading.Thread(target=call, args=(comm, value)) for value in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results and all(results)


def _survive(comm: nc.Communicator) -> int:
    part = comm.split(0)
    if comm.rank == 1:
        part.close()
        return 2
    try:
        part.barrier()
    except nc.RankFailedError as error:
        assert error.ranks == [1]
    with part.shrink() as rest:
        return rest.allreduce(1)


def main() -> None:
    if sys.argv[1:] == ["launched"]:
        with nc.init(timeout=120) as comm:
            collectives(comm)
            assert comm.world_size > 1, "the ranks did not meet"
        return
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba"))
    print(f"{platform.machine()}, Python {sys.version.split(' (')[0]}, {versions}", flush=True)
    elementwise()
    threads_take_turns()
    for backend, size in (("shm", 2), ("shm", 3), ("tcp", 3)):
        nc.spawn(collectives, size, backend=backend)
    nc.spawn(collectives, 2, backend="tcp", encrypt=True)
    assert nc.spawn(_survive, 3) == [2] * 3


if __name__ == "__main__":
    main()
