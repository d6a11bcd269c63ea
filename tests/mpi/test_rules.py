"""What MPI allows works, and what it forbids is an error that names the rank."""

import pickle
import threading
import time
import tracemalloc

import numpy as np
import pytest

import numbacoll as nc


def fails(MPI, kind, error_class, match, function, *args):
    with pytest.raises(kind, match=match) as caught:
        if request := function(*args):
            request.Wait()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, MPI.Exception) and isinstance(copy, kind) and copy.error_class == error_class
    return getattr(copy, "ranks", None)


def collectives_are_compared(MPI, comm):
    odd, x, out = comm.rank == 2, np.ones(6), np.zeros(18)
    op, own = MPI.MAX if odd else MPI.SUM, MPI.Op.Create(lambda a, b, _: None)
    for match, call, *args in [
        (r"rank 2 \(.*Allreduce\(max\) float64\[6\]", comm.Allreduce, x, out[:6], op),
        (r"Allreduce\(max\)", comm.Iallreduce, x, out[:6], op),
        (r"allreduce\(MAX\)", comm.allreduce, 1, op),
        (r"Allreduce\(<lambda>\)", comm.Allreduce, x, out[:6], own if odd else op),
        (r"int64\[6\]", comm.Bcast, x.view("l" if odd else "d")),
        (r"float64\[5\]", comm.Bcast, [x, 6 - odd, MPI.DOUBLE]),
        ("root=2", comm.Gatherv, x, [out, [6, 6, 6]], 2 * odd),
        ("root=2", comm.bcast, None, 2 * odd),
        ("sends 5 elements to rank 1 .* expects 6", comm.Allgatherv, x[: 6 - odd], [out, [6, 6, 6]]),
        ("of int64 to rank 0 .* of float64", comm.Allgatherv, x.view("l" if odd else "d"), [out, [6] * 3]),
        (r"Create_cart\(\[3, 1\]", comm.Create_cart, [3, 1] if odd else [1, 3]),
    ]:
        assert fails(MPI, nc.MismatchError, MPI.ERR_NOT_SAME, match, call, *args) == [2]
        assert not out.any()
    comm.Allreduce(x.reshape(2, 3) if odd else [x, MPI.DOUBLE], out[:6].reshape(-1, 1 + comm.rank))
    assert out[:6].tolist() == [3] * 6


def a_bad_argument_is_told_to_the_others(MPI, comm):
    x, out = np.ones(4), np.zeros(4)
    for kind, match, call, good, bad in [
        (ValueError, "bytes 0 to 40 of a buffer that has 32", comm.Bcast, [x], [[x, 5, MPI.DOUBLE]]),
        (ValueError, "does not fit", comm.Allreduce, [x, out], [x, out[:3]]),
        (BufferError, "not contiguous", comm.Allreduce, [x[:2], out[:2]], [x[::2], out[:2]]),
        (TypeError, "methods in lower case", comm.Bcast, [x], [{"a": 1}]),
        (MPI.Exception, "BAND is not defined for MPI_DOUBLE", comm.Allreduce, [x, out], [x, out, MPI.BAND]),
        (MPI.Exception, "root=3 is out of range", comm.Bcast, [x], [x, 3]),
        (TypeError, "cannot pickle", comm.allgather, [1], [threading.Lock()]),
        (ValueError, "an object for each of 3 ranks", comm.alltoall, [[1, 2, 3]], [[1]]),
    ]:
        if comm.rank == 1:
            with pytest.raises(kind, match=match):
                call(*bad)
        else:
            assert fails(MPI, nc.MismatchError, MPI.ERR_NOT_SAME, match, call, *good) == [1]
    fails(MPI, MPI.Exception, MPI.ERR_RANK, "dest=3", comm.Send, x, 3)
    fails(MPI, MPI.Exception, MPI.ERR_TAG, "tag=-5", comm.Irecv, x, 0, -5)
    fails(MPI, MPI.Exception, MPI.ERR_TYPE, "committed", comm.Send, [x, MPI.DOUBLE.Create_contiguous(2)], 0)


