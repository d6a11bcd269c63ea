"""`init(elastic=True)` and `grow`."""

import itertools
import json
import os
import signal
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.control import agreement
from numbacoll.transport.shm import descriptors
from numbacoll.world import newcomers, reconfiguration
from numbacoll_tracker import Tracker, client, server
from ranks import command, wait_until


def _place(comm):
    with comm:
        assert (comm.allreduce(np.ones(300_000)) == comm.world_size).all()
        return comm.rank, comm.parent_ranks, comm._dispatcher.router.first_local_rank


def _newcomer(**options):
    return _place(nc.init(elastic=True, **options))


def _grow_on_cue(folder, max_size=None, **options):
    comm = nc.init(elastic=True, **options)
    wait_until((folder / "go").exists)
    grown = comm.grow(max_size=max_size)
    if grown is not comm:
        with pytest.raises(nc.Error, match="is closed"):
            comm.barrier()
    return _place(grown)


@pytest.mark.parametrize("elastic", [False, True])
def test_with_nobody_waiting_it_gives_the_same_communicator_and_is_checked(run_ranks, elastic):
    def work(comm):
        with pytest.raises(nc.MismatchError, match=r"grow\(max_size=5\)"):
            comm.grow(max_size=4 + comm.rank)
        with pytest.raises(
            nc.MismatchError if comm.rank else ValueError, match="max_size must be at least 1"
        ):
            comm.grow(max_size=comm.rank)
        with comm.split(0) as part:
            return comm.grow() is comm and part.grow() is part

    assert all(run_ranks(work, 2, threads=True, elastic=elastic))
    with nc.init(elastic=elastic) as alone:
        assert alone.grow() is alone


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "tcp", "gloo"])
def test_newcomers_come_last_in_the_order_of_their_coming_up_to_the_limit(workers, tmp_path, backend):
    workers.start_world(1, lambda: _grow_on_cue(tmp_path, 3, backend=backend))
    for count in range(3):
        workers.await_running(count)
        workers.start(lambda: _newcomer(backend=backend))
    workers.await_running(3)
    if backend == "auto":
        shown = json.loads(
            command("status", "--json", workers.env["NUMBACOLL_TRACKER"], env=workers.env).stdout
        )
        assert [n["pid"] for n in shown["jobs"][0]["newcomers"]] == [p.pid for p in workers.processes[1:]]
        assert f"pid {workers.processes[3].pid}): waiting to be let in" in command("status").stdout
    (tmp_path / "go").touch()
    assert workers.results(0, 1, 2) == [(rank, [0, None, None], rank) for rank in range(3)]
    assert "job 'default' has ended" in str(workers.result(3))


def test_the_next_rank_0_lets_a_newcomer_in_at_once_and_it_takes_the_free_gpu(workers, tmp_path):
    def work():
        comm = nc.init(elastic=True)
        wait_until((tmp_path / "go").exists)
        with pytest.raises(nc.RankFailedError):
            comm.barrier() if comm.rank else os._exit(0)
        return _place(comm.shrink().grow())

    workers.start_world(3, work)
    workers.await_running()
    workers.start(_newcomer)
    workers.await_running(1)
    (tmp_path / "go").touch()
    assert workers.results(1, 2, 3) == [(rank, [0, 1, None], gpu) for rank, gpu in enumerate([1, 2, 0])]


def test_a_newcomer_that_does_not_fit_is_refused_with_the_reason(monkeypatch):
    with Tracker() as tracker, nc.init(**tracker.worker_args(), world_size=1, elastic=True) as comm:
        given = tracker.worker_args() | {"elastic": True}
        for change, reason in [
            ({"token": "wrong"}, "token"),
            ({"elastic": False, "world_size": 1}, "taken by an elastic job"),
            ({"backend": "tcp"}, "differ in backend: 'auto' .* and 'tcp'"),
            ({"exact": True}, "differ in exact"),
            ({"timeout": 0.3}, "has not let this newcomer in"),
        ]:
            with pytest.raises(nc.RendezvousError, match=reason):
                nc.init(**given | change)
        with monkeypatch.context() as patch, pytest.raises(nc.RendezvousError, match="which is the limit"):
            patch.setattr(server, "MAX_NEWCOMERS", 0)
            nc.init(**given)
        monkeypatch.setattr(client, "RELEASE", "9.9")
        with pytest.raises(nc.RendezvousError, match=f"'{nc.__version__}, .* and '9.9'"):
            nc.init(**given)
        assert comm.grow() is comm and comm.allreduce(1) == 1


def test_without_the_tracker_only_growing_stops(workers, daemon, tmp_path):
    workers.start_world(2, _grow_on_cue, tmp_path)
    workers.await_running()
    workers.start(_newcomer)
    workers.await_running(1)
    daemon[0].kill()
    assert "cannot reach the tracker" in str(workers.result(2))
    (tmp_path / "go").touch()
    assert workers.results(0, 1) == [(0, None, 0), (1, None, 1)]


def test_a_stopped_newcomer_holds_the_job_up_once_and_comes_in_later(workers, tmp_path):
    def work():
        comm, times = nc.init(elastic=True), []
        wait_until((tmp_path / "go").exists)
        for _ in range(2):
            began = time.monotonic()
            assert comm.grow() is comm
            times.append(time.monotonic() - began)
        (tmp_path / "tried").touch()
        return times, _place(wait_until(lambda: (grown := comm.grow()) is not comm and grown))

    workers.start_world(1, work)
    workers.await_running()
    workers.start(_newcomer)
    workers.await_running(1)
    workers.processes[1].send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    wait_until((tmp_path / "tried").exists)
    workers.processes[1].send_signal(signal.SIGCONT)
    (first, second), place = workers.result(0)
    assert second < 1 <= first and [place[1], workers.result(1)[1]] == [[0, None]] * 2


_MOMENTS = {
    "before offering": (agreement.Agreement, "agree"),
    "on deciding": (agreement.Agreement, "_decide"),
    "before announcing": (newcomers, "announce"),
    "on being placed": (agreement.Decision, "place"),
    "while forming": (descriptors.DescriptorPassing, "share"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "moment"),
    [(0, moment) for moment in _MOMENTS]
    + [(2, "before offering"), (3, "on being placed"), (3, "while forming")],
)
def test_all_the_living_end_in_one_world_whoever_dies_meanwhile(workers, tmp_path, victim, moment):
    def work(number):
        def doom():
            if number == victim:
                setattr(*_MOMENTS[moment], lambda *_: os._exit(0))

        if number >= 3:
            doom()
        comm = nc.init(elastic=True, rank=number, world_size=3 + 2 * (number >= 3))
        doom()
        wait_until((tmp_path / "go").exists)
        while True:
            try:
                if len(everyone := comm.allgather_object(number)) == 4 and victim not in everyone:
                    with comm:
                        return everyone
                comm = comm.grow()
            except nc.RankFailedError:
                comm = comm.shrink()

    for number in range(5):
        if number >= 3:
            workers.await_running(number - 3)
        workers.start(work, number)
    workers.await_running(2)
    (tmp_path / "go").touch()
    living = [number for number in range(5) if number != victim]
    assert workers.results(*living) == [living] * 4


def test_two_parts_of_a_world_on_several_hosts_never_both_have_a_quorum():
    for size in range(2, 8):
        machines = [f"host{rank % 2}" for rank in range(size)]
        for part in itertools.product([False, True], repeat=size):
            assert reconfiguration.is_quorum(machines, part) != reconfiguration.is_quorum(
                machines, [not p for p in part]
            )
