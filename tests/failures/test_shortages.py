"""A rank that runs short of something is the one named, and a dropped communicator frees what it held."""

import gc
import os
import re
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.collectives.planner import Planner
from numbacoll.transport.connections import Connections
from ranks import wait_until
from shortages import short_of

CALLS = {
    "ring": lambda comm: comm.sendrecv(np.ones(3), (comm.rank + 1) % 3, np.ones(3), (comm.rank - 1) % 3),
    "empty": lambda comm: comm.empty(1 << 22, np.float64),
    "split": lambda comm: comm.split(0, key=(comm.rank + 1) % 3).close(),
    "started": lambda comm: comm.iallreduce(np.ones(3)).wait(),
    "uneven": lambda comm: comm.allgatherv(np.broadcast_to(0.0, 1 << 23)),
}
REASONS = {"descriptors": "descriptors|open files", "memory": "(?i)memory|thread", "threads": "thread"}


def _outcome(comm, call, kind, spare, victim):
    """The ranks that are named, and the text. The victim may have its own error, which names nobody."""
    with comm.split(0) as other:  # which loads the code
        CALLS[call](other), other.barrier()
    if call == "ring":  # a split has opened the world's sockets, and a new world has none
        with comm.shrink() as fresh:
            return _attempt(fresh, call, kind, spare, victim)
    return _attempt(comm, call, kind, spare, victim)


def _attempt(comm, call, kind, spare, victim):
    try:
        with short_of(kind, spare) if comm.rank == victim else warnings.catch_warnings():
            if call == "ring":  # or else the others may dial the victim before it is short
                comm.barrier()
            CALLS[call](comm)
            comm.barrier()
    except Exception as error:
        return getattr(error, "ranks", [comm.rank]), f"{type(error).__name__}: {error}"
    return None


def _check(outcomes, kind, victim):
    for ranks, text in outcomes:
        assert ranks == [victim] and re.search(REASONS[kind], text), outcomes
        assert set(re.findall(r"rank (\d+) \(", text)) <= {str(victim)}


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    "call, kind, backend",
    [
        ("ring", "descriptors", "tcp"),
        ("empty", "descriptors", "shm"),
        ("empty", "memory", "shm"),
        ("split", "memory", "shm"),
        ("started", "threads", "shm"),
        ("uneven", "memory", "tcp"),
    ],
)
def test_every_rank_names_the_one_that_ran_short(run_ranks, call, kind, backend, victim):
    _check(run_ranks(_outcome, 3, call, kind, 0, victim, backend=backend), kind, victim)


def test_a_rank_that_cannot_load_a_calls_code_names_itself(run_ranks):
    def work(comm):
        with pytest.raises(nc.AbortedError, match="open files") as caught:
            with short_of("descriptors") if comm.rank == 1 else warnings.catch_warnings():
                CALLS["ring"](comm)
            comm.barrier()
        return caught.value.ranks

    assert run_ranks(work, 3) == [[1]] * 3


@pytest.mark.parametrize("kind", ["descriptors", "threads"])
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_split_needs_no_descriptor_and_no_thread(run_ranks, backend, kind):
    assert run_ranks(_outcome, 3, "split", kind, 0, 1, backend=backend) == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("spare", [0, 4, 5])
