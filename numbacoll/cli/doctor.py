"""`numbacoll doctor`."""

import ctypes
import importlib.metadata
import platform
from collections.abc import Callable

import click

from .. import __version__
from ..arrays import gpu
from ..jit import cache, linker
from ..kernels.cuda.launch import MAJOR, MINOR
from ..system import cores

_FEATURES = ("avx2", "avx512f", "fma", "f16c", "neon", "sve")
_OLDEST_FOR_CUDA_13 = 75


def _versions(*names: str) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def _cpu() -> str:
    name, features = linker.target()
    present = [feature for feature in _FEATURES if f"+{feature}" in features.split(",")]
    extensions = " ".join(present) or "no vector extensions"
    return f"{name}, {cores.available()} cores, {cores.threads()} threads for math; {extensions}"


def _cache() -> str:
    return cache.why_unwritable() or cache.summary()


def _driver_version() -> int:
    """Give the CUDA driver's version, or 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _oldest_gpu() -> int:
    """Give the lowest compute capability here, such as 70; or 0.

    The driver knows it even if CuPy does not work.
    """
    driver, count, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    found = []
    for device in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), MINOR, device)
        found.append(10 * major.value + minor.value)
    return min(found, default=0)


def _devices() -> str:
    runtime = gpu.cupy().cuda.runtime
    found = map(runtime.getDeviceProperties, range(gpu.device_count()))
    return "; ".join(
        f"{i}: {d['name'].decode()}, sm_{d['major']}{d['minor']}, {d['totalGlobalMem'] >> 30} GiB"
        for i, d in enumerate(found)
    )


def _nccl() -> str:
    from ..backends import nccl

    version = nccl.library().get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@click.command()
def doctor() -> None:
    """Report what numbacoll finds on this machine, and what to install."""

    def report(label: str, probe: Callable[[], str]) -> bool:
        try:
            text, found = probe(), True
        except Exception as error:
            text, found = f"not available: {str(error).partition(';')[0]}", False
        click.echo(f"{label:<11}{text}")
        return found

    report("Python", lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    report("Packages", lambda: f"numbacoll {__version__}, " + _versions("numba", "numpy", "ml_dtypes"))
    report("CPU", _cpu)
    report("Cache", _cache)
    driver = _driver_version()
    report(
        "Driver", lambda: f"for CUDA {driver // 1000}.{driver % 1000 // 10}" if driver else "no NVIDIA driver"
    )
    libraries = [
        report("CuPy", lambda: gpu.cupy().__version__),
        report("numba-cuda", lambda: importlib.metadata.version("numba-cuda")),
        report("NCCL", _nccl),
    ]
    devices = report("Devices", _devices)
    if driver < 12000:
        click.echo("\nNumPy arrays work. For GPU arrays, install an NVIDIA driver for CUDA 12 or later.")
    oldest = _oldest_gpu() if driver else 0
    is_old = 0 < oldest < _OLDEST_FOR_CUDA_13
    if is_old:
        click.echo(f"\nCUDA 13 has no code for sm_{oldest}, so this machine needs cu12, whatever its driver.")
    if is_old or not all(libraries) or (driver and not devices):
        extra = "cu12" if is_old or 12000 <= driver < 13000 else "cu13"
        click.echo(f'\nFor GPU arrays: pip install "numbacoll[{extra}]"')
