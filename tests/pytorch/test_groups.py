"""Making groups, beside other back ends and in Gloo's place, and changing their timeouts and members."""

import datetime
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import numbacoll as nc
from numbacoll.pytorch.group import HAS_BACKENDS

needs_backends = pytest.mark.skipif(not HAS_BACKENDS, reason="PyTorch has this from 2.14")


def _backend_of(group, device="cpu"):
    return group._get_backend(torch.device(device)).name()


def a_mixed_string_makes_both_or_is_refused(rank, size):
    """Gloo stands for NCCL, since it can be made for "cuda" with no GPU."""
    if not HAS_BACKENDS:
        with pytest.raises(ValueError, match=r"cannot share a group with cuda:nccl before PyTorch 2\.14"):
            dist.new_group(backend="cpu:numbacoll,cuda:nccl")
        with pytest.raises(ValueError, match="cannot share a group with cuda:gloo") as caught:
            dist.new_group(backend="cuda:gloo,cpu:numbacoll")
        dist.barrier()  # the traceback keeps this rank's Gloo, which another may still be connecting to
        del caught
        return
    for text in ("cpu:numbacoll,cuda:gloo", "cuda:gloo,cpu:numbacoll"):
        group = dist.new_group(backend=text)
        assert (_backend_of(group), _backend_of(group, "cuda")) == ("numbacoll", "gloo")
        dist.all_reduce(x := torch.tensor(3 * rank), dist.ReduceOp.AVG, group)
        dist.all_gather_object(everyone := [None] * size, rank, group)
        assert x == 3 and everyone == [0, 1, 2]
        dist.destroy_process_group(group)


def subgroups_take_no_thread_and_need_only_their_members(rank, size):
    before = threading.active_count()
    groups = [dist.new_group([0, 2], use_local_synchronization=True) for _ in range(5 * (rank != 1))]
    gc.collect()
    for group in groups:
        dist.all_reduce(x := torch.tensor(rank), group=group)
        assert x == 2
    assert threading.active_count() == before
    for group in groups:
        dist.destroy_process_group(group)


def a_group_can_be_split(rank, size):
    if torch.__version__ >= "2.16":  # before, PyTorch splits only a GPU's groups
        group = dist.split_group(split_ranks=[[0, 2], [1]])
        dist.all_reduce(x := torch.tensor(rank + 1), group=group)
        assert x == (2 if rank == 1 else 4)


def a_changed_timeout_holds(rank, size):
    group = dist.new_group()
    (dist.set_timeout if HAS_BACKENDS else dist.distributed_c10d._set_pg_timeout)(
        datetime.timedelta(seconds=0.3), group
    )
    if rank != 1:
        with pytest.raises(nc.CollectiveTimeoutError, match=r"waited 0\.3 s for rank 1"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def a_call_may_have_its_own_timeout(rank, size):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=0.2)
    if rank != 2:
        with pytest.raises(nc.CollectiveTimeoutError, match=r"waited 0\.2 s for rank 2"):
            group.allreduce([torch.ones(1)], options).wait()
    dist.barrier()


def a_monitored_barrier_names_all_late_ranks(rank, size):
    if HAS_BACKENDS:
        dist.monitored_barrier(group := dist.new_group())
        if rank == 0:
            with pytest.raises(nc.CollectiveTimeoutError) as caught:
                dist.monitored_barrier(group, datetime.timedelta(seconds=0.2))
            assert caught.value.ranks == [1, 2]
        dist.barrier()


def a_tracer_does_not_drop_a_call(rank, size):
    def twice_summed(x):
        dist.all_reduce(y := x * 2)
        return y + 1

    from torch.fx.experimental.proxy_tensor import make_fx

    if HAS_BACKENDS:
        assert make_fx(twice_summed)(torch.ones(1))(torch.ones(1)) == 7
    else:
        for trace in (make_fx(twice_summed), lambda x: torch.jit.trace(twice_summed, x, check_trace=False)):
            with pytest.raises(RuntimeError, match="cannot be traced"):
                trace(torch.ones(1))
    assert twice_summed(torch.ones(1)) == 7


