"""isend, irecv, their handles, and the memory that they may take."""

import collections
import contextlib
import gc
import os
import signal
import threading
import time
import warnings

import numpy as np
import psutil
import pytest

import numbacoll as nc
from ranks import wait_until

LAYOUTS = pytest.mark.parametrize("layout", ["aaa", "abc", "aab"])
BACKENDS = pytest.mark.parametrize("backend", ["shm", "tcp"])
SIZES = pytest.mark.parametrize("count", [3, 300_000])


@SIZES
@pytest.mark.parametrize("layout", ["a", "aa", "aab"])
def test_a_periodic_halo_exchange_may_have_any_rank_on_either_side(on_hosts, layout, count):
    def work(comm):
        left, right = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
        grid = np.tile(10.0 * comm.rank + np.arange(4), (count, 1))
        halos = grid[:, 0], grid[:, 3]
        handles = [comm.irecv(halos[0], left, tag=1), comm.irecv(halos[1], right, tag=2)]
        handles += [comm.isend(grid[:, 1], left, tag=2), comm.isend(grid[:, 2], right, tag=1)]
        results = nc.wait_all([*handles, comm.isend(grid, None)])
        assert results[0] is halos[0] and results[1] is halos[1] and results[2:] == [None] * 3
        assert (grid == [10 * left + 2, grid[0, 1], grid[0, 2], 10 * right + 1]).all()
        assert all(handle.done() for handle in handles) and handles[0].wait() is halos[0]

    on_hosts(layout, work)


@LAYOUTS
def test_posted_messages_advance_in_a_collective_and_do_not_hold_it_up(on_hosts, layout):
    def work(comm):
        x = np.full(500_000, comm.rank)
        if comm.rank == 0:
            comm.send(x + 7, 1), comm.recv(x, 2)
        handle = comm.irecv(None, 0) if comm.rank == 1 else comm.isend(x, 0 if comm.rank else None)
        comm.barrier()
        return (handle.wait() if comm.rank == 1 else (handle.wait(), x)[1]).mean()

    assert on_hosts(layout, work) == [2, 7, 2]


@SIZES
@LAYOUTS
def test_posted_messages_pass_a_started_call_that_is_waiting(on_hosts, layout, count):
    def work(comm):
        x, total = np.full(count, comm.rank), np.ones(3)
        if comm.rank == 0:
            started = comm.iallreduce(total)
            time.sleep(0.02)
            comm.isend(x + 5, 2).wait()
            comm.irecv(x, 2).wait()
            assert not started.done()
            comm.isend(x, 2).wait()
        elif comm.rank == 2:
            comm.send(comm.recv(x, 0) + 1, 0), comm.recv(x, 0)
        return (started.wait() if comm.rank == 0 else comm.allreduce(total))[0], x[-1]

    assert on_hosts(layout, work) == [(3, 6), (3, 1), (3, 6)]


@LAYOUTS
def test_wait_any_gives_the_one_that_has_come_and_done_advances_it(on_hosts, layout):
    def work(comm):
        if comm.rank:
            comm.recv_object(0)
            return comm.send(np.full(100_000, comm.rank), 0)
        handles = [comm.irecv(None, 1), comm.irecv(None, 2)]
        assert not any(handle.done() for handle in handles)
        comm.send_object("go", 2)
        assert nc.wait_any(handles) == 1
        comm.send_object("go", 1)
        wait_until(handles[0].done)
        with pytest.raises(ValueError, match="at least one"):
            nc.wait_any([])
        with pytest.raises(TypeError, match="not NoneType"):
            nc.wait_all([handles[0], None])
        return [x[-1] for x in nc.wait_all(iter(handles))], nc.wait_all([])

    assert on_hosts(layout, work)[0] == ([1, 2], [])


