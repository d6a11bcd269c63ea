"""A test double of the parts of CuPy that numbacoll uses. Device memory is host memory.

Streams are threads, so work really is asynchronous. Kernels are the product's own bodies, compiled
for the CPU and run over their whole grid. NCCL is a mesh of Unix sockets between real ranks.
"""

import collections
import ctypes
import types

import numpy as np

from numbacoll.pyobjects import dlpack

from . import cuda
from .cuda import runtime

__version__ = "14.0.0+double"

_pools = collections.defaultdict(list)


class _Block:
    """As in CuPy, freed memory goes straight back to the pool of the stream that it was allocated on."""

    def __init__(self, size):
        self.device = runtime.getDevice()
        self._pool = _pools[runtime.lane_of(cuda.get_current_stream().ptr), size]
        self.bytes = self._pool.pop() if self._pool else runtime.allocate(size)

    def __del__(self):
        self._pool.append(self.bytes)


class ndarray:
    def __init__(self, memory, block, base=None):
        self._memory, self._block, self.base = memory, block, base
        self.shape, self.strides, self.dtype = memory.shape, memory.strides, memory.dtype
        self.size, self.ndim, self.nbytes = memory.size, memory.ndim, memory.nbytes
        self.data = types.SimpleNamespace(ptr=memory.ctypes.data, device_id=block.device)

    def _like(self, memory):
        return ndarray(memory, self._block, self if self.base is None else self.base)

    def __getitem__(self, index):
        return self._like(
            self._memory[(*index, ...) if isinstance(index, tuple) and ... not in index else (index, ...)]
        )

    def __setitem__(self, index, other):
        target, source = self._memory[index], other._memory
        runtime.enqueue(cuda.get_current_stream().ptr, lambda: np.copyto(target, source))

    def copy(self):
        twin = empty(self.shape, self.dtype)
        twin[...] = self
        return twin

    def view(self, kind):
        if isinstance(kind, type) and issubclass(kind, ndarray):
            return kind(self._memory, self._block)
        return self._like(self._memory.view(kind))

    def reshape(self, *shape):
        return self._like(self._memory.reshape(*shape))

    def ravel(self):
        return (self if self._memory.flags.c_contiguous else self.copy()).reshape(-1)

    def sum(self, axis, dtype):
        result, memory = empty(self.shape[:axis] + self.shape[axis + 1 :], dtype), self._memory
        target = result._memory
        runtime.enqueue(cuda.get_current_stream().ptr, lambda: np.sum(memory, axis, dtype, target))
        return result

    @property
    def T(self):
        return self._like(self._memory.T)

    def transpose(self, axes):
        return self._like(self._memory.transpose(axes))

    def set(self, values):
        memory, values = self._memory, np.array(values)
        runtime.enqueue(cuda.get_current_stream().ptr, lambda: np.copyto(memory, values))

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._memory.copy()

    @property
    def __cuda_array_interface__(self):
        return self._memory.__array_interface__ | {"stream": cuda.get_current_stream().ptr or 1}

    def __dlpack_device__(self):
        return dlpack.ON_CUDA, self._block.device

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0 and max_version
        if stream != -1:
            runtime.eventRecord(event := runtime.eventCreateWithFlags(0), cuda.get_current_stream().ptr)
            runtime.streamWaitEvent(stream or 1, event)
        capsule = self._memory.__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        tensor.device_type, tensor.device_index = self.__dlpack_device__()
        return capsule


def tensor_in(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return dlpack.Versioned(address).tensor


def empty(shape, dtype):
    block = _Block(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(block.bytes.view(dtype).reshape(shape), block)


def asarray(values):
    array = empty(np.shape(values), np.asarray(values).dtype)
    array.set(values)
    return array


def asnumpy(array):
    return array.get()
