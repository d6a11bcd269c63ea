"""A test double of the parts of CuPy that numbacoll uses. Device memory is host memory.

Streams are threads, so work really is asynchronous. Kernels are the product's own bodies, compiled
for the CPU and run over their whole grid. NCCL is a mesh of Unix sockets between real ranks.
"""

import types

import numpy as np

from . import cuda
from .cuda import runtime

__version__ = "double"


class ndarray:
    def __init__(self, memory, device):
        self._memory, self._device = memory, device
        self.shape, self.strides, self.dtype = memory.shape, memory.strides, memory.dtype
        self.size, self.ndim, self.nbytes = memory.size, memory.ndim, memory.nbytes
        self.data = types.SimpleNamespace(ptr=memory.ctypes.data, device_id=device)

    def __del__(self):
        """As CuPy's pool does, keep the memory until the current stream has passed this point."""
        runtime.enqueue(cuda.get_current_stream().ptr, lambda memory=self._memory: None, capturable=False)

    def _like(self, memory):
        return ndarray(memory, self._device)

    def __getitem__(self, index):
        return self._like(
            self._memory[(*index, ...) if isinstance(index, tuple) and ... not in index else (index, ...)]
        )

    def view(self, dtype):
        return self._like(self._memory.view(dtype))

    def reshape(self, *shape):
        return self._like(self._memory.reshape(*shape))

    @property
    def T(self):
        return self._like(self._memory.T)

    def set(self, values):
        cuda.get_current_stream().synchronize()
        self._memory[...] = values

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._memory.copy()


def empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 256, 0xAB, np.uint8)
    start = -raw.ctypes.data % 256
    return ndarray(raw[start : start + size].view(dtype).reshape(shape), runtime.getDevice())


def asarray(values):
    array = empty(np.shape(values), np.asarray(values).dtype)
    array._memory[...] = values
    return array


def asnumpy(array):
    return array.get()