@pytest.mark.slow
def test_groups_and_their_timeouts(in_a_group):
    checks = [
        *(a_mixed_string_makes_both_or_is_refused, a_group_can_be_split, a_changed_timeout_holds),
        *(a_call_may_have_its_own_timeout, a_monitored_barrier_names_all_late_ranks),
        *(a_tracer_does_not_drop_a_call, subgroups_take_no_thread_and_need_only_their_members),
    ]
    assert len(in_a_group(3, *checks)) == 3


@pytest.mark.slow
def test_a_program_that_asks_for_gloo_can_be_given_this_back_end(make_hosts, script):
    path = script("""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
groups = [dist.group.WORLD, dist.new_group(backend="cpu:gloo"), dist.new_group(backend="gloo")]
for group in groups:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.tensor([2.0 * dist.get_rank()])).backward()
    dist.monitored_barrier(groups[0])
    print(group._get_backend(torch.device("cpu")).name(), model.module.weight.grad.item())
print(dist.get_backend())
dist.destroy_process_group()
""")
    line = [
        *make_hosts(1).prefix(0),
        sys.executable,
        "-m",
        "numbacoll",
        "run",
        "-n",
        "2",
        "--as",
        "gloo",
        path,
    ]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.stdout.count("numbacoll 1.0") == 6 and result.stdout.count("gloo") == 2, result.stderr


@pytest.mark.slow
@needs_backends
def test_a_group_is_reconfigured_without_a_rank_that_died(start_ranks, tmp_path):
    def work(comm):
        rank, store = comm.rank, dist.FileStore(f"{tmp_path}/store")
        dist.init_process_group("numbacoll", store=store, rank=rank, world_size=3, enable_reconfigure=True)
        assert dist._supports_reconfigure()
        handles = comm.allgather_object(dist._get_reconfigure_handle())
        comm.close()
        dist._reconfigure(1, handles).wait()
        dist.all_reduce(x := torch.tensor(rank))
        assert x == 3
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(nc.RankFailedError, match="rank 1"):
            dist.all_reduce(x)
        with pytest.raises(ValueError, match="uuid 1 before"):
            dist._reconfigure(1, handles)
        with pytest.raises(ValueError, match="takes no hints"):
            dist._reconfigure(2, handles, hints={"order": "ring"})
        for bad in (handles * 2, [handles[1]]):
            with pytest.raises(ValueError, match="must all differ, and include this process's own"):
                dist._reconfigure(2, bad)
        dist._reconfigure(2, [handles[2], handles[0]]).wait()
        dist.all_gather(parts := [torch.tensor(9), torch.tensor(9)], torch.tensor(rank))
        place = dist.get_rank(), dist.get_world_size()
        dist.destroy_process_group()
        return *place, torch.stack(parts).tolist()

    assert start_ranks(work, 3).results(0, 2) == [(1, 2, [2, 0]), (0, 2, [2, 0])]


@pytest.mark.slow
def test_an_older_pytorch_is_refused():
    program = "import torch; torch.__version__ = '2.12.1'; import numbacoll.pytorch.creation"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "needs PyTorch 2.13 or later, not 2.12.1" in result.stderr


@pytest.mark.slow
@needs_backends
def test_mixed_groups_that_cannot_work_are_refused(run_ranks):
    def work(comm):
        dist.Backend.register_backend("other", lambda *args: None, devices=["cuda"])
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        with pytest.raises(ValueError, match="cannot tell numbacoll from cuda:other"):
            dist.init_process_group("cpu:numbacoll,cuda:other", **alone)
        with pytest.raises(ValueError, match="cannot share a group with cuda:gloo with enable_reconfigure"):
            dist.init_process_group("cpu:numbacoll,cuda:gloo", enable_reconfigure=True, **alone)
        return dist.is_initialized()

    assert run_ranks(work, 1) == [False]
