"""The GPU example, on two ranks: through NCCL, and on one GPU."""

import os
import sys
from pathlib import Path

import pytest

from ranks import command

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_digits_train_as_on_the_cpu(on_gpu, monkeypatch):
    def work(comm):
        import train_digits_gpu

        return train_digits_gpu.train(comm)

    monkeypatch.syspath_prepend(EXAMPLES)
    assert on_gpu(work, 2) == [True, True]


@pytest.mark.slow
def test_the_command_runs_it_on_a_laptop_with_one_gpu(device):
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "DOUBLE_GPUS": "1", "CUDA_VISIBLE_DEVICES": "0"}
    result = command("run", "-n", 2, EXAMPLES / "train_digits_gpu.py", env=env)
    assert result.returncode == 0 and "differ from those of the same job" in result.stdout, result.stderr
