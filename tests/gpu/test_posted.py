"""`isend` and `irecv` of GPU arrays, with each other and with the blocking messages."""

import numpy as np
import pytest

import model
import numbacoll as nc
from gpu_arrays import down, gpu_held, on_own_device, up
from ranks import wait_until


def test_any_send_meets_any_receive_at_any_size_and_stride(on_gpu):
    def work(comm):
        for number in range(24):
            sender, is_posted = number % 2, (number >> 1 & 1, number >> 2 & 1)[comm.rank]
            shape, view = [((4, 6), np.s_[:, ::2]), ((300, 400), np.s_[:]), ((0, 3), np.s_[:])][number >> 3]
            sent, before = (model.values([number, k], shape, "float32") for k in range(2))
            if comm.rank == sender:
                x = up(sent)[view]
                comm.isend(x, 1 - sender, tag=number).wait() if is_posted else comm.send(
                    x, 1 - sender, tag=number
                )
            else:
                out, src = up(before), nc.ANY if number % 3 else sender
                x = out[view]
                assert (
                    comm.irecv(x, src, tag=number).wait() if is_posted else comm.recv(x, src, tag=number)
                ) is x
                before[view] = sent[view]
                model.assert_same(down(out), before, f"message {number}")

    on_gpu(work, 2)


@pytest.mark.parametrize("size", [1, 3])
def test_halos_arrive_however_they_are_waited_for(on_gpu, size):
    def each_in_turn(handles):
        while handles:
            handles.pop(nc.wait_any(handles))

    def work(comm):
        left, right = (comm.rank - 1) % size, (comm.rank + 1) % size
        waits = [
            nc.wait_all,
            each_in_turn,
            lambda handles: wait_until(lambda: all(h.done() for h in handles)),
        ]
        for wait in [
            *waits,
            lambda handles: (handles.clear(), comm.barrier(), comm.barrier(), comm.synchronize()),
        ]:
            u = up(np.full((5, 10), float(comm.rank + 1)))
            handles = [comm.irecv(u[:, 0], left, tag=1), comm.irecv(u[:, -1], right, tag=2)]
            handles += [comm.isend(u[:, 1], left, tag=2), comm.isend(u[:, -2], right, tag=1)]
            if wait not in waits:  # a later message shows that these have come
                comm.sendrecv(np.zeros(1), left, np.zeros(1), right, tag=3)
                comm.sendrecv(np.zeros(1), right, np.zeros(1), left, tag=3)
            wait(handles)
            assert down(u)[3, [0, 1, -1]].tolist() == [left + 1, comm.rank + 1, right + 1]

    on_gpu(work, size)


@pytest.mark.slow
def test_a_send_takes_what_the_stream_has_yet_to_write(on_gpu):
    def work(comm):
        x = nc.scaled_add(up(np.zeros(4)), 1)
        if comm.rank:
            return down(comm.irecv(x, 0).wait())[0]
        with gpu_held(at_most=0.3):
            return comm.isend(nc.scaled_add(x, 1), 1).wait()

    assert on_gpu(work, 2) == [None, 2]


@pytest.mark.slow
@pytest.mark.parametrize("posted", ["isend", "irecv"])
def test_a_posted_half_may_come_between_two_sendrecvs(on_gpu, posted):
    def work(comm):
        peer, got = 1 - comm.rank, []
        x, out = (lambda value: up(np.full(3, float(value)))), up(np.zeros(3))
        comm.sendrecv(x(0), peer, out, peer)
        if comm.rank == 0:
            got.append(down(comm.sendrecv(x(1), 1, out, 1))[0])
            return [*got, down(comm.recv(out, 1))[0] if posted == "isend" else comm.send(x(2), 1)]
        handle = comm.isend(x(3), 0) if posted == "isend" else comm.irecv(x(0), 0)
        got.append(down(comm.sendrecv(x(4), 0, out, 0))[0])
        return [*got, handle.wait() if posted == "isend" else down(handle.wait())[0]]

    assert on_gpu(work, 2) == ([[3, 4], [1, None]] if posted == "isend" else [[4, None], [2, 1]])


def test_a_mismatch_leaves_the_array_alone(on_gpu):
    def work(comm):
        out = up(np.ones(4))
        for sent in (up(np.zeros(5)), np.zeros(4)):
            if comm.rank:
                comm.isend(sent, 0).wait()
            else:
                with pytest.raises(nc.MismatchError, match=r"receives float64\[4\] on cuda"):
                    comm.irecv(out, 1).wait()
        return down(out).tolist()

    assert on_gpu(work, 2) == [[1] * 4] * 2


def _exchanges(comm, seed, up, down):
    """Pass arrays round a ring, each rank in a way of its own, with collectives in between."""
    after, before, got = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size, []
    for turn in range(40):
        shared, own = np.random.default_rng([seed, turn]), np.random.default_rng([seed, turn, comm.rank])
        count, tag, way = shared.choice([1, 300, 40_000]), shared.integers(2), own.integers(4)
        x, out = (
            up(model.values([turn, comm.rank, k], 2 * count, "int32"))[:: own.choice([1, 2])][:count]
            for k in (0, 1)
        )
        started = comm.iallreduce(up(np.full(3, turn))) if shared.random() < 0.3 else None
        handles = [comm.irecv(out, before, tag=tag)] if way & 1 else []
        handles += [comm.isend(x, after, tag=tag)] if way & 2 else []
        comm.sendrecv(x, None if way & 2 else after, out, None if way & 1 else before, tag=tag)
        nc.wait_all(handles)
        got += [down(out).tolist(), started and down(started.wait()).tolist()]
    return got


@pytest.mark.slow
@pytest.mark.parametrize(("size", "gpus_are"), [(2, "their own"), (3, "their own"), (3, "one")])
def test_seeded_exchanges_give_what_they_do_on_the_host(device, run_ranks, size, gpus_are):
    def work(comm):
        for seed in range(3):
            assert _exchanges(comm, seed, up, down) == _exchanges(comm, seed, np.asarray, np.asarray), seed

    run_ranks(work, size, device=0) if gpus_are == "one" else run_ranks(on_own_device, size, work)
