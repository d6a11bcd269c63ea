"""Ranks that disagree, and bad arguments: everyone hears, nothing changes, and the communicator goes on."""

import functools

import numpy as np
import pytest

import numbacoll as nc

LAYOUTS = pytest.mark.parametrize("layout", ["aaaa", "abcd", "aabb", "abbb"])


@LAYOUTS
@pytest.mark.parametrize("count", [3, 300_000])
def test_the_odd_rank_is_named_on_every_rank(on_hosts, layout, count):
    def work(comm):
        x = np.ones(count, np.float32)
        deviations = [
            lambda: comm.allreduce(np.ones(count + 1, np.float32)),
            lambda: comm.allreduce(np.ones(7 if count > 7 else 10**6, np.float32)),
            lambda: comm.allreduce(x.reshape(1, -1)),
            lambda: comm.allreduce(x.view(np.int32)),
            lambda: comm.allreduce(x, "max"),
            lambda: comm.allreduce({"x": x}),
            lambda: comm.reduce(x),
            lambda: comm.broadcast(x),
            lambda: comm.allgatherv(x),
            lambda: comm.allgather_object("x" * 1000),
            lambda: comm.empty(3, "f4"),
            lambda: comm.split(0),
            comm.barrier,
        ]
        for i, deviate in enumerate(deviations * 2):
            with pytest.raises(nc.MismatchError, match=rf"rank {i % 4} \(.*, pid \d+\)") as caught:
                deviate() if comm.rank == i % 4 else comm.allreduce(x)
            assert caught.value.ranks == [i % 4] and (x == 1).all()
            assert (comm.allreduce(x.copy()) == 4).all()
        with pytest.raises(nc.MismatchError, match="root=1") as caught:
            comm.broadcast(x, root=comm.rank % 2)
        assert caught.value.ranks == [0, 1, 2, 3]

    on_hosts(layout, work)


def test_the_error_says_who_called_what(run_ranks):
    def work(comm):
        comm.barrier()
        with pytest.raises(nc.MismatchError) as caught:
            comm.allreduce(np.ones(1000 + (comm.rank == 3), np.float32))
        with pytest.raises(nc.MismatchError, match=r"'layer250'\]: float64\[2\]"):
            comm.allreduce({f"layer{i}": np.ones(1 + (i == 250 and comm.rank == 0)) for i in range(300)})
        return str(caught.value).splitlines()

    heading, majority, odd = run_ranks(work, 4, threads=True)[0]
    assert (heading, majority) == (
        "ranks disagree on collective #2",
        "  ranks 0-2: allreduce(sum) float32[1000]",
    )
    assert odd.startswith("  rank 3 (") and odd.endswith("): allreduce(sum) float32[1001]")


def _frozen():
    x = np.ones(4)
    x.flags.writeable = False
    return x


@nc.reducer
def _uncompilable(a, b):
    return open(a)


