"""Forks, and what is left behind."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker
from ranks import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_forked_child_can_compute_and_exit(run_ranks, backend):
    def work(comm):
        os.environ["NUMBACOLL_NUM_THREADS"] = "2"
        x = comm.allreduce(nc.scaled_add(np.ones(4 << 20, np.float32), 1.0))
        if (child := os.fork()) == 0:
            with pytest.raises(nc.Error, match="forked"):
                comm.allreduce(x)
            comm.close()
            os._exit(int(nc.scaled_add(x, 1.0).min()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), comm.allreduce(x).min()

    assert run_ranks(work, 2, backend=backend) == [(5, 8)] * 2


def test_a_forked_child_does_not_hide_its_parents_death(start_ranks):
    def work(comm):
        comm.barrier()
        child = os.fork() if comm.rank else None
        if child == 0:
            time.sleep(100)
        child = comm.broadcast(child or 0, root=1)
        if comm.rank:
            os._exit(0)
        with pytest.raises(nc.RankFailedError):
            comm.barrier()
        os.kill(child, signal.SIGKILL)

    start_ranks(work, 2, timeout=30).result(0)


def _holdings():
    process = psutil.Process()
    shared = [m for m in process.memory_maps(grouped=False) if "memfd:numbacoll" in m.path]
    return process.num_fds(), threading.active_count(), len(shared)


@pytest.mark.slow
def test_a_thousand_cycles_leave_nothing(start_ranks):
    def work(first):
        before, kept = _holdings(), []
        for cycle in range(1000):
            with nc.init(world_size=2, backend="tcp" if cycle % 4 == 0 else "shm") as comm:
                assert comm.allreduce(np.ones(3))[0] == 2
                if cycle % 100 == 1:
                    comm.empty(1000, "f4")
            kept.append(comm)  # closing must be enough, without the collector
        after = _holdings()
        first.barrier()  # a rank that leaves takes the other's link with it
        return before, after

    for before, after in start_ranks(work, 2).results():
        assert before == after


def test_killing_every_rank_leaves_nothing(start_ranks, tmp_path):
    def work(comm):
        x = comm.empty(1 << 20, "f4")
        files = [m.path for m in psutil.Process().memory_maps(grouped=False) if "s" in m.perms]
        (tmp_path / str(comm.rank)).write_text("\n".join(files))
        while True:
            comm.allreduce(x, "max")

    with Tracker() as tracker:
        ranks = start_ranks(work, 2, env=tracker.worker_env())
        wait_until(lambda: sum(bool(p.read_text()) for p in tmp_path.iterdir()) == 2)
        for process in ranks.processes.values():
            process.kill()
        tracker.wait(30)
    shared = [line for p in tmp_path.iterdir() for line in p.read_text().splitlines() if "gconv" not in line]
    assert len(shared) == 4 and all(line.startswith("/memfd:") for line in shared)


def test_a_forked_child_cannot_wait_for_its_parents_handles(run_ranks):
    def work(comm):
        if comm.rank:
            return comm.recv(None, 0), comm.allreduce(np.ones(4))
        handle = comm.iallreduce(np.ones(4))
        if not (pid := os.fork()):
            signal.alarm(20)
            for wait in (nc.wait_any, nc.wait_all, lambda handles: handles[0].done()):
                with contextlib.suppress(nc.Error):
                    wait([handle])
                    os._exit(1)
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        comm.isend(np.ones(1), 1).wait()
        return status, handle.wait()[0]

    assert run_ranks(work, 2)[0] == (0, 2)
