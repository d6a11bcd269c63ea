"""Each compiled call gives what its Python twin gives, also where only some ranks are compiled."""

import numba
import numpy as np
import pytest

import model
import numbacoll as nc


def _on_arrays(comm, x, op, root):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    comm.barrier()
    received, posted = np.zeros_like(x), np.zeros_like(x)
    handles = [comm.irecv(posted[::-1], nc.ANY, tag=3), comm.isend(x, after, tag=3)]
    comm.sendrecv(x, after, received, before)
    for handle in handles:
        handle.wait()
    if comm.rank == root:
        comm.send(x[0], after, tag=5)
    elif before == root:
        comm.recv(received[0], root, tag=nc.ANY)
    return (
        received,
        posted,
        comm.allreduce(x, op, out=np.zeros_like(x)),
        comm.reduce(x.copy(), op, root=root),
        comm.scan(x.copy(), op, exclusive=op != "avg"),
        comm.allgather(x),
        comm.gather(x, root=root),
        comm.alltoall(x),
        comm.reduce_scatter(x.T, op),
        comm.allreduce(x, op).copy(),
        comm.broadcast(x[::2], root=root),
    )


def _on_numbers(comm, x, root):
    got = np.zeros((), type(x))
    comm.sendrecv(x, (comm.rank + 1) % comm.world_size, got, (comm.rank - 1) % comm.world_size)
    return (
        got,
        comm.allreduce(x),
        comm.allreduce(x, "prod"),
        comm.reduce(x, root=root),
        comm.scan(x),
        comm.scan(x, exclusive=True),
        comm.broadcast(x, root=root),
        comm.allgather(x),
        comm.gather(x, root=root),
    )


def _extremes(comm, x):
    return comm.allreduce(x, "min"), comm.scan(x, "max", exclusive=True), comm.allreduce(x, "avg")


COMPILED = {f.__name__: numba.njit(f, nogil=f is _on_numbers) for f in (_on_arrays, _on_numbers, _extremes)}


def _compare(comm, function, arguments, note):
    """Made from Python by all, and then compiled on some ranks or on all."""
    expected = function(comm, *arguments())
    for compiles in (comm.rank != 1, True):
        results = (COMPILED[function.__name__] if compiles else function)(comm, *arguments())
        for i, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert (got is None) == (wanted is None), (note, i)
            if isinstance(wanted, np.generic):  # Numba gives Python's types
                got = type(wanted)(got)
            if wanted is not None:
                model.assert_same(got, wanted, f"{note} result {i}")


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "dtype"), [("aaa", "float32"), ("abb", "float32"), ("aa", "int16")])
def test_arrays_with_any_strides(on_hosts, layout, dtype):
    def work(comm):
        for seed in range(12):
            rng = np.random.default_rng(seed)
            op, root = str(rng.choice(model.ops_for(np.dtype(dtype)))), int(rng.integers(comm.world_size))
            x = model.values([seed, comm.rank], (comm.world_size, rng.choice([1, 7, 40_000])), dtype, True)

            def arguments():
                view = np.zeros((len(x), 2 * x.shape[1] + 1), dtype)[::-1, 1::2]  # noqa: B023
                view[...] = x  # noqa: B023
                return view, op, root  # noqa: B023

            _compare(comm, _on_arrays, arguments, seed)

    on_hosts(layout, work)


@pytest.mark.parametrize(
    "values",
    [
        [0.1, 1e16, -1e16],
        [2**50, -3, 5],
        [2, -3, 5],
        [True, False, True],
        [1j, 2 + 1j, 3j],
        np.float32([0.1, 1e8, -1e8]),
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_numbers(run_ranks, values):
    def work(comm):
        for root in (0, 2):
            _compare(comm, _on_numbers, lambda: (values[comm.rank], root), root)  # noqa: B023
        if not isinstance(values[0], complex):
            _compare(comm, _extremes, lambda: (values[comm.rank],), "extremes")

    run_ranks(work, 3, threads=True)


def test_a_result_that_the_compiled_type_cannot_hold_raises_on_that_rank_alone(run_ranks):
    add = numba.njit(lambda comm, x: comm.allreduce(x))

    def work(comm):
        if comm.rank:
            return comm.allreduce(2), comm.allreduce(0.5), comm.allreduce(2**62), comm.allreduce(1)
        assert add(comm, 0.5) == 2.5
        with pytest.raises(TypeError, match=r"1\.5, does not fit the int64"):
            add(comm, 1)
        with pytest.raises(OverflowError, match="does not fit"):
            add(comm, 2**62)
        return add(comm, 1)

    assert run_ranks(work, 2, threads=True) == [2, (2.5, 1.5, 2**63, 2)]


@nc.reducer
def digits(a, b):
    return 10 * a + b


def test_reducers_records_overlaps_peers_of_none_and_started_calls(run_ranks):
    @numba.njit
    def calls(comm, reducer, records, left, right):
        x, line = np.full(2, comm.rank + 1), np.arange(4.0) + 10 * comm.rank
        maybe = comm.rank - 1 if comm.rank else None
        comm.sendrecv(line[:3], right, line[1:], left)
        comm.irecv(line[:1].reshape(()), maybe).wait()
        comm.isend(-1.0, right).wait()
        everyone = comm.allgather(records)[:, 0]
        return comm.allreduce(x, digits)[0], comm.allreduce(comm.rank + 3, reducer), line, everyone, comm

    def work(comm):
        records, started = np.array([(comm.rank, 0.5)], [("id", "i2"), ("mass", "f8")]), comm.iallreduce(1)
        *totals, line, everyone, same = calls(comm, digits, records, *[(None, 1), (0, None)][comm.rank])
        assert same is comm and started.wait() == 2
        return totals, line.tolist(), everyone["id"].tolist()

    assert run_ranks(work, 2, threads=True) == [
        ([12, 34], [0, 1, 2, 3], [0, 1]),
        ([12, 34], [-1, 0, 1, 2], [0, 1]),
    ]
