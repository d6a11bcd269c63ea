"""`compress` of GPU arrays, which go by way of the host."""

import numpy as np
import pytest

import model
import numbacoll as nc
from gpu_arrays import down, up
from numbacoll.control import host


def _calls(comm, to_device):
    def values(seed, shape, dtype="float32"):
        return to_device(np.random.default_rng([seed, comm.rank]).standard_normal(shape).astype(dtype))

    tied, codec, x = values(0, 500), nc.Quantizer(4), values(1, (40, 300))
    nest = [values(2, (90, 200))[:, ::2], values(3, 70, "float16"), tied, tied]
    comm.allreduce(nest, compress=codec)
    comm.iallreduce(nest, "avg", compress=codec).wait()
    comm.allreduce_scaled_add(x, values(4, (40, 300)), b=values(5, 1), compress=nc.Quantizer())
    return [*nest, x, comm.allreduce(x, out=values(6, (40, 300)), compress=nc.Quantizer())]


def test_they_get_the_bits_that_arrays_on_the_host_get(on_gpu):
    def work(first):
        host.identity = lambda: str(first.rank)
        with nc.init(rank=first.rank, world_size=2, job="two hosts", device=first.rank) as comm:
            for result, wanted in zip(_calls(comm, up), _calls(comm, np.asarray)):
                model.assert_same(down(result), wanted)
            with pytest.raises(TypeError, match="cannot be recorded"), comm.record():
                comm.allreduce(up(np.ones(3)), compress=nc.Quantizer())

    on_gpu(work, 2)


def test_within_a_host_they_are_left_to_nccl(on_gpu):
    def work(comm):
        return down(comm.allreduce(up(np.float32([1e-4, 7])), compress=nc.Quantizer(4)))

    model.assert_same(on_gpu(work, 2)[0], np.float32([2e-4, 14]))
