"""Loading and launching GPU kernels, through CuPy's driver calls. Nothing here synchronises."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays import gpu
from ...arrays.device import DeviceArray
from ...jit import cache
from ..jobs import Job
from . import plans, streams
from .plans import Variant

BLOCK = 256
MAX_BLOCKS = 1 << 15
_MAJOR, _MINOR = 75, 76  # cudaDevAttrComputeCapability


def cubin(variant: Variant, capability: tuple[int, int]) -> bytes:
    def build() -> bytes:
        from . import compiler

        return compiler.assemble(compiler.ptx(variant, capability), capability)[0]

    if not isinstance(variant.formula.function, str):
        return build()
    return cache.fetch(f"{variant} {capability} {_toolkit()}", build)


@functools.cache
def _toolkit() -> str:
    import importlib.metadata  # it is slow to import

    packages = ((d.name, d.version) for d in importlib.metadata.distributions())
    return str(
        sorted(
            p for p in packages if p[0].startswith(("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink", "cupy"))
        )
    )


@functools.cache
def _function(variant: Variant, index: int) -> int:
    gpu.device_count()
    cuda = gpu.cupy().cuda
    capability = (
        cuda.runtime.deviceGetAttribute(_MAJOR, index),
        cuda.runtime.deviceGetAttribute(_MINOR, index),
    )
    image = cubin(variant, capability)
    with streams.using(index, None):
        return cuda.driver.moduleGetFunction(cuda.driver.moduleLoadData(image), plans.ENTRY)


class Launch:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.out, DeviceArray)
        self.index = job.out.device[1]
        self.variant, words = plans.plan(job)
        self._function = _function(self.variant, self.index)
        self._blocks = min(MAX_BLOCKS, max(1, -(-words[plans.GROUPS] // BLOCK)))
        self.words = np.array(words, np.uint64)
        cuda = gpu.cupy().cuda
        self._launch, self._get, self._set = (
            cuda.driver.launchKernel,
            cuda.runtime.getDevice,
            cuda.runtime.setDevice,
        )

    def submit(self, parameters: int, output: Any) -> None:
        """On the stream of the `output` array. `parameters` is the address of a pointer to each word."""
        stream, before = streams.current_on(output, self.index), self._get()
        self._set(self.index)
        try:
            self._launch(self._function, self._blocks, 1, 1, BLOCK, 1, 1, 0, stream, parameters, 0)
        finally:
            if before != self.index:
                self._set(before)


def bind(job: Job) -> Callable[[], None]:
    launch = Launch(job)
    parameters = launch.words.ctypes.data + 8 * np.arange(len(launch.words))
    return lambda: launch.submit(parameters.ctypes.data, job.out)
