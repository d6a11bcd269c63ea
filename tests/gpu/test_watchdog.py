"""Work that fails on the GPU after its call has returned is noticed, and never passes for a result."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import gpu_arrays
import numbacoll as nc
from gpu_arrays import down, gpu_held, up
from numbacoll_tracker import Tracker


def _connected(comm, timeout):
    x = up(np.ones(4))
    comm.allreduce(x), comm.sendrecv(x[:1], (comm.rank + 1) % 3, x[1:2], (comm.rank - 1) % 3)
    comm.synchronize(), comm.barrier()
    comm._channel.timeout = timeout
    return x


@pytest.mark.parametrize("call", ["allreduce", "iallreduce", "messages"])
def test_a_late_gpu_is_named_though_nobody_synchronizes(on_gpu, call):
    def work(comm):
        x = _connected(comm, 2)

        def make_call():
            if call == "messages":  # rank 0 waits for rank 2, which only waits for rank 1
                comm.recv(x, (comm.rank - 1) % 3) if comm.rank != 1 else None
                comm.send(x, (comm.rank + 1) % 3) if comm.rank != 0 else None
            else:
                comm.allreduce(x) if call == "allreduce" else comm.iallreduce(x).wait()

        if call == "messages":
            make_call(), comm.synchronize(), comm.barrier()
        if comm.rank == 1:
            with gpu_held(), pytest.raises(nc.CollectiveTimeoutError) as caught:
                make_call()
                comm.recv_object(0)
        else:
            make_call()
            down(x)  # only the abort ends this
            with pytest.raises(nc.CollectiveTimeoutError, match="for the GPU of rank 1 ") as caught:
                comm.barrier()
        return caught.value.ranks

    assert on_gpu(work, 3) == [[1]] * 3


def test_a_rank_that_waits_for_its_own_gpu_names_itself(on_gpu):
    def work(comm):
        x = comm.allreduce(up(np.ones(4)))
        comm._channel.timeout = 0.5
        with gpu_held(), pytest.raises(nc.CollectiveTimeoutError, match="the GPU of rank 0 ") as caught:
            comm.allreduce(x), comm.synchronize()
        return caught.value.ranks

    assert on_gpu(work) == [[0]]


def test_gpus_that_are_all_busy_with_the_users_own_work_are_not_late(on_gpu):
    def work(comm):
        x = _connected(comm, 2)
        with gpu_held():
            comm.allreduce(x)
            time.sleep(2.5)
        return down(x)[0]

    assert on_gpu(work, 3) == [9] * 3


_LAST_CALL = """
import gpu_arrays
from gpu_arrays import down, gpu_held, up

def work(comm):
    x = comm.allreduce(up(np.ones(4)))
    comm.synchronize()
    if comm.rank:
        with gpu_held():
            comm.allreduce(x), time.sleep(0.3), os._exit(9)
    log.write(str(down(comm.allreduce(x))))

log = open(sys.argv[3], "w")
comm = nc.init(world_size=2, rank=int(sys.argv[1]))
gpu_arrays.on_own_device(comm, work)
if sys.argv[2] == "close":
    comm.close()
elif sys.argv[2] == "drop":
    del comm
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "exit", "drop"])
def test_a_sum_that_never_finished_makes_the_exit_status_1(device, script, tmp_path, ending):
    with Tracker() as tracker:
        env = os.environ | tracker.worker_env() | {"PYTHONPATH": os.pathsep.join(sys.path)}
        lines = [[sys.executable, script(_LAST_CALL), rank, ending, tmp_path / rank] for rank in "01"]
        with subprocess.Popen(lines[1], env=env):
            result = subprocess.run(lines[0], env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1 and "RankFailedError: rank 1 " in result.stderr
    assert "results are undefined" in result.stderr and (tmp_path / "0").read_text()  # files are flushed


_STUCK = """
import threading, cupy
from gpu_arrays import up

with nc.init(timeout=0.5) as comm:
    x = comm.allreduce(nc.elementwise(lambda a: a + 1)(up(np.ones(4))))
    cupy.cuda.runtime.enqueue(0, threading.Event().wait)
    comm.allreduce(x), comm.synchronize()
"""


@pytest.mark.slow
def test_a_gpu_that_is_stuck_for_ever_does_not_hold_up_the_exit(double, script):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, script(_STUCK)], env=env, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 1 and "for the GPU of rank 0" in result.stderr


def test_a_failure_after_the_work_has_finished_is_not_raised_by_close(device, start_ranks):
    def work(comm):
        total = down(comm.allreduce(up(np.ones(4))))[0]
        comm.barrier()
        time.sleep(0.5) if comm.rank == 0 else os.kill(os.getpid(), signal.SIGKILL)
        comm.close()
        return total

    assert start_ranks(gpu_arrays.on_own_device, 2, work).result(0) == 2


def test_an_error_of_nccls_own_fails_every_rank_with_no_call(on_double):
    def work(comm):
        from cupy.cuda import nccl

        def broken(_):
            raise RuntimeError("NCCL_ERROR_REMOTE_ERROR")

        x = _connected(comm, 60)
        if comm.rank == 2:
            with gpu_held(), pytest.raises(nc.AbortedError):
                nccl.NcclCommunicator.check_async_error = broken
                comm.allreduce(x), comm.recv_object(0)
        else:
            down(comm.allreduce(x))
            with pytest.raises(nc.AbortedError, match=r"rank 2 .* NCCL_ERROR_REMOTE_ERROR"):
                comm.close()

    on_double(work, 3)


@pytest.mark.slow
def test_a_reducer_that_raises_fails_every_rank(on_gpu):
    @nc.reducer
    def picky(a, b):
        if b < 0:
            raise ValueError("negative")
        return a + b

    def work(comm):
        x = up(np.where(np.arange(300_000) == 7, -1.0, 1.0))  # in rank 0's share
        with pytest.raises(nc.AbortedError, match="picky raised an exception") as caught:
            comm.allreduce(x, picky), comm.synchronize(), comm.barrier()
        return caught.value.ranks

    assert on_gpu(work, 3) == [[0]] * 3


def test_close_does_not_wait_for_the_other_ranks_to_close(on_gpu):
    """`ncclCommDestroy` may be collective within a host."""

    def work(comm):
        with comm.split(0) as inner:
            x = inner.allreduce(up(np.ones(1 << 20)))
            if comm.rank:
                comm.barrier()
        if not comm.rank:
            comm.barrier()
        return down(comm.allreduce(x))[0]

    assert on_gpu(work, 2, timeout=30) == [4, 4]


@pytest.mark.gpu
def test_revoking_frees_a_gpu_that_waits_for_a_peer(gpus, run_ranks, monkeypatch):
    """If it does, it could end a call that is stuck, where an abort is not safe."""

    def work(comm):
        from cupy.cuda import nccl

        if not (revoke := getattr(ctypes.CDLL("libnccl.so.2"), "ncclCommRevoke", None)):
            return None
        bare, x = nccl.NcclCommunicator(2, comm.broadcast_object(nccl.get_unique_id()), comm.rank), up([1.0])
        for _ in range(2 - comm.rank):
            bare.allReduce(x.data.ptr, x.data.ptr, 1, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, 0)
        time.sleep(1)
        status = revoke(ctypes.c_void_p(bare.comm), 0)
        down(x), comm.barrier(), bare.abort()
        return status

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if (statuses := run_ranks(gpu_arrays.on_own_device, 2, work, limit=40)) == [None, None]:
        pytest.skip("this NCCL has no ncclCommRevoke")
    assert set(statuses) <= {0, 7}  # done, or in progress
