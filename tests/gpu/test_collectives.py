"""The NCCL back end, across real ranks."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gpu_arrays
import model
import numbacoll as nc
from gpu_arrays import down, up


def _calls():
    from cupy.cuda import nccl

    return getattr(nccl, "calls", None)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3])
def test_what_nccl_lacks_has_the_cpus_bits(on_gpu, size):
    def work(comm):
        reducer = nc.reducer(lambda a, b: a * 0.7 + b)
        for name, op in [
            ("uint32", "bor"),
            ("bool", "sum"),
            ("int16", "sum"),
            ("complex64", "prod"),
            ("float16", "min"),
            ("float32", reducer),
        ]:
            x = model.values(comm.rank, (10, 1000), name, special=True)
            model.assert_same(down(comm.allreduce(up(x), op)), comm.allreduce(x, op), name)
        x = model.values(comm.rank, 3_000_001, "float64")  # more than the scratch holds
        model.assert_same(down(comm.allreduce(up(x)[::-1], "max")), comm.allreduce(x[::-1], "max"))
        assert "allReduce" not in (_calls() or [])
        assert down(comm.allreduce(up(np.full(314, 1.5)))).tolist() == [1.5 * size] * 314
        assert _calls() is None or _calls().count("allReduce") == _calls().count("init") == 1

    on_gpu(work, size)


@pytest.mark.slow
def test_a_dtype_with_no_arithmetic_is_moved_as_bytes(on_gpu):
    def work(comm):
        x = model.values(comm.rank, (4, 6), "int32").view([("id", "i4"), ("place", "i4", 2)])
        for call in (
            comm.allgather,
            lambda x: (comm.broadcast(x[::2]), x)[1],
            lambda x: comm.allgatherv(x.T)[1],
        ):
            assert down(call(up(x))).tobytes() == call(x.copy()).tobytes()
        with pytest.raises(TypeError, match="dtype"):
            comm.allreduce(up(x))

    on_gpu(work, 2)


def test_messages_are_matched_by_tag(on_gpu):
    def work(comm):
        got = []
        x, out = (lambda value: up(np.full(5, float(value)))), up(np.zeros(5))
        if comm.rank == 0:
            with pytest.raises(nc.MismatchError, match=r"on cuda.*\n.*receives a NumPy array"):
                comm.send(x(1), 1)
            comm.send(x(2), 1, tag=7)
            for value in (3, 4):  # each meets two of the peer's calls
                got.append(down(comm.sendrecv(x(value), 1, out, 1, tag=3))[0])
            return got
        with pytest.raises(nc.MismatchError):
            comm.recv(None, 0)
        assert comm.probe() == (0, 7, (5,), np.float64)
        got.append(down(comm.recv(out, nc.ANY, tag=nc.ANY))[0])
        comm.send(x(5), 0, tag=3)
        got.append(down(comm.sendrecv(x(6), 0, out, 0, tag=3))[0])
        return [*got, down(comm.recv(out, 0, tag=3))[0]]

    assert on_gpu(work, 2) == [[5, 6], [2, 3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("gpus_are", ["their own", "one"])
def test_every_collective_of_halves_has_the_cpus_bits(device, run_ranks, gpus_are):
    def work(comm):
        x, after, before = (
            model.values(comm.rank, (3, 1001), "bfloat16"),
            (comm.rank + 1) % 3,
            (comm.rank - 1) % 3,
        )
        for call in (
            lambda x: comm.sendrecv(x[0], after, x[1], before),  # before NCCL has joined the world
            lambda x: comm.allreduce(x.T, "avg"),
            lambda x: comm.allreduce({"a": x[0], "n": 1, "b": x[1:]})["b"],
            lambda x: comm.iallreduce(x).wait(),
            lambda x: comm.reduce(x, root=1),
            lambda x: comm.scan(x.T, "avg"),
            lambda x: comm.scan(x, "max", exclusive=True),
            lambda x: comm.reduce_scatter(x.T),
            lambda x: comm.allreduce_scaled_add(x[0], x[1], a=0.5, b=-0.1),
            lambda x: comm.broadcast(x[:, ::2], root=2),
            comm.allgather,
            lambda x: comm.gather(x, root=1),
            lambda x: comm.scatter(x if comm.rank == 2 else None, root=2),
            lambda x: comm.alltoall(x, out=x),
            lambda x: comm.allgatherv(x[: comm.rank])[2],
            lambda x: (comm.gatherv(x[comm.rank :]) or [None])[-1],
            lambda x: comm.scatterv([x[:0], x[:1], x] if comm.rank == 0 else None),
            lambda x: comm.alltoallv([x[0, : comm.rank + r] for r in range(3)])[1],
            lambda x: comm.sendrecv(x[:, 0], after, x[:, 1], before),
        ):
            expected, result = call(x.copy()), call(up(x))
            assert result is None if expected is None else model.assert_same(down(result), expected) is None
        comm.synchronize()

    if gpus_are == "one":
        run_ranks(work, 3, device=0)
    else:
        run_ranks(gpu_arrays.on_own_device, 3, work)


def test_paddle_allreduce_directly_and_as_a_graph(on_gpu):
    def work(comm):
        for name in ("float16", "float32", "float64", "bfloat16", "int8", "uint8", "int32", "int64", "bool"):
            inputs = [model.values(rank, (10, 1000), name) for rank in range(2)]
            model.assert_same(down(comm.allreduce(up(inputs[comm.rank]))), model.reduced(inputs, "sum"), name)
            x, out, echo = (up(inputs[comm.rank]) for _ in range(3))
            with comm.record() as program:
                comm.allreduce(x, out=out)
                comm.sendrecv(out, 1 - comm.rank, echo, 1 - comm.rank)
            for _ in range(3):
                inputs = [x[::-1].copy() for x in inputs]
                x.view("u1").set(inputs[comm.rank].view("u1"))
                program.run()
                model.assert_same(down(echo), model.reduced(inputs, "sum"), name)

    on_gpu(work, 2)


def test_a_mismatch_is_caught_before_the_launch(on_gpu):
    def work(comm):
        x = up(np.ones(4 + comm.rank))
        with pytest.raises(nc.MismatchError, match=r"float64\[5\] on cuda"):
            comm.allreduce(x)
        with pytest.raises(nc.MismatchError):
            comm.allreduce(x[:4] if comm.rank else np.ones(4))
        assert not _calls()
        return down(comm.allreduce(x[:4]))[0]

    assert on_gpu(work, 2) == [2, 2]


def test_a_dead_rank_aborts_nccl_and_the_rest_shrink(device, start_ranks):
    def work(comm):
        x = comm.allreduce(up(np.zeros(1 << 20, np.float32)))
        if comm.rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(nc.RankFailedError) as caught:
            while True:
                comm.allreduce(x)
                comm.synchronize()
        with comm.shrink() as rest:
            assert _calls() is None or "abort" in _calls()
            return caught.value.ranks, down(rest.allreduce(up(np.ones(3))))[0]

    assert start_ranks(gpu_arrays.on_own_device, 3, work).results(1, 2) == [([0], 2)] * 2


@pytest.mark.slow
def test_joining_has_a_timeout(double, start_ranks):
    def work(comm):
        from cupy.cuda import nccl

        x = up(np.ones(3))
        comm._channel.timeout = 1
        if comm.rank:
            nccl.NcclCommunicator = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(nc.CollectiveTimeoutError, match="joining nccl") as caught:
            comm.allreduce(x)
        return caught.value.ranks

    assert start_ranks(gpu_arrays.on_own_device, 2, work).result(0) == [1]


@pytest.mark.slow
def test_calls_do_not_wait_for_the_device_and_stay_in_order_across_streams(double, run_ranks):
    def work(comm):
        import cupy

        x, gate = comm.allreduce(up(np.ones(100, "i2"))), threading.Event()
        comm.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.runtime.enqueue(stream.ptr, gate.wait)
            comm.allreduce(x)
        comm.allreduce(x, "prod")
        time.sleep(0.1)
        assert (x._memory == 2).all()
        gate.set()
        comm.synchronize()
        return x._memory[0]

    assert run_ranks(gpu_arrays.on_own_device, 2, work) == [16, 16]


@pytest.mark.slow
def test_xgboost_case_with_one_thread_for_each_gpu(device, run_ranks):
    def work(comm):
        import cupy

        from numbacoll import testing

        size = min(3, cupy.cuda.runtime.getDeviceCount())

        def rank(comm):
            cupy.cuda.Device(comm.rank).use()
            bits = down(comm.allreduce(up(np.uint32(np.arange(size) == comm.rank) * 0xFFFFFFFF), "bor"))
            return (bits == 0xFFFFFFFF).all() and (
                down(comm.allreduce(up(np.full(314, 1.5)))) == 1.5 * size
            ).all()

        return all(testing.run(rank, size, threads=True, backend="nccl"))

    assert run_ranks(work, 1) == [True]


@pytest.mark.slow
def test_wrong_devices_are_named(double, run_ranks, monkeypatch):
    def work(comm):
        import cupy

        x = up(np.ones(3))
        with cupy.cuda.Device(1):
            y = up(np.ones(3))
        with pytest.raises(ValueError, match="x is on cuda:0 and y is on cuda:1"):
            nc.scaled_add(x, y)
        with pytest.raises(ValueError, match="on cuda:1, but this rank uses cuda:0"):
            comm.allreduce(y)
        with pytest.raises(ValueError, match="device=8, but this process sees 8 GPUs"):
            nc.init(backend="nccl", device=8)
        return comm.allreduce(1)

    assert run_ranks(work, 2, device=0) == [2, 2]
    with pytest.raises(TypeError, match="'tcp' does not take arrays on cuda"):
        run_ranks(lambda comm: comm.allreduce(up(np.ones(3))), 1, backend="tcp")
    with pytest.raises(TypeError, match="'nccl' does not take arrays on cpu"):
        run_ranks(lambda comm: comm.allreduce(np.ones(3)), 1, backend="nccl")


def test_no_driver_is_named():
    program = "import numbacoll as nc; nc.init(backend='nccl')"
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert "Error: no usable NVIDIA driver or GPU" in result.stderr.splitlines()[-1]
