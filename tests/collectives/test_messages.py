"""send, recv and sendrecv."""

import time

import numpy as np
import pytest

import numbacoll as nc

pytestmark = pytest.mark.parametrize("layout", ["aaa", "abc", "aab"])
SIZES = pytest.mark.parametrize("count", [1, 1_000_000])


@SIZES
def test_a_chain_passes_columns_along(on_hosts, layout, count):
    def work(comm):
        grid = np.full((count, 3), comm.rank, np.float32)
        after, before = (comm.rank + 1 if comm.rank < 2 else None), (comm.rank - 1 if comm.rank else None)
        for _ in range(2):
            comm.sendrecv(grid[:, 1], after, grid[:, 0], before)
        comm.sendrecv(grid[:, 0], comm.rank, grid[:, 2], comm.rank)
        return grid[-1].tolist()

    assert on_hosts(layout, work) == [[0, 0, 0], [0, 1, 0], [1, 2, 1]]


def test_messages_keep_their_order_and_stand_outside_collectives(on_hosts, layout):
    def work(comm):
        for i in range(50):
            if comm.rank == 0:
                comm.send(np.array([i]), 2)
            elif comm.rank == 2:
                assert comm.recv(np.array([-1]), 0)[0] == i
            if i % 10 == 0:
                assert comm.allreduce(1) == 3

    on_hosts(layout, work)


def test_send_waits_for_its_recv(on_hosts, layout):
    def work(comm):
        if comm.rank == 0:
            comm.send(1.5, 1)
        elif comm.rank == 1:
            time.sleep(0.3)
            began = time.monotonic()
            assert comm.recv(np.zeros(()), 0) == 1.5
            return began
        return time.monotonic()

    sent, began, _ = on_hosts(layout, work)
    assert sent > began


@SIZES
def test_sendrecv_meets_a_separate_send_and_recv(on_hosts, layout, count):
    def work(comm):
        x, out = np.full(count, comm.rank), np.zeros(count, int)
        for send_first in (True, False, True):
            out[:] = -1
            if comm.rank == 1:
                comm.sendrecv(x, 2, out, 2)
            elif comm.rank == 2:
                steps = [lambda: comm.send(x, 1), lambda: comm.recv(out, 1)]
                for step in steps if send_first else steps[::-1]:
                    step()
            assert (out == [-1, 2, 1][comm.rank]).all()

    on_hosts(layout, work)


@SIZES
def test_both_ends_of_a_wrong_message_raise_and_go_on(on_hosts, layout, count):
    def work(comm):
        if comm.rank:
            peer, small, out = 3 - comm.rank, np.ones(2 * count, np.float32), np.zeros(4 * count)
            with pytest.raises(
                nc.MismatchError, match=rf"(?s)float32\[{2 * count}\].*float64\[{4 * count}\]"
            ) as caught:
                comm.send(small, peer) if comm.rank == 1 else comm.recv(out, peer)
            assert caught.value.ranks == [1, 2] and not out.any()
            with pytest.raises(nc.MismatchError, match=r"(?s)sends.*sends"):
                comm.send(small, peer)
            with pytest.raises(nc.MismatchError, match=r"(?s)receives.*receives"):
                comm.recv(out, peer)
            out.flags.writeable = False
            with pytest.raises(nc.MismatchError if comm.rank == 1 else ValueError, match="out is read-only"):
                comm.send(out, peer) if comm.rank == 1 else comm.recv(out, peer)
            with pytest.raises(
                nc.MismatchError if comm.rank == 1 else ValueError, match="dst=7 is out of range"
            ):
                comm.send(small, peer) if comm.rank == 1 else comm.sendrecv(small, 7, small, peer)
            assert comm.sendrecv(small * comm.rank, peer, small, peer)[-1] == peer
        for bad in (-1, 3):
            with pytest.raises(ValueError, match="out of range; the ranks are 0 to 2"):
                comm.send(np.ones(1), bad)
        with pytest.raises(ValueError, match="wait for itself"):
            comm.send(np.ones(1), comm.rank)
        return comm.allreduce(1)

    assert on_hosts(layout, work) == [3] * 3
