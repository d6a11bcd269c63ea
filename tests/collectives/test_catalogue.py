"""Every algorithm against the model on simulated hosts, their costs, and the setting that chooses one."""

import json
import math

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.collectives import catalogue
from numbacoll.collectives.cost import Shape
from numbacoll.testing.simulation import simulate
from numbacoll.transport.shm import layout
from numbacoll_tracker.release import DATA_FORMAT

# 64 hosts with a rank each; 64 with one to three, whose ranks are not all adjacent; and then single hosts
TOPOLOGIES = [range(64), [*range(64), *range(0, 64, 9), 63, 63], [0] * 7, [0, 0], [0]]
CASES = [
    pytest.param(
        row,
        collective,
        hosts,
        id=f"{collective}-{row.name}-{len(hosts)}",
        marks=[pytest.mark.slow] * (len(hosts) > 64),
    )
    for row in catalogue.CATALOGUE
    for collective in row.collectives.split()
    for hosts in TOPOLOGIES
    if row.applies(Shape(len(hosts), len(set(hosts))))
]


def _expected(collective, inputs, rank, root, total):
    if collective in ("reduce", "gather") and rank != root:
        return None
    return {
        "allreduce": lambda: total,
        "reduce": lambda: total,
        "reduce_scatter": lambda: np.array_split(total, len(inputs))[rank],
        "scan": lambda: model.reduced(inputs[: rank + 1], "sum"),
        "broadcast": lambda: inputs[root],
        "allgather": lambda: np.stack(inputs),
        "gather": lambda: np.stack(inputs),
        "alltoall": lambda: np.stack([theirs[rank] for theirs in inputs]),
    }[collective]()


def _call(comm, collective, x, root):
    options = {"root": root} if catalogue.COLLECTIVES[collective][1] else {}
    return getattr(comm, collective)(x, **options)


def test_every_row_has_a_case():
    assert {(case.values[0].name, case.values[1]) for case in CASES} == {
        (row.name, collective) for row in catalogue.CATALOGUE for collective in row.collectives.split()
    }


