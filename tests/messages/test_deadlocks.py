"""Ranks that wait for each other are told so. Ranks that are only slow are not."""

import asyncio
import random
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.control import deadlock
from numbacoll.control.stall_diagnosis import Activity

X = np.ones(3)


def _ring(comm):
    comm.send(X, (comm.rank + 1) % 3)


def _message_against_collective(comm):
    comm.recv(None, 1, tag=4) if comm.rank == 0 else comm.barrier() if comm.rank == 1 else time.sleep(3)
    comm.barrier()


def _other_tags(comm):
    [lambda: comm.send(X, 1, tag=1), lambda: comm.recv(None, 0, tag=2), lambda: comm.recv(None, 1)][
        comm.rank
    ]()


def _all_from_any(comm):
    comm.probe() if comm.rank else nc.wait_any([comm.irecv(None, 1), comm.irecv(None, 2)])


def _started_against_message(comm):
    comm.irecv(None, 1).wait() if comm.rank == 0 else comm.iallreduce(X.copy()).wait()


CYCLES = {
    _ring: ([0, 1, 2], "waits for rank 0 in a call that sends float64[3] to rank 0"),
    _message_against_collective: ([0, 1], "waits for rank 0 in collective #2, barrier()"),
    _other_tags: ([0, 1], "receives a NumPy array from rank 0 with tag 2"),
    _all_from_any: ([0, 1, 2], "from rank 1 or receives a NumPy array from rank 2"),
    _started_against_message: ([0, 1], "allreduce(sum) float64[3]"),
}


@pytest.mark.parametrize(("layout", "calls"), [*(("aab", calls) for calls in CYCLES), ("aaa", _ring)])
def test_a_cycle_is_shown_to_every_rank_long_before_the_timeout(on_hosts, layout, calls):
    def work(comm):
        comm.barrier()
        with pytest.raises(nc.DeadlockError) as caught:
            calls(comm)
        with comm.shrink() as again:
            return caught.value.ranks, CYCLES[calls][1] in str(caught.value), again.allreduce(1)

    assert on_hosts(layout, work) == [(CYCLES[calls][0], True, 3)] * 3


def test_a_rank_alone_that_waits_for_a_message_is_a_cycle():
    with nc.init() as comm, pytest.raises(nc.CollectiveTimeoutError, match=r"rank 0 .* waits for rank 0"):
        comm.recv(None, nc.ANY)


def test_ranks_that_wait_for_a_slow_one_are_no_cycle(on_hosts):
    """0 takes from any, 1 waits for 0, and 2 is in a collective, for which 3 has not the time yet."""

    def work(comm):
        if comm.rank == 0:
            comm.send(comm.recv(None, nc.ANY), 1)
        elif comm.rank == 1:
            comm.recv(None, 0)
        elif comm.rank == 3:
            started = comm.iallreduce(X.copy())  # that stalls, and yet this rank is free to send
            time.sleep(2)
            return comm.isend(X, 0).wait() or started.wait()[0]
        return comm.allreduce(X.copy())[0]

    assert on_hosts("aabb", work) == [4] * 4


def _account(doing):
    """In a single communicator."""
    if not doing or doing.call is None:
        return None
    return deadlock.Account(
        "", "", "", doing.entered, doing.needs, 0, False, {"": doing.entered}, {"": doing.counts}
    )


def _found(activities, me):
    accounts = list(map(_account, activities))

    async def ask(ranks):
        return {rank: accounts[rank] for rank in ranks}

    return set(asyncio.run(deadlock.find(me, accounts[me], ask)))


def test_records_that_are_under_way_break_a_cycle():
    def accounts(heard):
        return [Activity(0, "", [[1]], [[1, 1, 1]]), Activity(0, "", [[0]], [[0, 1, heard]])]

    assert _found(accounts(1), 0) == {0, 1} and _found(accounts(0), 0) == set()


def test_seeded_waits_are_reported_exactly_when_some_rank_can_never_go_on():
    for seed in range(600):
        rng = random.Random(seed)
        ranks, accounts = range(rng.randint(1, 7)), []
        for _ in ranks:
            needs = [rng.sample(ranks, rng.randint(1, len(ranks))) for _ in range(rng.randint(1, 2))]
            kinds = [Activity(0), None, Activity(rng.randint(0, 2), "", None, [])]
            accounts.append(rng.choice([*kinds, *[Activity(rng.randint(0, 1), "", needs, [])] * 5]))
        stuck = {rank for rank in ranks if accounts[rank] and accounts[rank].call is not None}
        for _ in ranks:
            for rank in list(stuck):
                groups = accounts[rank].needs or [
                    [r] for r in stuck if accounts[r].entered < accounts[rank].entered
                ]
                stuck -= set() if any(stuck.issuperset(group) for group in groups) else {rank}
        found = set().union(*(_found(accounts, r) for r in ranks if accounts[r] and accounts[r].needs))
        assert found <= stuck and bool(found) == bool(stuck), seed
