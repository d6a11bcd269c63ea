"""Values and arrays that users of other libraries were surprised by."""

import collections
import math
import sys
import time
import weakref

import numpy as np
import psutil
import pytest

import model
import numbacoll as nc

pytestmark = pytest.mark.parametrize("backend", ["shm", "tcp"])


@pytest.fixture
def run(run_ranks, backend):
    return lambda fn, size, **options: run_ranks(fn, size, **{"threads": True, "backend": backend} | options)


def test_halves_are_rounded_once(run):
    def work(comm):
        assert comm.allreduce(np.full(3, 256 if comm.rank == 0 else 1, nc.bfloat16))[0] == 264
        assert comm.allreduce(np.full(3, 60000, np.float16), "avg")[0] == 60000
        assert comm.allreduce(np.full(3, 2.0**-24, np.float16), "avg")[0] == 2.0**-24
        long = model.values(comm.rank, 300_000, "bfloat16")
        short = long[:11].copy()
        model.assert_same(comm.allreduce(short), comm.allreduce(long)[:11])

    run(work, 9)


def test_nan_zeros_and_bits(run):
    def work(comm):
        for op, zero in (("min", -0.0), ("max", 0.0)):
            x = np.array([np.nan if comm.rank else 1.0, -0.0 if comm.rank else 0.0])
            model.assert_same(comm.allreduce(x.copy(), op), [np.nan, zero])
            model.assert_same([comm.allreduce(value, op) for value in x.tolist()], [np.nan, zero])
        assert (
            comm.allreduce(np.array([3 + 2 * comm.rank]), "bor")[0]
            == comm.allreduce(3 + 2 * comm.rank, "bor")
            == 7
        )

    run(work, 2)


@pytest.mark.parametrize("size", [1, 3])
def test_empty_and_zero_dimensional_arrays(run, size):
    def work(comm):
        assert comm.allreduce(np.zeros((0, 4), np.int16)).shape == (0, 4)
        assert comm.allgather(np.zeros((2, 0))).shape == (size, 2, 0)
        assert comm.reduce_scatter(np.ones(1)).tolist() == [size] * (comm.rank == 0)
        x = np.array(1 + 2j)
        assert comm.allreduce(x) is x and x == size * (1 + 2j)
        assert comm.allreduce({}) == {} and comm.broadcast([]) == []

    run(work, size)


def test_elements_pair_by_index_and_gaps_are_untouched(run):
    def work(comm):
        x = np.arange(200_000.0)
        comm.allreduce(x[::2])
        assert (x[::2] == 2 * np.arange(0, 200_000, 2)).all() and (x[1::2] == np.arange(1, 200_000, 2)).all()
        grid = np.arange(60_000.0).reshape(200, 300)
        assert (comm.allreduce(grid.copy("CF"[comm.rank])) == 2 * grid).all()

    run(work, 2)


def test_python_numbers_behave_as_in_python(run):
    def work(comm):
        cases = [
            ([0, 0.5], "sum", 0.5),
            ([sum([]), 1.0], "sum", 1.0),
            ([True, True], "sum", 2),
            ([1, 2], "avg", 1.5),
            ([2**62 + 1, -1], "sum", 2**62),
            ([2**64 - 1, 1], "max", 2**64 - 1),
            ([1j, 2], "prod", 2j),
            ([True, False], "band", False),
        ]
        for given, op, expected in cases * 2:
            result = comm.allreduce(given[comm.rank], op)
            assert (result, type(result)) == (expected, type(expected))
        assert comm.allreduce([0, np.float64(1.5)][comm.rank]) == 1.5
        assert type(comm.allreduce(np.float16(1))) is np.float16
        assert comm.broadcast([0, 2.5][comm.rank], root=1) == 2.5
        assert comm.reduce(3, root=1) == [None, 6][comm.rank]
        assert comm.allgather([0, 0.5][comm.rank]).tolist() == [0, 0.5]
        assert comm.scatter(np.array([5, 6]) if comm.rank == 0 else None) == 5 + comm.rank

    run(work, 2)


Pair = collections.namedtuple("Pair", "weights loss")


def test_nested_structures_pair_by_key(run):
    def work(comm):
        names = ["b", "a", "c"][:: 1 if comm.rank else -1]
        tree = {name: np.full(4, ord(name), np.float32) for name in names}
        tree["more"] = [Pair(np.ones(100_000, np.int16), comm.rank), (np.float32(2), np.ones(3, bool))]
        weights = tree["more"][0].weights
        result = comm.allreduce(tree)
        assert list(result) == [*names, "more"] and all(
            (result[name] == 2 * ord(name)).all() for name in names
        )
        pair, (scalar, flags) = result["more"]
        assert (
            pair.weights is weights
            and (weights == 2).all()
            and pair.loss == 1
            and scalar == 4
            and flags.all()
        )
        assert tree["more"][0].loss == comm.rank

        state = {
            "step": 7 * comm.rank,
            "layers": [np.full(n, comm.rank, np.int8) for n in (1, 9000, 9000, 9000, 9000, 99_999)],
        }
        state = comm.broadcast(state, root=1)
        assert state["step"] == 7 and all(layer.all() for layer in state["layers"])
        out = [np.zeros(2), np.zeros(3)]
        assert comm.allreduce([np.ones(2), np.ones(3)], out=out) is out and out[1][2] == 2
        assert comm.reduce(out, root=1) is (out if comm.rank else None) and out[0][0] == 2 + 2 * comm.rank

    run(work, 2)


