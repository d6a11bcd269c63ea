"""Arrays whose memory is not simply their value: each gives the right result or a refusal."""

import ctypes

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.pyobjects import capi, dlpack


@pytest.fixture
def comm():
    with nc.init() as comm:
        yield comm


def _without_storage(torch, kept):
    whole = torch.ones(1 << 20)
    part = whole[5000:]
    whole.untyped_storage().resize_(kept)
    return part


def _fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4000)[100:]


def _doubling(torch):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    return torch.Tensor._make_subclass(Doubling, torch.ones(2))


HOLLOW = {
    "freed": (lambda torch: _without_storage(torch, 0), "no memory of its own"),
    "cut short": (lambda torch: _without_storage(torch, 30000), "too little"),
    "zero": (lambda torch: torch._efficientzerotensor(5000)[100:], "no memory of its own"),
    "fake": (_fake, "FakeTensor"),
    "redefined": (_doubling, "need not hold its values"),
    "meta": (lambda torch: torch.ones(9, device="meta")[2:], "without a copy"),
    "sparse": (lambda torch: torch.eye(2).to_sparse(), "without a copy"),
    "conjugated": (lambda torch: torch.tensor([1j]).conj(), "without a copy"),
    "negated": (lambda torch: torch.tensor([1j]).conj().imag, "resolve_neg"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOLLOW)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(comm, name):
    import torch

    make, message = HOLLOW[name]
    tensor = make(torch)
    for call in (comm.allreduce, comm.allgather, lambda x: nc.scaled_add(x, 1)):
        with pytest.raises(TypeError, match=message):
            call(tensor)
    if name in ("conjugated", "negated"):
        assert comm.broadcast_object(tensor).tolist() == tensor.tolist()
    elif name != "zero":
        with pytest.raises(TypeError):
            comm.broadcast_object(tensor)


def test_writing_a_lazy_clone_leaves_its_original(comm):
    import torch

    original = torch.ones(3)
    assert nc.scaled_add(torch._lazy_clone(original), 1).tolist() == [2] * 3
    assert original.tolist() == [1] * 3


MOVES = {
    "resized": lambda torch, w: w.resize_(2 << 20),
    "shared": lambda torch, w: w.share_memory_(),
    "rebound": lambda torch, w: setattr(w, "data", torch.ones(1 << 20)),
    "reshaped": lambda torch, w: w.resize_(5),
    "freed": lambda torch, w: w.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_program_refuses_a_tensor_that_has_moved(name):
    import torch

    w = torch.ones(1 << 20)
    with nc.record() as program:
        nc.scaled_add(w, 1)
    program.run()
    assert w[0] == 2
    MOVES[name](torch, w)
    for play in (program.run, program.start):
        with pytest.raises((ValueError, TypeError), match=r"record the program again|no memory"):
            play()


def test_the_other_ranks_hear_of_a_tensor_that_has_moved(run_ranks):
    def body(comm):
        import torch

        w = torch.ones(100)
        with comm.record() as program:
            comm.allreduce(w)
        if comm.rank:
            w.resize_(1 << 20)
        with pytest.raises(ValueError if comm.rank else nc.MismatchError, match="has been moved"):
            program.run()
        return comm.allreduce(1)

    assert run_ranks(body, 2, threads=True) == [2, 2]


def test_overlapping_windows_are_read_but_never_written(comm):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(5.0), 3, writeable=True)
    assert (comm.allgather(windows)[0] == windows).all()
    with pytest.raises(ValueError, match="share memory"):
        comm.allreduce(windows)


@pytest.mark.slow
def test_jax_arrays_are_left_alone_and_their_results_returned(run_ranks):
    def body(comm):
        import jax
        import jax.numpy as jnp

        grads = jax.grad(lambda p: (p["a"] + p["b"]).sum())({"a": jnp.ones(1), "b": jnp.zeros(1)})
        mine = jnp.full(20000, comm.rank + 1, jnp.bfloat16)
        results = [
            *comm.allreduce(grads).values(),
            comm.allreduce(grads["a"]),
            comm.iallreduce(mine).wait(),
            comm.broadcast(mine, root=1),
            comm.broadcast([mine, None], root=0)[0],
        ]
        assert all(isinstance(result, jax.Array) for result in results) and results[-1].dtype == jnp.bfloat16
        reduced = comm.reduce(mine)
        assert reduced is None if comm.rank else reduced[0] == 3
        assert comm.allreduce(mine, out=np.empty(20000, nc.bfloat16))[0] == 3
        with pytest.raises(ValueError, match="cannot be written in place"):
            nc.scaled_add(mine, 1)
        with pytest.raises(TypeError, match="immutable"), comm.record():
            comm.allreduce(mine)
        assert grads["a"][0] == 1 and mine[-1] == comm.rank + 1
        return [float(result[-1]) for result in results]

    assert run_ranks(body, 2) == [[2, 2, 2, 3, 2, 1]] * 2


def test_an_arrow_array_comes_back_as_a_new_one(run_ranks):
    def body(comm):
        import pyarrow

        given = pyarrow.array([1.0, comm.rank])
        return comm.allreduce(given).to_pylist(), given.to_pylist()

    assert run_ranks(body, 2, threads=True) == [([2, 1], [1, 0]), ([2, 1], [1, 1])]


class _Old:
    """An exporter from before version 1."""

    def __init__(self, copies):
        self.array, self.copies = np.ones(3), copies

    def __dlpack_device__(self):
        return dlpack.ON_CPU, 0

    def __dlpack__(self):
        return (self.array.copy() if self.copies else self.array).__dlpack__()


def test_an_old_exporter_is_written_unless_it_copies(comm):
    assert nc.scaled_add(_Old(copies=False), 1).array.tolist() == [2] * 3
    assert comm.allgather(_Old(copies=True)).tolist() == [[1] * 3]
    for call in (comm.allreduce, lambda x: nc.scaled_add(x, 1)):
        with pytest.raises(ValueError, match="read-only"):
            call(_Old(copies=True))


def test_a_later_major_version_of_dlpack_is_refused(comm):
    class Future(_Old):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__(**options)
            ctypes.c_uint32.from_address(capi.pointer_in(capsule, b"dltensor_versioned")).value = 2
            return capsule

    with pytest.raises(TypeError, match="version 2 of DLPack"):
        comm.allgather(Future(copies=False))
