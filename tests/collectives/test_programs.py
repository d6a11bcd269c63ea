"""Recorded programs and non-blocking calls."""

import threading
import time

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.collectives.tree_reduce import ReduceStep
from numbacoll.pyobjects.work import listed
from numbacoll.transport import steps

LAYOUTS = pytest.mark.parametrize("layout", ["a", "aaa", "abc", "aab"])


def _random_calls(comm, pool, seed):
    """Ranks make the same calls on views that overlap differently on each."""
    shared, own = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank])
    for _ in range(25):
        count = int(shared.choice([1, 50, 300, 30_000]))
        x, y = (
            pool[
                (start := own.integers(len(pool) // 100 if count < 1000 else len(pool) - count)) : start
                + count
            ]
            for _ in "xy"
        )
        match shared.integers(8):
            case 0:
                comm.broadcast(x, root=comm.world_size - 1)
            case 1:
                comm.allreduce(x, "max", out=y)
            case 2:
                comm.sendrecv(x, (comm.rank + 1) % comm.world_size, y, (comm.rank - 1) % comm.world_size)
            case 3:
                comm.allreduce_scaled_add(x, y, a=0.5, b=0.25)
            case 4:
                comm.allreduce([x[: count // 2], x[count // 2 :], x], "avg")
            case _:
                comm.allreduce(x, "avg")
        if own.random() < 0.3:
            nc.scaled_add(x, y, a=0.5, b=comm.rank / 4)


@LAYOUTS
def test_a_program_writes_the_same_bits_as_the_direct_calls(on_hosts, layout):
    def work(comm):
        for seed in range(6):
            direct = model.values([seed, comm.rank], 100_000, "float32")
            pool = direct.copy()
            with comm.record() as program:
                _random_calls(comm, pool, seed)
            model.assert_same(pool, direct, "recording must not run")
            for start in (False, True):
                _random_calls(comm, direct, seed)
                program.start().wait() if start else program.run()
                model.assert_same(pool, direct, f"seed {seed}")

    on_hosts(layout, work)


def test_independent_small_allreduces_travel_together(run_ranks):
    counts = []

    def work(comm):
        grads, weights, rate = (
            np.ones((100, 256), np.float32),
            np.zeros((100, 256), np.float32),
            np.float32([1]),
        )
        with comm.record() as program:
            for grad, weight in zip(grads, weights):
                comm.allreduce(grad)
                nc.scaled_add(weight, grad, b=rate)
            total = comm.allgather(weights[0])
        counts.extend(
            ReduceStep(step.address).count
            for step in listed(program._work.first)
            if step.kind == steps.REDUCE
        )
        rate[0] = 3
        program.run()
        return weights.min(), weights.max(), total.min()

    assert run_ranks(work, 2, threads=True) == [(6, 6, 6)] * 2
    assert counts == [25_600] * 2


def test_programs_that_differ_fail_when_recorded(run_ranks):
    def work(comm):
        x = np.ones(4)
        with (
            pytest.raises(nc.MismatchError, match=r"\[1\] allreduce\(max\)") as caught,
            comm.record() as broken,
        ):
            comm.allreduce(x)
            comm.allreduce(x, "max" if comm.rank == 2 else "sum")
        assert caught.value.ranks == [2]
        with pytest.raises(nc.Error, match="has not ended, or it failed"):
            broken.run()
        with pytest.raises(nc.MismatchError if comm.rank else ValueError, match="root=9"), comm.record():
            comm.broadcast(x, root=0 if comm.rank else 9)

        programs = []
        for op in ("sum", "max"):
            with comm.record() as program:
                nc.scaled_add(x, x)
                comm.allreduce(x, op)
            programs.append(program)
        with pytest.raises(nc.MismatchError):
            programs[comm.rank == 1].run()
        assert (x == 1).all()
        programs[0].run()
        return x[0]

    assert run_ranks(work, 3, threads=True) == [6] * 3


def test_a_call_that_cannot_be_recorded_says_so():
    x = np.ones(2)
    with nc.init() as comm, nc.init() as other:
        for call in (
            lambda: comm.allreduce(1.0),
            lambda: comm.broadcast({"n": np.int8(1)}),
            lambda: comm.allgatherv(x),
            lambda: comm.scatter(x[None]),
            lambda: comm.allgather_object(1),
            lambda: comm.send(x, None),
            lambda: comm.iallreduce(x),
            lambda: comm.empty(2, "f4"),
            lambda: comm.split(0),
            lambda: other.allreduce(x),
            lambda: nc.record().__enter__(),
        ):
            with pytest.raises(TypeError, match="cannot be recorded"), comm.record():
                call()
        with pytest.raises(TypeError, match="its own communicator"), nc.record():
            comm.barrier()


def test_recording_covers_only_its_own_thread():
    x, y = np.ones(2), np.ones(2)
    with nc.record() as program:
        nc.scaled_add(x, x)
        thread = threading.Thread(target=nc.scaled_add, args=(y, y))
        thread.start()
        thread.join()
    assert (x[0], y[0]) == (1, 2)
    program.run()
    program.start().wait()
    assert (x[0], y[0]) == (4, 2)


@LAYOUTS
def test_started_calls_progress_unattended_and_in_order(on_hosts, layout):
    def work(comm):
        size, x = comm.world_size, np.ones(500_000)
        comm.allreduce(np.ones(500_000))
        first = comm.iallreduce(x)
        while not first.done():
            time.sleep(0.001)
        assert (x == size).all() and first.wait() is x
        handles = [comm.iallreduce(x), comm.iallreduce(2.5), comm.iallreduce(x, out=np.empty_like(x))]
        assert (comm.allreduce(x) == size**3).all() and all(handle.done() for handle in handles)
        assert handles[1].wait() == 2.5 * size and (handles[2].wait() == size**3).all()

    on_hosts(layout, work)


def test_a_started_call_raises_in_wait(run_ranks):
    def work(comm):
        with pytest.raises(nc.MismatchError):
            comm.iallreduce(np.ones(1 + comm.rank)).wait()
        if comm.rank:
            return comm.abort("enough")
        with pytest.raises(nc.AbortedError, match="enough"):
            comm.iallreduce(np.ones(1)).wait()

    run_ranks(work, 2, threads=True)


def test_a_program_takes_the_same_sharing_as_the_direct_calls(run_ranks):
    def work(comm):
        nest = [np.ones(2)] * 2 if comm.rank == 0 else [np.zeros(2), np.zeros(2)]
        with comm.record() as program:
            comm.broadcast(nest)
        program.run()
        for call in (comm.allreduce, comm.reduce, lambda x: comm.broadcast(x, root=1)):
            with pytest.raises(nc.MismatchError, match="shared memory"), comm.record():
                call(nest)
        return np.sum(nest)

    assert run_ranks(work, 2, threads=True) == [4, 4]
