"""Seeded calls over world size, host layout, dtype, op, shape and strides, against the model."""

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.numerics import dtypes
from numbacoll.transport.shm import cross_memory

LAYOUTS = [
    "a",
    "aa",
    "ab",
    "aaa",
    "aab",
    "aba",
    "aabb",
    "abab",
    "abcde",
    "aaabb",
    "abbbbc",
    "aaaaaaa",
    "aaabbbccc",
    "abacabaca",
]


def random_calls(comm, seed, rounds, names=dtypes.NAMES, largest=700_000):
    """All ranks draw the same calls, and each its own memory layout."""
    rng, rank, size = np.random.default_rng(seed), comm.rank, comm.world_size
    for step in range(rounds):
        dtype = model.dtype_of(rng.choice(names))
        op, root = str(rng.choice(model.ops_for(dtype))), int(rng.integers(size))
        call = rng.choice(
            [
                "allreduce",
                "allreduce",
                "reduce",
                "reduce_scatter",
                "broadcast",
                "gather",
                "alltoall",
                "uneven",
            ]
        )
        scale = int(
            rng.choice(
                [1, 30, 3000, largest // dtype.itemsize // (size if call in ("alltoall", "uneven") else 1)]
            )
        )
        tail = [(), (), (3,), (2, 1, 5)][rng.integers(4)]
        shape = (int(rng.integers(scale // max(1, np.prod(tail, dtype=int)) + 2)), *tail)
        shape = (size, *shape) if call in ("alltoall", "uneven") else shape
        inputs = [model.values([seed, step, r], shape, dtype, special=True) for r in range(size)]
        note, shared = (
            f"seed {seed} step {step}: {call} {op} {dtype} {shape} root {root}",
            rng.random() < 0.25,
        )
        home = comm.empty(shape, dtype) if shared else None

        def mine(x, salt=0):
            return model.scattered(x, [seed, step, rank, salt])  # noqa: B023

        x, use_out = mine(inputs[rank]), np.random.default_rng([seed, step, rank]).random() < 0.5
        if shared and (rank or rng.bit_generator.state["state"]["state"] % 4):
            x, use_out = home, False
            x[...] = inputs[rank]

        def check(function, expected, *args, **options):
            if use_out and expected is not None:  # noqa: B023
                options["out"] = mine(np.zeros_like(expected), 1)
            result = function(x, *args, **options)  # noqa: B023
            if expected is None:
                assert result is None
            else:
                model.assert_same(result, expected, note)  # noqa: B023
            if result is not x:  # noqa: B023
                model.assert_same(x, inputs[rank], note)  # noqa: B023

        if call == "allreduce":
            check(comm.allreduce, model.reduced(inputs, op), op)
        elif call == "reduce":
            check(comm.reduce, model.reduced(inputs, op) if rank == root else None, op, root=root)
        elif call == "reduce_scatter":
            check(comm.reduce_scatter, np.array_split(model.reduced(inputs, op), size)[rank], op)
        elif call == "broadcast":
            model.assert_same(comm.broadcast(x, root=root), inputs[root], note)
        elif call == "gather":
            check(comm.allgather, np.stack(inputs))
            use_out = False
            check(comm.gather, np.stack(inputs) if rank == root else None, root=root)
        elif call == "alltoall":
            check(comm.alltoall, np.stack([theirs[rank] for theirs in inputs]))
            model.assert_same(comm.scatter(x if rank == root else None, root=root), inputs[root][rank], note)
            got = comm.sendrecv(x, (rank + root) % size, mine(np.zeros_like(x), 2), (rank - root) % size)
            model.assert_same(got, inputs[rank - root], note)
        else:
            cuts = rng.integers(shape[1] + 1, size=(size, size))
            parts = [x[r, : cuts[rank, r]] for r in range(size)]
            for r, part in enumerate(comm.alltoallv(parts)):
                model.assert_same(part, inputs[r][rank, : cuts[r, rank]], note)
            for result in (comm.allgatherv(parts[0]), comm.gatherv(parts[0], root=root) or []):
                for r, part in enumerate(result):
                    model.assert_same(part, inputs[r][0, : cuts[r, 0]], note)
            got = comm.scatterv(parts if rank == root else None, root=root)
            model.assert_same(got, inputs[root][rank, : cuts[root, rank]], note)
    return rounds


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_split_over_hosts_gives_the_models_bits(on_hosts, layout):
    assert on_hosts(layout, random_calls, LAYOUTS.index(layout), 50)[0] == 50


@pytest.mark.parametrize("name", ["uint8", "float32", "complex128"])
def test_a_pair_reduces_whole_and_broken_chunks_in_any_layout(on_hosts, name):
    def work(comm):
        chunk = (256 << 10) // np.dtype(name).itemsize
        for count in (2 * chunk - 1, 2 * chunk, 3 * chunk + 1, 4 * chunk - 65):
            inputs = [model.values(r, (count,), name) for r in range(2)]
            wanted, own = model.reduced(inputs, "sum"), inputs[comm.rank]
            # Rank 1's layouts are one turn ahead, so that the two differ.
            for steps in np.roll([(1, 1), (1, 2), (2, 1), (1, 1)], comm.rank, axis=0):
                x, out = (np.repeat(own, step)[::step] for step in steps)
                model.assert_same(comm.allreduce(x, out=out), wanted, f"{count} into out")
                model.assert_same(x, own, f"{count} given")
                model.assert_same(comm.allreduce(x), wanted, f"{count} in place")

    on_hosts("aa", work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_single_copy", "count"), [(True, 4_500_001), (True, 34_000_001), (False, 34_000_001)]
)
def test_large_results_that_go_past_the_cache_are_whole(on_hosts, monkeypatch, is_single_copy, count):
    if not is_single_copy:
        monkeypatch.setattr(cross_memory, "can_read", lambda transport, rank_header: transport.rank != 0)

    def work(comm):
        inputs = [model.values(r, (2, count), "uint8") for r in range(2)]
        x, peer = inputs[comm.rank], 1 - comm.rank
        for shift in (0, 8, 33):  # also just past the source's place in its page
            room = np.zeros(2 * x.size + 8192, np.uint8)
            start = (comm.allgather(x.ctypes.data)[peer] + shift - room.ctypes.data) % 4096
            out = room[start : start + 2 * x.size].reshape(2, *x.shape)
            model.assert_same(comm.sendrecv(x, peer, out[0], peer), inputs[peer])
            model.assert_same(comm.alltoall(x, out=out[1]), np.stack([y[comm.rank] for y in inputs]))
            model.assert_same(comm.allgather(x, out=out), np.stack(inputs))
            model.assert_same(comm.broadcast(out[comm.rank], root=1), inputs[1])
            assert not room[:start].any() and not room[start + out.size :].any()
        model.assert_same(comm.sendrecv(x[0], peer, room[: 2 * count : 2], peer), inputs[peer][0])
        model.assert_same(comm.sendrecv(x[0, ::-1], peer, room[:count], peer), inputs[peer][0, ::-1])

    on_hosts("aa", work)


@pytest.mark.slow
def test_gloo_with_exact_gives_the_models_bits(run_ranks):
    assert run_ranks(random_calls, 3, 99, 60, threads=True, backend="gloo", exact=True)[0] == 60


@pytest.mark.slow
@pytest.mark.parametrize("homes", [(0, 0, 1, 1), (0, 1, 1, 2, 1)])
def test_real_hosts_give_the_models_bits(make_hosts, start_ranks, homes):
    hosts = make_hosts(max(homes) + 1)

    def work(comm):
        return random_calls(comm, 7, 30), comm.local_rank

    ranks = start_ranks(work, len(homes), env=hosts.tracker()[1], prefixes=[hosts.prefix(h) for h in homes])
    assert ranks.results() == [(30, homes[:r].count(h)) for r, h in enumerate(homes)]


@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_op_on_every_dtype(run_ranks, name):
    def work(comm):
        for op in model.ops_for(model.dtype_of(name)):
            inputs = [model.values(r, 333, name, special=True) for r in range(3)]
            model.assert_same(comm.allreduce(inputs[comm.rank].copy(), op), model.reduced(inputs, op), op)

    run_ranks(work, 3, threads=True)


@pytest.mark.parametrize("layout", ["a", "aa", "ab", "aaa", "aabbb", "abab"])
@pytest.mark.parametrize("count", [5, 400_001])
def test_allreduce_scaled_add_rounds_x_once(on_hosts, layout, count):
    def work(comm):
        shared = comm.empty(count, nc.bfloat16)
        for x_name, y_name, op in [
            ("float32", "bfloat16", "avg"),
            ("bfloat16", "bfloat16", "sum"),
            ("float64", "float32", "sum"),
            ("int64", "int8", "max"),
        ]:
            ys = [model.values(r, count, y_name) for r in range(comm.world_size)]
            x = model.scattered(model.values(9, count, x_name), comm.rank)
            a, b = (2, -comm.rank) if x_name == "int64" else (0.9, np.float32([-0.1 * comm.rank]))
            expected = nc.scaled_add(x.copy(), model.reduced(ys, op, rounded=False), a=a, b=b)
            y = shared if x_name == "float32" else ys[0].copy()
            y[...] = ys[comm.rank]
            assert comm.allreduce_scaled_add(x, y, a=a, b=b, op=op) is x
            model.assert_same(x, expected, x_name)
            model.assert_same(y, ys[comm.rank])
        x = np.zeros(count, np.float32)
        for b in (1.0, 0.5, 0.25):  # a repeated call takes its new scale
            comm.allreduce_scaled_add(x, np.ones(count, np.float32), b=b)
        assert (x == 1.75 * comm.world_size).all()

    on_hosts(layout, work)


@nc.reducer
def lopsided(a, b):
    return a * 0.75 + b


@pytest.mark.parametrize("layout", ["aaaaa", "aabbb", "ababa"])
def test_a_reducer_combines_in_the_defined_order(on_hosts, layout):
    def work(comm):
        for name, count in (("float32", 7), ("float32", 100_000), ("float16", 100_000)):
            inputs = [model.values(r, count, name) for r in range(5)]
            expected = model.reduced(inputs, lopsided.function)
            model.assert_same(comm.allreduce(inputs[comm.rank], lopsided), expected)
        return comm.allreduce(float(comm.rank), lopsided)

    assert on_hosts(layout, work) == [lopsided(lopsided(lopsided(0, 1), lopsided(2, 3)), 4)] * 5


def test_calls_that_read_alike_are_not_taken_for_each_other(run_ranks):
    def weighted(k):
        return nc.reducer(lambda a, b: a + k * b)

    def work(comm):
        assert [comm.allreduce(np.ones(2, "f4"), weighted(np.float32(k)))[0] for k in (2, 3)] == [3, 4]
        with pytest.raises(nc.MismatchError):
            comm.allreduce(np.ones(2), weighted(comm.rank))
        a, b, c = (np.full(2, value) for value in (1, 10, 100))
        comm.allreduce([a, b], out=[a, c])
        comm.allreduce([a, c], out=[b, c])
        return a[0], b[0], c[0]

    assert run_ranks(work, 2, threads=True) == [(2, 4, 40)] * 2


def test_a_reducer_reaches_spawned_processes():
    assert nc.spawn(
        lambda comm, op: comm.allreduce(np.float32([4]), op)[0], 2, (nc.reducer(lambda a, b: a - b / 4),)
    ) == [3, 3]


@pytest.mark.parametrize("layout", ["aaa", "aab"])
def test_a_world_too_large_for_sizes_to_go_with_the_check_gives_the_same_bits(on_hosts, layout):
    def work(comm):
        comm._dispatcher.engine.piggyback_bytes = 100
        assert comm.allgather_object("x" * comm.rank) == ["", "x", "xx"]
        return random_calls(comm, 5, 40, ["float32"], 50_000)

    assert on_hosts(layout, work) == [40] * 3
