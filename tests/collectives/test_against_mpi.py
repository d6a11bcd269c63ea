"""The data-movement calls beside mpi4py's, in one mpirun. It also shows that mpirun needs no setting."""

from ranks import mpirun

PROGRAM = """
from mpi4py import MPI

mpi = MPI.COMM_WORLD
with nc.init() as comm:
    rank, size = comm.rank, comm.world_size
    assert (rank, size) == (mpi.rank, mpi.size)
    after, before = (rank + 1) % size, (rank - 1) % size
    for count in (1, 50_000):
        x = np.random.default_rng(rank).integers(0, 1000, (size, count))
        parts = [x[r, : count * ((rank + r) % size) // size] for r in range(size)]
        pairs = [
            (comm.broadcast(x.copy(), root=1), mpi.bcast(x, root=1)),
            (comm.allgather(x), mpi.allgather(x)),
            (comm.gather(x, root=2), mpi.gather(x, root=2)),
            (comm.scatter(x if rank == 1 else None, root=1), mpi.scatter(list(x), root=1)),
            (comm.alltoall(x), mpi.alltoall(list(x))),
            (comm.allgatherv(parts[0]), mpi.allgather(parts[0])),
            (comm.gatherv(parts[0], root=0), mpi.gather(parts[0], root=0)),
            (comm.scatterv(parts if rank == 2 else None, root=2), mpi.scatter(parts, root=2)),
            (comm.alltoallv(parts), mpi.alltoall(parts)),
            (comm.sendrecv(x, after, x.copy(), before), mpi.sendrecv(x, after, source=before)),
        ]
        for ours, theirs in pairs:
            assert ours is theirs is None or len(ours) == len(theirs)
            assert ours is None or all(map(np.array_equal, ours, theirs))
    with comm.split(rank % 2, -rank) as half:
        assert half.rank == mpi.Split(rank % 2, -rank).rank
    os.write(1, b"equal\\n")
"""


def test_results_equal_mpi4pys(script):
    result = mpirun(3, script(PROGRAM))
    assert (result.returncode, result.stdout) == (0, "equal\n" * 3), result.stderr
