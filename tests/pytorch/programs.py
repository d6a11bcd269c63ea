"""Ordinary PyTorch programs. Each runs on numbacoll and then on Gloo, and must give the same results."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Net(nn.Module):
    def __init__(self, seed=RANK):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(12, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 12))
        self.extra = nn.Linear(12, 12)

    def forward(self, x, whole=True):
        return self.extra(self.body(x)) if whole else self.body(x)


def batch(step):
    return torch.randn(6, 12, generator=torch.Generator().manual_seed(10 * step + RANK))


def train(model, steps=5, around=lambda step: contextlib.nullcontext(), whole=lambda step: True):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        with around(step) as skips:
            losses.append(model(batch(step), whole(step)).square().mean())
            losses[-1].backward()
        if not skips:
            optimizer.step()
            optimizer.zero_grad()
    return losses, model.state_dict()


def wrapped(group, **options):
    return DistributedDataParallel(Net(), process_group=group, bucket_cap_mb=0.001, **options)


def ddp(group):
    return train(wrapped(group, gradient_as_bucket_view=True))


def no_sync(group):
    model = wrapped(group)

    @contextlib.contextmanager
    def around(step):
        with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            yield step % 2 == 0

    return train(model, 6, around)


def unused_parameters(group):
    return train(wrapped(group, find_unused_parameters=True), whole=lambda step: (step + RANK) % 3 == 0)


def join(group):
    with (model := wrapped(group)).join():
        losses, _ = train(model, 2 + RANK)
    return losses, model.state_dict()


def hooks(group):
    results = []
    for hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook):
        (model := wrapped(group)).register_comm_hook(group, hook)
        results.append(train(model))
    return results


def power_sgd(group):
    """With one bucket, since Gloo has no order for the calls of several buckets' callbacks."""
    state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
    model = DistributedDataParallel(Net(), process_group=group)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def fsdp2(group):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    mesh, model = DeviceMesh.from_group(group, "cpu"), Net(0)
    for module in (model.body, model):
        fully_shard(module, mesh=mesh)
    losses, state = train(model)
    return losses, {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in state.items()}


def dtensor(group):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    layout, backend = torch.arange(SIZE).view(2 - SIZE % 2, -1), dist.get_backend(group)
    own = [dist.new_subgroups_by_enumeration(x.tolist(), backend=backend)[0] for x in (layout.T, layout)]
    mesh = DeviceMesh.from_group(own, "cpu", layout, mesh_dim_names=("rows", "columns"))
    torch.manual_seed(RANK)
    a = distribute_tensor(torch.randn(12, 7, requires_grad=True), mesh, [Shard(0), Shard(1)])
    b = distribute_tensor(torch.randn(7, 12), mesh, [Replicate(), Shard(0)])
    product = (a @ b).redistribute(mesh, [Shard(1), Shard(0)])
    product.square().sum().backward()
    return product.full_tensor(), a.grad.full_tensor()


def pipeline(group):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(RANK)
    layer, losses = nn.Sequential(nn.Linear(12, 12), nn.Tanh()), []
    stage = PipelineStage(layer, RANK, SIZE, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 3, nn.functional.mse_loss)
    for step in range(2):
        last = {"target": batch(step), "losses": losses} if RANK == SIZE - 1 else {}
        schedule.step(*[batch(step)] * (RANK == 0), **last)
    return losses, [parameter.grad for parameter in layer.parameters()]


def sparse_gradients(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(20, 3, sparse=True), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.tensor([step, RANK, RANK, 19 - RANK])).square().sum().backward()
        optimizer.step()
    return model.state_dict()


def compiled(group):
    torch.compiler.reset()
    return train(torch.compile(DistributedDataParallel(Net(), process_group=group), backend="aot_eager"), 3)


def checkpoints(group):
    """It saves in the background while it trains on, and loads into a fresh model."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh, backend = DeviceMesh.from_group(group, "cpu"), dist.get_backend(group)
    model, fresh = (fully_shard(Net(seed).extra, mesh=mesh) for seed in (0, 1))
    whole = Net(2).extra.state_dict() if RANK == 0 else {}
    set_model_state_dict(model, whole, options=StateDictOptions(True, broadcast_from_rank0=True))
    folder = f"{os.environ['CHECKPOINTS']}/{backend}"
    saving = dcp.async_save(
        model.state_dict(), checkpoint_id=folder, process_group=dist.new_group(backend=backend)
    )
    model(batch(0)).sum().backward()
    saving.result()
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder, process_group=group)
    loaded = {name: x.full_tensor() for name, x in state.items()}
    torch.testing.assert_close(loaded, Net(2).extra.state_dict(), rtol=0, atol=0)
    return loaded, model.weight.grad.full_tensor()


if __name__ == "__main__":
    assert "numbacoll" not in sys.modules
    dist.init_process_group("numbacoll")
    gloo = dist.new_group(backend="gloo")
    for name in sys.argv[1:]:
        ours, theirs = (globals()[name](group) for group in (dist.group.WORLD, gloo))
        tolerance = 2e-3 if name == "hooks" and SIZE > 2 else 1e-4  # Gloo rounds halves at each step
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        print(f"{name} agrees\n", end="")
    dist.destroy_process_group()
