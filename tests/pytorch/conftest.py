"""Ranks with a default process group. Importing PyTorch takes seconds, so each launch checks many things."""

import datetime
import sys

import pytest

from numbacoll.launch import processes


def _in_a_group(comm, path, seconds, checks):
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("numbacoll", f"file://{path}", timeout, comm.world_size, comm.rank)
    results = [check(comm.rank, comm.world_size) for check in checks]
    dist.destroy_process_group()
    return results


@pytest.fixture
def in_a_group(request, run_ranks, tmp_path, monkeypatch):
    """`in_a_group(size, *checks)` calls each `check(rank, size)` on each rank, and gives their results."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    processes.send_by_value(request.module)
    processes.send_by_value(sys.modules[__name__])
    return lambda size, *checks, seconds=60: run_ranks(_in_a_group, size, tmp_path / "store", seconds, checks)
