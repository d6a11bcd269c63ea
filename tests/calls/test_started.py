"""The started form of every collective, the collectives of objects, and the table that they come from."""

import inspect
import random
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.calls.call import COLLECTIVE, Operation
from numbacoll.calls.operations import TABLE

STARTED = [
    name for name, row in TABLE.items() if Operation(row.address).scope == COLLECTIVE and "object" not in name
]


def _arguments(name, rank, size, length, root):
    x, is_root = np.arange(size * length, dtype=np.float32).reshape(size, length) + rank, rank == root
    parts = [x.ravel()[: (rank + peer) * length // 2] for peer in range(size)]
    first = {
        "barrier": [],
        "allreduce_scaled_add": [x, x + 1],
        "scatter": [x if is_root else None],
        "scatterv": [parts if is_root else None],
        "alltoallv": [parts],
        "allgatherv": [x[: rank + 1]],
        "gatherv": [x[: rank + 1]],
    }.get(name, [x])
    return first, {"root": root} if "root" in TABLE[name].parameters.parameters else {}


def _plain(result):
    return (
        list(map(_plain, result))
        if isinstance(result, list)
        else result
        if result is None
        else result.tolist()
    )


@pytest.mark.parametrize("layout", ["a", "aa", "aab"])
def test_started_calls_give_what_blocking_ones_do(on_hosts, layout):
    def work(comm):
        rng = random.Random(1)
        calls = [(name, length, rng.randrange(comm.world_size)) for name in STARTED for length in (2, 20_000)]
        rng.shuffle(calls)

        def make(prefix, name, length, root):
            args, options = _arguments(name, comm.rank, comm.world_size, length, root)
            return getattr(comm, prefix + name)(*args, **options)

        handles = [make("i", *call) for call in calls]
        while comm.rank == 0 and not handles[-1].done():  # so that the background thread runs them
            time.sleep(0.001)
        for call, handle in zip(calls, handles):
            assert _plain(handle.wait()) == _plain(handle.wait()) == _plain(make("", *call)), call

    on_hosts(layout, work)


def test_there_are_fifteen_and_none_waits_for_a_late_rank(run_ranks):
    def work(comm):
        if comm.rank:
            comm.recv_object(0)
        arguments = [_arguments(name, comm.rank, 2, 3, 1) for name in STARTED]
        handles = [
            getattr(comm, f"i{name}")(*args, **options) for name, (args, options) in zip(STARTED, arguments)
        ]
        if not comm.rank:
            assert not any(handle.done() or handle.cancel() or handle.envelope for handle in handles)
            assert comm.probe(wait=False) is None
            comm.send_object("go", 1)
        return len(nc.wait_all(handles))

    assert run_ranks(work, 2, threads=True) == [15, 15]


def test_a_blocking_message_does_not_wait_for_a_started_collective_but_does_for_a_program(run_ranks):
    def work(comm):
        other, x = 1 - comm.rank, np.full(30_000, float(comm.rank))
        handle = comm.ibarrier() if comm.rank == 0 else None
        assert comm.sendrecv(x, other, None, other)[0] == other
        (handle or comm.ibarrier()).wait()
        with comm.record() as program:
            first = comm.sendrecv(x + 10, other, np.empty_like(x), other)
        time.sleep(0.1 * comm.rank)
        handle = program.start()
        second = comm.sendrecv(x + 20, other, None, other)
        return handle.wait(), first[0] - other, second[0] - other

    assert run_ranks(work, 2, threads=True) == [(None, 10, 20)] * 2


def test_a_started_broadcast_of_a_nest_brings_text_and_numbers_to_the_nest_as_it_was_given(run_ranks):
    def work(comm):
        tied = np.full(3, comm.rank)
        nest = {
            "name": f"rank {comm.rank}",
            "step": comm.rank,
            "a": tied,
            "b": tied if comm.rank else tied.copy(),
        }
        handle = comm.ibroadcast(nest, root=1)
        nest["late"] = 0
        result = handle.wait()
        return result["name"], result["step"], result["a"][0], result["b"][0]

    assert run_ranks(work, 2, threads=True) == [("rank 1", 1, 1, 1)] * 2


def test_a_started_scatter_brings_a_scalar_a_tensor_or_any_dtype(run_ranks):
    import torch

    def work(comm):
        given = [np.arange(2.0), torch.ones(2, 3), np.array([(1, b"a"), (2, b"b")], "i2,S1")]
        return nc.wait_all([comm.iscatter(x if comm.rank == 0 else None) for x in given])

    scalar, tensor, record = run_ranks(work, 2, threads=True)[1]
    assert scalar == 1.0 and torch.equal(tensor, torch.ones(3)) and record.tolist() == (2, b"b")


def test_a_bad_or_unlike_started_call_is_named_and_the_next_works(run_ranks):
    def work(comm):
        with pytest.raises(ValueError if comm.rank else nc.MismatchError, match="needs a first axis"):
            comm.iallgatherv(np.ones(()) if comm.rank else np.ones(2)).wait()
        with pytest.raises(nc.MismatchError, match=r"(?s) allgatherv float64.* iallgatherv float64"):
            comm.iallgatherv(np.ones(2)).wait() if comm.rank else comm.allgatherv(np.ones(2))
        return len(comm.iallgatherv(np.ones(2)).wait())

    assert run_ranks(work, 2, threads=True) == [2, 2]


@pytest.mark.parametrize("layout", ["a", "aaa", "abb"])
@pytest.mark.parametrize("repeats", [1, 100_000])
def test_objects_are_gathered_and_scattered(on_hosts, layout, repeats):
    def work(comm):
        root, objects = (
            comm.world_size - 1,
            [{"text": "x" * repeats * rank, (rank,): None} for rank in range(comm.world_size)],
        )
        assert comm.gather_object(objects[comm.rank], root=root) == (objects if comm.rank == root else None)
        assert comm.scatter_object(objects if comm.rank == root else None, root=root) == objects[comm.rank]
        assert comm.scatter_object([range(2)] * comm.world_size, pickle=True) == range(2)
        with pytest.raises(nc.MismatchError if comm.rank else ValueError, match="one object for each of the"):
            comm.scatter_object([*objects, None])

    on_hosts(layout, work)


@pytest.mark.parametrize("name", [*TABLE, *(f"i{name}" for name in STARTED)])
def test_a_method_has_its_rows_parameters(name):
    row = TABLE.get(name) or TABLE[name[1:]]
    _, *own = inspect.signature(getattr(nc.Communicator, name)).parameters.values()
    with_a_row_of_their_own = ["compress"] * ("allreduce" in name)
    assert [parameter.name for parameter in own] == [*row.parameters.parameters, *with_a_row_of_their_own]
    for parameter, listed in zip(own, row.parameters.parameters.values()):
        assert listed.default in (parameter.default, listed.empty)


def test_every_public_method_tells_of_its_arguments():
    for name, method in inspect.getmembers(nc.Communicator, inspect.isfunction):
        if not name.startswith("_") and name[1:] not in STARTED:
            for parameter in list(inspect.signature(method).parameters)[1:]:
                assert f" {parameter}: " in method.__doc__, name
