"""What an abort may free, and when; and ranks that lack what a GPU needs."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import gpu_arrays
import numbacoll as nc
from gpu_arrays import down, up
from numbacoll.backends import driver, gpu_driver
from ranks import wait_until


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_every_communicator_is_aborted_in_one_group_though_a_graph_has_them(double, run_ranks):
    def work(comm):
        from cupy.cuda import nccl

        x, y = up(np.ones(3)), up(np.ones(3))
        with comm.record() as program:
            comm.sendrecv(x, (comm.rank + 1) % 3, y, (comm.rank - 1) % 3)
        program.run(), program.run()
        down(comm.allreduce(x))
        with contextlib.suppress(nc.AbortedError):
            comm.barrier()
        comm.abort("enough")
        wait_until(lambda: nccl.calls.count("abort") == 3, 10)
        with pytest.raises(nc.AbortedError):
            program.run()
        return nccl.groups[-1]

    assert run_ranks(gpu_arrays.on_own_device, 3, work) == [["abort"] * 3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_a_first_message_to_a_dying_rank_raises_and_its_communicator_is_not_freed_under_it(
    double, start_ranks, joined
):
    def work(comm):
        from cupy.cuda import nccl

        gpu_driver._CALL_SECONDS, x = 0.1, up(np.ones(3))
        if joined:  # the same message has gone before, over another communicator
            comm.sendrecv(x[:1], 1 - comm.rank, x[1:2], 1 - comm.rank)
            comm.allreduce(x[:0])
            comm.synchronize()
        if comm.rank:
            nccl.NcclCommunicator.send = lambda *_: (time.sleep(0.2), _die())
        with pytest.raises(nc.RankFailedError) as caught:
            comm.sendrecv(x[:1], 1 - comm.rank, x[1:2], 1 - comm.rank)
        time.sleep(0.5)
        comm.close()
        return caught.value.ranks, [name for name in nccl.calls if "during" in name]

    assert start_ranks(gpu_arrays.on_own_device, 2, work).result(0) == ([1], [])


@pytest.mark.parametrize("returns", [True, False])
def test_an_abort_waits_for_the_callers_call_unless_only_the_abort_can_end_it(double, run_ranks, returns):
    def work(comm):
        from cupy.cuda import nccl

        gpu_driver._CALL_SECONDS, x, launch = 0.5, up(np.ones(3)), nccl._launch
        down(comm.allreduce(x))

        def with_a_full_queue(entries):
            library = entries[0][1]
            library._is_in_a_call = True
            threading.Thread(target=comm.abort, args=("now",)).start()
            library._ended.wait(0.1 if returns else 30)
            launch(entries)

        nccl._launch = with_a_full_queue
        comm.allreduce(x)
        with pytest.raises(nc.AbortedError):
            comm.synchronize()
        comm.close()
        return nccl.calls[-1]

    assert run_ranks(gpu_arrays.on_own_device, 1, work) == ["abort" if returns else "abort during a call"]


def test_memory_is_not_given_back_while_the_gpu_may_still_write_it(double, run_ranks):
    def work(comm):
        import cupy

        driver.CLOSE_SECONDS, gate = 0.1, threading.Event()
        x = up(np.ones(777))
        down(comm.allreduce(x))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.runtime.enqueue(stream.ptr, gate.wait)
            pointer = comm.allreduce(x).data.ptr
        del x
        comm.abort("now"), comm.close()
        held = [up(np.ones(777))]
        assert held[0].data.ptr != pointer
        gate.set()
        wait_until(lambda: held.append(up(np.ones(777))) or held[-1].data.ptr == pointer, 10)

    run_ranks(gpu_arrays.on_own_device, 1, work)


def test_a_rank_without_nccl_says_so_and_no_rank_waits(double, run_ranks):
    def work(comm):
        if comm.rank:
            sys.modules["cupy.cuda.nccl"] = None
        with pytest.raises(nc.Error if comm.rank else nc.MismatchError, match="need NCCL"):
            comm.allreduce(up(np.ones(3)))
        return comm.allreduce(1)

    assert run_ranks(gpu_arrays.on_own_device, 2, work) == [2, 2]


def test_a_rank_without_a_driver_says_so_and_no_rank_waits(double, run_ranks):
    def work(comm):
        from numbacoll_tracker import Tracker

        os.environ["DOUBLE_GPUS"] = "0" if comm.rank else "8"
        with pytest.raises(nc.Error, match="no usable NVIDIA driver"):
            comm.scatterv(None if comm.rank else [up(np.ones(3))] * 2)
        with Tracker() as tracker:
            meeting, began = comm.broadcast_object(tracker.worker_args()), time.monotonic()
            with pytest.raises(
                nc.Error if comm.rank else nc.RendezvousError, match="no usable NVIDIA driver"
            ):
                nc.init(**meeting, world_size=2, rank=comm.rank, backend="nccl", timeout=60)
            comm.barrier()
        return time.monotonic() - began < 30

    assert run_ranks(work, 2) == [True, True]


def test_a_cupy_that_is_too_old_is_named_with_the_remedy(on_double):
    def work(comm):
        import cupy

        cupy.__version__ = "13.6.0"
        for call in (lambda x: nc.scaled_add(x, x), comm.allreduce):
            with pytest.raises(nc.Error, match=r"CuPy 14 or later, and this is 13.6.0.*pip install"):
                call(up(np.ones(3)))

    on_double(work)
