"""Sharded entries: no row is lost or doubled, and their order holds."""

import collections
import os
import random
import signal

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.recovery import transfers
from ranks import wait_until


def test_a_copy_lies_on_another_host_and_the_load_is_even_where_it_can_be():
    rng = random.Random(0)
    for _ in range(300):
        homes = [rng.randrange(rng.randrange(1, 5)) for _ in range(rng.randrange(2, 12))]
        hosts = [[rank for rank, own in enumerate(homes) if own == home] for home in set(homes)]
        keepers, most = transfers.replica_ranks(hosts), max(map(len, hosts))
        assert sorted(keepers) == list(range(len(homes)))
        for rank, keeper in keepers.items():
            assert keeper != rank and (len(hosts) == 1 or homes[keeper] != homes[rank])
        fewest = -(-most // (len(homes) - most)) if len(hosts) > 1 else 1
        assert max(collections.Counter(keepers.values()).values()) == fewest


def test_any_parts_are_dealt_as_array_split_deals_them(run_ranks):
    def work(comm):
        rng, dispatcher = random.Random(0), comm._membership.dispatcher
        for _ in range(100):
            counts = [rng.choice([0, 1, 2, 50]) for _ in range(rng.randrange(1, 7))]
            senders, rows = rng.choices(range(comm.world_size), k=len(counts)), np.arange(sum(counts))
            parts = np.split(rows, np.cumsum(counts)[:-1])
            held = {part: x for part, x in enumerate(parts) if senders[part] == comm.rank}
            target = np.full_like(expected := np.array_split(rows, comm.world_size)[comm.rank], -1)

            def deal(call, arguments=(senders, counts, held, target)):
                call.agree("deal")
                transfers.deal(dispatcher, *arguments)

            dispatcher.collectively("deal", deal)
            assert target.tolist() == expected.tolist()

    run_ranks(work, 4, threads=True)


def _particles(folder, victims=(), library=np, **options):
    """Each step ages all rows, and its last rank adds one. It ends once there is a file `stop`."""
    slot = int(os.environ.get("NUMBACOLL_RANK", 9))

    def step(comm, state):
        state["ages"] += 1
        if comm.rank == comm.world_size - 1:
            state["names"] = np.append(state["names"], np.array([("new", state["steps"])], "U3,i4"))
            state["ages"] = library.concatenate([state["ages"], state["ages"][:1] * 0])
        if state["steps"] == 5 and slot in victims:
            os.kill(os.getpid(), signal.SIGKILL)
        state["steps"] += comm.allreduce(1, "max")
        if state["steps"] > 7:
            (folder / f"size-{comm.world_size}").touch()
        return (folder / "stop").exists()

    names = np.array([("old", 10 * slot + i) for i in range(10)], "U3,i4")
    state = {"steps": 0, "names": names, "ages": library.zeros((10, 2))}
    nc.elastic(step, state, sharded=["names", "ages"], **options)
    assert type(state["ages"]) is type(library.zeros(1))
    return state["steps"], state["names"].tolist(), state["ages"].tolist()


def _check(results, first_size):
    steps = results[0][0]
    names, ages = ([row for result in results for row in result[column]] for column in (1, 2))
    assert names == [("old", i) for i in range(10 * first_size)] + [("new", i) for i in range(steps)]
    assert ages == [[age] * 2 for age in [steps] * 10 * first_size + list(range(steps))[::-1]]


@pytest.mark.parametrize(
    ("victim", "module"), [(0, "numpy"), (2, "numpy"), pytest.param(1, "torch", marks=pytest.mark.slow)]
)
def test_rows_outlive_a_death_and_a_newcomers_own_are_ignored(workers, tmp_path, victim, module):
    def work():
        return _particles(tmp_path, [victim], __import__(module))

    workers.start_world(3, work)
    wait_until((tmp_path / "size-2").exists, 120)
    workers.start(work)
    wait_until((tmp_path / "size-3").exists, 120)
    (tmp_path / "stop").touch()
    _check(workers.results(*sorted({0, 1, 2, 3} - {victim})), 3)


def test_with_both_copies_lost_the_job_fails_or_goes_back_to_its_checkpoint(workers, tmp_path):
    workers.start_world(3, _particles, tmp_path, [0, 1])
    error = workers.result(2)
    assert type(error) is nc.RankFailedError and "sharded rows of rank 0 are lost" in str(error)

    def work():
        from numbacoll.recovery.saving import Saver

        Saver.start = lambda self: self.save_now()  # so that there is one by step 5
        return _particles(tmp_path, [0, 1], checkpoint=tmp_path / "saved", checkpoint_every=0, job="saving")

    workers.start_world(3, work)
    wait_until((tmp_path / "size-1").exists)
    (tmp_path / "stop").touch()
    _check(workers.results(5), 3)


@pytest.mark.slow
def test_rows_outlive_a_whole_host(make_hosts, workers, tmp_path):
    hosts = make_hosts(3)
    workers.env = hosts.tracker()[1]
    workers.start_world(5, _particles, tmp_path, [0, 1], prefixes=[hosts.prefix(h) for h in (0, 0, 1, 1, 2)])
    wait_until((tmp_path / "size-3").exists)
    (tmp_path / "stop").touch()
    _check(workers.results(2, 3, 4), 5)


def test_ranks_whose_rows_are_unlike_are_told(together):
    def work(rank, elastic):
        def step(comm, state):
            state["rows"] = state["rows"].astype(["f8", "f4"][rank])

        return elastic(step, {"rows": np.zeros((rank, 3))}, sharded=["rows"])

    for error in together(2, work):
        assert isinstance(error, nc.Error) and "state['rows'] is rows of float64[*, 3] on rank 0" in str(
            error
        )
