"""A pair of ranks changes between the ring and loans as it goes, and no block suffers for it."""

import random

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.transport.state import COLLECTIVES, KINDS_OF_BLOCK, MESSAGES


def _costs_in_use(comm, purpose):
    engine = comm._dispatcher.engine
    if not engine.cross_memory:
        pytest.skip("ranks may not read each other's memory here")
    link = engine.links[purpose * comm.world_size + 1 - comm.rank]
    return [costs for costs in link.costs.first(KINDS_OF_BLOCK) if costs.blocks]


def _halo(comm, x, out):
    nc.wait_all([comm.irecv(out, 1 - comm.rank), comm.isend(x, 1 - comm.rank)])


def _sendrecv(comm, x, out):
    comm.sendrecv(x, 1 - comm.rank, out, 1 - comm.rank)


def _in_turn(comm, x, out):
    for sender in range(2):
        comm.send(x, 1 - sender) if comm.rank == sender else comm.recv(out, sender)


def _allgatherv(comm, x, out):
    out[...] = comm.allgatherv(x)[1 - comm.rank]


@pytest.mark.parametrize(
    ("swap", "purpose", "size"),
    [
        (_halo, MESSAGES, 60_000),
        (_halo, MESSAGES, 700_000),
        (_sendrecv, MESSAGES, 60_000),
        (_sendrecv, MESSAGES, 3_000_000),
        (_in_turn, MESSAGES, 200_000),
        (_allgatherv, COLLECTIVES, 200_000),
    ],
)
def test_both_ways_are_timed_and_every_block_arrives_whole(on_hosts, swap, purpose, size):
    def work(comm):
        rng, base = random.Random(0), np.random.default_rng(0).integers(0, 200, size, np.uint8)
        x, out = np.empty_like(base), np.empty_like(base)
        for turn in range(100):
            length = size - rng.randrange(1000)
            np.add(base, (turn + 7 * comm.rank) % 50, out=x)
            swap(comm, x[:length], out[:length])
            x.fill(255)  # a block that is still on loan would show it
            assert np.array_equal(out[:length], base[:length] + (turn + 7 - 7 * comm.rank) % 50)
        return any(costs.of_ring and costs.of_loan for costs in _costs_in_use(comm, purpose))

    assert on_hosts("aa", work) == [True, True]


@pytest.mark.parametrize("loans_are_quicker", [False, True])
def test_a_pair_changes_to_the_way_that_has_been_quicker(on_hosts, loans_are_quicker):
    def work(comm):
        x, out = np.ones(3_000_000, np.uint8), np.zeros(3_000_000, np.uint8)
        _sendrecv(comm, x, out)
        comm.barrier()
        for costs in _costs_in_use(comm, MESSAGES):
            costs.of_ring, costs.of_loan = (10**15, 1) if loans_are_quicker else (1, 10**15)
            costs.lends, costs.last_trial, costs.blocks = not loans_are_quicker, 1000, 1000
        comm.barrier()
        for _ in range(3):
            _sendrecv(comm, x, out)
        return {bool(costs.lends) for costs in _costs_in_use(comm, MESSAGES)}

    assert on_hosts("aa", work) == [{loans_are_quicker}] * 2
