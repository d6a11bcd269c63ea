"""A mismatch, a bad argument, a late rank and a death each name the rank, in a `RuntimeError`."""

import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import numbacoll as nc
from numbacoll.pyobjects import capi, dlpack


def fails(kind, match, ranks, function, *args, **options):
    with pytest.raises(kind, match=match) as caught:
        if work := function(*args, **options):
            work.wait()
    assert isinstance(caught.value, dist.DistBackendError) and caught.value.ranks == ranks


def mismatches(rank, size):
    odd = rank == 2
    for async_op in (False, True):
        x = torch.ones(4 + odd)
        fails(nc.MismatchError, r"rank 2 \(.*float32\[5\]", [2], dist.all_reduce, x, async_op=async_op)
        assert (x == 1).all()
    fails(nc.MismatchError, "max", [2], dist.all_reduce, torch.ones(1), ReduceOp.MAX if odd else ReduceOp.SUM)
    fails(nc.MismatchError, r"\[3, 2\]", [2], dist.all_reduce, torch.ones((3, 2) if odd else (2, 3)))
    fails(nc.MismatchError, "root=2", [2], dist.broadcast, torch.ones(1), 2 * odd)
    fails(nc.MismatchError, "barrier", [2], dist.barrier if odd else lambda: dist.all_reduce(torch.ones(1)))
    fails(nc.MismatchError, r"float32\[5\]", [2], dist.all_gather, [x.clone() for _ in range(size)], x)
    fails(
        nc.MismatchError, "avg", [2], dist.all_reduce, torch.tensor(1), ReduceOp.AVG if odd else ReduceOp.SUM
    )
    fails(nc.MismatchError, "sparse", [2], dist.all_reduce, torch.eye(2).to_sparse() if odd else torch.eye(2))
    fails(nc.MismatchError, r"sparse float32\[3, 3\]", [2], dist.all_reduce, torch.eye(2 + odd).to_sparse())
    with pytest.raises(RuntimeError, match="MismatchError"):
        dist.all_reduce(x, async_op=True).get_future().then(lambda future: future.value()).wait()


def sizes_that_only_two_ranks_know(rank, size):
    out = torch.zeros(3 + 2 * (rank == 1))
    splits = [2, 1, 2] if rank == 1 else None
    match = r"rank 0 \(.*\) sends 1 elements to rank 1 \(.*\), which expects 2"
    fails(nc.MismatchError, match, [1], dist.all_to_all_single, out, torch.ones(3), splits)
    assert not out.any()
    parts = [torch.ones(3)] * size if rank == 0 else None
    fails(nc.MismatchError, "expects 5", [0, 1], dist.scatter, out, parts)


def _on_a_gpu():
    class Exported(torch.Tensor):
        """Its memory is the host's, but it says that it is on a device."""

        def __dlpack__(self, **_):
            capsule = self.numpy().__dlpack__()
            dlpack.Tensor(capi.pointer_in(capsule, b"dltensor")).device_type = dlpack.ON_CUDA
            return capsule

    return torch.ones(2).as_subclass(Exported)


def bad_arguments(rank, size):
    cases = [
        (TypeError, "only SUM and AVG", torch.eye(2).to_sparse(), ReduceOp.MAX),
        (TypeError, "is on cuda:0", _on_a_gpu(), ReduceOp.SUM),
        (TypeError, "needs integers", torch.ones(2), ReduceOp.BAND),
        (TypeError, "needs floats", torch.ones(2, dtype=torch.bool), ReduceOp.AVG),
        (ValueError, "has no op", torch.ones(2), ReduceOp.RedOpType(9)),
    ]
    for kind, reason, x, op in cases:
        for async_op in (False, True):
            with pytest.raises(kind, match=reason):
                dist.all_reduce(x, op, async_op=async_op)
            if rank == 1:
                with pytest.raises(kind, match=reason):
                    dist.all_reduce(x, op, async_op=async_op)
            else:
                fails(nc.MismatchError, reason, [1], dist.all_reduce, torch.ones(2), async_op=async_op)
    for reason, call in {
        "2 elements does not fit an output of 5": lambda: dist.all_gather_single(
            torch.ones(5), torch.ones(2)
        ),
        "a tensor for each of the 3 ranks": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
        "cannot be split evenly": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
        "not a list of 2": lambda: dist.group.WORLD.allreduce([torch.ones(1)] * 2),
    }.items():
        with pytest.raises(ValueError, match=reason):
            call()


