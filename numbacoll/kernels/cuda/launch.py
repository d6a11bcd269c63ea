"""Loading and launching GPU kernels, through CuPy's driver calls. Nothing here synchronises."""

import functools
from collections.abc import Sequence

import numpy as np

from ...arrays import gpu
from ...arrays.device import DeviceArray
from ...jit import cache
from ..jobs import KernelJob
from . import alarms, packing, plans, streams
from .alarms import Alarm
from .packing import Packing
from .plans import BLOCK, Variant

MAX_BLOCKS = 1 << 15
MAJOR, MINOR = 75, 76  # cudaDevAttrComputeCapability


def cubin(variant: Variant | Packing, capability: tuple[int, int]) -> bytes:
    def build() -> bytes:
        from . import compiler

        return compiler.assemble(compiler.ptx(variant, capability), capability)[0]

    return (
        cache.fetch(f"{variant} {capability} {_toolkit()} {cache.of_kernels()}", build)
        if variant.is_builtin
        else build()
    )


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
def _function(variant: Variant | Packing, index: int) -> int:
    cuda = gpu.cuda()
    capability = (
        cuda.runtime.deviceGetAttribute(MAJOR, index),
        cuda.runtime.deviceGetAttribute(MINOR, index),
    )
    image = cubin(variant, capability)
    with gpu.selected(index):
        return cuda.driver.moduleGetFunction(cuda.driver.moduleLoadData(image), plans.ENTRY)


def blocks_for(turns: int) -> int:
    return min(MAX_BLOCKS, max(1, -(-turns // BLOCK)))


class _Kernel:
    """A loaded variant with its words. Called with a stream, it runs wherever its arrays point by then."""

    def __init__(
        self, variant: Variant | Packing, words: list[int], index: int, arrays: dict[int, DeviceArray]
    ) -> None:
        """Prepare a launch from its words. `arrays` are by the place of their pointers among the words."""
        self.index, self.words = index, np.array(words, np.uint64)
        self._function, self._blocks = _function(variant, index), blocks_for(words[plans.TURNS])
        self._launch = gpu.cuda().driver.launchKernel
        self._parameters = self.words.ctypes.data + 8 * np.arange(len(words))
        self._address, self._view = self._parameters.ctypes.data, self.words.data
        self._arrays = [(place, x, (words[place] - x.pointer) % 2**64) for place, x in arrays.items()]

    def enqueue(self, parameters: int, stream: int) -> None:
        """Launch it with its device selected. `parameters` is the address of a pointer to each word."""
        self._launch(self._function, self._blocks, 1, 1, BLOCK, 1, 1, 0, stream, parameters, 0)

    def __call__(self, stream: int) -> None:
        words = self._view
        for place, array, shift in self._arrays:
            words[place] = (array.pointer + shift) % 2**64
        self.enqueue(self._address, stream)


class PackingLaunch(_Kernel):
    def __init__(self, packed: DeviceArray, arrays: Sequence[DeviceArray], inward: bool) -> None:
        places = {packing.PACKED: packed} | {packing.ARRAYS + 2 * i: x for i, x in enumerate(arrays)}
        super().__init__(*packing.plan(packed, arrays, inward), packed.device[1], places)


class Launch(_Kernel):
    def __init__(self, job: KernelJob, alarm: Alarm | None = None) -> None:
        """Prepare a job's launch.

        An exception in a user's function sets the `alarm` off, which by default is that of the device.
        """
        assert isinstance(job.out, DeviceArray)
        self.variant, words = plans.plan(job)
        self.alarm = alarm or alarms.of_device(job.out.device[1])
        if not isinstance(function := job.formula.function, str):
            words[self.variant.alarm :] = self.alarm.address, alarms.number_of(function)
            self.alarm.is_armed = True
        operands = enumerate((job.out, *job.inputs))
        places = {self.variant.operand(k): x for k, x in operands if isinstance(x, DeviceArray)}
        super().__init__(self.variant, words, job.out.device[1], places)
        self._current_stream = gpu.cuda().get_current_stream

    def set_number(self, operand: int, value: np.generic) -> None:
        """Change an operand that is a number of up to 8 bytes."""
        self.words[self.variant.operand(operand)] = plans.number_words(value)[0]

    def submit(self, parameters: int, handles: streams.Handles) -> None:
        """Launch it with other words, on the streams of an elementwise call's arrays."""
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
