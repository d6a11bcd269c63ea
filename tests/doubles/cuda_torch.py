"""A double of PyTorch's CUDA tensors, over that of CuPy. Tests put it in `sys.modules` as `torch`."""

import ctypes
import threading
import types

import cupy

from numbacoll.pyobjects import dlpack

__version__ = "2.9"

_current = threading.local()


def use_stream(stream):
    _current.stream = stream


def _current_stream(device=None):
    return types.SimpleNamespace(cuda_stream=getattr(_current, "stream", cupy.cuda.Stream.null).ptr)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def _describe(tensor, out):
    ctypes.memmove(out, cupy.tensor_in(tensor.capsule).address, dlpack.Tensor.BYTES)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
def _work_stream(kind, device, out):
    out[0] = _current_stream(device).cuda_stream
    return 0


_table, _NAME = dlpack.ExchangeTable.new(), b"dlpack_exchange_api"
_table.major = 1
_table.export, _table.current_stream = (
    ctypes.cast(f, ctypes.c_void_p).value for f in (_describe, _work_stream)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)


class Tensor:
    __dlpack_c_exchange_api__ = _new_capsule(("PyCapsule_New", ctypes.pythonapi))(_table.address, _NAME, None)
    __torch_dispatch__, requires_grad = None, False

    def __init__(self, array):
        self.array, self.capsule = array, array.__dlpack__(stream=-1, max_version=(1, 0))

    def is_neg(self):
        return False

    def untyped_storage(self):
        return types.SimpleNamespace(data_ptr=lambda: self.array.data.ptr, nbytes=lambda: 1 << 40)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream == -1
        if self.array.data.device_id != cupy.cuda.runtime.getDevice():
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return self.array.__dlpack__(stream=stream, max_version=max_version)


def is_grad_enabled():
    return True


autograd = types.SimpleNamespace(graph=types.SimpleNamespace(increment_version=lambda tensors: None))
nn = types.SimpleNamespace(Parameter=type("Parameter", (Tensor,), {}))
cuda = types.SimpleNamespace(current_stream=_current_stream, device=cupy.cuda.Device)
