"""`torch.distributed` on numbacoll and on Gloo, which take turns in the same processes."""

import copy
import os
import statistics
import tempfile
import time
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


def _making_groups(comm: nc.Communicator, backend: str) -> float:
    """Give the CPU time, of all its threads, that a rank spends on a new group and its first call."""
    import torch
    import torch.distributed as dist

    groups, began = [], time.process_time()
    for _ in range(20):
        groups.append(dist.new_group(backend=backend))
        dist.all_reduce(x := torch.ones(1), group=groups[-1])
        assert x == 2
    seconds = time.process_time() - began
    for group in groups:
        dist.destroy_process_group(group)
    return 1e6 * comm.allreduce(seconds, "avg") / len(groups)


def _taken_from_python(comm: nc.Communicator, group: Any, size: int) -> float:
    """Give the time that a loop in Python loses for each call that it starts, one every 3 ms.

    The loop only reads the clock, and has lost any gap of over a microsecond.
    """
    import torch
    import torch.distributed as dist

    xs, works, lost = [torch.ones(size // 4) for _ in range(50)], [], 0.0
    comm.barrier()
    for x in xs:
        began = last = time.perf_counter()
        works.append(dist.all_reduce(x, group=group, async_op=True))
        while last < began + 0.003:
            now = time.perf_counter()
            lost, last = lost + (now - last if now - last > 1e-6 else 0), now
    assert all(work.wait() for work in works) and all((x == 2).all() for x in xs)
    return 1e6 * comm.allreduce(lost, "avg") / len(xs)


def _overheads(comm: nc.Communicator, options: Namespace, groups: list[Any]) -> list[list[Any]]:
    cases: dict[str, Callable[[int], float]] = {
        "CPU time to make a group": lambda i: _making_groups(comm, ("numbacoll", "gloo")[i])
    }
    for size in (1 << 10, 1 << 20):
        name = f"Time that a started call of {size_name(size)} takes from a busy Python thread"
        cases[name] = lambda i, size=size: _taken_from_python(comm, groups[i], size)
    rows = []
    for name, measure in cases.items():
        rounds = [(measure(0), measure(1)) for _ in range(options.rounds)]
        ours, gloo = map(statistics.median, zip(*rounds))
        rows.append([name, ours, gloo, ours / gloo])
    return rows


def _measure(comm: nc.Communicator, options: Namespace, store: str) -> list[list[list[Any]]]:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("numbacoll", f"file://{store}", rank=comm.rank, world_size=2)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    tables = [measure(comm, options, groups) for measure in (_all_reduce, _training, _overheads)]
    dist.destroy_process_group()
    return tables


def pytorch(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        calls, steps, overheads = nc.spawn(_measure, 2, (options, f"{folder}/store"))[0]
    table("`dist.all_reduce` on two ranks, in µs", ["Size", "numbacoll", "Gloo", "Ratio"], calls)
    heading = ["Step", "With no communication", "numbacoll adds", "Gloo adds", "Our share of that"]
    table("A transformer of 3.2 million parameters on two ranks, in ms", heading, steps)
    table("Overheads on two ranks, in µs", ["Cost", "numbacoll", "Gloo", "Our share of that"], overheads)
