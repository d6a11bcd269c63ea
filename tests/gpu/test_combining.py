"""The defined value from NCCL's data movement and our kernels: its bits, and its launches."""

import threading

import numpy as np
import pytest

import model
import reference
from gpu_arrays import down, up
from numbacoll import testing
from numbacoll.backends import combining
from numbacoll.control import host


def _launches_of(call):
    from cupy.cuda import driver, nccl

    nccl.groups.clear(), driver.launched.clear()
    call()
    return len(nccl.groups) + len(driver.launched)


@pytest.mark.slow
def test_eight_ranks_take_few_launches_for_a_large_array_and_for_a_nest(on_double):
    def work(comm):
        comm.allreduce(up(np.ones(3)))
        combining.GPU_CHUNK_BYTES //= 64  # with the array, so that the ranks fit in memory
        large = up(np.ones((256 << 20) // 64 // 2, model.dtype_of("bfloat16")))
        counts = [_launches_of(lambda: comm.allreduce(large, "avg"))]
        for lengths in (range(1, 101), range(4001, 4101)):
            nest = [model.values([comm.rank, n], n, "bfloat16") for n in lengths]
            on_device = list(map(up, nest))
            counts.append(_launches_of(lambda: comm.allreduce(on_device)))  # noqa: B023
            for result, expected in zip(on_device, comm.allreduce(nest)):
                model.assert_same(down(result), expected)
        return counts, set(down(large).tolist())

    assert on_double(work, 8) == [([12, 4, 7], {1})] * 8


@pytest.mark.slow
def test_chunks_tails_and_packed_nests_have_the_cpus_bits(on_gpu):
    def work(comm):
        combining.GPU_CHUNK_BYTES, combining.SMALL_BYTES = 4096, 512
        reference.reductions_of_halves(comm, up, down, "bfloat16")

    on_gpu(work, 3)


@pytest.mark.slow
def test_between_hosts_only_partial_results_cross(double, run_ranks):
    def rank(comm):
        import cupy

        cupy.cuda.Device(comm.rank).use()
        comm._dispatcher.router.first_local_rank = comm.rank
        x = model.values(comm.rank, 1 << 18, "float16")
        model.assert_same(down(comm.allreduce(up(x), "avg")), comm.allreduce(x, "avg"))

    def work(comm):
        from cupy.cuda import nccl

        crossed, send = [], nccl.NcclCommunicator.send

        def counted(self, pointer, count, datatype, peer, stream):
            crossed.append(count * (self._rank < 4 <= peer))
            send(self, pointer, count, datatype, peer, stream)

        nccl.NcclCommunicator.send = counted
        host.identity = lambda: str(int(threading.current_thread().name.split()[1]) // 4)
        testing.run(rank, 8, threads=True)
        return sum(crossed)

    # Half of the elements, in float32. A flat exchange would send twice that.
    assert run_ranks(work, 1) == [4 << 17]
