"""Each GPU test runs twice: against the double of CuPy, and, marked `gpu`, on a real device."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_arrays

DOUBLES = Path(__file__).parents[1] / "doubles"


@functools.cache
def _gpus():
    """Asked in another process, so that this one never imports CuPy."""
    probe = "from numbacoll.arrays import gpu; print(gpu.device_count())"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    return (int(result.stdout), "") if result.returncode == 0 else (0, result.stderr.splitlines()[-1])


@pytest.fixture
def gpus():
    count, reason = _gpus()
    if not count:
        pytest.skip(reason)
    return count


@pytest.fixture
def double(monkeypatch):
    monkeypatch.syspath_prepend(DOUBLES)


@pytest.fixture(params=["double", pytest.param("gpus", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    request.getfixturevalue(request.param)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


@pytest.fixture
def on_double(double, run_ranks):
    """`on_gpu`, for a test that looks inside the double."""
    return lambda fn, size=1, **options: run_ranks(gpu_arrays.on_own_device, size, fn, **options)


@pytest.fixture
def on_gpu(device, run_ranks):
    """`on_gpu(fn, size)` calls `fn(comm)` in processes whose current device is their rank's."""
    return lambda fn, size=1, **options: run_ranks(gpu_arrays.on_own_device, size, fn, **options)
