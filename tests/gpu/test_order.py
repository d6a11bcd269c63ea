"""The order of launches on a GPU, started calls on their own stream, and when memory is let go."""

import time
import weakref

import numpy as np
import pytest

import numbacoll as nc
from gpu_arrays import down, gpu_held, up
from ranks import wait_until


def test_calls_of_several_communicators_are_launched_in_the_programs_order(on_double):
    def work(comm):
        from cupy.cuda import nccl

        with comm.split(0) as second, comm.split(0) as third:
            x, y, z = up(np.zeros(8)), up(np.zeros(8, "i4")), up(np.zeros(8))
            with second.record() as program:
                second.reduce(y)
            for turn in range(4):
                nccl.calls.clear()
                if comm.rank and turn > 1:  # on rank 0, the last call's check thus ends first
                    third.broadcast(z)
                    time.sleep(0.2)
                handles = [comm.iallreduce(x), program.start()]
                if not (comm.rank and turn > 1):
                    third.broadcast(z)
                nc.wait_all(handles)
                comm.synchronize(), second.synchronize(), third.synchronize()
            return nccl.calls[:]

    # The program is a graph by the last turn, and the double does not list a graph's calls.
    assert on_double(work, 2) == [["allReduce", "broadcast"], ["broadcast", "allReduce"]]


def test_two_communicators_on_one_stream_never_wait_for_each_other(on_gpu):
    def work(comm):
        with comm.split(0) as other:
            x, y = up(np.ones(8)), up(np.ones(8))
            for step in range(60):
                handles = [comm.iallreduce(x, "avg"), other.iallreduce(y, "avg")]
                (comm, other)[step % 2].allreduce(up(np.ones(3)))
                nc.wait_all(handles)
            return down(x)[0], down(y)[0]

    assert on_gpu(work, 2, timeout=30) == [(1, 1)] * 2


def test_a_started_call_that_fails_holds_up_no_other_communicator(on_gpu):
    def work(comm):
        with comm.split(0) as other:
            x = comm.allreduce(other.allreduce(up(np.ones(4))))
            handle = comm.iallreduce(x[: 2 + comm.rank])
            other.allreduce(x)
            with pytest.raises(nc.MismatchError):
                handle.wait()
            return down(x)[0]

    assert on_gpu(work, 2, timeout=30) == [8, 8]


@pytest.mark.parametrize("kind", ["call", "program"])
def test_a_started_call_overlaps_the_callers_kernels_until_it_is_waited_for(on_gpu, kind):
    def work(comm):
        x, y = up(np.ones(4)), up(np.ones(4))
        with comm.record() as program:
            comm.allreduce(x)
        start = program.start if kind == "program" else lambda: comm.iallreduce(x)
        start().wait(), start().wait(), nc.scaled_add(y, x), comm.synchronize(), comm.barrier()
        if comm.rank:
            with gpu_held():
                handle = start()
                comm.recv_object(0)
            handle.wait()
            return down(x)[0]
        handle = start()
        time.sleep(0.3)
        assert down(nc.scaled_add(y, y))[0] == 10 and not handle.done()
        nc.wait_all([handle])  # only the stream waits
        nc.scaled_add(y, x)
        comm.send_object("go on", 1)
        return down(y)[0]

    assert on_gpu(work, 2) == [18, 8]


def test_a_result_is_there_after_done_or_after_any_blocking_call(on_gpu):
    def work(comm):
        x = comm.iallreduce(up(np.ones(4))).wait()
        for expected, finish in ((4, lambda handle: wait_until(handle.done)), (8, lambda _: comm.barrier())):
            if comm.rank:
                with gpu_held():
                    handle = comm.iallreduce(x)
                    time.sleep(0.3)
            else:
                handle = comm.iallreduce(x)
            finish(handle)
            assert down(x)[0] == expected

    on_gpu(work, 2)


def test_dropped_results_are_reused_in_stream_order_while_the_gpu_lags(on_gpu):
    def work(comm):
        shard = up(np.ones((64, 64), "f4"))
        calls = comm.allgather, lambda x: comm.alltoall(x[:2].T[:2]), lambda x: comm.allgatherv(x)[0]
        for call in calls:
            call(shard), call(shard), comm.synchronize()
            with gpu_held():
                assert len({call(shard).data.ptr for _ in range(20)}) <= 2

    on_gpu(work, 2)


def test_a_dropped_input_is_let_go_once_the_gpu_is_idle_with_no_further_call(on_gpu):
    def work(comm):
        comm.allreduce(up(np.ones(4))), comm.synchronize()
        x = up(np.ones(4))
        with gpu_held():
            held = weakref.ref(comm.allreduce(x))
            del x
            assert held() is not None
        wait_until(lambda: held() is None, 10)

    on_gpu(work, 2)
