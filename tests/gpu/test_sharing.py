"""Ranks that are on one GPU."""

import logging
import logging.handlers

import numpy as np
import pytest

import model
import numbacoll as nc
from gpu_arrays import down, gpu_held, up
from numbacoll import testing


def _calls(comm):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    for name in ("float32", "int32", "float16"):
        x = model.values(comm.rank, (6, 50_000), name)
        for call in (
            lambda x: comm.sendrecv(x[0], after, x[1], before),
            comm.allreduce,
            lambda x: comm.reduce(x, root=1),
            comm.reduce_scatter,
            lambda x: comm.reduce_scatter(x[:5]),
            lambda x: comm.iallreduce([x[0], x[1:, ::2]]).wait()[1],
        ):
            expected, result = call(x.copy()), call(up(x))
            assert result is None if expected is None else model.assert_same(down(result), expected) is None


@pytest.mark.slow
def test_their_data_takes_our_own_links_and_the_log_says_so_once(device, run_ranks):
    def work(comm):
        logging.getLogger("numbacoll").addHandler(log := logging.handlers.BufferingHandler(100))
        _calls(comm)
        with comm.split(0) as other:
            _calls(other)
        return [record.getMessage() for record in log.buffer]

    for messages in run_ranks(work, 3, device=0):
        assert (
            len(messages) == 1 and "share the GPU at" in messages[0] and "by way of the host" in messages[0]
        )


@pytest.mark.slow
def test_a_program_runs_again_and_again(device, run_ranks):
    def work(comm):
        x, y = up(np.ones(5)), up(np.ones(5))
        with comm.record() as program:
            comm.sendrecv(x, 1 - comm.rank, y, 1 - comm.rank)
            nc.scaled_add(x, comm.allreduce(y))
        program.run(), program.run(), program.start().wait()
        return down(x)[0]

    assert run_ranks(work, 2, device=0, backend="nccl") == [27, 27]


def test_ranks_may_be_threads(device, run_ranks):
    def rank(comm):
        with comm.split(comm.rank) as alone:
            x, y = up(np.ones(3)), up(np.ones(3))
            for turn in range(6):
                if comm.rank == turn % 2:  # the other rank's started call is then waiting for this one
                    alone.allreduce(y)
                comm.iallreduce(x).wait()
            return down(x)[0]

    assert run_ranks(lambda _: testing.run(rank, 2, threads=True, device=0), 1) == [[64, 64]]


@pytest.mark.slow
def test_a_rank_whose_stream_is_stuck_is_named(device, run_ranks):
    def work(comm):
        x = comm.allreduce(up(np.ones(4)))
        comm._channel.timeout = 2
        with pytest.raises(nc.CollectiveTimeoutError) as caught:
            if comm.rank == 1:
                with gpu_held():
                    comm.allreduce(x)
            comm.allreduce(x)
        return caught.value.ranks

    assert run_ranks(work, 3, device=0) == [[1]] * 3


@pytest.mark.slow
def test_only_some_may_share(double, run_ranks):
    def work(comm):
        import cupy
        from cupy.cuda import nccl

        cupy.cuda.Device(comm.rank // 2).use()
        comm._dispatcher.router.first_local_rank = comm.rank // 2
        _calls(comm)
        with comm.split(comm.rank % 2) as apart:
            nccl.calls.clear()
            return down(apart.allreduce(up(np.ones(2))))[0], nccl.calls[:]

    assert run_ranks(work, 4) == [(2, ["init", "allReduce"])] * 4


@pytest.mark.slow
def test_with_encrypt_data_between_hosts_takes_our_own_links_too(double, make_hosts, start_ranks):
    def work(comm):
        import cupy

        cupy.cuda.Device(comm._dispatcher.router.device()).use()
        _calls(comm)
        return type(comm._dispatcher.router.gpu.libraries.world).__name__

    hosts = make_hosts(2)
    ranks = start_ranks(
        work, 3, env=hosts.tracker()[1], prefixes=list(map(hosts.prefix, (0, 0, 1))), encrypt=True
    )
    assert ranks.results() == ["HostStaged"] * 3