def test_handles_of_several_communicators_and_kinds_advance_together(run_ranks):
    def work(comm):
        x, peer = np.full(200_000, comm.rank), 1 - comm.rank
        with comm.split(0) as other:
            first, second = (comm, other) if comm.rank else (other, comm)
            handles = [first.isend(x, peer), second.irecv(None, peer), comm.iallreduce(np.ones(1))]
            assert nc.wait_any(handles) in range(3)
            _, got, total = nc.wait_all(handles)
        return got[0], total[0]

    assert run_ranks(work, 2, threads=True) == [(1, 2), (0, 2)]


@LAYOUTS
def test_a_wrong_shape_fails_the_receive_and_a_send_that_was_still_waiting(on_hosts, layout):
    def work(comm):
        out = np.zeros(4)
        if comm.rank == 0:
            assert comm.isend(np.ones(3), 2).wait() is None
            with pytest.raises(nc.MismatchError, match=r"receives float64\[4\] from rank 0 with any tag"):
                comm.isend(np.ones(50_000), 2, tag=9).wait()
            comm.send(np.full(4, 2.0), 2)
        elif comm.rank == 2:
            for text in (r"sends float64\[3\] to rank 2", r"sends float64\[50000\] to rank 2 with tag 9"):
                handle = comm.irecv(out, 0, tag=nc.ANY)
                for _ in range(2):
                    with pytest.raises(nc.MismatchError, match=text) as caught:
                        handle.wait()
                assert caught.value.ranks == [0, 2] and handle.done() and not out.any()
            comm.recv(out, 0)
        return comm.allreduce(out[0])

    assert on_hosts(layout, work) == [2] * 3


@LAYOUTS
def test_no_sender_starves_under_any(on_hosts, layout):
    def work(comm):
        for _ in range(200 if comm.rank else 0):
            comm.send_object(comm.rank, 0)
        comm.barrier()
        if comm.rank:
            return None
        comm.probe(1), comm.probe(2)
        return [comm.recv_object(nc.ANY) for _ in range(400)]

    senders = on_hosts(layout, work)[0]
    assert collections.Counter(senders) == {1: 200, 2: 200} and set(senders[:10]) == {1, 2}


@BACKENDS
def test_a_flood_takes_bounded_memory_at_both_ends_and_loses_nothing(run_ranks, backend):
    def work(comm):
        comm.send_object(0, 1 - comm.rank), comm.recv_object(1 - comm.rank), comm.barrier()
        count, process = 6000, psutil.Process()
        if comm.rank == 0:
            comm.isend(np.zeros(9000), 1).wait()
        elif comm.rank == 1:
            comm.recv(np.zeros(9000), 0)
        before, most = process.memory_info().rss, 0
        waiting = comm.irecv(np.zeros(1), 0, tag=1) if comm.rank else None
        began = time.monotonic()
        while waiting and time.monotonic() < began + 1:  # which takes in all that it may
            assert not waiting.done()
        for i in range(count):
            if comm.rank:
                assert comm.recv(np.empty(5000), 0)[-1] == i
            else:
                comm.isend(np.full(5000, float(i)), 1)  # 240 MB in all, and no handle is kept
            most = max(most, process.memory_info().rss) if i % 100 == 0 else most
        waiting.wait() if waiting else comm.send(np.zeros(1), 1, tag=1)
        return (most - before) / 2**20

    run_ranks(work, 2, backend=backend)  # with a cold cache, this one also loads the compiler
    sender, receiver = run_ranks(work, 2, backend=backend)
    assert sender < 80 and receiver < 20


@LAYOUTS
def test_sends_past_the_limit_wait_without_holding_up_answers(on_hosts, layout):
    def work(comm):
        x = np.ones(8000)
        if comm.rank == 0:
            handles = [comm.isend(x * i, 2) for i in range(300)]
            comm.recv(np.zeros(100_000), 2)
            assert not handles[-1].done()
        elif comm.rank == 2:
            comm.send(np.ones(100_000), 0)
        comm.barrier()
        if comm.rank == 2:
            assert [comm.recv(x, 0)[0] for _ in range(300)] == list(range(300))
        elif comm.rank == 0:
            nc.wait_all(handles)

    on_hosts(layout, work)


