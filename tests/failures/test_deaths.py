"""Ranks that die, leave, stop, come late or are interrupted."""

import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest

import numbacoll as nc
from ranks import wait_until

BACKENDS = pytest.mark.parametrize("backend", ["shm", "tcp"])


def _failure(kind, call):
    with pytest.raises(kind) as caught:
        while True:
            call()
    return caught.value


@BACKENDS
@pytest.mark.parametrize("count", [1, 2_000_000])
def test_killed_rank_is_named_by_every_survivor(start_ranks, backend, count):
    def work(comm):
        x = comm.allreduce(np.zeros(count, np.float32))
        if comm.rank == 3:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        error = _failure(nc.RankFailedError, lambda: comm.allreduce(x))
        assert str(_failure(nc.RankFailedError, comm.barrier)) == str(error)
        return error.ranks, str(error)

    ranks = start_ranks(work, 5, backend=backend)
    for named, text in ranks.results(0, 1, 2, 4):
        assert named == [3] and f"pid {ranks.processes[3].pid})" in text


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize(
    "leave", [lambda comm: os._exit(0), lambda comm: comm.close()], ids=["exit", "close"]
)
def test_a_rank_that_leaves_while_needed_is_named(start_ranks, backend, leave):
    def work(comm):
        comm.barrier()
        return leave(comm) if comm.rank == 1 else _failure(nc.RankFailedError, comm.barrier).ranks

    assert start_ranks(work, 3, backend=backend).results(0, 2) == [[1], [1]]


@pytest.mark.slow
@BACKENDS
def test_closing_right_after_the_last_call_harms_no_one(run_ranks, backend):
    def work(comm):
        for turn in range(15):
            with comm.split(0) as brief:
                x = brief.broadcast(np.full(1_000_000, brief.rank), root=turn % 3)
            assert (x == turn % 3).all()

    run_ranks(work, 3, backend=backend)


@pytest.mark.slow
@BACKENDS
def test_departures_spare_other_messages_and_do_not_hide_a_death(start_ranks, backend):
    def work(comm):
        if comm.rank not in (4, 9):
            return None
        time.sleep(1)  # by now every neighbour in the control graph has left
        x = comm.sendrecv(comm.rank, 13 - comm.rank, np.zeros((), int), 13 - comm.rank)
        if comm.rank == 9:
            os._exit(0)
        return int(x), _failure(nc.RankFailedError, lambda: comm.recv(x, 9)).ranks

    assert start_ranks(work, 12, backend=backend).result(4) == (9, [9])


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("how", ["busy", "stopped", "holding the GIL"])
def test_a_late_rank_is_named_in_the_timeout(start_ranks, backend, how):
    def work(comm):
        comm._channel.timeout = 0.5  # not from the start: ranks take a while to be launched
        if comm.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else None
            ctypes.PyDLL(None).sleep(60) if how == "holding the GIL" else time.sleep(60)
        error = _failure(nc.CollectiveTimeoutError, comm.barrier)
        return error.ranks, "collective #1, barrier(), waited 0.5 s for rank 2 (" in str(error)

    assert start_ranks(work, 4, backend=backend).results(0, 1, 3) == [([2], True)] * 3


def test_a_rank_that_only_waits_for_a_late_one_is_not_blamed(run_ranks):
    failed = threading.Event()

    def work(comm):
        comm.barrier()
        comm._channel.timeout = 0.5 + comm.rank * 30
        if comm.rank == 2:
            return failed.wait(30)
        error = _failure(
            nc.CollectiveTimeoutError, comm.barrier if comm.rank == 0 else lambda: comm.recv(np.ones(1), 2)
        )
        failed.set()
        return error.ranks

    assert run_ranks(work, 3, threads=True) == [[2], [2], True]


@pytest.mark.slow
def test_a_very_late_rank_completes_and_waiting_for_it_is_idle(start_ranks):
    """20 s is twice the time after which a silent host counts as lost."""

    def work(comm):
        x = np.ones(8 << 20, np.float32)
        comm.allreduce(x), comm.sendrecv(x, 1 - comm.rank, x.copy(), 1 - comm.rank)
        if comm.rank == 0:
            time.sleep(20)
        began = time.process_time()
        comm.send(x, 0) if comm.rank else comm.recv(x, 1)
        return comm.allreduce(x).min(), time.process_time() - began

    def host_barrier(comm):
        time.sleep(10 * comm.rank)
        began = time.process_time()
        return comm.allreduce(2), time.process_time() - began

    for ranks in [start_ranks(work, 2, backend="tcp"), start_ranks(work, 2), start_ranks(host_barrier, 2)]:
        assert all(value == 4 and busy < 1.5 for value, busy in ranks.results())


