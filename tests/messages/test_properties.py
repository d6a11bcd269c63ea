"""Seeded programs of every kind of message. All ranks follow one order of events, so none can deadlock."""

import contextlib
import random
import time

import numpy as np
import pytest

import model
import numbacoll as nc

SEEDS = range(2)
LENGTHS = [0, 1, 1, 100, 700, 7000, 8192, 8193, 70_000, 600_000]


def _message(comm, rng, number, later):
    src, dst = rng.sample(range(comm.world_size), 2)
    x, tag = number + np.arange(rng.choice(LENGTHS)) / 8, rng.randrange(2)
    sending, receiving = rng.choice(["send", "isend"]), rng.choice(["recv", "irecv", "new", "probe"])
    is_wrong = rng.random() < 0.1 and sending == "send" and receiving == "recv"
    out = None if receiving == "new" else model.scattered(np.zeros(len(x) + is_wrong), number)
    with (
        pytest.raises(nc.MismatchError) if is_wrong and comm.rank in (src, dst) else contextlib.nullcontext()
    ):
        if comm.rank == src:
            handle = getattr(comm, sending)(model.scattered(x, number + 1), dst, tag=tag)
            later += [(handle, None)] * bool(handle)
        elif comm.rank == dst and receiving == "irecv":
            later.append((comm.irecv(out, src, tag=tag), x))
        elif comm.rank == dst:
            assert receiving != "probe" or comm.probe(src, tag=tag).shape == x.shape
            assert np.array_equal(comm.recv(out, src, tag=tag), x)


def _shift(comm, rng, number, later):
    distance, x = rng.randrange(comm.world_size), np.arange(rng.choice(LENGTHS)) + number
    dst, src = (comm.rank + distance) % comm.world_size, (comm.rank - distance) % comm.world_size
    got = comm.sendrecv(x + comm.rank, dst, np.zeros_like(x), src, tag=rng.randrange(2))
    assert np.array_equal(got, x + src)


def _facing(comm, rng, number, later):
    pair, call = rng.sample(range(comm.world_size), 2), rng.choice([comm.send, comm.recv])
    if comm.rank in pair:
        with pytest.raises(nc.MismatchError):
            call(np.ones(1), sum(pair) - comm.rank, tag=2)


def _collective(comm, rng, number, later):
    later.append((comm.iallreduce(np.full(3, number)), np.full(3, number * comm.world_size)))


def _settle(comm, rng, number, later):
    handles, expected = [handle for handle, _ in later], [x for _, x in later]
    assert all(map(np.array_equal, nc.wait_all(handles), expected))
    later.clear()


@pytest.mark.parametrize("layout", ["aa", "ab", "aaaa", "aabb"])
def test_every_message_arrives_whole_and_in_order(on_hosts, layout):
    def work(comm):
        for seed in SEEDS:
            rng, own, later = random.Random(seed), random.Random(seed + comm.rank), []
            for number in range(200):
                (event,) = rng.choices([_message, _shift, _facing, _collective, _settle], [30, 8, 1, 2, 2])
                time.sleep(0.002) if own.random() < 0.02 else None
                event(comm, rng, number, later)
            _settle(comm, rng, 0, later)

    on_hosts(layout, work)