def a_long_message_is_truncated_and_a_short_one_counted(MPI, comm):
    for count in (3, 3000, 300_000):
        for receive in (comm.Recv, comm.Irecv):
            for send in (comm.Send, comm.Ssend):
                room, status = np.zeros(count + 2), MPI.Status()
                if comm.rank == 0:
                    send(np.ones(count + 1), 1)
                    send(np.ones(count - 1), 1, 9)
                elif comm.rank == 1:
                    match = f"sends {8 * count + 8} bytes(.|\n)*up to {8 * count} bytes"
                    fails(MPI, nc.MismatchError, MPI.ERR_TRUNCATE, match, receive, room[:count], 0)
                    assert not room.any()
                    comm.Recv(room[:count], status=status)
                    assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (0, 9, count - 1)
                    assert room.sum() == count - 1


def what_is_left_out_raises_with_its_name(MPI, comm):
    for name, call in {
        "Win.Allocate_shared": lambda: MPI.Win.Allocate_shared(8, comm=comm),
        "Win.Create": lambda: MPI.Win.Create(bytearray(8)),
        "File.Open": lambda: MPI.File.Open(comm, "name", MPI.MODE_RDONLY),
        "Intracomm.Spawn": lambda: comm.Spawn("python"),
        "py2f": comm.py2f,
        "Intracomm.handle": lambda: comm.handle,
        "_addressof": lambda: MPI._addressof(comm),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    interface = {"data": (4096, False), "shape": (1,), "typestr": "<f8"}
    with pytest.raises(NotImplementedError, match="GPU's own memory"):
        comm.Send(type("OnGpu", (), {"__cuda_array_interface__": interface})(), 0)


def test_mistakes_raise_and_leave_the_communicator_working(with_mpi):
    checks = [collectives_are_compared, a_bad_argument_is_told_to_the_others]
    checks += [a_long_message_is_truncated_and_a_short_one_counted, what_is_left_out_raises_with_its_name]
    assert len(with_mpi(3, *checks)) == 3


def small_sends_do_not_wait(MPI, comm):
    """Together they are more than a communicator of numbacoll's own would keep."""
    peer, x = 1 - comm.rank, np.empty(1 << 20, int)
    for tag in range(400):
        comm.Send(np.full(5000, tag), peer, tag)
    comm.Bsend(np.full(1 << 20, 400), peer, 400)
    for tag in range(400, -1, -1):
        comm.Recv(x, peer, tag)
        assert x[0] == tag


def started_calls_do_not_block(MPI, comm):
    """Rank 1 makes its own only once rank 0 is past all of them."""
    if comm.rank:
        comm.recv(source=0)
    x, (copy, made) = np.full(4, comm.rank + 1), comm.Idup()
    requests = [made, comm.Ibarrier(), comm.Iallreduce(x, truths := np.zeros_like(x), MPI.LAND)]
    requests += [comm.Iallgatherv(x, [both := np.zeros(8, int), [4, 4]])]
    requests += [comm.Ireduce_scatter(x, share := np.zeros(1 + 2 * comm.rank, int))]
    if comm.rank == 0:
        assert not MPI.Request.Testany(requests)[1]
        comm.ssend(None, 1)
    MPI.Request.Waitall(requests)
    assert truths.all() and both.sum() == 12 and set(share) == {3} and copy.allreduce(1) == 2


def threads_send_receive_and_reduce_at_once(MPI, comm):
    peer, got = 1 - comm.rank, []

    def exchange(tag):
        for number in range(50):
            request = comm.isend(number, peer, tag)
            got.append(comm.mprobe(peer).recv())
            request.wait()

    threads = [threading.Thread(target=exchange, args=(tag,)) for tag in range(4)]
    for thread in threads:
        thread.start()
    assert [comm.allreduce(number) for number in range(50)] == list(range(0, 100, 2))
    for thread in threads:
        thread.join()
    assert sorted(got) == sorted([*range(50)] * 4) and MPI.Query_thread() == MPI.THREAD_MULTIPLE


def a_late_thread_is_no_deadlock_and_there_is_no_timeout(MPI, comm):
    assert comm._state.comm._channel.timeout is comm.Dup()._state.comm._channel.timeout is None
    (late := threading.Timer(1.2, comm.send, ["late", 1 - comm.rank])).start()
    assert comm.recv(source=1 - comm.rank) == "late"
    late.join()


def buffers_may_change_alias_and_be_views(MPI, comm):
    peer, grid = 1 - comm.rank, np.arange(20.0).reshape(4, 5) + 100 * comm.rank
    column = MPI.DOUBLE.Create_vector(4, 1, 5).Commit()
    spec = [grid[0, 4:], 1, column]  # it reaches beyond its view, and stays within the array
    request = comm.Irecv(spec, peer)
    spec.clear(), column.Dup().Free()
    comm.Send([grid[0, 1:], 1, column], peer)
    column.Free()
    request.Wait()
    assert grid[:, 4].tolist() == [100 * peer + 1 + 5 * row for row in range(4)]
    odd = MPI.LONG.Create_vector(50_000, 1, 2).Commit()
    comm.Allreduce(MPI.IN_PLACE, [x := np.ones(100_000, int), 1, odd])
    assert (x.reshape(-1, 2) == [2, 1]).all()
    x = np.arange(200_000.0) + comm.rank
    comm.Sendrecv(x[:-1], peer, 0, x[1:], peer)
    assert (x[1:] == np.arange(199_999) + peer).all()
    comm.Allreduce((x := np.arange(200_000))[1:], x[:-1])
    assert (x[:-1] == 2 * np.arange(1, 200_000)).all()
    request = comm.Irecv(room := bytearray(4), comm.rank)
    with pytest.raises(BufferError):
        room.extend(b"more")
    request.Cancel()
    assert request.Wait(status := MPI.Status()) and status.cancelled


def an_exclusive_scan_leaves_rank_0_alone(MPI, comm):
    comm.Exscan(np.array([5.0]), out := np.array([-1.0]), MPI.MAX)
    assert out == [-1, 5][comm.rank]


def polling_a_rank_that_has_finished_is_no_error(MPI, comm):
    if comm.rank == 0:
        request, deadline = comm.irecv(source=1), time.monotonic() + 30
        while not comm._state.comm._channel.liveness.departed and time.monotonic() < deadline:
            time.sleep(0.01)
        assert request.test() == (False, None) and not comm.iprobe()
        request.cancel()
        assert request.wait() is None


def test_what_mpi_allows_works(with_mpi):
    checks = [
        *(small_sends_do_not_wait, started_calls_do_not_block, threads_send_receive_and_reduce_at_once),
        *(a_late_thread_is_no_deadlock_and_there_is_no_timeout, buffers_may_change_alias_and_be_views),
        *(an_exclusive_scan_leaves_rank_0_alone, polling_a_rank_that_has_finished_is_no_error),
    ]
    assert len(with_mpi(2, *checks)) == 2


def halves_are_rounded_once(MPI, comm):
    side = comm.Split(comm.rank == 3)
    both = side.Create_intercomm(0, comm, 0 if comm.rank == 3 else 3)
    for dtype, step in ((np.float16, 2**-11), (nc.bfloat16, 2**-8)):
        x, outs = np.full(100, [1, step, step, 0][comm.rank], dtype), np.zeros((2, 100), dtype)
        comm.Allreduce(x, outs[0])
        both.Allreduce(x, outs[1])
        assert (outs[: 1 + (comm.rank == 3)] == 1 + 2 * step).all()


def two_groups_scatter_each_others_sums(MPI, comm):
    is_alone = comm.rank == 3
    both = comm.Split(is_alone).Create_intercomm(0, comm, 0 if is_alone else 3)
    x, expected = np.arange(6) * (comm.rank + 1), np.arange(6) * (6 if is_alone else 4)
    both.Reduce_scatter_block(x, out := np.zeros(6 // both.size, int))
    assert (out == np.split(expected, both.size)[both.rank]).all()
    counts = [6] if is_alone else [1, 0, 5]
    both.Ireduce_scatter(x, out := np.zeros(counts[both.rank], int), counts).Wait()
    assert (out == np.split(expected, np.cumsum(counts))[both.rank]).all()


def test_reductions_in_one_group_and_between_two(with_mpi):
    assert len(with_mpi(4, halves_are_rounded_once, two_groups_scatter_each_others_sums)) == 4


def large_values_fold_as_small_ones_do(MPI, comm):
    def mix(left, right, _):  # neither commutative nor associative, so it shows the tree
        right = np.frombuffer(right, np.int64)
        right *= 7
        right += 3 * np.frombuffer(left, np.int64)

    random, count, own = np.random.default_rng(comm.rank), 1 << 16, MPI.Op.Create(mix)
    pairs = np.zeros(count, np.dtype([("value", "d"), ("index", "i")], align=True))
    pairs["value"], pairs["index"] = random.integers(3, size=count), comm.rank
    for x, datatype, op in [
        (random.integers(1000, size=count), MPI.INT64_T, own),
        (pairs, MPI.DOUBLE_INT, MPI.MAXLOC),
        (random.random(count).astype(np.longdouble) / 3, MPI.LONG_DOUBLE, MPI.SUM),
    ]:
        expected, out, in_place, before = np.zeros_like(x), np.zeros_like(x), x.copy(), x.copy()
        for part, result in zip(np.split(x, 16), np.split(expected, 16)):
            comm.Allreduce([part, datatype], [result, datatype], op)
        requests = [comm.Iallreduce([x, datatype], [out, datatype], op)]
        MPI.Request.Waitall([*requests, comm.Iallreduce(MPI.IN_PLACE, [in_place, datatype], op)])
        assert (out == expected).all() and (in_place == expected).all() and (x == before).all()
        for root in (0, 1, comm.size - 1):
            comm.Reduce([x, datatype], [out := np.zeros_like(x), datatype], op, root)
            assert (out == (expected if comm.rank == root else np.zeros_like(x))).all()
        share = np.array_split(expected, comm.size)[comm.rank]
        comm.Reduce_scatter([x, datatype], [out := np.zeros_like(share), datatype], op=op)
        assert (out == share).all()

    x, out = np.ones(1 << 20, np.int64), np.zeros(1 << 20, np.int64)
    odd = [x[:-1], out[:-1]] if comm.rank == 2 else [x, out]
    assert fails(MPI, nc.MismatchError, MPI.ERR_NOT_SAME, r"int64\[1048575\]", comm.Allreduce, *odd, own) == [
        2
    ]
    odd = [x[:1], out[:1]] if comm.rank == 2 else [x, out]
    assert fails(MPI, nc.MismatchError, MPI.ERR_NOT_SAME, "mix", comm.Allreduce, *odd, own) == [2]
    assert not out.any()
    tracemalloc.start()
    comm.Allreduce(x, out, own)
    assert tracemalloc.get_traced_memory()[1] < 3.5 * x.nbytes  # two values, and the op's own product
    tracemalloc.stop()


def an_op_that_raises_in_the_tree_is_named(MPI, comm):
    def divide(left, right, _):
        return 1 / (comm.rank - 2)

    comm, x = comm.Dup(), np.ones(1 << 17)
    if comm.rank == 2:
        with pytest.raises(ZeroDivisionError):
            comm.Allreduce(MPI.IN_PLACE, x, MPI.Op.Create(divide))
    else:
        args = comm.Allreduce, MPI.IN_PLACE, x, MPI.Op.Create(divide)
        assert fails(MPI, nc.AbortedError, MPI.ERR_PROC_ABORTED, "ZeroDivisionError", *args) == [2]
    assert (x == 1).all()
    MPI.COMM_WORLD.Barrier()


@pytest.mark.parametrize("size", [4, 7])
def test_large_reductions_with_no_kernel_go_up_the_fixed_tree(with_mpi, size):
    checks = large_values_fold_as_small_ones_do, an_op_that_raises_in_the_tree_is_named
    assert len(with_mpi(size, *checks)) == size


def the_rest_make_communicators_once_rank_0_has_finished(MPI, comm):
    rest = comm.Split(comm.rank > 0)
    if comm.rank:
        while not comm._state.comm._channel.liveness.departed:
            time.sleep(0.01)
        return rest.Dup().allreduce(comm.rank), comm.Create_group(rest.group).bcast(comm.rank)


def test_ranks_need_not_finish_together(with_mpi):
    assert with_mpi(3, the_rest_make_communicators_once_rank_0_has_finished) == [[None], [(3, 1)], [(3, 1)]]
