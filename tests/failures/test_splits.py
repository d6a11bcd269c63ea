"""Communicators share their world's thread, sockets and memory, and yet each fails and closes alone."""

import concurrent.futures
import os
import resource
import threading
import time

import numpy as np
import psutil
import pytest

import numbacoll as nc
from ranks import wait_until


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_thousand_communicators_take_no_thread_and_no_descriptor(run_ranks, backend):
    def work(comm):
        def use(part):
            assert part.sendrecv(part.allreduce(np.ones(1)), 1 - part.rank, None, 1 - part.rank) == 2
            return part

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        process = psutil.Process(use(comm) and os.getpid())
        before = process.num_fds(), threading.active_count()
        parts = [use(comm.split(0)) for _ in range(1000)]
        threads = threading.active_count()
        wait_until(
            lambda: process.num_fds() <= before[0], 10
        )  # a slow wait asks its peer over a brief socket
        comm.barrier()
        for part in parts:
            part.close()
        return threads == before[1]

    assert run_ranks(work, 2, backend=backend) == [True, True]


def test_the_shared_memory_of_closed_communicators_is_given_back(run_ranks):
    def work(comm):
        for _ in range(30):
            with comm.split(0) as part:
                part.alltoall(part.allreduce(np.ones((2, 100_000))))
        comm.barrier()
        return os.fstat(comm._dispatcher.connections.fabric._descriptor).st_blocks * 512

    assert max(run_ranks(work, 2, threads=True)) < 1 << 20


@pytest.mark.parametrize("layout", ["aaa", "abc", "aab"])
def test_threads_use_several_at_once_after_their_parent_has_closed(on_hosts, layout):
    def use(part, seed):
        rng = np.random.default_rng(seed)
        with part:
            for turn in range(25):
                x = np.full((int(rng.choice([1, 2000, 300_000])), 2), seed + turn)[:, : rng.integers(1, 3)]
                assert (part.allreduce(x.copy() if turn % 2 else x) == 3 * (seed + turn)).all()
                assert (part.sendrecv(x, (part.rank + 1) % 3, None, (part.rank - 1) % 3) == x).all()

    def work(comm):
        parts = [comm.split(0, key=(comm.rank + shift) % 3) for shift in range(3)]
        comm.close()
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            return list(pool.map(use, parts, (0, 100, 200)))

    assert on_hosts(layout, work) == [[None] * 3] * 3


@pytest.mark.parametrize("ends_by", ["abort", "close"])
def test_one_that_ends_in_the_middle_of_a_transfer_leaves_the_socket_fit_for_the_others(on_hosts, ends_by):
    has_ended = threading.Event()

    def work(comm):
        part, x = comm.split(0), np.ones(5_000_000)
        handle = part.irecv(x, 0) if comm.rank else part.isend(x, 1)
        part.recv_object(0, tag=1) if comm.rank else part.send_object(None, 1, tag=1)
        if comm.rank == 0:
            for _ in range(200):  # until the socket is full, since the receiver has stopped reading
                handle.done(), time.sleep(0.001)
            part.abort("enough") if ends_by == "abort" else None
            with pytest.warns() if ends_by == "close" else pytest.raises(nc.AbortedError):
                part.close() if ends_by == "close" else handle.wait()
            x[:] = -1
            has_ended.set()
        has_ended.wait(60)
        got = comm.sendrecv(np.arange(1 << 20), 1 - comm.rank, None, 1 - comm.rank)
        if comm.rank:
            with pytest.raises(nc.AbortedError if ends_by == "abort" else nc.RankFailedError):
                handle.wait()
            assert x.min() == 1
        part.close()
        return (got == np.arange(1 << 20)).all()

    assert on_hosts("ab", work) == [True, True]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_death_fails_only_the_communicators_that_the_rank_is_still_in(start_ranks, backend):
    def work(comm):
        half, left, whole = comm.split(comm.rank // 2), comm.split(0), comm.split(0, key=-comm.rank)
        left.barrier()
        if comm.rank == 3:
            left.close()
            os._exit(0)
        with pytest.raises(nc.RankFailedError) as caught:
            whole.barrier()
        assert caught.value.ranks == [0]
        assert left.sendrecv(1, (left.rank + 1) % 3, None, (left.rank - 1) % 3) == 1
        with whole.shrink() as rest, half, left:
            return rest.allreduce(1), comm.rank < 2 and half.allreduce(1)

    assert start_ranks(work, 4, backend=backend).results(0, 1, 2) == [(3, 2), (3, 2), (3, False)]
