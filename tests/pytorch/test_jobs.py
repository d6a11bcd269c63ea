"""Unchanged programs, under both launchers, train as they do with Gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs.py")
NAMES = ["ddp", "no_sync", "unused_parameters", "join", "hooks", "power_sgd", "fsdp2", "dtensor", "pipeline"]
MORE = ["sparse_gradients", "compiled", "checkpoints"]
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"],
    "numbacoll": ["numbacoll", "run", "-n"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "size", "names"),
    [("torchrun", 2, NAMES), ("numbacoll", 3, NAMES + MORE), ("numbacoll", 4, ["dtensor"])],
    ids=["torchrun-2", "numbacoll-3", "numbacoll-4"],
)
def test_losses_and_weights_agree_with_gloos(make_hosts, tmp_path, launcher, size, names):
    """In a network namespace, since PyTorch's store listens on every interface."""
    line = [*make_hosts(1).prefix(0), sys.executable, "-m", *LAUNCHERS[launcher], str(size), PROGRAMS, *names]
    result = subprocess.run(
        line,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CHECKPOINTS": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert [result.stdout.count(f"{name} agrees") for name in names] == [size] * len(names)
