"""Random nests, whose leaves pair by path."""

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