@BACKENDS
def test_ctrl_c_interrupts_a_wait_and_tells_the_others(start_ranks, backend, tmp_path):
    def work(comm):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        comm.barrier()
        if comm.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            _failure(KeyboardInterrupt, comm.barrier)
            (tmp_path / "interrupted").touch()
        wait_until((tmp_path / "interrupted").exists)
        error = _failure(nc.AbortedError, comm.barrier)
        return error.ranks, "KeyboardInterrupt" in str(error)

    assert start_ranks(work, 2, backend=backend).results() == [([0], True)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("repeated", [False, True])
def test_any_exception_from_a_signal_handler_fails_the_call_for_good(run_ranks, tmp_path, repeated):
    def work(comm):
        comm.barrier() if repeated else comm.allreduce(1)
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.025)  # within the first wait
            _failure(ZeroDivisionError, comm.barrier)
            comm.abort("in case the signal came before the call")
            (tmp_path / "raised").touch()
        wait_until((tmp_path / "raised").exists)
        return _failure(nc.AbortedError, comm.barrier).ranks

    assert run_ranks(work, 2) == [[0], [0]]


@BACKENDS
def test_abort_from_another_thread_reaches_everyone_as_plain_text(run_ranks, backend):
    def work(comm):
        if comm.rank == 1:
            threading.Timer(0.2, comm.abort, ["loss is\n\x1b[31mNaN"]).start()
        error = _failure(nc.AbortedError, lambda: comm.recv(np.ones(1), 0) if comm.rank else comm.barrier())
        return error.ranks, str(error).partition("aborted: ")[2]

    assert run_ranks(work, 3, threads=True, backend=backend) == [([1], "loss is\\n\\x1b[31mNaN")] * 3


def test_leaving_with_by_an_exception_aborts(run_ranks):
    def work(comm):
        with (
            pytest.raises(nc.AbortedError if comm.rank else ZeroDivisionError, match="by zero"),
            comm.split(0) as inner,
        ):
            inner.allreduce(1 / comm.rank)

    run_ranks(work, 2, threads=True)


def test_a_second_thread_is_refused_and_a_closed_communicator_says_so(run_ranks):
    refused = threading.Event()

    def work(comm):
        comm.barrier()
        if comm.rank == 0:
            waiter = threading.Thread(target=comm.barrier)
            waiter.start()
            wait_until(lambda: comm._channel.activity().call)
            with pytest.raises(nc.Error, match="another thread"):
                comm.barrier()
            refused.set()
            waiter.join()
        else:
            refused.wait(30)
            comm.barrier()
        comm.close(), comm.close(), comm.abort("too late")
        with pytest.raises(nc.Error, match="is closed"):
            comm.barrier()

    run_ranks(work, 2, threads=True)


@pytest.mark.slow
def test_a_silent_host_is_named(make_hosts, start_ranks, tmp_path):
    def work(comm):
        x = comm.allreduce(np.zeros(100_000))
        (tmp_path / str(comm.rank)).touch()
        error = _failure(nc.RankFailedError, lambda: comm.allreduce(x))
        if comm.rank == 3:
            return str(_failure(nc.RankFailedError, comm.shrink))
        with comm.shrink() as rest:
            return error.ranks, "cannot be reached" in str(error), rest.allreduce(1)

    hosts = make_hosts(3)
    ranks = start_ranks(work, 4, env=hosts.tracker()[1], prefixes=[hosts.prefix(h) for h in (0, 0, 1, 2)])
    wait_until(lambda: len(list(tmp_path.iterdir())) == 4)
    hosts.cut(2)
    *majority, minority = ranks.results()
    assert majority == [([3], True, 3)] * 3 and "fewer than min_size=3" in minority


@pytest.mark.slow
def test_shrink_outwaits_a_short_timeout_to_find_a_host_silent(make_hosts, start_ranks, tmp_path):
    def work(comm):
        comm.allreduce(1)
        (tmp_path / str(comm.rank)).touch()
        wait_until((tmp_path / "cut").exists)
        comm._channel.timeout = 3  # only now, since compiling may take longer
        if comm.rank == 0:
            return _failure(nc.RankFailedError, comm.shrink).ranks
        with comm.shrink() as rest:
            return rest.parent_ranks

    hosts = make_hosts(2)
    ranks = start_ranks(work, 3, env=hosts.tracker()[1], prefixes=[hosts.prefix(h) for h in (0, 1, 1)])
    wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
    hosts.cut(0)
    (tmp_path / "cut").touch()
    assert ranks.results() == [[1, 2]] * 3


@pytest.mark.slow
def test_a_rank_that_waits_in_a_split_for_a_stopped_one_is_not_blamed(start_ranks):
    def work(comm):
        part = comm.split(min(comm.rank, 1))
        comm.barrier()
        if comm.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        if comm.rank == 1:
            time.sleep(1)  # so that rank 0 is the first to time out
            return _failure(nc.CollectiveTimeoutError, part.barrier).ranks
        return _failure(nc.CollectiveTimeoutError, comm.barrier).ranks

    assert start_ranks(work, 3, timeout=8).results(0, 1) == [[2], [1]]
