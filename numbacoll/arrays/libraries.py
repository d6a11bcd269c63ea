"""The array libraries whose arrays a snapshot can keep: how each copies, overwrites and makes one."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import gpu

Device = Callable[[], int] | None  # gives this rank's GPU; None for the host


class NumPy:
    def dtype_of(self, x: Any) -> Any:
        """Give an array's dtype as plain data."""
        return np.dtype(x.dtype)

    def is_on_gpu(self, x: Any) -> bool:
        return False

    def copy(self, x: Any) -> Any:
        return np.array(x)

    def assign(self, target: Any, source: Any) -> Any:
        """Give the target with the source's values; or, if it cannot be written, an array that has them."""
        if not target.flags.writeable:
            return source.copy()
        target[...] = source
        return target

    def can_receive(self, x: Any) -> bool:
        return bool(x.flags.writeable)

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Device) -> Any:
        return np.empty(shape, dtype)


class Torch(NumPy):
    def dtype_of(self, x: Any) -> Any:
        return str(x.dtype).removeprefix("torch.")

    def is_on_gpu(self, x: Any) -> bool:
        return bool(x.is_cuda)

    def copy(self, x: Any) -> Any:
        return x.data.clone()

    def assign(self, target: Any, source: Any) -> Any:
        target.data.copy_(source.data)
        sys.modules["torch"].autograd.graph.increment_version(target)
        return target

    def can_receive(self, x: Any) -> bool:
        return True

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Device) -> Any:
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{device()}" if device else "cpu")


class CuPy(NumPy):
    """And whatever else has the CUDA array interface. Copies go on CuPy's current stream."""

    def is_on_gpu(self, x: Any) -> bool:
        return True

    def _view(self, x: Any) -> Any:
        return x if gpu.is_cupy(x) else gpu.cupy().asarray(x)

    def copy(self, x: Any) -> Any:
        with gpu.selected((view := self._view(x)).data.device_id):
            return view.copy()

    def assign(self, target: Any, source: Any) -> Any:
        with gpu.selected((view := self._view(target)).data.device_id):
            view[...] = self._view(source)
        return target

    def can_receive(self, x: Any) -> bool:
        return True

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Device) -> Any:
        assert device
        return gpu.empty(shape, dtype, device())


class Jax(NumPy):
    """Its arrays never change, but a compiled function may consume one, so they are copied too."""

    def is_on_gpu(self, x: Any) -> bool:
        return bool(x.device.platform != "cpu")

    def copy(self, x: Any) -> Any:
        return x.copy()

    def assign(self, target: Any, source: Any) -> Any:
        return source.copy()

    def can_receive(self, x: Any) -> bool:
        return False

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Device) -> Any:
        import jax

        place = jax.devices("gpu")[device()] if device else jax.devices("cpu")[0]
        return jax.numpy.empty(shape, dtype, device=place)


BY_NAME = {type(library).__name__: library for library in (NumPy(), Torch(), CuPy(), Jax())}


def library_of(kind: type) -> NumPy | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    applies = {
        "NumPy": issubclass(kind, np.ndarray),
        "Torch": torch and issubclass(kind, torch.Tensor),
        "Jax": jax and issubclass(kind, jax.Array),
        "CuPy": hasattr(kind, "__cuda_array_interface__"),
    }
    return next((BY_NAME[name] for name, does in applies.items() if does), None)
