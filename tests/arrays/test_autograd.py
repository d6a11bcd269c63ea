"""What calls do to tensors, beside what PyTorch's own operations do."""

import gc
import weakref

import numpy as np
import pytest
import torch

import numbacoll as nc
from reference import add3


def _in_a_program(comm, x, out):
    with comm.record() as program:
        comm.allreduce(x, out=out)
    program.run()


def _posted(comm, x, out):
    nc.wait_all([comm.irecv(out, 0), comm.isend(x.detach(), 0)])


# Each writes `out` from `x`, as `out.add_(x)` does.
WRITES = [
    lambda comm, x, out: nc.scaled_add(out, x),
    lambda comm, x, out: nc.scaled_subtract(out, 1, b=x[:1]),
    lambda comm, x, out: nc.floor_divide(x, 2, out=out),
    lambda comm, x, out: add3(1, x, 2, out=out),
    lambda comm, x, out: add3(1, x[:1], 2, out=out[1:]),
    lambda comm, x, out: comm.allreduce(x, out=out),
    lambda comm, x, out: comm.allreduce({"a": x, "n": 1}, out={"a": out, "n": None}),
    lambda comm, x, out: comm.iallreduce(x, out=out).wait(),
    lambda comm, x, out: comm.reduce(x, out=out),
    lambda comm, x, out: comm.scan(x, out=out),
    lambda comm, x, out: comm.reduce_scatter(x, out=out),
    lambda comm, x, out: comm.allreduce_scaled_add(out, x),
    lambda comm, x, out: comm.allgather(x, out=out[None]),
    lambda comm, x, out: comm.gather(x, out=out[None]),
    lambda comm, x, out: comm.alltoall(x[None], out=out[None]),
    lambda comm, x, out: comm.sendrecv(x, 0, out, 0),
    _in_a_program,
]
# Each makes a new tensor from `x`.
RESULTS = [
    lambda comm, x: add3(x, 1, np.ones(2, "f4")),
    lambda comm, x: comm.allgather(x),
    lambda comm, x: comm.reduce_scatter(x),
    lambda comm, x: comm.alltoall(x[None]),
    lambda comm, x: comm.allgatherv(x)[0],
    lambda comm, x: comm.gatherv(x)[0],
    lambda comm, x: comm.alltoallv([x])[0],
    lambda comm, x: comm.scatter(x[None]),
    lambda comm, x: comm.scatterv([x]),
    lambda comm, x: comm.allreduce(x * 1),
    lambda comm, x: comm.allreduce([x * 1, x * 2])[1],
]


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def comm():
    with nc.init() as comm:
        yield comm


@pytest.mark.parametrize("write", [*WRITES, _posted])
def test_a_write_to_a_saved_tensor_is_seen_and_a_read_is_not(comm, write):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    for out in (torch.ones(2), torch.ones(2).as_subclass(Subclass), torch.nn.Parameter(torch.ones(2))):
        reads, overwritten = (weight * x).sum(), (weight * out).sum()
        write(comm, x, out)
        reads.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()


@pytest.mark.parametrize(
    "call", [*RESULTS, *(lambda c, x, w=w: (out := torch.ones(2), w(c, x, out))[0] for w in WRITES)]
)
def test_a_backward_pass_through_a_result_raises(comm, call):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight + call(comm, weight * 2)).sum()
    with pytest.raises(RuntimeError, match="numbacoll's calls have no gradient"):
        torch.autograd.grad(loss, [weight])
    assert not call(comm, weight.detach()).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not call(comm, weight).requires_grad


@pytest.mark.parametrize("write", WRITES)
def test_a_parameter_can_be_updated_in_place(comm, write):
    weight, other = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    write(comm, other * 2, weight)
    (weight * 3).sum().backward()
    assert weight.is_leaf and weight.grad.tolist() == [3, 3]


def test_a_leaf_of_a_nest_depends_only_on_itself_and_a_receive_cuts_the_graph(run_ranks):
    def work(comm):
        weight = torch.ones(2, requires_grad=True)
        for call in (comm.allreduce, comm.broadcast):
            nest = call({"hidden": weight * 2, "count": torch.ones(1), "weight": weight})
            assert not nest["count"].requires_grad and weight.is_leaf
        hidden = weight * 2
        comm.recv(hidden, 0) if comm.rank else comm.send(hidden, 1)
        for x in (hidden, nest["hidden"]):
            with pytest.raises(RuntimeError, match="no gradient") if comm.rank else torch.enable_grad():
                x.sum().backward()

    run_ranks(work, 2, threads=True)


def test_a_running_average_of_a_parameter_grows_no_graph():
    weight, average = torch.nn.Parameter(torch.ones(2)), torch.zeros(2)
    node = nc.decay_add(average, weight, a=0.1, b=0.1).grad_fn
    assert nc.decay_add(average, weight, a=0.1, b=0.1).grad_fn is node


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_pending_call_keeps_the_storage_of_a_tensor_that_is_given_other_data(comm, kind):
    for start, finish in (
        (lambda x: comm.isend(x, 0), lambda: comm.recv(None, 0)),
        (lambda x: comm.irecv(x, 0), lambda: comm.isend(np.ones(1 << 20, "f4"), 0).wait()),
        (comm.iallreduce, lambda: None),
    ):
        memory = np.ones(1 << 20, "f4")
        x, is_alive = torch.from_numpy(memory).as_subclass(kind), weakref.ref(memory)
        handle, x.data, memory = start(x), torch.zeros(1), None
        gc.collect()
        assert is_alive() is not None
        finish(), handle.wait(), comm.barrier()
        handle = x = None
        assert is_alive() is None
