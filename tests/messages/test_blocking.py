"""send, recv, sendrecv, probe, and objects."""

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


def test_a_receive_makes_an_array_of_the_senders_shape_and_dtype(on_hosts, layout):
    records = np.zeros(3, [("id", "i4"), ("name", "U5")])
    records["name"] = "a", "bc", "def"
    grid = np.arange(2 * 3 * 4 * 5 * 1000.0).reshape(2, 3, 4, 5, 1000)
    arrays = [np.int8(7), np.zeros((0, 3)), records, grid[..., :2].T, grid, np.ones(5, nc.bfloat16)]

    def work(comm):
        for tag, x in enumerate(arrays):
            if comm.rank == 0:
                comm.send(x, 2, tag=tag)
            elif comm.rank == 2:
                assert comm.probe() == (0, tag, x.shape, x.dtype)
                got = comm.recv(None, nc.ANY, tag=nc.ANY)
                assert (got.shape, got.dtype, got.tobytes()) == (x.shape, x.dtype, x.tobytes())
        assert comm.recv(None, None) is None and comm.probe(wait=False) is None
        comm.barrier()
        return len(comm.sendrecv(np.ones(comm.rank), (comm.rank + 1) % 3, None, (comm.rank - 1) % 3))

    assert on_hosts(layout, work) == [2, 0, 1]


def test_small_objects_do_not_wait_and_are_taken_by_tag(on_hosts, layout):
    def work(comm):
        peer = 2 - comm.rank
        if comm.rank != 1:
            comm.send_object({"from": comm.rank}, peer, tag=1)
            comm.send_object([1.5, "two"], peer, tag=2)
            comm.send_object(range(3), peer, pickle=True)
        comm.barrier()
        if comm.rank != 1:
            assert comm.recv_object(peer, pickle=True) == range(3)
            assert comm.probe(peer, tag=2) == (peer, 2, None, None)
            assert comm.recv_object(peer, tag=2) == [1.5, "two"]
            assert comm.recv_object(nc.ANY, tag=nc.ANY) == {"from": peer}
            large = bytes(range(256)) * 10_000
            assert (comm.send_object(large, 0) if comm.rank else comm.recv_object(2)) in (None, large)
        comm.send_object("a note", comm.rank)
        return comm.recv_object(comm.rank)

    assert on_hosts(layout, work) == ["a note"] * 3


class _Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_a_rank_that_did_not_ask_for_a_pickle_or_an_object_gets_an_error(on_hosts, layout):
    def work(comm):
        if comm.rank == 0:
            comm.send_object(_Trap(), 2, pickle=True), comm.send_object(1, 2), comm.send_object(2, 2)
            with pytest.raises(TypeError, match="_Trap"):
                comm.send_object(_Trap(), 2)
        elif comm.rank == 2:
            with pytest.raises(nc.MismatchError, match=r"sends an object \(pickle=True\) to rank 2"):
                comm.recv_object(0)
            for out in (np.zeros(1), None):
                with pytest.raises(nc.MismatchError, match="sends an object to rank 2"):
                    comm.recv(out, 0)
            with pytest.raises(nc.MismatchError, match=r"TypeError.*_Trap"):
                comm.recv_object(0)
        return comm.allreduce(1)

    assert on_hosts(layout, work) == [3] * 3


def test_a_bad_tag_or_wildcard_is_refused_at_once(on_hosts, layout):
    def work(comm):
        x, peer = np.ones(1), (comm.rank + 1) % 3
        for call in (comm.send, comm.isend, comm.recv, comm.irecv, comm.send_object):
            for tag in (-1, 2**31, 2**80):
                with pytest.raises(ValueError, match=f"tag={tag} is out of range; tags are 0 to 2147483647"):
                    call(x, peer, tag=tag)
            with pytest.raises(TypeError, match="tag must be an integer, not str"):
                call(x, peer, tag="1")
        with pytest.raises(ValueError, match=r"only a receive takes nc\.ANY"):
            comm.send(x, peer, tag=nc.ANY)
        with pytest.raises(ValueError, match=r"only src can be nc\.ANY"):
            comm.isend(x, nc.ANY)
        with pytest.raises(TypeError, match="cannot be recorded"), comm.record():
            comm.sendrecv(x, peer, x.copy(), nc.ANY)
        with pytest.raises(nc.MismatchError, match="with tag"), comm.record():
            comm.sendrecv(x, peer, x.copy(), (comm.rank - 1) % 3, tag=comm.rank), comm.barrier()
        return comm.sendrecv(comm.rank, peer, np.zeros((), int), nc.ANY, tag=np.int64(2**31 - 1)).item()

    assert on_hosts(layout, work) == [2, 0, 1]


def test_a_sendrecv_whose_other_half_is_left_facing_a_send_raises(on_hosts, layout):
    def work(comm):
        x, out = np.ones(2), np.zeros(2)
        if comm.rank == 0:
            comm.send(x, 2)
        if comm.rank != 1:
            with pytest.raises(nc.MismatchError, match=r"(?s)sends.*sends"):
                comm.sendrecv(x, 0, out, 0) if comm.rank else comm.send(x, 2)
            assert not out.any() and comm.sendrecv(x, 2 - comm.rank, out, 2 - comm.rank).all()

    on_hosts(layout, work)
