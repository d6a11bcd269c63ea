"""A snapshot gives back what it was taken of, to its own rank and to a newcomer."""

import collections
import copy
import enum
import random

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.pyobjects import serialization
from numbacoll.recovery.versions import History
from numbacoll.state import bulk
from numbacoll.state.outline import Export

Pair = collections.namedtuple("Pair", "a b")
Phase = enum.Enum("Phase", "WARM HOT")
_VALUES = [None, "text", b"bytes", 1.5, 2**70, True, np.float32(3), 1j, Phase.HOT, frozenset({1, "a"})]


def _node(rng, depth, made):
    """It may be one that was `made` earlier, or a view of one."""
    kind = rng.randrange(14 if depth else 8)
    if kind == 0 and made:
        node = rng.choice(made)
        if isinstance(node, np.ndarray) and node.ndim and rng.random() < 0.5:
            (node := node[::-1][:2]).flags.writeable &= rng.random() < 0.7
        return node
    if kind < 4:
        shape, dtype = rng.choice([(), (0,), (3,), (4, 2)]), rng.choice(["f4", "i8", nc.bfloat16, "i2,f8"])
        node = np.full(shape, rng.randrange(99), dtype).T
        node.flags.writeable = kind > 1
    elif kind < 7:
        return rng.choice(_VALUES)
    elif kind == 7:
        seed = rng.randrange(99)
        node = rng.choice([{seed}, bytearray(seed), np.random.default_rng(seed), random.Random(seed)])
    else:
        children = [_node(rng, depth - 1, made) for _ in range(rng.randrange(4))]
        keyed = dict(zip([0, "b", (1, Phase.WARM)], children))
        node = [
            *(keyed, collections.defaultdict(list, keyed), children, tuple(children), Pair(children, 0)),
            collections.deque(children, 5),
        ][kind - 8]
    made.append(node)
    return node


def _state(rng):
    made = []
    return {name: _node(rng, 3, made) for name in rng.sample("abcd", 3)}


def _children(node):
    is_sequence = isinstance(node, list | tuple | collections.deque)
    return list(node.items() if isinstance(node, dict) else enumerate(node) if is_sequence else ())


def _nodes(node):
    return [node, *(below for _, child in _children(node) for below in _nodes(child))]


def _contents(node):
    if isinstance(node, np.ndarray):
        return node.dtype, node.shape, node.flags.writeable, node.tobytes()
    if isinstance(node, np.random.Generator | random.Random):
        return node.getstate() if isinstance(node, random.Random) else node.bit_generator.state
    if isinstance(node, dict | list | tuple | collections.deque):
        return type(node), getattr(node, "maxlen", 0), [(key, _contents(x)) for key, x in _children(node)]
    return type(node), node.copy() if isinstance(node, set | bytearray) else node


def _aliases(state):
    """Tell for each pair of things that can be changed whether changing one changes the other."""
    arrays = [x for x in _nodes(state) if isinstance(x, np.ndarray)]
    others = [x for x in _nodes(state) if isinstance(x, dict | list | set | np.random.Generator)]
    return [np.shares_memory(a, b) for a in arrays if a.flags.writeable for b in arrays], [
        a is b for a in others for b in others
    ]


def _disturb(state, rng):
    for node in _nodes(state):
        if isinstance(node, np.ndarray) and node.flags.writeable:
            node[...] = rng.randrange(99)
        elif isinstance(node, np.random.Generator | random.Random):
            node.random()
        elif isinstance(node, set | bytearray):
            node.clear()
        elif isinstance(node, dict | list) and rng.random() < 0.3:
            kept = [child for _, child in _children(node) if rng.random() < 0.7]
            node.clear()
            added = [_node(rng, 1, [x for x in kept if isinstance(x, np.ndarray)]), *kept]
            node.update(zip("abcd", added)) if isinstance(node, dict) else node.extend(added)


def _count_a_step(history):
    shared, local = history.capture(reuses=True)
    digest = shared.digest()
    history.pending = history.counted._replace(shared=shared, local=local)
    history.commit(False)
    return digest


