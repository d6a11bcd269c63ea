"""The survivors go on."""

import os
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.control import agreement
from numbacoll.transport.shm import descriptors
from ranks import wait_until


def _recover(comm):
    """Shrink until a call works; give the survivors' first ranks."""
    first = comm.rank
    while True:
        try:
            with comm.split(0):
                return comm.allgather(first).tolist(), comm.allreduce(np.ones(200_000))[0]
        except nc.RankFailedError:
            comm = comm.shrink(min_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp", "gloo"])
def test_survivors_agree_without_the_tracker(start_ranks, daemon, backend):
    tracker, env = daemon
    pid = tracker.pid

    def work(comm):
        comm.barrier()
        if comm.rank == 0:
            os.kill(pid, 9)
        comm.barrier()
        if comm.rank in (0, 3):
            os._exit(0)
        with pytest.raises(nc.RankFailedError):
            comm.allreduce(np.ones(3))
        with comm.shrink() as rest:
            return rest.rank, rest.parent_ranks, _recover(rest)

    results = start_ranks(work, 5, env=env, backend=backend).results(1, 2, 4)
    assert results == [(rank, [1, 2, 4], ([0, 1, 2], 3)) for rank in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("moment", ["before offering", "on deciding", "while forming"])
def test_survivors_agree_though_another_dies_meanwhile(start_ranks, victim, moment):
    def work(comm):
        comm.barrier()
        if comm.rank == 4:
            os._exit(0)
        if comm.rank == victim:
            owner, name = {
                "before offering": (agreement.Agreement, "agree"),
                "on deciding": (agreement.Agreement, "_decide"),
                "while forming": (descriptors.DescriptorPassing, "share"),
            }[moment]
            setattr(owner, name, lambda *_: os._exit(0))
        return _recover(comm)

    survivors = [rank for rank in range(4) if rank != victim]
    assert start_ranks(work, 5).results(*survivors) == [(survivors, 3)] * 3


def test_a_decision_that_reached_only_one_rank_stands(start_ranks):
    def work(comm):
        comm.barrier()
        if comm.rank == 4:
            os._exit(0)
        if comm.rank == 0:
            original = agreement.Agreement._on_shrink

            async def tell_rank_3_only(peer, request):
                if request["rank"] == 3:
                    await original(comm._channel.agreement, peer, request)
                    os._exit(0)
                comm._channel.agreement._offers[request["rank"]] = agreement.Member(*request["member"])
                comm._channel.agreement._changed.set()
                await agreement.asyncio.sleep(60)

            comm._channel.node.handlers["shrink"] = tell_rank_3_only
        else:
            time.sleep(0.3)
        return _recover(comm)

    assert start_ranks(work, 5).results(1, 2, 3) == [([1, 2, 3], 3)] * 3


def test_shrink_keeps_live_ranks_after_an_abort(run_ranks):
    def work(comm):
        shared = comm.empty(4, int)
        shared[:] = 5
        if comm.rank == 1:
            comm.abort("a bad batch")
            time.sleep(0.3)
        with pytest.raises(nc.AbortedError):
            comm.barrier()
        with comm.shrink() as rest:
            return rest.parent_ranks, rest.allreduce(shared)[0]

    assert run_ranks(work, 3, threads=True) == [([0, 1, 2], 15)] * 3


def test_a_minority_does_not_go_on_unless_it_asks_to(start_ranks):
    def work(comm):
        if comm.rank:
            os._exit(0)
        with pytest.raises(ValueError, match="min_size must be from 1 to 2"):
            comm.shrink(min_size=3)
        with pytest.raises(nc.RankFailedError, match="fewer than min_size=2") as caught:
            comm.shrink()
        with comm.shrink(min_size=1) as alone:
            return caught.value.ranks, alone.allreduce(4)

    assert start_ranks(work, 2).result(0) == ([1], 4)


def test_a_live_rank_that_never_shrinks_is_named(run_ranks):
    done = []

    def work(comm):
        comm._channel.timeout = 1
        if comm.rank == 1:
            return wait_until(lambda: len(done) == 2)
        with pytest.raises(nc.CollectiveTimeoutError) as caught:
            comm.shrink()
        done.append(comm.rank)
        wait_until(lambda: len(done) == 2)
        return caught.value.ranks

    assert run_ranks(work, 3, threads=True) == [[1], True, [1]]
