"""Other frameworks end with Gloo's weights. `tools/platforms torch-newest` installs them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).with_name("frameworks.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package", "size", "backend"),
    [
        ("lightning", "lightning", 2, "numbacoll"),
        ("lightning", "lightning", 2, "gloo"),
        ("accelerate", "accelerate", 2, "gloo"),
        ("trainer", "transformers", 2, "gloo"),
        ("torchft", "torchft", 3, "numbacoll"),
    ],
)
def test_a_framework_ends_with_gloos_weights(make_hosts, tmp_path, name, package, size, backend):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    launcher = [*make_hosts(1).prefix(0), sys.executable, "-m", "numbacoll", "run", "-n", str(size)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}

    def weights(served_by, backend, *options):
        (folder := tmp_path / served_by).mkdir()
        line = [*launcher, *options, PROGRAMS, name, backend, folder]
        result = subprocess.run(line, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert result.stdout.replace("torchft-", "").count(f"served by {served_by}") == 2, result.stdout
        return [torch.load(folder / f"{rank}.pt") for rank in range(2)]

    ours = weights("numbacoll", backend, *["--as", "gloo"] * (backend == "gloo"))
    tolerance = 1e-6 * (size > 2)  # a sum of two has only one order
    torch.testing.assert_close(ours, weights("gloo", "gloo"), rtol=0, atol=tolerance)
