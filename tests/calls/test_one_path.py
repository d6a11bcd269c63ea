"""Whatever its arguments' sizes, layouts and kinds, a call runs no Python but its own method."""

import sys
import time
import weakref

import numpy as np
import pytest
import torch

import numbacoll as nc


class Subclass(np.ndarray):
    pass


KINDS = {
    "ndarray": lambda x: x,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "subclass": lambda x: x.view(Subclass),
    "tensor": torch.from_numpy,
    "parameter": lambda x: torch.nn.Parameter(torch.from_numpy(x)),
}


@nc.elementwise
def _add(a, b):
    return a + b


def _calls(comm, x, y):
    comm.allreduce(x)
    comm.allreduce(x, "max", out=y)
    comm.allreduce({"x": x, "rest": [y]})
    comm.allreduce(1.5)
    comm.broadcast(x)
    comm.reduce_scatter(x)
    comm.allgather(x)
    comm.allgatherv(x)
    comm.scatterv([y])
    comm.alltoallv([x])
    comm.sendrecv(x, 0, y, 0)
    comm.allreduce_scaled_add(x, y, b=0.5)
    nc.scaled_add(x, y, b=0.5)
    _add(x, y, out=x)


def _python_functions_run_by(function, *args):
    names = set()

    def note(frame, event, _):
        if event == "call" and "numbacoll" in frame.f_globals["__name__"]:
            names.add(f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}")

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return {name for name in names if ".maker." not in name}  # a one-line call of `torch.empty`


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_shape_that_was_never_seen_stays_in_compiled_code(kind):
    def pair(*shape):
        return kind(np.ones(shape, np.float32)), kind(np.ones(shape, np.float32))

    with nc.init() as comm, torch.no_grad():  # otherwise Python puts a parameter's results in the graph
        _calls(comm, *pair(2, 3))
        for shape in [(7, 5), (3, 1, 9), (100,)]:
            names = _python_functions_run_by(_calls, comm, *pair(*shape))
            assert {name.split(".")[1] for name in names} == {"communicator", "fused"}, names
            assert sum("fused" in name for name in names) == 2, names


def test_results_are_of_the_arguments_kind(run_ranks):
    def work(comm):
        x = np.ones(3).view(Subclass)
        assert comm.allreduce(x) is x and (x == 2).all()
        parts = comm.allgatherv(torch.full((1 + comm.rank, 2), 7, dtype=torch.int16))
        assert [(type(part), part.tolist()) for part in parts] == [
            (torch.Tensor, [[7, 7]] * rows) for rows in (1, 2)
        ]
        mixed = torch.ones(4) if comm.rank else np.ones(4, np.float32)
        assert comm.allreduce(mixed).tolist() == [2] * 4

    run_ranks(work, 2, threads=True)


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.ones(3, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.ones(1).expand(3),
    ],
)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(tensor):
    with nc.init() as comm:
        with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
            comm.allreduce(tensor())
        assert comm.allreduce(1) == 1


@pytest.mark.parametrize("dtype", ["float32", "i2,f8", "M8[s]"])
def test_the_parts_of_a_result_are_ordinary_views_that_outlive_each_other(run_ranks, dtype):
    def work(comm):
        x = np.arange(6 * comm.rank).astype(dtype).reshape(-1, 3)
        kind = comm.allgatherv(x)[0].dtype
        before = sys.getrefcount(kind)
        empty, part = comm.allgatherv(x)
        assert empty.shape == (0, 3) and empty.base is part.base
        whole = weakref.ref(part.base)
        del empty
        assert part.flags.writeable and part.flags.c_contiguous and part.flags.aligned
        assert np.array_equal(part, np.arange(6).astype(dtype).reshape(2, 3))
        del part
        assert whole() is None
        for _ in range(1000):
            comm.allgatherv(x)
        return abs(sys.getrefcount(kind) - before) < 100  # the other rank is a thread, and shares it

    assert run_ranks(work, 2, threads=True) == [True, True]


@pytest.mark.parametrize("call", ["allreduce", "allgatherv", "broadcast_object"])
def test_other_threads_run_while_a_small_call_waits(run_ranks, call):
    def work(comm):
        time.sleep(0.2 * comm.rank)  # it needs the GIL to come back from that
        return np.sum(getattr(comm, call)(np.ones(1)))

    assert run_ranks(work, 2, threads=True) == [1 if call == "broadcast_object" else 2] * 2
