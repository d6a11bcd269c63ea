"""Messages among several threads and communicators, out of order, and taken back."""

import concurrent.futures
import gc
import threading
import time
import warnings

import numpy as np
import pytest

import numbacoll as nc
from ranks import wait_until

LAYOUTS = pytest.mark.parametrize("layout", ["aa", "ab"])


@LAYOUTS
def test_threads_post_and_wait_while_another_is_in_collectives(on_hosts, layout):
    def work(comm):
        other = 1 - comm.rank

        def talk(tag):
            rng = np.random.default_rng(tag)
            for turn in range(60):
                length = int(rng.choice([1, 3000, 40_000]))
                got = comm.irecv(np.empty(length) if turn % 2 else None, other, tag=tag)
                sent = comm.isend(np.full(length, 1000.0 * tag + turn), other, tag=tag)
                assert (nc.wait_all([got, sent])[0] == 1000 * tag + turn).all()

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            talks = [pool.submit(talk, tag) for tag in range(3)]
            while comm.allreduce(not all(future.done() for future in talks), "max"):
                assert comm.allreduce(np.ones(20_000)).min() == 2
            return [future.result() for future in talks]

    assert on_hosts(layout, work) == [[None] * 3] * 2


def test_receives_that_face_each_other_are_no_error_while_another_thread_may_send(run_ranks):
    def work(comm):
        timer = threading.Timer(1.2, lambda: comm.isend(np.ones(1), 1 - comm.rank).wait())
        timer.start()
        return comm.recv(None, 1 - comm.rank)[0], timer.join()

    assert run_ranks(work, 2, threads=True) == [(1, None)] * 2


def test_close_is_refused_while_another_thread_waits_and_cancelling_frees_that_one():
    with nc.init() as comm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        handle = comm.irecv(np.zeros(1), 0)
        waiting = pool.submit(handle.wait)
        wait_until(lambda: comm._channel.activity().call)
        with pytest.raises(nc.Error, match="in use"):
            comm.close()
        assert handle.cancel() and waiting.result(30) is None


@LAYOUTS
@pytest.mark.parametrize("length", [4, 1 << 19])
@pytest.mark.parametrize("posts_send", [True, False])
def test_a_wait_in_one_communicator_advances_the_messages_of_another(on_hosts, layout, length, posts_send):
    def work(comm):
        x = np.full(length, float(comm.rank))
        with comm.split(0) as row:
            if comm.rank == 0:
                handle = comm.isend(x, 1) if posts_send else comm.irecv(x, 1)
                row.barrier()
                handle.wait()
            else:
                comm.recv(x, 0) if posts_send else comm.send(x, 0)
                row.barrier()
        return set(x)

    assert on_hosts(layout, work) == [{0 if posts_send else 1}] * 2


@LAYOUTS
def test_it_also_takes_in_what_nothing_is_waiting_for(on_hosts, layout):
    def work(comm):
        with comm.split(0) as row:
            for number in range(100 * comm.rank):  # more than a ring holds
                comm.send_object((number, bytes(30_000)), 0)
            row.barrier()
        return comm.rank or [comm.recv_object(1)[0] for _ in range(100)]

    assert on_hosts(layout, work)[0] == list(range(100))


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_cycle_through_several_communicators_is_named(run_ranks, backend):
    def work(comm):
        texts = []
        for waits in (["barrier", "barrier", "barrier"], ["recv", "barrier", "send"]):
            pairs = [comm.split(None if comm.rank == left_out else 0) for left_out in (2, 0, 1)]
            pair, call = pairs[comm.rank], waits[comm.rank]  # that of this rank and the next
            with pytest.raises(nc.DeadlockError) as caught:
                pair.barrier() if call == "barrier" else getattr(pair, call)(np.ones(1), 1 - pair.rank)
            texts.append((caught.value.ranks, str(caught.value)))
            comm.barrier()
            [pair.close() for pair in pairs if pair]
        return texts

    for ranks, text in (entry for texts in run_ranks(work, 3, backend=backend) for entry in texts):
        assert ranks == [0, 1] and text.startswith("ranks of the world wait for each other")
        assert text.count("waits for") == 3 and "waits for rank 2 in split #" in text


