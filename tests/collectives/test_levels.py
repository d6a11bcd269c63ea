"""The algorithms between simulated hosts: their bits on any layout, their trips, and their bytes."""

import collections
import random

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.collectives import catalogue, planner
from numbacoll.collectives.cost import Shape
from numbacoll.collectives.levels import Hierarchy
from numbacoll.testing.simulation import simulate

ROWS = [
    (collective, row.name)
    for row in catalogue.CATALOGUE
    for collective in row.collectives.split()
    if row.applies(Shape(4, 2))
]


def _layout(rng):
    """Uneven hosts at uneven sites, whose ranks may be shuffled."""
    hosts = [host for host in range(rng.randint(2, 11)) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    if rng.random() < 0.4:
        rng.shuffle(hosts)
    site_of = [rng.randrange(count) for count in [rng.choice([1, 2, 3])] for _ in range(11)]
    return hosts, [site_of[host] for host in hosts]


def _case(rng, collective, size):
    """Give the inputs, the call's options, and a function of a rank for its result."""
    root, dtype = rng.randrange(size), rng.choice(["bfloat16", "float16", "float32", "int8", "complex64"])
    op, count = rng.choice(model.ops_for(model.dtype_of(dtype))), rng.choice([0, 1, 7, 150, 3001])
    shape = (size, count // 9) if collective == "alltoall" else (count, rng.choice([1, 3]))
    inputs = [model.values(rng.randrange(999), shape, dtype) for _ in range(size)]
    if collective == "scan":
        shift = int(op != "avg" and rng.random() < 0.5)
        options = {"op": op, "exclusive": bool(shift)}
        return inputs, options, lambda r: model.reduced(inputs[: r + 1 - shift], op) if r >= shift else ...
    total, stacked = model.reduced(inputs, op), np.stack(inputs)
    return inputs, *{
        "allreduce": ({"op": op}, lambda r: total),
        "reduce": ({"op": op, "root": root}, lambda r: total if r == root else None),
        "reduce_scatter": ({"op": op}, lambda r: np.array_split(total, size)[r]),
        "broadcast": ({"root": root}, lambda r: inputs[root]),
        "allgather": ({}, lambda r: stacked),
        "gather": ({"root": root}, lambda r: stacked if r == root else None),
        "alltoall": ({}, lambda r: stacked[:, r]),
    }[collective]


@pytest.fixture
def small_world(monkeypatch):
    """Levels of four units and chunks of a few hundred bytes, so that a few ranks have many of both."""
    monkeypatch.setattr(planner, "hierarchy_of", lambda hosts, sites, most=4: Hierarchy(hosts, sites, 4))
    for name in ("_LEAST_PIECE", "_MOST_PIECE"):
        monkeypatch.setattr(planner, name, 256)


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_gives_the_defined_bits_after_any_mismatch(small_world, seed):
    rng = random.Random(seed)
    (hosts, sites), forced = _layout(rng), dict(rng.sample(ROWS, len(ROWS)))
    cases = [(name, *_case(rng, name, len(hosts)), rng.randrange(3 * len(hosts))) for name in [*forced] * 2]

    def work(comm):
        for name, inputs, options, wanted, odd_one in cases:
            x = inputs[comm.rank].copy() if seed % 2 else model.scattered(inputs[comm.rank], comm.rank)
            if odd_one < comm.world_size:
                with pytest.raises(nc.MismatchError):
                    comm.allreduce(np.ones(500)) if comm.rank == odd_one else getattr(comm, name)(
                        x, **options
                    )
                model.assert_same(x, inputs[comm.rank])
            result, right = getattr(comm, name)(x, **options), wanted(comm.rank)
            if right is None:
                assert result is None
            elif right is not ...:
                model.assert_same(result, right)

    setting, latency = ",".join(map("=".join, forced.items())), rng.choice([1e-7, 3e-6, 1e-2])
    simulate(work, hosts, sites=sites, latency=latency, site_latency=2 * latency, algorithms=setting)


def _call(comm, name, size):
    """Make a collective whose largest array has about that many bytes."""
    x = np.ones((comm.world_size, max(1, size // 4 // comm.world_size)), np.float32)
    return comm.barrier() if name == "barrier" else getattr(comm, name)(x[0] if name == "allgather" else x)


@pytest.mark.parametrize(
    ("hosts", "name", "size", "trips"),
    [
        *((range(32), name, 8, 1) for name in ("barrier", "allreduce", "alltoall")),
        ("aabcccde", "alltoall", 8, 1),
        (range(33), "barrier", 8, 2),
        *((range(8), "allreduce", size, 2) for size in (17 << 10, 64 << 10)),
        *((range(8), "reduce_scatter", size, 1) for size in (17 << 10, 64 << 10)),
        ("aabbccdd", "allreduce", 64 << 10, 2),
        ("ab", "allreduce", 200 << 10, 1),
    ],
    ids=str,
)
def test_a_small_call_makes_few_trips(hosts, name, size, trips):
    assert (
        round(simulate(lambda comm: _call(comm, name, size), hosts, latency=1, rate=1e15)[1].clock) == trips
    )


def _crossing(name, size, inside, ranks):
    """The bytes that must pass, in the busier direction, between that many ranks and the rest."""
    if name in ("allgather", "reduce_scatter"):
        return size * max(inside, ranks - inside) / ranks
    return size * inside * (ranks - inside) / ranks if name == "alltoall" else size


@pytest.mark.parametrize("name", ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"])
@pytest.mark.parametrize("hosts", ["ab", "abc", "abcdefgh", "aabbccdd", "sites"])
def test_a_large_call_is_near_the_limit_of_its_tightest_link(hosts, name):
    size, rate, latency = 1 << 20, 2.5e6, 0.02
    if hosts == "sites":
        hosts, least = range(8), _crossing(name, size, 4, 8)
        network = {"sites": [0] * 4 + [1] * 4, "site_rate": rate, "site_latency": latency, "rate": 10 * rate}
    else:
        count, network = len(set(hosts)), {"rate": rate, "latency": latency}
        least = _crossing(name, size, hosts.count("a"), len(hosts))
        least *= 2 * (count - 1) / count if name == "allreduce" else 1
    seconds = simulate(lambda comm: _call(comm, name, size), hosts, **network)[1].clock
    assert 1 <= seconds / (least / rate + latency) < 1.3


def test_the_window_fills_a_long_fast_link():
    size, rate, latency = 96 << 20, 2.5e8, 0.04  # 10 MB are under way, each way
    seconds = simulate(lambda comm: _call(comm, "allreduce", size), "ab", rate=rate, latency=latency)[1].clock
    assert seconds < 1.05 * size / rate + 2 * latency


@pytest.mark.parametrize(("dtype", "op", "times"), [("f4", "sum", 2.5), ("f4", "max", 1), ("i4", "sum", 1)])
def test_ranks_that_interleave_send_more_only_to_keep_the_bits_of_floats(dtype, op, times):
    _, network = simulate(lambda comm: comm.allreduce(np.ones(1 << 18, dtype), op), "abababab")
    sent = sum(count for (source, _), count in network.sent.items() if source % 2 == 0)
    assert sent / (1 << 20) == pytest.approx(times, rel=0.01)


@pytest.mark.parametrize(
    ("layout", "order"),
    [("abab", "0, 2, 1, 3"), ("abb", "1-2, 0"), ("aabb", None), ("aaabbb", None), ("abc", None)],
)
def test_a_layout_that_costs_extra_bytes_is_logged_once_with_a_better_order(on_hosts, caplog, layout, order):
    def work(comm):
        with comm.split(0) as again:
            return again.allreduce(np.ones(100_000))[0]

    assert on_hosts(layout, work) == [len(layout)] * len(layout)
    told = [record.getMessage() for record in caplog.records if "extra bytes" in record.getMessage()]
    assert [text.rpartition(": ")[2] for text in told] == [order] * bool(order)


def _most_links(network):
    peers = collections.defaultdict(set)
    for pair in network.sent:
        for rank in pair:
            peers[rank].update(pair)
    return max(map(len, peers.values())) - 1


@pytest.mark.parametrize("count", [33, 100, 993, 1000, 1024, 1025, 5000])
def test_a_rank_has_few_peers_whatever_the_count_of_hosts(count):
    hierarchy = Hierarchy(tuple((rank,) for rank in range(count)), (0,) * count, 32)
    for rank in {*range(40), *range(count - 60, count)} & {*range(count)}:
        levels = range(1, hierarchy.depth)
        for level in levels:
            assert all(rank in hierarchy.clients(server, level) for server in hierarchy.servers(rank, level))
        peers = {peer for n in levels for peer in hierarchy.servers(rank, n) + hierarchy.clients(rank, n)}
        assert len(peers) <= 125


@pytest.mark.slow
def test_1024_hosts_get_the_defined_bits_over_few_links_in_two_trips_or_near_the_limit():
    small, large = (np.stack([model.values(r, (n,), "float32") for r in range(1024)]) for n in (5, 70_000))
    totals, rate, latency = [model.reduced(list(x), "sum") for x in (small, large)], 1.25e7, 1e-3
    ends = [0.0, 0.0]

    def work(comm):
        for i, inputs in enumerate((small, large)):
            model.assert_same(comm.allreduce(inputs[comm.rank]), totals[i])
            ends[i] = max(ends[i], comm._dispatcher.connections.fabric.clock)
        assert comm._dispatcher.engine.algorithm.value == "hierarchical"

    network = simulate(work, range(1024), latency=latency, rate=rate)[1]
    assert round(ends[0] / latency) == 2 and _most_links(network) <= 100
    assert ends[1] - ends[0] < 1.5 * (2 * large[0].nbytes * 1023 / 1024 / rate + latency)


@pytest.mark.slow
def test_no_collective_makes_every_host_talk_to_every_other():
    def work(comm):
        for name in ("allgather", "alltoall", "reduce_scatter", "scan", "broadcast", "gather", "reduce"):
            x = np.full((comm.world_size, 256), comm.rank, np.int32)
            result = getattr(comm, name)(x[0] if "gather" in name else x)
            wanted = {"broadcast": 0, "scan": sum(range(comm.rank + 1))}.get(
                name, sum(range(comm.world_size))
            )
            if name in ("allgather", "alltoall", "gather"):
                wanted = np.arange(comm.world_size)[:, None]
            assert (comm.rank and name in ("gather", "reduce")) or (result == wanted).all()

    assert _most_links(simulate(work, range(288))[1]) <= 50
