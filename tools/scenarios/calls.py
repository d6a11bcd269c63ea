"""The random calls that ranks make, each of which checks its result."""

import random

import numpy as np

import numbacoll as nc

LONGEST = 300_000


def _post_to_all(comm: nc.Communicator, x: np.ndarray, tag: int) -> np.ndarray:
    """With a collective between the posting and the wait."""
    others = [rank for rank in range(comm.world_size) if rank != comm.rank]
    sends = [comm.isend(x, rank, tag=tag) for rank in others]
    receives = [comm.irecv(None, rank, tag=tag) for rank in others]
    comm.barrier()
    return np.reshape(nc.wait_all([*receives, *sends])[: len(others)], (len(others), len(x)))


def _report_to_one(comm: nc.Communicator, x: np.ndarray, tag: int) -> list[float] | None:
    """The collective that follows each step keeps the next one's messages from this one's wildcard."""
    root = tag % comm.world_size
    if comm.rank != root:
        return comm.send_object(x, root, tag=tag)
    return sorted([x[-1], *(comm.recv_object(nc.ANY, tag=tag)[-1] for _ in range(comm.world_size - 1))])


def make_one(comm: nc.Communicator, ids: list[int], shared: np.ndarray, rng: random.Random) -> None:
    count, call, salt = rng.choice([1, 500, 40_000, LONGEST]), rng.randrange(11), rng.randrange(100)
    x = shared[:count] if rng.random() < 0.3 else np.empty(count, np.float32)
    x[:] = ids[comm.rank] + salt
    everyone = np.float32(ids) + salt
    if call < 2:
        right = comm.allreduce(x) == everyone.sum()
    elif call == 2:
        right = comm.broadcast(x, root=salt % len(ids)) == everyone[salt % len(ids)]
    elif call == 3:
        right = comm.allgather(x) == everyone[:, None]
    elif call == 4:
        right = comm.reduce_scatter(x) == everyone.sum()
    elif call == 5:
        with comm.split(0, key=-comm.rank) as backwards:
            right = np.array(backwards.rank == len(ids) - 1 - comm.rank)
    elif call == 6:
        right = comm.scan(x) == everyone[: comm.rank + 1].sum()
    elif call == 7:
        right = _post_to_all(comm, x, salt) == np.delete(everyone, comm.rank)[:, None]
    elif call == 8:
        right = np.array(_report_to_one(comm, x, salt) in (None, sorted(everyone)))
    elif call == 9:
        right = np.isclose(comm.allreduce(x, compress=nc.Quantizer(4 + salt % 2 * 4)), everyone.sum())
    else:
        right = (
            comm.sendrecv(x, (comm.rank + 1) % len(ids), x.copy(), (comm.rank - 1) % len(ids))
            == everyone[comm.rank - 1]
        )
    assert right.all(), f"wrong result from call {call} of {count} elements"
