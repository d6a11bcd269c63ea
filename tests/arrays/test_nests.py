"""Random nests, whose leaves pair by path."""

import collections
import itertools
import random

import numpy as np
import pytest

import numbacoll as nc

KEYS = ["a", "b", "ab", "", "é" * 9, "\ud800", 0, 1, -1, 2**70, 1.5, None, (1, "a"), b"a"]


def _nest(shared, order, factor, depth=0):
    """The same on every rank, but for the order of each dict."""
    choice = shared.randrange(2 if depth == 0 else 0, 2 if depth == 3 else 5)
    if choice == 0:
        return factor * shared.randrange(50)
    if choice == 1:
        length, dtype = shared.choice([0, 1, 7, 3000, 20_000]), shared.choice(["f4", "i2", "c8"])
        return np.full(2 * length, factor * shared.randrange(50), dtype)[:: shared.choice([1, 2])]
    items = [
        (key, _nest(shared, order, factor, depth + 1)) for key in shared.sample(KEYS, shared.randrange(5))
    ]
    if choice == 2:
        return dict(order.sample(items, len(items)))
    return (list if choice == 3 else tuple)(item for _, item in items)


@pytest.mark.parametrize("layout", ["aa", "abb"])
def test_random_nests_are_reduced_and_broadcast_leaf_by_leaf(on_hosts, layout):
    def work(comm):
        order, total = random.Random(comm.rank), sum(range(1, comm.world_size + 1))
        for seed in range(40):
            first, second, summed, roots = (
                _nest(random.Random(seed), order, factor)
                for factor in (comm.rank + 1, comm.rank + 1, total, 2)
            )
            np.testing.assert_equal(comm.allreduce(first), summed)
            np.testing.assert_equal(comm.broadcast(second, root=1), roots)

    on_hosts(layout, work)


def test_different_keys_never_pair(run_ranks):
    def work(comm):
        for keys in zip(KEYS, KEYS[1:] + KEYS[:1]):
            with pytest.raises(nc.MismatchError):
                comm.allreduce({keys[comm.rank]: np.ones(1)})

    run_ranks(work, 2, threads=True)


def _containers(nest):
    children = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, list | tuple) else []
    return [nest] * isinstance(nest, dict | list) + [
        inner for child in children for inner in _containers(child)
    ]


def test_a_started_call_works_on_the_nest_as_it_was_given_and_a_broadcast_overwrites_it(run_ranks):
    def work(comm):
        order = random.Random(comm.rank)
        for seed in range(60):
            given, state, summed, roots = (
                {"all": _nest(random.Random(seed), order, factor), "note": [None, "ab"[factor == 2]]}
                for factor in (comm.rank + 1, comm.rank + 1, 3, 2)
            )
            given["note"] = summed["note"][:]
            handle = comm.iallreduce(given)
            for container in _containers(given):
                if order.random() < 0.5:
                    container.clear()
                else:
                    container.update(new=1) if isinstance(container, dict) else container.insert(0, 1)
            np.testing.assert_equal(handle.wait(), summed)
            assert comm.iallreduce(arrays := [{"x": np.ones(1)}]).wait() is arrays
            assert comm.broadcast(state, root=1) is state
            np.testing.assert_equal(state, roots)

    run_ranks(work, 2, threads=True)


def test_a_container_that_is_in_two_places_gets_each_places_numbers(run_ranks):
    def work(comm):
        state = (
            {"apart": [[1], [2]], "same": [[0.5], [0.5]]}
            if comm.rank
            else {"apart": [[0]] * 2, "same": [[0]] * 2}
        )
        comm.broadcast(state, root=1)
        return state, state["same"][0] is state["same"][1]

    assert run_ranks(work, 2, threads=True)[0] == ({"apart": [[1], [2]], "same": [[0.5], [0.5]]}, True)


def _views(seed, rank):
    """Three leaves, which may share memory, and where each begins."""
    rng = random.Random(seed)
    starts = [rng.choice([10 * i] * 3 + [0, 2]) for i in range(3)]
    memory = np.arange(40.0) + 100 * rank
    return [memory[start : start + 4] for start in starts], starts


def test_outputs_that_share_memory_are_right_or_refused_on_all_ranks(run_ranks):
    def work(comm):
        outcomes = collections.Counter()
        for seed, call in itertools.product(range(80), ("allreduce", "reduce", "broadcast")):
            seeds = [seed, seed + 1000 * (seed % 3 > 0)]
            everyone = [_views(seeds[rank], rank) for rank in range(2)]
            results = [a + b for a, b in zip(everyone[0][0], everyone[1][0])]
            expected = everyone[0][0] if call == "broadcast" else results
            pairs = [
                {
                    (i, j, b - a)
                    for (i, a), (j, b) in itertools.combinations(enumerate(starts), 2)
                    if abs(a - b) < 4
                }
                for _, starts in everyone
            ]
            is_fine = {
                "allreduce": pairs[0] == pairs[1],
                "reduce": pairs[0] <= pairs[1],
                "broadcast": pairs[1] <= pairs[0],
            }
            mine = _views(seeds[comm.rank], comm.rank)[0]
            if is_fine[call]:
                np.testing.assert_equal(getattr(comm, call)(mine) or expected, expected)
            else:
                with pytest.raises(nc.MismatchError, match=r"shared memory in x\[\d\] and x\[\d\]"):
                    getattr(comm, call)(mine)
                np.testing.assert_equal(mine, everyone[comm.rank][0])
            outcomes[call, is_fine[call], pairs[0] == pairs[1]] += 1
        assert len(outcomes) == 8

    run_ranks(work, 2, threads=True)


def test_shared_outputs_for_different_results_are_refused():
    x, shared = [np.ones(2), np.zeros(2)], np.zeros(2)
    with nc.init() as comm:
        for given, out in ((x, [shared, shared]), ([shared, shared.view(int)], None)):
            with pytest.raises(ValueError, match=r"results for x\[\d\] and x\[\d\] would differ"):
                comm.allreduce(given, out=out)
        assert comm.allreduce(x[:1] * 2, out=[shared, shared])[0].tolist() == [1, 1]


def test_fields_that_are_renamed_in_place_change_only_their_own_array():
    def fresh():
        return np.array([((1, 2), 3)], [("p", [("a", "i2"), ("b", "i2")]), ("q", "f4")])

    with nc.init() as comm:
        ways = [
            lambda x: comm.sendrecv(x, 0, None, 0),
            lambda x: comm.allgather(x)[0],
            lambda x: comm.allgatherv(x)[0],
            lambda x: comm.scatterv([x]),
            comm.broadcast_object,
        ]
        rng, arrays = random.Random(0), [fresh()]
        for step in range(200):
            x = rng.choice([*arrays, fresh()])
            before = [str(other.dtype) for other in arrays if other is not x]
            dtype = rng.choice([x.dtype, x.dtype[0]])
            dtype.names = dtype.names[::-1] if rng.random() < 0.6 else dtype.names
            assert before == [str(other.dtype) for other in arrays if other is not x], step
            got = rng.choice(ways)(x)
            assert (str(got.dtype), got.tobytes()) == (str(x.dtype), x.tobytes()), step
            arrays = [*arrays[-3:], got]


def test_a_record_array_may_have_a_field_named_mask():
    records = np.rec.fromrecords([(1, 2.0)], names="mask,x")
    with nc.init() as comm:
        assert comm.allgather(records)["mask"].tolist() == [[1]]
        with pytest.raises(TypeError, match="masked array"):
            comm.allgather(np.ma.masked_array(records))
