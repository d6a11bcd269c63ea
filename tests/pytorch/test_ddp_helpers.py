"""DDP on a communicator of the user's: inside `nc.elastic`, and with compressed gradients."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import numbacoll as nc
from numbacoll.pytorch import process_group, quantized_hook

ELASTIC = """
import pathlib, signal, torch
from torch.nn.parallel import DistributedDataParallel
from numbacoll.pytorch import process_group

folder, deaths = pathlib.Path(sys.argv[1]), eval(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer, ddp = torch.optim.Adam(model.parameters(), 0.01), None

def step(comm, state):
    global ddp
    if ddp is None or ddp.process_group is not process_group(comm):
        ddp = DistributedDataParallel(model, process_group=process_group(comm), bucket_cap_mb=1e-4)
    x = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(state["step"]))[comm.rank]
    optimizer.zero_grad()
    loss = (ddp(x)[:, 0] - x.sum(1)).square().mean()
    if deaths.get(state["step"]) == comm.rank and not (mark := folder / str(state["step"])).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    optimizer.step()
    state["step"] += 1
    return state["step"] == 12

nc.elastic(step, {"model": model, "optimizer": optimizer, "step": 0}, min_size=2)
torch.save(model.state_dict(), folder / f"{os.getpid()}.pt")
"""


@pytest.mark.slow
def test_ddp_killed_twice_ends_with_the_weights_of_an_undisturbed_run(make_hosts, script, tmp_path):
    launcher = [*make_hosts(1).prefix(0), sys.executable, "-m", "numbacoll", "run", "-n", "2"]

    def weights(deaths):
        (folder := tmp_path / f"run-{len(deaths)}").mkdir()
        line = [*launcher, "--max-replacements", "2", script(ELASTIC), folder, repr(deaths)]
        result = subprocess.run(line, capture_output=True, text=True)
        assert result.returncode == 0 and all((folder / str(n)).exists() for n in deaths), result.stderr
        return [torch.load(path) for path in folder.glob("*.pt")]

    undisturbed = weights({})
    assert len(undisturbed) == 2
    torch.testing.assert_close(weights({3: 1, 7: 0}), undisturbed, rtol=0, atol=0)


def _trained(comm, state):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    ddp = DistributedDataParallel(model, process_group=process_group(comm), bucket_cap_mb=1e-3)
    if state != "no hook":
        ddp.register_comm_hook(state, quantized_hook)
    torch.manual_seed(1 + comm.rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.randn(40, 16, 64):
        optimizer.zero_grad()
        (ddp(x)[:, 0] - x[:, 0]).square().mean().backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.slow
def test_the_hook_compresses_between_hosts_and_stays_near_the_exact_weights(make_hosts, start_ranks):
    def work(comm):
        states = ["no hook", None, (process_group(comm), nc.Quantizer(bits=4))]
        exact, *others = (_trained(comm, state) for state in states)
        assert all((comm.allgather(weights.numpy()) == weights.numpy()).all() for weights in others)
        with pytest.raises(TypeError, match="the state of quantized_hook must be"):
            _trained(comm, 8)
        return [float((weights - exact).norm() / exact.norm()) for weights in others]

    hosts = make_hosts(2)
    ranks = start_ranks(work, 2, env=hosts.tracker()[1], prefixes=[hosts.prefix(0), hosts.prefix(1)])
    for at_8_bits, at_4_bits in ranks.results():
        assert 0 < at_8_bits < at_4_bits < 0.002


def test_a_communicators_group_shares_its_order_and_ends_with_it(run_ranks):
    def work(comm):
        group, part = process_group(comm), comm.split(comm.rank // 2)
        assert group is process_group(comm) is dist.group.WORLD
        work = dist.all_reduce(x := torch.ones(100_000), async_op=True)
        assert comm.allreduce(1) == 3 and work.is_completed() and (x == 3).all()
        dist.all_reduce(y := torch.tensor(comm.rank), group=process_group(part))
        dist.all_reduce(z := torch.tensor(1), group=dist.new_group())
        part.close()
        comm.close()
        with pytest.raises(nc.Error, match="closed"):
            process_group(comm)
        with pytest.raises(TypeError, match=r"must be an nc\.Communicator"):
            process_group(group)
        return int(y), int(z), dist.is_initialized()

    assert run_ranks(work, 3) == [(1, 3, False), (1, 3, False), (2, 3, False)]


def test_the_hook_needs_a_group_of_this_back_end(run_ranks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(comm):
        with pytest.raises(ValueError, match="there is no default process group"):
            quantized_hook(None, None)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
        ddp.register_comm_hook(None, quantized_hook)
        with pytest.raises(TypeError, match="whose back end for the CPU is numbacoll"):
            ddp(torch.ones(1)).backward()
        dist.destroy_process_group()
        return "refused"

    assert run_ranks(work, 1) == ["refused"]
