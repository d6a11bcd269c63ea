"""A snapshot gives back what it was taken of, and another rank's outline reshapes a state."""

import collections
import copy
import random

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.arrays import trees
from numbacoll.world.snapshots import Snapshot

Pair = collections.namedtuple("Pair", "a b")


def _node(rng, depth):
    kind = rng.randrange(9 if depth else 5)
    if kind < 3:
        array = np.full(
            rng.choice([(), (0,), (3,), (4, 2)]), rng.randrange(99), rng.choice(["f4", "i8", nc.bfloat16])
        )
        array.flags.writeable = kind > 0
        return array.T
    if kind < 5:
        return rng.choice([None, "text", b"bytes", 1.5, 2**70, True, np.float32(3)])
    children = [_node(rng, depth - 1) for _ in range(rng.randrange(4))]
    return [dict(enumerate(children)), children, tuple(children), Pair(children, 0)][kind - 5]


def _state(rng):
    return {name: _node(rng, 3) for name in rng.sample("abcd", 3)}


def _contents(state):
    return repr([(path, leaf, getattr(leaf, "dtype", "")) for path, leaf in trees.flatten(state, "")])


def _disturb(node, rng):
    if isinstance(node, np.ndarray) and node.flags.writeable:
        node[...] = 100
    for child in list(
        node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    ):
        _disturb(child, rng)
    if isinstance(node, dict | list) and rng.random() < 0.5:
        node.clear()
        node.update(_state(rng)) if isinstance(node, dict) else node.append(_node(rng, 1))


@pytest.mark.parametrize("seed", range(4))
def test_restoring_gives_the_same_values_in_the_same_arrays(seed):
    rng = random.Random(seed)
    for _ in range(50):
        snapshot = Snapshot(state := _state(rng))
        _disturb(state, rng)
        snapshot.take()
        before, leaves = _contents(state), trees.flatten(state, "")
        for _ in range(2):
            _disturb(state, rng)
            snapshot.restore()
            assert _contents(state) == before
        for (_, old), (_, new) in zip(leaves, trees.flatten(state, "")):
            assert old is new or not old.flags.writeable


@pytest.mark.parametrize("seed", range(4))
def test_any_state_can_be_made_into_any_other(seed):
    rng = random.Random(seed)
    with nc.init() as comm:
        for _ in range(50):
            theirs = _state(rng)
            mine = copy.deepcopy(theirs) if rng.random() < 0.5 else _state(rng)
            _disturb(mine, rng)
            expected, outline = (
                _contents(theirs),
                comm.broadcast_object((source := Snapshot(theirs)).outline()),
            )
            sent, fitting = source.fit(outline, None).arrays(), Snapshot(mine).fit(outline, None)
            for targets, sources in zip(fitting.arrays(), sent, strict=True):
                for target, array in zip(targets, sources, strict=True):
                    target[...] = array
            fitting.install(fitting.arrays())
            assert _contents(mine) == expected


@pytest.mark.slow
def test_jax_arrays_survive_being_donated_and_reach_a_newcomer(workers, tmp_path):
    def work():
        import os

        import jax

        add = jax.jit(lambda x: x + 1, donate_argnums=0)

        def step(comm, state):
            state["x"] = (add(state["x"][0]),)
            state["new"] = state["x"][0] * 2
            if comm.world_size == 2 and os.environ.get("NUMBACOLL_RANK") == "0":
                os._exit(0)
            state["steps"] += 1
            return None in (comm.parent_ranks or [])

        state = nc.elastic(step, {"x": (jax.numpy.zeros(3),), "steps": 0})
        assert isinstance(state["new"], jax.Array)
        return (np.asarray(state["x"][0]) - state["steps"]).tolist()

    workers.start_world(2, work)
    workers.processes[0].wait(120)
    workers.start(work)
    assert workers.results(1, 2) == [[0, 0, 0]] * 2