@pytest.mark.parametrize("count", [4, 200_000])
def test_overlap_is_as_if_the_inputs_were_copied(run, count):
    def work(comm):
        for _ in range(2):
            x = np.arange(count + 1.0)
            comm.allreduce(x[:-1], out=x[1:])
            assert (x[1:] == 2 * np.arange(count)).all()
        tied = np.ones(count)
        comm.allreduce({"encoder": tied, "decoder": tied})
        assert (tied == 2).all()
        x = np.full((2, count), comm.rank)
        assert comm.alltoall(x, out=x)[:, -1].tolist() == [0, 1]
        x[comm.rank] = 5 + comm.rank
        assert comm.allgather(x[comm.rank], out=x)[:, -1].tolist() == [5, 6]
        assert comm.sendrecv(x[comm.rank], 1 - comm.rank, x[comm.rank], 1 - comm.rank)[-1] == 6 - comm.rank

    run(work, 2)


def test_plain_objects_arrive_equal(run):
    def work(comm):
        state = comm.broadcast_object(np.random.default_rng(comm.rank).bit_generator.state, root=2)
        assert state == np.random.default_rng(2).bit_generator.state
        assert comm.allgather_object("é" * 1000 * comm.rank) == ["", "é" * 1000, "é" * 2000]
        assert comm.allgather_object((comm.rank, None)) == [(0, None), (1, None), (2, None)]
        model.assert_same(
            comm.broadcast_object({1: np.eye(300)} if comm.rank == 0 else object())[1], np.eye(300)
        )

    run(work, 3)


def test_uneven_sizes_may_change_or_repeat(run):
    def work(comm):
        for lengths in [(1, 2, 3)] * 3 + [(1, 2, 4), (1, 2, 3), (0, 2, 3), (1, 2, 4), (1, 2, 4), (0, 0, 0)]:
            parts = comm.allgatherv(np.full(lengths[comm.rank], comm.rank))
            assert [part.tolist() for part in parts] == [[r] * n for r, n in enumerate(lengths)]
            assert (
                comm.scatterv(parts if comm.rank == 1 else None, root=1).tolist() == parts[comm.rank].tolist()
            )
        with pytest.raises(nc.MismatchError, match="collective #19"):
            comm.allgatherv(np.zeros(2, "if"[comm.rank % 2]))

    run(work, 3)


def test_repeated_calls_keep_no_reference(run):
    def work(comm):
        x = np.ones((2, 3))
        for call in (comm.allreduce, comm.allgather, comm.allgatherv, comm.gather, comm.alltoall):
            for pause in (0, 0, 0.12):  # the last is seen through in Python
                time.sleep(pause * comm.rank)
                before, result = sys.getrefcount(x), call(x)
                block = None if result is None or result is x else weakref.ref(result[0].base)
                del result
                assert sys.getrefcount(x) == before and (block is None or block() is None)

    run(work, 2)


def test_split_orders_by_key_and_outlives_its_parent(run):
    def work(comm):
        part = comm.split(None if comm.rank == 2 else comm.rank % 2, key=-comm.rank)
        comm.close()
        if part is None:
            return None
        with part:
            return part.rank, part.parent_ranks, part.allgather(comm.rank).tolist()

    assert run(work, 5) == [
        (1, [4, 0], [4, 0]),
        (1, [3, 1], [3, 1]),
        None,
        (0, [3, 1], [3, 1]),
        (0, [4, 0], [4, 0]),
    ]


def test_shared_arrays_mix_with_others_and_outlive_the_communicator(run):
    def work(comm):
        first, second = comm.empty(200_000, "f4"), comm.empty((2, 100_000), np.float32)
        choices = [first[:100_000], first[100_000:], first[::2], second[1], np.empty(100_000, "f4")]
        for mine in choices[comm.rank :] + choices[: comm.rank] + choices:
            mine[...] = comm.rank + 1
            assert (comm.allreduce(mine) == 3).all()
        first[...] = 1
        assert (comm.allreduce(first.reshape(2, -1), out=second) == 2).all() and (first == 1).all()
        del choices, mine, first
        comm.close()
        return second

    assert all((x == 2).all() for x in run(work, 2))


def test_torch_tensors_are_used_in_place(run):
    import torch

    def work(comm):
        weights = torch.nn.Parameter(torch.full((3, 5), comm.rank + 1.0, dtype=torch.bfloat16))
        assert comm.allreduce({"w": weights})["w"] is weights and (weights == 3).all()
        gathered = comm.allgather(torch.arange(6).reshape(2, 3).T + comm.rank)
        assert isinstance(gathered, torch.Tensor) and gathered[1].tolist() == [[1, 4], [2, 5], [3, 6]]

    run(work, 2)


@pytest.mark.slow
def test_more_than_two_billion_elements_in_bounded_memory(run):
    def work(comm):
        x = np.ones(2**31 + 1001, np.uint8)
        comm.allreduce(x[:999_999], "max"), comm.allreduce(x[:999_999:2], "max")
        comm.allreduce(x[:999_999].copy())  # a compiler's memory is not the call's
        before = psutil.Process().memory_info().rss
        x[-1] = 10 + comm.rank
        comm.allreduce(x)
        comm.allreduce(x[: 1 << 27 : 2], "max")
        comm.broadcast(x)
        return (
            x[:-1].min(),
            x[:-1].max(),
            x[-1],
            math.ceil((psutil.Process().memory_info().rss - before) / 2**20),
        )

    for low, high, last, mebibytes in run(work, 2, threads=False):
        assert (low, high, last) == (2, 2, 21) and mebibytes <= 16