def test_waits_in_two_communicators_are_no_cycle_while_another_thread_may_come(run_ranks):
    def work(comm):
        with comm.split(0) as row:
            first, second = (comm, row) if comm.rank else (row, comm)
            timer = threading.Timer(1.5, second.barrier)
            timer.start()
            return first.barrier(), timer.join()

    assert run_ranks(work, 2) == [(None, None)] * 2


@LAYOUTS
def test_the_last_of_many_sends_can_be_received_first(on_hosts, layout):
    def work(comm):
        if comm.rank == 0:
            return nc.wait_all([comm.isend(np.full(4000, tag), 1, tag=tag) for tag in range(600)]) and None
        return [comm.recv(None, 0, tag=tag)[0] for tag in [599, *range(599)]]

    assert on_hosts(layout, work)[1] == [599, *range(599)]


def test_close_finishes_small_sends_that_a_later_one_has_passed(run_ranks):
    def work(comm):
        if comm.rank == 0:
            for number in range(400):
                comm.isend(np.full(4000, number), 1)
            return comm.send(np.ones(1), 1, tag=1)
        comm.recv(None, 0, tag=1)
        time.sleep(0.3)
        return [comm.recv(None, 0)[0] for _ in range(400)]

    assert run_ranks(work, 2, threads=True)[1] == list(range(400))


@pytest.mark.parametrize("src", [0, nc.ANY])
def test_a_cancelled_receive_takes_nothing_and_a_matched_one_cannot_be_cancelled(src):
    with warnings.catch_warnings(), nc.init() as comm:
        warnings.simplefilter("error")
        first, second = comm.irecv(unwanted := np.zeros(2), src), comm.irecv(np.zeros(2), src, tag=nc.ANY)
        assert first.cancel() and first.cancel() and first.done() and first.wait() is None
        assert first.envelope is None and second.envelope is None
        sent = comm.isend(np.ones(2), 0, tag=0)
        assert second.wait().all() and not second.cancel() and not sent.cancel() and not unwanted.any()
        assert second.envelope == nc.Envelope(0, 0, (2,), np.dtype(float)) and sent.envelope is None


def test_dropping_a_receive_that_makes_its_own_result_cancels_it_or_warns_of_its_message():
    comm = nc.init()
    for _ in range(70_000):
        comm.irecv(None, 0)
    comm.irecv_object(0).done()
    comm.isend(np.ones(1), 0, tag=0).wait()
    assert comm.recv(None, 0)[0] == 1
    handle, _ = comm.irecv(None, 0), comm.isend(np.ones(1), 0)
    wait_until(handle.done)
    del handle
    gc.collect()
    with pytest.warns(RuntimeWarning, match="never received: 1"):
        comm.close()


@LAYOUTS
def test_objects_of_any_size_are_posted_both_ways(on_hosts, layout):
    def work(comm):
        other, parcel = 1 - comm.rank, {"ids": np.arange(100_000) + comm.rank}
        sent = comm.isend_object(parcel, other, tag=3)
        parcel.clear()
        got = comm.irecv_object(nc.ANY, tag=nc.ANY)
        assert nc.wait_all([got, sent])[0]["ids"][0] == other and got.wait() is got.wait()
        assert got.envelope == nc.Envelope(other, 3, None, None)
        comm.isend_object(range(3), other, pickle=True)
        with pytest.raises(nc.MismatchError, match=r"pickle=True"):
            comm.irecv_object(other).wait()
        comm.send_object(range(3), other, pickle=True)
        return comm.irecv_object(other, pickle=True).wait(), comm.irecv_object(None).wait()

    assert on_hosts(layout, work) == [(range(3), None)] * 2