def test_a_shrink_that_runs_short_can_be_called_again(run_ranks, victim, spare):
    def work(comm):
        comm.barrier()
        named = []
        if comm.rank == victim:
            with short_of("descriptors", spare), pytest.raises(nc.AbortedError) as caught:
                comm.shrink()
            assert re.search(REASONS["descriptors"], str(caught.value))
            named += caught.value.ranks
        while True:
            try:
                with comm.shrink() as again:
                    return set(named) <= {victim} and again.allreduce(1)
            except nc.AbortedError as error:
                named += error.ranks

    assert run_ranks(work, 3) == [3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("call", ["shrink", "split"])
def test_a_rank_that_cannot_read_a_file_while_a_world_forms_names_itself(run_ranks, call):
    def load_code(*arguments):
        with short_of("descriptors"):
            Path(os.devnull).read_bytes()

    def work(comm):
        choose = load_code if comm.rank == 1 else Planner.choose
        with (
            pytest.raises(nc.AbortedError, match=r"rank 1 \(.*open files") as caught,
            mock.patch.object(Planner, "choose", choose),
        ):
            comm.shrink() if call == "shrink" else comm.split(0, key=(comm.rank + 1) % 3)
        with comm.shrink() as again:
            return caught.value.ranks, again.allreduce(1)

    assert run_ranks(work, 3) == [([1], 3)] * 3


@pytest.mark.slow
def test_a_rank_that_cannot_map_memory_for_a_new_world_is_heard_at_once(run_ranks):
    def work(comm):
        reserve = mock.Mock(side_effect=MemoryError("no room")) if comm.rank == 1 else Connections.reserve
        with (
            pytest.raises(MemoryError if comm.rank == 1 else nc.AbortedError, match="no room"),
            mock.patch.object(Connections, "reserve", reserve),
        ):
            comm.shrink()
        with comm.shrink() as again:
            return again.allreduce(1)

    assert run_ranks(work, 3) == [3] * 3


def _holdings():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


def _drop(comm):
    comm.iallreduce(np.ones(2)).wait()
    before = _holdings()
    with pytest.warns(ResourceWarning, match="unclosed <Communicator rank") as caught:
        for _ in range(5):
            assert comm.split(0).iallreduce(np.ones(2)).wait().tolist() == [2, 2]
        gc.collect()
    assert len(caught) == 5
    wait_until(lambda: _holdings() == before)

    other, x = comm.split(0), np.ones(2)
    with other.record() as program:
        other.allreduce(x)
    with warnings.catch_warnings(action="error"):
        del other
        gc.collect()
        program.run()
    with pytest.warns(ResourceWarning):
        del program
        gc.collect()
    wait_until(lambda: _holdings() == before)
    comm.barrier()
    return x.tolist()


def test_a_dropped_communicator_is_closed_once_no_handle_or_program_needs_it(run_ranks):
    assert run_ranks(_drop, 2) == [[2, 2]] * 2


def test_a_control_thread_whose_loop_runs_out_of_memory_names_its_rank_and_goes_on(run_ranks):
    def work(comm):
        if comm.rank == 1:
            loop = comm._channel.node.loop

            def once_without_memory():
                del loop._run_once
                raise MemoryError

            loop._run_once = once_without_memory
            loop.call_soon_threadsafe(int)
        with pytest.raises(nc.AbortedError, match="MemoryError") as caught:
            while True:
                comm.barrier()
        with comm.shrink() as again:
            return caught.value.ranks, again.allreduce(1)

    assert run_ranks(work, 2, threads=True) == [([1], 2)] * 2


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_closing_loads_no_code(run_ranks, backend):
    def work(comm):
        from numbacoll.jit import linker

        comm.sendrecv(np.ones(9), 1 - comm.rank, None, 1 - comm.rank)
        comm.allreduce(np.ones(9))
        loaded, load = [], linker.load
        linker.load = lambda *args: loaded.append(args[-1]) or load(*args)
        comm.close()
        return loaded

    assert run_ranks(work, 2, backend=backend) == [[], []]


def test_memory_that_arrives_as_its_wait_fails_is_closed(run_ranks):
    def work(comm):
        from numbacoll.control.channel import Channel

        def fail_late(channel, future, *args):
            future.result()
            raise KeyboardInterrupt

        def count():
            links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
            return sum("memfd:" in link for link in links)

        before, Channel.wait = count(), fail_late
        with pytest.raises(KeyboardInterrupt):
            comm.empty(1000, np.float32)
        return before, count()

    assert run_ranks(work, 2) == [(1, 1)] * 2