def bad_messages(rank, size):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))  # the dispatcher would keep these from it
    if rank == 0:
        dist.send(torch.ones(3), 1)
        with pytest.raises(TypeError, match="sparse"):
            backend.send([torch.eye(2).to_sparse()], 1, 0)
        fails(nc.MismatchError, "is on meta", [0, 1], dist.isend, torch.ones(1 << 20), 1)
        with pytest.raises(ValueError, match="tag=-1"):
            dist.send(torch.ones(1), 1, tag=-1)
    elif rank == 1:
        fails(nc.MismatchError, r"sends float32\[3\]", [0, 1], dist.irecv, torch.ones(4), 0)
        fails(nc.MismatchError, "sparse", [0, 1], dist.irecv, torch.ones(4), 0)
        with pytest.raises(TypeError, match="is on meta"):
            backend.recv([torch.ones(1 << 20, device="meta")], 0, 0)


def a_subgroup_names_global_ranks(rank, size):
    group = dist.new_group([1, 2])
    if rank == 2:
        with pytest.raises(TypeError):
            dist.all_reduce(torch.ones(1), ReduceOp.BOR, group)
    elif rank == 1:
        fails(nc.MismatchError, "At fault: global rank 2", [2], dist.all_reduce, torch.ones(1), group=group)


def options_that_would_be_dropped(rank, size):
    with pytest.raises(ValueError, match="takes no pg_options"):
        dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    with pytest.raises(ValueError, match="not those of cuda"):
        dist.new_group(backend="cuda:numbacoll")
    (options := dist.BroadcastOptions()).rootTensor = 1
    with pytest.raises(ValueError, match="rootTensor must be 0"):
        dist.group.WORLD.broadcast([torch.ones(1)], options)
    if hasattr(dist.AllreduceOptions(), "config"):  # after PyTorch 2.14
        with pytest.raises(ValueError, match="takes no config"):
            dist.all_reduce(torch.ones(1), config={"algorithm": "ring"})

    def with_a_timeout(future):
        dist.group.WORLD._get_backend(torch.device("cpu")).barrier(timeout=datetime.timedelta(seconds=5))

    if rank:  # so rank 0's future is unfinished, and its callback runs in the queue
        dist.recv(torch.ones(1), 0)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if rank == 0:
        future = future.then(with_a_timeout)
        for peer in range(1, size):
            dist.send(torch.ones(1), peer)
        with pytest.raises(RuntimeError, match="cannot have a timeout of its own"):
            future.wait()
    dist.barrier()


def a_late_rank(rank, size):
    dist.all_reduce(x := torch.ones(1))
    assert x == size  # after all those errors
    if rank == 1:
        time.sleep(2)
    else:
        fails(
            nc.CollectiveTimeoutError,
            "waited 0.3 s",
            [1],
            dist.barrier,
            timeout=datetime.timedelta(seconds=0.3),
        )


def test_errors_name_the_rank_and_leave_the_group_working(in_a_group):
    checks = [
        mismatches,
        sizes_that_only_two_ranks_know,
        bad_arguments,
        bad_messages,
        options_that_would_be_dropped,
    ]
    assert len(in_a_group(3, *checks, a_subgroup_names_global_ranks, a_late_rank)) == 3


@pytest.mark.slow
def test_a_death_is_named_in_a_backward_pass_and_in_a_receive(start_ranks, tmp_path):
    def work(comm):
        dist.init_process_group("numbacoll", f"file://{tmp_path}/store", rank=comm.rank, world_size=3)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        loss = model(torch.ones(3)).sum()
        comm.close()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"RankFailedError: rank 1 \(.*\) died") as caught:
            loss.backward()
        assert type(caught.value) is RuntimeError  # as the manual says
        fails(nc.RankFailedError, "died", [1], dist.irecv, torch.ones(1), 1)
        dist.destroy_process_group()
        return "named"

    assert start_ranks(work, 3).results(0, 2) == ["named"] * 2
