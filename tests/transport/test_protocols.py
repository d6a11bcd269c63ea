"""A pair of ranks changes between the protocols for sending a block as it goes, and no block suffers."""

import ctypes
import random

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.transport.link import COLLECTIVES, LINK_BYTES, MESSAGES
from numbacoll.transport.shm import cross_memory
from numbacoll.transport.shm.layout import PROTOCOLS, SINGLE_COPY, SIZE_CLASSES
from numbacoll.transport.shm.protocols import RingLink


def _timings(comm, costs):
    """List those of the protocols that this pair may take."""
    return [costs.evicting, costs.copy, costs.non_temporal, costs.single_copy][
        : 3 + comm._dispatcher.engine.cross_memory
    ]


def _costs_in_use(comm, purpose):
    link = RingLink(comm._dispatcher.engine.links + (4 * (1 - comm.rank) + 2 * purpose + 1) * LINK_BYTES)
    return [costs for costs in link.costs.first(SIZE_CLASSES) if costs.blocks]


def _halo(comm, x, out):
    nc.wait_all([comm.irecv(out, 1 - comm.rank), comm.isend(x, 1 - comm.rank)])


def _sendrecv(comm, x, out):
    comm.sendrecv(x, 1 - comm.rank, out, 1 - comm.rank)


def _in_turn(comm, x, out):
    for sender in range(2):
        comm.send(x, 1 - sender) if comm.rank == sender else comm.recv(out, sender)


def _allgatherv(comm, x, out):
    out[...] = comm.allgatherv(x)[1 - comm.rank]


def _broadcasts(comm, x, out):
    for root in range(2):
        comm.broadcast(x if comm.rank == root else out, root=root)


@pytest.mark.parametrize("allows_single_copy", [True, False])
@pytest.mark.parametrize(
    ("swap", "purpose", "size"),
    [
        (_halo, MESSAGES, 60_000),
        (_halo, MESSAGES, 700_000),
        (_sendrecv, MESSAGES, 60_000),
        (_sendrecv, MESSAGES, 3_000_000),
        (_in_turn, MESSAGES, 200_000),
        (_allgatherv, COLLECTIVES, 200_000),
        (_broadcasts, COLLECTIVES, 700_000),
    ],
)
def test_every_protocol_is_timed_and_every_block_arrives_whole(
    on_hosts, monkeypatch, swap, purpose, size, allows_single_copy
):
    if not allows_single_copy:
        monkeypatch.setattr(cross_memory, "can_read", lambda transport, rank_header: False)

    def work(comm):
        rng, base = random.Random(0), np.random.default_rng(0).integers(0, 200, size, np.uint8)
        x, out = np.empty_like(base), np.empty_like(base)
        for turn in range(100 if size > 100_000 else 400):  # a trial of short blocks first fills the rings
            length = size - rng.randrange(1000)
            np.add(base, (turn + 7 * comm.rank) % 50, out=x)
            swap(comm, x[:length], out[:length])
            x.fill(255)  # a block that is still being read would show it
            assert np.array_equal(out[:length], base[:length] + (turn + 7 - 7 * comm.rank) % 50)
        in_use = _costs_in_use(comm, purpose)
        assert allows_single_copy or not any(costs.single_copy.cost for costs in in_use)
        return any(all(timing.cost for timing in _timings(comm, costs)) for costs in in_use)

    assert on_hosts("aa", work) == [True, True]


@pytest.mark.parametrize("quickest", PROTOCOLS)
def test_a_pair_changes_to_the_protocol_that_has_been_quickest(on_hosts, quickest):
    def work(comm):
        if quickest == SINGLE_COPY and not comm._dispatcher.engine.cross_memory:
            pytest.skip("ranks may not read each other's memory here")
        x, out = np.ones(3_000_000, np.uint8), np.zeros(3_000_000, np.uint8)
        _sendrecv(comm, x, out)
        comm.barrier()
        for costs in _costs_in_use(comm, MESSAGES):
            for protocol, timing in enumerate(_timings(comm, costs)):
                timing.cost, timing.last_trial = 1 if protocol == quickest else 10**15, 1000
            costs.protocol, costs.blocks = (quickest + 1) % 2, 1000
        comm.barrier()
        for _ in range(3):
            _sendrecv(comm, x, out)
        return {costs.protocol for costs in _costs_in_use(comm, MESSAGES)}

    assert on_hosts("aa", work) == [{quickest}] * 2


def _exchange_after_single_copies_are_forbidden(comm, pattern):
    other, x = 1 - comm.rank, np.arange(5 << 20) + comm.rank
    if not comm._dispatcher.engine.cross_memory:
        return None
    for step in range(12):
        if step == 2:
            ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable, which stops all but CAP_SYS_PTRACE
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(*[0x3F] * 2))
        if pattern == "messages":
            got = comm.sendrecv(x, other, np.empty_like(x), other)
        else:
            got = comm.alltoall(np.stack([x, x]))[other]
        assert (got == np.arange(5 << 20) + other).all()
    return comm._dispatcher.engine.cross_memory


@pytest.mark.parametrize("pattern", ["messages", "collectives"])
def test_blocks_go_through_the_ring_once_linux_refuses_a_single_copy(run_ranks, pattern):
    results = run_ranks(_exchange_after_single_copies_are_forbidden, 2, pattern)
    if None in results:
        pytest.skip("ranks cannot read each other's memory here")
    assert results == [False, False]
