"""The tracker's pure parts."""

import itertools

import pytest

from numbacoll_tracker import store
from numbacoll_tracker.membership import Gathering, Member, Terms, neighbours
from numbacoll_tracker.protocol import Refused, name_ranks


def test_hosts_come_in_natural_order_with_their_ranks_adjacent():
    names = ["node66", "node7", "node8", "node7", "node66"]
    terms = Terms("1.0", 5, "auto", False, False)
    gathering = Gathering("job", terms)
    for ticket, name in enumerate(names):
        gathering.add(ticket, Member(name, 100 - ticket, name, "", 1), terms, None)
    assert gathering.full and gathering.order() == [3, 1, 2, 4, 0]


@pytest.mark.parametrize("size", [2, 5, 13])
def test_the_control_graph_is_symmetric_and_survives_any_three_deaths(size):
    assert all(rank in neighbours(peer, size) for rank in range(size) for peer in neighbours(rank, size))
    for dead in itertools.combinations(range(size), min(3, size - 1)):
        alive = set(range(size)) - set(dead)
        reached = {min(alive)}
        for _ in alive:
            reached |= {peer for rank in reached for peer in neighbours(rank, size)} & alive
        assert reached == alive
    assert max(len(neighbours(rank, 10_000)) for rank in range(10_000)) == 7


def test_ranks_are_named_in_runs():
    assert (name_ranks([3]), name_ranks([5, 0, 1, 2])) == ("rank 3", "ranks 0-2, 5")


def test_a_full_store_refuses_more_and_keeps_what_it_has():
    kept = store.Store()
    with pytest.raises(Refused, match="past its limit"):
        for i in range(100):
            kept.set(str(i), bytes(store.MAX_VALUE))
    assert len(kept.values) == 63 and kept.delete("0") and kept.set("again", bytes(store.MAX_VALUE))
