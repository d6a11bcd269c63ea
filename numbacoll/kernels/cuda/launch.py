"""Loading and launching GPU kernels, through CuPy's driver calls. Nothing here synchronises."""

import functools
import importlib.metadata
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays import gpu, layout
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
        self._parameters = self.words.ctypes.data + 8 * np.arange(len(words))
        self._address = self._parameters.ctypes.data
        cuda = gpu.cupy().cuda
        self._launch, self._get, self._set = (
            cuda.driver.launchKernel,
            cuda.runtime.getDevice,
            cuda.runtime.setDevice,
        )

    def on(self, stream: int) -> None:
        before = self._get()
        self._set(self.index)
        try:
            self._launch(self._function, self._blocks, 1, 1, BLOCK, 1, 1, 0, stream, self._address, 0)
        finally:
            if before != self.index:
                self._set(before)


def bind(job: Job) -> Callable[[], None]:
    launch = Launch(job)
    return lambda: launch.on(streams.current(job.out))  # type: ignore[arg-type]


def repeater(job: Job, fresh: Any) -> Callable[[Any, tuple[Any, ...]], Any]:
    """Repeat a job on CuPy arrays of the same layout and alignment. It gives None where they may overlap."""
    launch, cupy, lock = Launch(job), gpu.cupy(), threading.Lock()
    index, words = launch.index, launch.words.data
    arrays, numbers = [], []
    for k, x in enumerate((job.out, *job.inputs)):
        at = launch.variant.operand(k)
        if isinstance(x, np.generic):
            numbers.append((k, launch.words[at : at + 2].view(x.dtype)))
        else:
            start, (low, high) = layout.pointer(x), layout.bounds(x)
            twin = (x.shape, x.strides, x.itemsize) == (job.out.shape, job.out.strides, job.out.itemsize)
            arrays.append((k, at, words[at] - start, low - start, high - start, twin))

    def repeat(out: Any, operands: tuple[Any, ...]) -> Any:
        if fresh:
            out = (
                cupy.empty(*fresh)
                if cupy.cuda.runtime.getDevice() == index
                else gpu.empty(fresh[0], fresh[1], index)
            )
        given, base = (out, *operands), out.data.ptr
        first, last = base + arrays[0][3], base + arrays[0][4]
        with lock:  # the driver reads the words with the GIL released
            for k, at, shift, low, high, twin in arrays:
                pointer = given[k].data.ptr
                if pointer + low < last and first < pointer + high and not (twin and pointer == base):
                    return None
                words[at] = pointer + shift
            for k, slot in numbers:
                slot[0] = given[k]
            launch.on(cupy.cuda.get_current_stream(index).ptr)
        return out

    return repeat
