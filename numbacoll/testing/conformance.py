"""What every back end must pass: `NUMBACOLL_BACKEND=name pytest --pyargs numbacoll.testing.conformance`.

A back end for a device also sets `NUMBACOLL_ARRAYS=module`, where the module has `asarray`, from a
NumPy array to its own, and `asnumpy`, the other way. `cupy` is such a module.
"""

import importlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from .. import errors
from ..communicator import Communicator
from ..numerics import dtypes, ops

Run = Callable[..., list[Any]]


@pytest.fixture
def run(run_ranks: Run) -> Run:
    if not (backend := os.environ.get("NUMBACOLL_BACKEND")):
        pytest.fail("set NUMBACOLL_BACKEND to the name of the back end to test")
    return lambda *args, **options: run_ranks(*args, backend=backend, **options)


def _up(x: Any) -> Any:
    return importlib.import_module(os.environ.get("NUMBACOLL_ARRAYS", "numpy")).asarray(x)


def _equal(x: Any, expected: Any) -> None:
    module = importlib.import_module(os.environ.get("NUMBACOLL_ARRAYS", "numpy"))
    actual, expected = getattr(module, "asnumpy", np.asarray)(x), np.asarray(expected)
    assert actual.shape == expected.shape and np.array_equal(actual, expected), f"{actual} != {expected}"


def _values(rank: int, shape: Any, dtype: Any = np.float32) -> np.ndarray:
    """Give small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(rank).integers(1, 4, shape).astype(dtype)


def _reductions(comm: Communicator) -> None:
    functions: dict[ops.Name, Any] = {
        "sum": np.add,
        "prod": np.multiply,
        "min": np.minimum,
        "max": np.maximum,
    }
    for name in ("int8", "int16", "int32", "uint64", "float16", "bfloat16", "float32", "float64"):
        dtype = dtypes.named(name)
        for op, function in functions.items():
            for count in (0, 1, 1001):
                everyone = [_values(rank, count, dtype) for rank in range(comm.world_size)]
                _equal(
                    comm.allreduce(_up(everyone[comm.rank].copy()), op),
                    function.reduce(everyone, dtype=dtype),
                )
    everyone = [_values(rank, (700_001, 2)) for rank in range(comm.world_size)]
    total, x = np.sum(everyone, axis=0), _up(everyone[comm.rank])
    _equal(comm.allreduce(x, out=_up(np.zeros_like(total))), total)
    _equal(comm.reduce_scatter(x), np.array_split(total, comm.world_size)[comm.rank])
    _equal(comm.allreduce_scaled_add(_up(np.ones_like(total)), x, a=2, b=0.5), 2 + total / 2)
    _equal(x, everyone[comm.rank])
    result = comm.reduce(x, root=comm.world_size - 1)
    _equal(x, total if result is not None else everyone[comm.rank])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_reductions_give_the_right_values(run: Run, size: int) -> None:
    run(_reductions, size)


def _halves(comm: Communicator) -> None:
    bfloat16 = dtypes.named("bfloat16")
    _equal(comm.allreduce(_up(np.full(9, 256 if comm.rank == 0 else 1, bfloat16))), [258] * 9)
    _equal(comm.allreduce(_up(np.full(9, 60000, np.float16)), "avg"), [60000] * 9)


def test_halves_have_the_defined_value_by_default(run: Run) -> None:
    run(_halves, 3)


def _exact(comm: Communicator) -> None:
    _equal(comm.allreduce(_up(np.array([[1e8, -1e8, 1][comm.rank]], np.float32))), [1])
    _equal(comm.allreduce(_up(np.array([1 << comm.rank], np.int16)), "bor"), [7])


def test_exact_gives_the_defined_value(run: Run) -> None:
    run(_exact, 3, exact=True)


def _moves(comm: Communicator) -> None:
    rank, size = comm.rank, comm.world_size
    for count in (0, 3, 300_000):
        everyone = np.stack([_values(r, (size, count), np.int16) for r in range(size)])
        x = _up(everyone[rank])
        _equal(comm.allgather(x), everyone)
        _equal(comm.alltoall(x), everyone[:, rank])
        _equal(comm.scatter(x if rank == 1 else None, root=1), everyone[1, rank])
        _equal(
            comm.sendrecv(x, (rank + 1) % size, _up(np.zeros_like(everyone[0])), (rank - 1) % size),
            everyone[rank - 1],
        )
        for r, part in enumerate(comm.allgatherv(_up(everyone[rank, :rank]))):
            _equal(part, everyone[r, :r])
        _equal(comm.broadcast(_up(everyone[rank].copy()), root=size - 1), everyone[-1])
    comm.synchronize()


@pytest.mark.parametrize("size", [2, 3])
def test_data_moves_to_the_right_places(run: Run, size: int) -> None:
    run(_moves, size)


def _mismatch(comm: Communicator) -> None:
    x = _up(np.ones(4 + (comm.rank == 2), np.float32))
    with pytest.raises(errors.MismatchError) as caught:
        comm.allreduce(x)
    assert caught.value.ranks == [2]
    _equal(comm.allreduce(x[:4]), [3] * 4)
    half = comm.split(comm.rank % 2)
    assert half is not None
    with half:
        _equal(half.allreduce(_up(np.ones(2, np.float32))), [half.world_size] * 2)


def test_it_goes_on_after_a_mismatch_and_splits(run: Run) -> None:
    run(_mismatch, 3)


def _survive(comm: Communicator, report: str) -> None:
    x = _up(np.zeros(1 << 20, np.float32))
    comm.allreduce(x)
    if comm.rank == 1:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(errors.RankFailedError) as caught:
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            comm.allreduce(x)
            comm.synchronize()
    assert caught.value.ranks == [1]
    with comm.shrink() as rest:
        _equal(rest.allreduce(_up(np.ones(3, np.float32))), [2] * 3)
    with open(report, "a") as file:
        file.write("survived\n")


def test_a_dead_rank_is_named_and_the_rest_shrink(run: Run, tmp_path: Any) -> None:
    with pytest.raises(errors.RankFailedError, match=r"rank 1 .* exited"):
        run(_survive, 3, str(tmp_path / "report"))
    assert (tmp_path / "report").read_text() == "survived\n" * 2
