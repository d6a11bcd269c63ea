"""Allreduce as Paddle and XGBoost test it, compared bit for bit with the model."""

import numpy as np
import pytest

import model

WORLDS = [1, 2, 3, 5, 9]


def paddle_input(name, rank):
    rng, dtype = np.random.default_rng(rank), model.dtype_of(name)
    if name == "bfloat16":
        return rng.uniform(-100, 100, (10, 1000)).astype(np.float32).astype(dtype)
    return (
        rng.random((10, 1000))
        if dtype.kind == "f"
        else rng.integers(0, 2 if name == "bool" else 12, (10, 1000))
    ).astype(dtype)


def paddle_and_xgboost(comm):
    for name in ("float16", "float32", "float64", "bfloat16", "int8", "uint8", "int32", "int64", "bool"):
        expected = model.reduced([paddle_input(name, r) for r in range(comm.world_size)], "sum")
        x = paddle_input(name, comm.rank)
        assert comm.allreduce(x) is x
        model.assert_same(x, expected, name)
        with comm.record() as program:
            comm.allreduce(x)
        x[...] = paddle_input(name, comm.rank)
        program.run()
        model.assert_same(x, expected, f"{name} in a program")

    bits = np.zeros(comm.world_size, np.uint32)
    bits[comm.rank] = 0xFFFFFFFF
    assert (comm.allreduce(bits, "bor") == 0xFFFFFFFF).all()
    assert (comm.allreduce(np.full(314, 1.5)) == 1.5 * comm.world_size).all()
    return comm.rank


@pytest.mark.slow
@pytest.mark.parametrize("size", WORLDS)
@pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_reference_allreduces_have_the_defined_bits(run_ranks, size, threads, backend):
    assert run_ranks(paddle_and_xgboost, size, threads=threads, backend=backend) == list(range(size))


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_reference_allreduces_on_gloo(run_ranks, exact):
    assert run_ranks(paddle_and_xgboost, 2 + exact, threads=True, backend="gloo", exact=exact)[1] == 1
