"""The array libraries whose arrays a state may hold: how each copies, overwrites, exports and makes one."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import gpu
from ..numerics import dtypes
from ..numerics.dtypes import DType

Device = Callable[[], int] | None  # gives this rank's GPU; None for the host
Place = tuple[int, tuple[int, int]]

_WORDS = {1: "uint8", 2: "int16"}  # by an element's size; any other has whole words of 32 bits
_WIDTH = 1021  # it is odd, so that a change of every sign shows


class Spec(NamedTuple):
    """All that it takes to make an array again, but for its elements."""

    library: str
    dtype: DType
    shape: tuple[int, ...]
    is_on_gpu: bool
    detail: str  # the library's own

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}{' on cuda' * self.is_on_gpu}"


def bytes_of(array: np.ndarray) -> np.ndarray:
    """Give an array's bytes in C order, where they lie if that is their order."""
    return np.ascontiguousarray(array).reshape(math.prod(array.shape)).view(np.uint8)


class NumPy:
    def spec(self, x: Any) -> Spec:
        return Spec(type(self).__name__, x.dtype, tuple(x.shape), self.is_on_gpu(x), "")

    def is_on_gpu(self, x: Any) -> bool:
        return False

    def can_write(self, x: Any) -> bool:
        return bool(x.flags.writeable)

    def copy(self, x: Any) -> Any:
        return np.array(x)

    def assign(self, target: Any, source: Any) -> Any:
        """Give the target with the source's values; or, if it cannot take them, an array that has them."""
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        if is_alike and target.flags.writeable:
            target[...] = source
        elif not is_alike or not np.array_equal(bytes_of(target), bytes_of(source)):
            (made := self.copy(source)).flags.writeable = target.flags.writeable
            return made
        return target

    def to_host(self, x: Any) -> np.ndarray:
        """Give an array's elements to NumPy, where they lie if that is on the host."""
        return np.asarray(x)

    def from_host(self, array: np.ndarray, spec: Spec, device: Device) -> Any:
        """Give an array of this library, which on the host may have the same memory."""
        return array

    def place(self, x: Any) -> Place:
        """Give the address of an array's first element, and the address and bytes of its allocation."""
        owner = x
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return x.ctypes.data, (owner.ctypes.data, owner.nbytes)

    def _words(self, x: Any) -> Any:
        raise NotImplementedError

    def summary(self, x: Any) -> np.ndarray:
        """Give an array on the host that changes whenever this one does, and is small if this is on a GPU."""
        if not self.is_on_gpu(x) or not np.prod(x.shape):
            return self.to_host(x)
        words = self._words(x)
        whole = words.shape[0] // _WIDTH * _WIDTH
        rows = words[:whole].reshape(whole // _WIDTH, _WIDTH)
        sums = [rows.sum(axis, dtype=words.dtype) for axis in range(2 * bool(whole))]
        return np.concatenate([self.to_host(part) for part in (*sums, words[whole:])])


class Torch(NumPy):
    def spec(self, x: Any) -> Spec:
        is_parameter = isinstance(x, sys.modules["torch"].nn.Parameter)
        detail = "parameter " * is_parameter + "requires_grad" * (x.requires_grad and x.is_leaf)
        dtype = dtypes.named(str(x.dtype).removeprefix("torch."))
        return Spec("Torch", dtype, tuple(x.shape), self.is_on_gpu(x), detail)

    def is_on_gpu(self, x: Any) -> bool:
        return bool(x.is_cuda)

    def can_write(self, x: Any) -> bool:
        return True

    def copy(self, x: Any) -> Any:
        return x.data.clone()

    def assign(self, target: Any, source: Any) -> Any:
        if (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device):
            target.data.copy_(source.data)
        else:
            target.data = self.copy(source)
        sys.modules["torch"].autograd.graph.increment_version(target)
        return target

    def to_host(self, x: Any) -> np.ndarray:
        dtype, tensor = self.spec(x).dtype, x.data.cpu()
        if dtype.type.__module__ == "ml_dtypes":  # PyTorch gives NumPy none of those
            tensor = tensor.view(getattr(sys.modules["torch"], _WORDS[dtype.itemsize]))
        return tensor.numpy().view(dtype)

    def from_host(self, array: np.ndarray, spec: Spec, device: Device) -> Any:
        import torch

        words = array.view(_WORDS[array.itemsize]) if array.dtype.type.__module__ == "ml_dtypes" else array
        tensor = torch.from_numpy(words).view(getattr(torch, array.dtype.name))
        tensor = tensor.to(f"cuda:{device()}") if device else tensor
        if "parameter" in spec.detail:
            tensor = torch.nn.Parameter(tensor, False)
        return tensor.requires_grad_("requires_grad" in spec.detail)

    def place(self, x: Any) -> Place:
        return x.data_ptr(), (x.untyped_storage().data_ptr(), x.untyped_storage().nbytes())

    def _words(self, x: Any) -> Any:
        return (
            x.data.contiguous().view(-1).view(getattr(sys.modules["torch"], _WORDS.get(x.itemsize, "int32")))
        )


class CuPy(NumPy):
    """It also serves whatever else has the CUDA array interface. Copies go on CuPy's current stream."""

    def _view(self, x: Any) -> Any:
        return x if gpu.is_cupy(x) else gpu.cupy().asarray(x)

    def spec(self, x: Any) -> Spec:
        return super().spec(self._view(x))

    def is_on_gpu(self, x: Any) -> bool:
        return True

    def can_write(self, x: Any) -> bool:
        return True

    def copy(self, x: Any) -> Any:
        with gpu.selected((view := self._view(x)).data.device_id):
            return view.copy()

    def assign(self, target: Any, source: Any) -> Any:
        with gpu.selected((view := self._view(target)).data.device_id):
            view[...] = self._view(source)
        return target

    def to_host(self, x: Any) -> np.ndarray:
        with gpu.selected((view := self._view(x)).data.device_id):
            return view.get()

    def from_host(self, array: np.ndarray, spec: Spec, device: Device) -> Any:
        if not device:
            return array
        with gpu.selected(device()):
            return gpu.cupy().asarray(array)

    def place(self, x: Any) -> Place:
        owner = view if (view := self._view(x)).base is None else view.base
        return view.data.ptr, (owner.data.ptr, owner.nbytes)

    def _words(self, x: Any) -> Any:
        return (view := self._view(x)).ravel().view(_WORDS.get(view.dtype.itemsize, "int32"))

    def summary(self, x: Any) -> np.ndarray:
        with gpu.selected(self._view(x).data.device_id):
            return super().summary(x)


class Jax(NumPy):
    """Its arrays never change, but a compiled function may consume one, so they are copied too."""

    def _data(self, x: Any) -> Any:
        jax = sys.modules["jax"]
        return jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    def spec(self, x: Any) -> Spec:
        kind = "" if (data := self._data(x)) is x else str(sys.modules["jax"].random.key_impl(x))
        return super().spec(data)._replace(detail=kind)

    def is_on_gpu(self, x: Any) -> bool:
        return any(device.platform != "cpu" for device in x.devices())

    def can_write(self, x: Any) -> bool:
        return False

    def copy(self, x: Any) -> Any:
        return x.copy()

    def assign(self, target: Any, source: Any) -> Any:
        return source.copy()

    def to_host(self, x: Any) -> np.ndarray:
        return np.asarray(self._data(x))

    def from_host(self, array: np.ndarray, spec: Spec, device: Device) -> Any:
        import jax

        with jax.default_device(jax.devices("gpu")[device()] if device else jax.devices("cpu")[0]):
            data = jax.numpy.array(array).block_until_ready()
        return jax.random.wrap_key_data(data, impl=spec.detail) if spec.detail else data

    def _words(self, x: Any) -> Any:
        return (data := self._data(x)).ravel().view(_WORDS.get(data.dtype.itemsize, "int32"))


BY_NAME = {type(library).__name__: library for library in (NumPy(), Torch(), CuPy(), Jax())}


def library_of(x: Any) -> NumPy | None:
    if library := _library_of_type(type(x)):  # type: ignore[arg-type]
        return library
    return BY_NAME["Jax"] if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array) else None


@functools.lru_cache(256)
def _library_of_type(kind: type) -> NumPy | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    applies = {
        "NumPy": issubclass(kind, np.ndarray),
        "Torch": torch and issubclass(kind, torch.Tensor),
        "Jax": jax and issubclass(kind, jax.Array),
        "CuPy": hasattr(kind, "__cuda_array_interface__"),
    }
    return next((BY_NAME[name] for name, does in applies.items() if does), None)


def from_host(array: np.ndarray, spec: Spec, device: Device) -> Any:
    """Make an array of that spec. With no `device`, one that was on a GPU stays on the host."""
    return BY_NAME[spec.library].from_host(array, spec, device if spec.is_on_gpu else None)
