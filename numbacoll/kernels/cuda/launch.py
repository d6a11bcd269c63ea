"""Loading and launching GPU kernels, through CuPy's driver calls. Nothing here synchronises."""

import functools

import numpy as np

from ...arrays import gpu
from ...arrays.device import DeviceArray
from ...jit import cache
from ..jobs import Job
from . import plans, streams
from .plans import Variant

BLOCK = 256
MAX_BLOCKS = 1 << 15
MAJOR, MINOR = 75, 76  # cudaDevAttrComputeCapability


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
    cuda = gpu.cuda()
    capability = (
        cuda.runtime.deviceGetAttribute(MAJOR, index),
        cuda.runtime.deviceGetAttribute(MINOR, index),
    )
    image = cubin(variant, capability)
    with gpu.selected(index):
        return cuda.driver.moduleGetFunction(cuda.driver.moduleLoadData(image), plans.ENTRY)


class Launch:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.out, DeviceArray)
        self.index = job.out.device[1]
        self.variant, words = plans.plan(job)
        self._function = _function(self.variant, self.index)
        self._blocks = min(MAX_BLOCKS, max(1, -(-words[plans.GROUPS] // BLOCK)))
        self.words = np.array(words, np.uint64)
        self._launch, self._current_stream = gpu.cuda().driver.launchKernel, gpu.cuda().get_current_stream

    def enqueue(self, parameters: int, stream: int) -> None:
        """With its device selected. `parameters` is the address of a pointer to each word."""
        self._launch(self._function, self._blocks, 1, 1, BLOCK, 1, 1, 0, stream, parameters, 0)

    def submit(self, parameters: int, handles: streams.Handles) -> None:
        if handles or streams.playing_now.routes:
            return self._submit_by(streams.route_for(self.index, handles), parameters)
        before = gpu.select(self.index)  # for CuPy's arrays alone, a route would add a quarter to the time
        try:
            stream = self._current_stream(self.index).ptr
            return self._launch(self._function, self._blocks, 1, 1, BLOCK, 1, 1, 0, stream, parameters, 0)
        finally:
            if before is not None:
                gpu.restore(before)

    def _submit_by(self, route: streams.Route, parameters: int) -> None:
        before = route.enter()
        try:
            self.enqueue(parameters, route.stream)
        finally:
            route.leave(before)


class JobLaunch(Launch):
    """It runs the job wherever the job's arrays point by then."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._parameters = self.words.ctypes.data + 8 * np.arange(len(self.words))
        self._address = self._parameters.ctypes.data
        self._arrays = [
            (place := self.variant.operand(k), x, int(self.words[place].view(np.int64)) - x.pointer)
            for k, x in enumerate((job.out, *job.inputs))
            if isinstance(x, DeviceArray)
        ]

    def set_number(self, operand: int, value: np.generic) -> None:
        """One of up to 8 bytes."""
        self.words[self.variant.operand(operand)] = plans.number_words(value)[0]

    def __call__(self, stream: int) -> None:
        for place, array, shift in self._arrays:
            self.words[place] = array.pointer + shift
        self.enqueue(self._address, stream)