def test_an_array_that_is_reused_after_a_failure_never_reaches_its_receiver(run_ranks):
    reused = threading.Event()

    def work(comm):
        x = np.ones(5_000_000)
        if comm.rank:
            handle = comm.irecv(x, 0)
            comm.recv_object(0, tag=1)  # so the envelope has been answered
            reused.wait(30)
            with contextlib.suppress(nc.Error):
                return handle.wait().min()
            return 1
        handle = comm.isend(x, 1)
        comm.send_object(None, 1, tag=1)
        time.sleep(0.2)
        wait_until(lambda: handle.done() or comm._dispatcher.connections.has_single_copy_pending())
        comm._channel.liveness._spread = lambda: None  # the news is slow
        comm.abort("enough")
        with contextlib.suppress(nc.AbortedError):
            handle.wait()
        x[:] = -1
        reused.set()
        return time.sleep(0.5)

    assert run_ranks(work, 2, threads=True)[1] == 1


@pytest.mark.slow
def test_receives_that_nobody_waits_for_are_limited():
    out = np.zeros(1)
    with nc.init() as comm:
        with pytest.raises(nc.Error, match="65536 posted receives are unfinished"):
            while True:
                comm.irecv(out, 0)
        comm.send(np.ones(1), 0)
        assert out[0] == 1 and not comm.irecv(out, 0).done()
        with pytest.warns(RuntimeWarning, match="unfinished: 65536"):
            comm.close()


def test_what_was_never_waited_for_or_received_is_told_at_the_close(run_ranks):
    def work(comm):
        if comm.rank == 0:
            comm.isend(np.ones(3), 1, tag=1), comm.send_object("lost", 1, tag=2)
            comm.irecv(np.zeros(2), 1, tag=5)
        else:
            comm.irecv(np.zeros(4), 0, tag=1)
        gc.collect(), comm.barrier(), comm.barrier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                comm.close()
            except nc.MismatchError as error:
                assert "whose handle was not waited for" in error.__notes__[0]
                return str(caught[0].message), error.ranks
        return str(caught[0].message)

    assert run_ranks(work, 2) == [
        "rank 0 closed its communicator with posted messages unfinished: 1 "
        "(receives float64[2] from rank 1 with tag 5)",
        ("rank 1 closed its communicator with messages that it never received: 1", [0, 1]),
    ]


@BACKENDS
def test_what_a_rank_sent_before_it_closed_still_arrives(start_ranks, backend):
    def work(comm):
        if comm.rank:
            comm.send(np.ones(1), 0)  # so that the next receives make promises to a rank that has gone
            return [comm.isend(np.full(1, float(i)), 0).wait() for i in range(20)]
        comm.recv(np.zeros(1), 1), comm.recv(np.zeros(1), 2)
        wait_until(lambda: len(comm._channel.liveness.departed) == 2)
        got = [comm.recv(np.zeros(1), src)[0] for src in (1, nc.ANY) for _ in range(20)]
        handle = comm.irecv(np.zeros(1), nc.ANY)
        wait_until(handle.done)
        with pytest.raises(nc.RankFailedError, match="closed the communicator") as caught:
            handle.wait()
        return got, caught.value.ranks

    assert start_ranks(work, 3, backend=backend).result(0) == ([*range(20)] * 2, [1, 2])


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("how", ["irecv", "isend", "probe"])
def test_a_dead_peer_fails_a_posted_message(start_ranks, backend, how):
    def work(comm):
        x = np.ones(1_000_000)
        handle = (
            {"irecv": comm.irecv, "isend": comm.isend}[how](x, 2)
            if comm.rank < 2 and how != "probe"
            else None
        )
        comm.barrier()
        if comm.rank == 2:
            time.sleep(0.2), os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(nc.RankFailedError) as caught:
            handle.wait() if handle else comm.probe()
        assert not handle or handle.done()
        with comm.shrink() as rest:
            return caught.value.ranks, rest.sendrecv(1, 1 - rest.rank, None, 1 - rest.rank).item()

    assert start_ranks(work, 3, backend=backend).results(0, 1) == [([2], 1)] * 2