@pytest.mark.parametrize(("row", "collective", "hosts"), CASES)
def test_an_algorithm_gives_the_models_bits(row, collective, hosts):
    size, root = len(hosts), len(hosts) * 2 // 3
    is_long = not row.most_bytes and (size < 8 or collective in ("allreduce", "reduce", "broadcast"))
    count = 300_001 if is_long and size < 8 else 70_001 if is_long else 3 * size + 1
    shape = (size, count // size) if collective == "alltoall" else (count,)
    inputs = [model.values(rank, shape, "bfloat16") for rank in range(size)]
    total = model.reduced(inputs, "sum")

    def work(comm):
        x = model.scattered(inputs[comm.rank], comm.rank)
        if row.name == "shared_arrays" and size > 1:
            x = comm.empty(shape, x.dtype)
            x[...] = inputs[comm.rank]
        result, wanted = (
            _call(comm, collective, x, root),
            _expected(collective, inputs, comm.rank, root, total),
        )
        if wanted is None:
            assert result is None
        else:
            model.assert_same(result, wanted)
        return comm._dispatcher.engine.algorithm.value

    names, _ = simulate(work, hosts, algorithms=f"{collective}={row.name}")
    assert set(names) == {row.name} or (row.name, size) == ("shared_arrays", 1)


def test_vector_collectives_objects_and_messages_work_on_64_hosts():
    def work(comm):
        rank, size = comm.rank, comm.world_size
        parts = comm.alltoallv([np.full((rank + peer) % 5 * 40, rank) for peer in range(size)])
        assert [part.tolist() for part in parts] == [
            [peer] * ((rank + peer) % 5 * 40) for peer in range(size)
        ]
        assert comm.allgather_object({rank}) == [{peer} for peer in range(size)]
        return comm.sendrecv(np.full(20_000, rank), (rank + 1) % size, None, (rank - 1) % size)[-1]

    assert simulate(work, range(64))[0] == [63, *range(63)]


def test_a_simulation_in_which_no_rank_can_go_on_raises():
    with pytest.raises(nc.DeadlockError):
        simulate(lambda comm: comm.rank and comm.recv(None, 0), range(3))


# As in the manual: the trips on 16 hosts, and the bytes that the busiest sends over those of one rank's array
COSTS = {
    ("allreduce", "one_shot"): (1, lambda h: h - 1),
    ("allreduce", "two_shot"): (2, lambda h: 2 * (h - 1) / h),
    ("allreduce", "hierarchical"): (3, lambda h: 2 * (h - 1) / h),
    ("reduce", "hierarchical"): (3, lambda h: 1),
    ("reduce_scatter", "one_shot"): (1, lambda h: (h - 1) / h),
    ("reduce_scatter", "hierarchical"): (2, lambda h: (h - 1) / h),
    ("broadcast", "one_shot"): (1, lambda h: h - 1),
    ("broadcast", "hierarchical"): (3, lambda h: 1),
    ("allgather", "one_shot"): (1, lambda h: h - 1),
    ("allgather", "direct"): (2, lambda h: h - 1),
    ("allgather", "hierarchical"): (2, lambda h: h - 1),
    ("gather", "hierarchical"): (2, lambda h: 1),
    ("alltoall", "one_shot"): (1, lambda h: (h - 1) / h),
    ("alltoall", "direct"): (2, lambda h: (h - 1) / h),
    ("alltoall", "hierarchical"): (2, lambda h: (h - 1) / h),
    ("scan", "doubling"): (5, math.log2),
}


@pytest.mark.parametrize(("collective", "name"), COSTS)
def test_an_algorithm_costs_what_the_manual_says(collective, name):
    hosts, (trips, volume) = 16, COSTS[collective, name]
    x = np.ones((hosts, 120 if name == "one_shot" else 1024), np.float32)
    _, network = simulate(
        lambda comm: _call(comm, collective, x.copy(), 0),
        range(hosts),
        latency=1,
        rate=1e15,
        algorithms=f"{collective}={name}",
    )
    most = max(
        sum(count for (source, _), count in network.sent.items() if source == host) for host in range(hosts)
    )
    assert round(network.clock) == trips
    assert most / x.nbytes == pytest.approx(volume(hosts), rel=0.1)


def test_the_bytes_between_ranks_change_only_with_the_data_format():
    """If this fails, raise `DATA_FORMAT`, and record the new digest beside it."""
    from numbacoll.jit.structs import layout_of
    from numbacoll.p2p.protocol import Header
    from numbacoll.transport.link import Preamble
    from numbacoll.transport.tcp.link import _ChunkHeader

    def work(comm):
        x, after, before = np.arange(120_000, dtype=np.int32), (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for part in (x[:12], x):
            for collective in catalogue.COLLECTIVES:
                _call(comm, collective, part.reshape(3, -1).copy(), 1)
            comm.alltoallv([part[: len(part) // 4 * 4]] * 3)
            comm.sendrecv(part, after, None, before, tag=5)

    digest = simulate(work, range(3))[1].digest
    for struct in (
        layout.Segment,
        layout.RankHeader,
        layout.Slot,
        layout.Ring,
        layout.Costs,
        Preamble,
        Header,
        _ChunkHeader,
    ):
        digest.update(repr([(at, member.size) for at, member in layout_of(struct).fields.values()]).encode())
    digest.update(repr(list(vars(layout.SegmentLayout(5)).values())).encode())
    assert (DATA_FORMAT, digest.hexdigest()[:16]) == (3, "1d2888d9ca70d768")


def test_the_setting_chooses_an_algorithm_and_the_trace_shows_it(run_ranks, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBACOLL_ALGORITHMS", " allreduce = two_shot, protocol=non_temporal,")
    monkeypatch.setenv("NUMBACOLL_TRACE", str(trace := tmp_path / "trace.json"))

    def work(comm):
        with comm.split(0) as part:
            return part.allreduce(np.ones(3))[0], part.alltoall(np.ones((2, 50_000))).min()

    assert run_ranks(work, 2, threads=True) == [(2, 1)] * 2
    events = json.loads(trace.read_text())
    events = events["traceEvents"] if isinstance(events, dict) else events
    assert {(e["name"], e["args"]["algorithm"]) for e in events if "algorithm" in e.get("args", {})} == {
        ("allreduce", "two_shot"),
        ("alltoall", "direct"),
    }


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("allreduce=ring", "one of one_shot, .*; not 'ring'"),
        ("sum=tree", "names 'sum'"),
        ("protocol", "one of evicting, copy"),
    ],
)
def test_a_bad_setting_is_refused_with_the_choices(monkeypatch, setting, problem):
    monkeypatch.setenv("NUMBACOLL_ALGORITHMS", setting)
    with pytest.raises(ValueError, match=problem):
        nc.init()


def test_an_algorithm_that_does_not_apply_is_warned_of(monkeypatch, caplog):
    monkeypatch.setenv("NUMBACOLL_ALGORITHMS", "allreduce=hierarchical")
    with nc.init() as comm:
        assert comm.allreduce(np.ones(50_000)).min() == 1
    assert "allreduce=hierarchical" in caplog.text


def test_ranks_that_differ_in_the_setting_refuse_each_other(run_ranks, monkeypatch):
    import threading

    from numbacoll.backends import routing

    options = routing.Options

    def differing(*args):
        return options(*args, (("scan", "subtrees"),) * (threading.current_thread().name == "rank 1"))

    monkeypatch.setattr(routing, "Options", differing)
    with pytest.raises(nc.RendezvousError, match="differ in NUMBACOLL_ALGORITHMS: '' and 'scan=subtrees'"):
        run_ranks(lambda comm: None, 2, threads=True)