@pytest.mark.parametrize("seed", range(4))
def test_restoring_gives_the_same_values_in_the_same_containers_and_arrays(seed):
    rng = random.Random(seed)
    for _ in range(50):
        history = History(state := _state(rng), [], [])
        for _ in range(3):
            _disturb(state, rng)
            _count_a_step(history)
        before, nodes, aliases = _contents(state), _nodes(state), _aliases(state)
        for _ in range(2):
            _disturb(state, rng)
            history.restore(history.counted, None)
            assert _contents(state) == before
        for old, new in zip(nodes, _nodes(state), strict=True):
            assert old is new or isinstance(old, tuple) or not old.flags.writeable
        assert _aliases(state) == aliases


@pytest.mark.parametrize("is_same_program", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_newcomer_gets_the_values_the_aliases_and_the_hash(seed, is_same_program):
    rng = random.Random(seed)
    for _ in range(50):
        start = rng.random()
        theirs, mine = _state(random.Random(start)), _state(random.Random(start if is_same_program else 0))
        job, newcomer = History(theirs, [], []), History(mine, [], [])
        for _ in range(rng.randrange(1, 4)):
            _disturb(theirs, rng)
            digest = _count_a_step(job)
        sent = job.export(job.counted.shared)
        received = Export(
            serialization.unpack(serialization.pack(sent.outline)), [x.copy() for x in sent.arrays]
        )
        newcomer.counted = newcomer.counted._replace(shared=newcomer.fit(received, None))
        newcomer.restore(newcomer.counted, None)
        assert _contents(mine) == _contents(theirs) and _aliases(mine) == _aliases(theirs)
        assert _count_a_step(newcomer) == digest


def test_the_hash_follows_every_bit_and_no_stride():
    rng = np.random.default_rng(0)
    for size in (1, 63, 64, 65, 16384, 40001):
        x = rng.integers(0, 256, size, np.uint8)
        seen = {bulk.digest([x], [])}
        assert {bulk.digest([np.repeat(x, 2)[::2]], [])} == seen
        for place in (places := {0, size - 1, *rng.integers(0, size, 100).tolist()}):
            (changed := x.copy())[place] ^= 1 << int(rng.integers(8))
            seen.add(bulk.digest([changed], []))
        assert len(seen) == 1 + len(places)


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
            state["key"] = jax.random.split(state["key"])[0]
            state["steps"] += 1
            return None in (comm.parent_ranks or [])

        state = nc.elastic(step, {"x": (jax.numpy.zeros(3),), "key": (key := jax.random.key(1)), "steps": 0})
        for _ in range(state["steps"]):
            key = jax.random.split(key)[0]
        assert isinstance(state["new"], jax.Array) and state["key"] == key
        return (np.asarray(state["x"][0]) - state["steps"]).tolist()

    workers.start_world(2, work)
    workers.processes[0].wait(120)
    workers.start(work)
    assert workers.results(1, 2) == [[0, 0, 0]] * 2


def test_a_newcomer_that_started_with_other_things_hands_on_what_the_job_started_with():
    def start(offset):
        data = np.arange(9.0) + offset
        return {"x": np.zeros(3), "log": [], "rng": np.random.default_rng(offset), "batch": data[:2]}, data

    def hand_over(source, state):
        history = History(state, [], [])
        shared = history.fit(copy.deepcopy(source.export(source.counted.shared)), None)
        history.counted = history.counted._replace(shared=shared)
        history.restore(history.counted, None)
        _count_a_step(history)
        return history

    first, (last, data) = start(0)[0], start(100)
    job, held = History(first, [], []), dict(last)
    first["x"] += 5
    first["log"].append(1)
    _count_a_step(job)
    hand_over(hand_over(job, {"x": np.zeros(7, np.int8)}), last)
    assert all(last[name] is held[name] for name in ("x", "log", "rng"))
    assert (held["x"].tolist(), held["log"], held["rng"].random()) == ([5] * 3, [1], first["rng"].random())
    assert last["batch"].tolist() == [0, 1] and data[0] == 100
