import sys

import pytest

from numbacoll.launch import processes


def _with_mpi(comm, checks):
    from numbacoll.mpi import MPI

    results = [check(MPI, MPI.COMM_WORLD) for check in checks]
    MPI.Finalize()
    return results


@pytest.fixture
def with_mpi(request, run_ranks):
    """`with_mpi(size, *checks)` calls each `check(MPI, comm)` on each rank, and gives their results."""
    processes.send_by_value(request.module)
    processes.send_by_value(sys.modules[__name__])
    return lambda size, *checks: run_ranks(_with_mpi, size, checks)