DEEP = functools.reduce(lambda inner, _: [inner], range(100), [])
BAD = [
    (lambda c: c.allreduce(_frozen()), ValueError, "x is read-only"),
    (lambda c: c.allreduce({"w": _frozen()}), ValueError, r"x\['w'\] is read-only"),
    (lambda c: c.allreduce(np.ones(4, object)), TypeError, "dtype object"),
    (lambda c: c.allreduce(np.ones(4, ">f8")), TypeError, "big-endian"),
    (lambda c: c.allreduce(np.ma.ones(4)), TypeError, "masked"),
    (lambda c: c.allreduce(np.ones(4), "bor"), TypeError, "'bor' needs integers or bools, not float64"),
    (lambda c: c.allreduce(1.5, "bor"), TypeError, "'bor' needs integers"),
    (lambda c: c.allreduce(np.ones(4, int), "avg"), TypeError, "'avg' needs floats"),
    (lambda c: c.allreduce(np.ones(4, complex), "min"), TypeError, "'min' needs real"),
    (lambda c: c.allreduce(np.ones(4), "mean"), ValueError, "op must be one of"),
    (lambda c: c.allreduce(np.ones(4), "SUM"), ValueError, "write 'sum'"),
    (lambda c: c.allreduce(_frozen()), ValueError, "pass a copy, or out="),
    (
        lambda c: c.allreduce(type("Series", (), {"to_numpy": None})()),
        TypeError,
        r"Series; pass its .to_numpy",
    ),
    (lambda c: c.allreduce(np.ones(4), []), TypeError, "op must be one of"),
    (lambda c: c.allreduce(np.ones(4), _uncompilable), TypeError, "cannot compile _uncompilable"),
    (lambda c: c.allreduce("text"), TypeError, "must be an array or a number, not str"),
    (lambda c: c.allreduce(None), TypeError, "not NoneType"),
    (lambda c: c.allreduce(2**64), ValueError, "64 bits"),
    (lambda c: c.allreduce(DEEP), ValueError, "limit of 64"),
    (lambda c: c.allreduce(np.ones(4), out=np.ones(5)), ValueError, r"out must be float64\[4\]"),
    (lambda c: c.allreduce(np.ones(4), out=np.ones(4, "f4")), TypeError, r"out must be float64\[4\]"),
    (lambda c: c.broadcast(np.ones(4), root=3), ValueError, "root=3 is out of range"),
    (lambda c: c.reduce(np.ones(4), root=-1), ValueError, "root=-1 is out of range"),
    (lambda c: c.gather(np.ones(4), root="0"), TypeError, "root must be an integer"),
    (lambda c: c.alltoall(np.ones(4)), ValueError, "each of the 3 ranks, not 4"),
    (lambda c: c.reduce_scatter(np.ones(())), ValueError, "first axis"),
    (lambda c: c.alltoallv([np.ones(1)] * 2), ValueError, "each of the 3 ranks, not 2"),
    (lambda c: c.alltoallv(np.ones((3, 1))), TypeError, "list of arrays, not ndarray"),
    (
        lambda c: c.scatterv([np.ones(1), np.ones(1), np.ones(1, int)], root=1),
        TypeError,
        r"parts\[2\] is int64",
    ),
    (lambda c: c.allgather_object(range(2)), TypeError, "range is not plain data"),
    (lambda c: c.broadcast_object(DEEP, root=1), ValueError, "limit of 64"),
    (lambda c: c.allreduce_scaled_add(np.ones(4), np.ones(3)), ValueError, "must be equal"),
    (lambda c: c.allreduce_scaled_add(np.ones(4, int), np.ones(4, int), b=0.5), ValueError, "fractional"),
    (lambda c: c.empty(-1, "f4"), ValueError, "negative"),
    (lambda c: c.empty(1 << 50, "f4"), MemoryError, "allocate"),
    (lambda c: c.split("red"), TypeError, "must be integers"),
    (lambda c: c.iallreduce(_frozen()), ValueError, "x is read-only"),
]


@pytest.mark.parametrize("layout", ["aaa", "abc", "aab"])
def test_a_bad_argument_raises_there_and_is_quoted_elsewhere(on_hosts, layout):
    def work(comm):
        x = np.ones(4)
        for call, kind, text in BAD:
            with pytest.raises(kind if comm.rank == 1 else nc.MismatchError, match=text) as caught:
                call(comm) if comm.rank == 1 else comm.allreduce(x)
            assert comm.rank == 1 or caught.value.ranks == [1]
            assert (x == 1).all() and (comm.allreduce(x.copy()) == 3).all()

    on_hosts(layout, work)


@pytest.mark.parametrize("size", [1, 2])
def test_an_array_that_turns_read_only_is_refused_on_a_repeated_call(run_ranks, size):
    def work(comm):
        x = comm.allreduce(np.ones(4))
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            comm.allreduce(x)
        return comm.allreduce(x, out=np.empty(4))[0]

    assert run_ranks(work, size, threads=True) == [size**2] * size
