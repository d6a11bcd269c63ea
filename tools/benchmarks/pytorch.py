"""`torch.distributed` on numbacoll and on Gloo, which take turns in the same processes."""

import copy
import os
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numbacoll as nc
from numbacoll.bench.timing import race

from .report import size_name, table
from .speed import SIZES, alternating


def _all_reduce(comm: nc.Communicator, options: Namespace, groups: list[Any]) -> list[list[Any]]:
    import torch
    import torch.distributed as dist

    rows = []
    for size in SIZES:
        x = torch.zeros(size // 4)
        calls = [lambda group=group, x=x: dist.all_reduce(x, group=group) for group in groups]
        ours, gloo = alternating(comm, options, *calls)
        for call in calls:
            x.fill_(comm.rank + 1)
            call()
            assert (x == 3).all()
        rows.append([size_name(size), ours, gloo, gloo / ours])
    return rows


def _training(comm: nc.Communicator, options: Namespace, groups: list[Any]) -> list[list[Any]]:
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    original = torch.nn.Sequential(*layers)
    torch.manual_seed(comm.rank)
    x, y = torch.randn(2, 4, 32, 256)

    def ddp(model: Any, group: Any) -> Any:
        return torch.nn.parallel.DistributedDataParallel(model, process_group=group)

    def fsdp2(model: Any, group: Any) -> Any:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def stepper(model: Any) -> Callable[[], float]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step() -> float:
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            optimizer.step()
            return loss.item()

        return step

    rows = []
    for name, wrap in {"DDP": ddp, "FSDP2": fsdp2}.items():
        models = [copy.deepcopy(original), *(wrap(copy.deepcopy(original), group) for group in groups)]
        steps = list(map(stepper, models))
        losses = [[step() for _ in range(4)] for step in steps[1:]]
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
        rounds = [
            race(steps, 5 * options.seconds, lambda t: comm.allreduce(t, "max"))
            for _ in range(options.rounds)
        ]
        alone, ours, gloo = (1e3 * statistics.median(times) for times in zip(*rounds))
        rows.append([name, alone, ours - alone, gloo - alone, (ours - alone) / (gloo - alone)])
    return rows


def _measure(comm: nc.Communicator, options: Namespace, store: str) -> list[list[list[Any]]]:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("numbacoll", f"file://{store}", rank=comm.rank, world_size=2)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    tables = [measure(comm, options, groups) for measure in (_all_reduce, _training)]
    dist.destroy_process_group()
    return tables


def pytorch(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        calls, steps = nc.spawn(_measure, 2, (options, f"{folder}/store"))[0]
    table("`dist.all_reduce` on two ranks, in µs", ["Size", "numbacoll", "Gloo", "Ratio"], calls)
    heading = ["Step", "With no communication", "numbacoll adds", "Gloo adds", "Our share of that"]
    table("A transformer of 3.2 million parameters on two ranks, in ms", heading, steps)
