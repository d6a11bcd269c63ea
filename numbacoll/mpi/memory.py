"""From a program's object to the bytes that it has; `MPI.buffer`; and the markers such as `IN_PLACE`."""

import ctypes
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..pyobjects import dlpack
from ..pyobjects.capi import pointer_in
from ..system import linux
from .exceptions import refuse
from .handles import predefined

ANYWHERE = 0, 1 << 63
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "E", 5: "c", 6: "b"}  # "E" is bfloat16


class _Marker:
    def __init__(self, name: str, address: int) -> None:
        self._name, self._address, predefined[name] = name, address, self

    def __int__(self) -> int:
        return self._address

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


BOTTOM, IN_PLACE = _Marker("BOTTOM", 0), _Marker("IN_PLACE", 1)
BUFFER_AUTOMATIC = _Marker("BUFFER_AUTOMATIC", 2)


class Memory(NamedTuple):
    owner: Any  # which keeps it where it is
    address: int
    size: int
    is_readonly: bool
    code: str  # of its elements
    limits: tuple[int, int]  # of the array that it is a view of, since a datatype may reach beyond the view


def _require_contiguous(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> None:
    if min(shape, default=0) < 0:
        raise BufferError(f"the buffer's shape {tuple(shape)} has a negative length")
    if strides is None or not all(shape):
        return
    axes = [(length, stride) for length, stride in zip(shape, strides) if length > 1]
    for order in (axes[::-1], axes):
        steps = itertools.accumulate((length for length, _ in order), operator.mul, initial=itemsize)
        if all(stride == step for (_, stride), step in zip(order, steps)):
            return
    raise BufferError("the buffer is not contiguous; pass a copy, or describe it with a datatype")


def _limits(view: Any) -> tuple[int, int]:
    """Give the bounds of the whole object that a contiguous array or memoryview is part of."""
    while True:
        if isinstance(view, buffer) and view.obj is None:
            return ANYWHERE
        base = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
        if not isinstance(base, np.ndarray | memoryview | bytes | bytearray):
            break
        view = base
    if isinstance(view, bytes | bytearray | memoryview):
        view = np.asarray(memoryview(view).cast("B") if memoryview(view).c_contiguous else view)
    return np.lib.array_utils.byte_bounds(view.view(np.ndarray))


def _of_array(array: Any, code: str) -> Memory:
    if not array.flags.forc:
        _require_contiguous(array.shape, array.strides, array.itemsize)
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects is no buffer; send it with the methods in lower case")
    address, size = array.ctypes.data, array.nbytes
    is_whole = array.base is None and type(array) is np.ndarray
    limits = (address, address + size) if is_whole else _limits(array)
    return Memory(array, address, size, not array.flags.writeable, code, limits)


def _of_view(view: memoryview) -> Memory:
    _require_contiguous(view.shape or (), view.strides, view.itemsize)
    array = np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view)
    return _of_array(array, view.format.lstrip("@=<|"))


def _of_device(
    thing: Any, address: int, size: int, is_readonly: bool, code: str, may_be_on_a_gpu: bool = True
) -> Memory:
    if size and may_be_on_a_gpu and not linux.can_read(address):
        refuse(f"Passing a {type(thing).__name__}", "buffers in a GPU's own memory; copy it to the host")
    return Memory(thing, address, size, is_readonly, code, (address, address + size))


def _of_dlpack(thing: Any) -> Memory:
    if hasattr(thing, "is_neg") and (thing.is_neg() or thing.is_conj()):
        raise BufferError("the tensor is lazily negated or conjugated; resolve that first")
    device, _ = map(operator.index, thing.__dlpack_device__())
    options: dict[str, Any] = {} if device == dlpack.ON_CPU else {"stream": -1}
    try:
        capsule = thing.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # an exporter from before DLPack had versions
        capsule = thing.__dlpack__(**options)
    is_readonly = False
    if '"dltensor_versioned"' in repr(capsule):
        if (whole := dlpack.Versioned(pointer_in(capsule, b"dltensor_versioned"))).major != 1:
            raise BufferError(f"the buffer has version {whole.major} of DLPack, and not 1")
        tensor, is_readonly = whole.tensor, bool(whole.flags & dlpack.READ_ONLY)
    elif '"dltensor"' in repr(capsule):
        tensor = dlpack.Tensor(pointer_in(capsule, b"dltensor"))
    else:
        raise BufferError(f"__dlpack__ has given {capsule!r}, which is no unused tensor")
    if tensor.ndim < 0 or (tensor.ndim and not tensor.shape):
        raise BufferError("the buffer's DLPack tensor has no shape")
    shape, itemsize = tensor.shape.first(tensor.ndim), tensor.bits * tensor.lanes // 8
    _require_contiguous(shape, tensor.strides.first(tensor.ndim) if tensor.strides else None, 1)
    kind = _DLPACK_KINDS.get(tensor.code) if tensor.lanes == 1 else None
    kind = "c" if tensor.lanes == 2 and _DLPACK_KINDS.get(tensor.code) == "f" else kind
    code = "B" if kind is None else kind if kind == "E" else f"{kind}{itemsize}"
    address, size = tensor.data + tensor.byte_offset, math.prod(shape) * itemsize
    memory = _of_device(thing, address, size, is_readonly, code, device != dlpack.ON_CPU)
    limits = memory.limits
    if hasattr(thing, "untyped_storage"):
        limits = (storage := thing.untyped_storage()).data_ptr(), storage.data_ptr() + storage.nbytes()
    return memory._replace(owner=(capsule, thing), limits=limits)


def _of_interface(thing: Any) -> Memory:
    interface = thing.__cuda_array_interface__
    (address, is_readonly), shape, text = interface["data"], tuple(interface["shape"]), interface["typestr"]
    if interface.get("mask") is not None:
        raise BufferError("the buffer has a mask")
    itemsize, code = int(text[2:]), text.lstrip("=<|")
    _require_contiguous(shape, interface.get("strides"), itemsize)
    return _of_device(thing, address, math.prod(shape) * itemsize, is_readonly, "B" if "V" in code else code)


def memory_of(thing: Any, writes: bool) -> Memory:
    """Describe an object's bytes, which must be contiguous in C's order or in Fortran's."""
    if thing is None or thing is BOTTOM:
        return Memory(thing, 0, 0, False, "B", ANYWHERE if thing else (0, 0))
    if isinstance(thing, np.ndarray):
        code = thing.dtype.char if thing.dtype.kind not in "SU" else thing.dtype.str[1:]
        memory = _of_array(thing, code if thing.dtype.isnative else f">{code}")
    elif hasattr(thing, "__dlpack__"):
        memory = _of_dlpack(thing)
    elif hasattr(thing, "__cuda_array_interface__"):
        memory = _of_interface(thing)
    else:
        try:
            memory = _of_view(memoryview(thing))
        except TypeError:
            remedy = "; send other objects with the methods in lower case"
            raise TypeError(
                f"expected an array or another buffer, not {type(thing).__name__}{remedy}"
            ) from None
    if writes and memory.is_readonly:
        raise BufferError("the buffer is read-only, and this call writes to it")
    return memory


class buffer(np.ndarray):
    """Raw bytes. It is an array only since a class in Python 3.11 has no other way to export them."""

    obj: Any = None
    _address: int
    format = "B"

    def __new__(cls, *given: Any) -> Self:
        return cls.frombuffer(*given) if given else cls.fromaddress(0, 0)

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False, _owner: Any = None) -> Self:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there is no buffer of {nbytes} bytes at the address {address}")
        exported: Any = (ctypes.c_ubyte * nbytes).from_address(address or id(cls))
        exported.owner = _owner  # NumPy's views of it hold only this
        made = np.frombuffer(exported, np.uint8).view(cls)
        made.flags.writeable, made._address = not readonly, address
        return made

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        if obj is None:
            raise TypeError("expected a buffer, not None")
        memory = memory_of(obj, False)
        made = cls.fromaddress(memory.address, memory.size, readonly or memory.is_readonly, memory.owner)
        made.obj = obj.obj if isinstance(obj, buffer) else obj
        return made

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls.frombuffer((np.zeros if clear else np.empty)(operator.index(nbytes), np.uint8))

    address = property(lambda self: getattr(self, "_address", self.ctypes.data))
    readonly = property(lambda self: not self.flags.writeable)

    def __getitem__(self, item: Any) -> Any:
        if not isinstance(item, slice):
            return self.data[operator.index(item)]
        if item.step not in (None, 1):
            raise IndexError("a buffer's slice has no step")
        part: Any = super().__getitem__(item)
        part.obj = self.obj
        return part

    def __setitem__(self, item: Any, value: Any) -> None:
        target = (self[item] if isinstance(item, slice) else self).data
        if not isinstance(item, slice):
            target[operator.index(item)] = value
        else:
            target[:] = bytes([value]) * len(target) if isinstance(value, int) else buffer(value).data

    def __iter__(self) -> Any:
        return iter(self.data)

    def __bool__(self) -> bool:
        return len(self) > 0

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def cast(self, format: Any, *shape: Any) -> memoryview:
        return self.data.cast(format, *shape)

    def tobytes(self, order: Any = None) -> bytes:
        return bytes(self.data)

    def toreadonly(self) -> Self:
        return self.frombuffer(self, True)

    def release(self) -> None:
        """Do nothing. The memory is let go of with the last reference to this object."""


def Get_address(location: Any) -> int:
    return int(location) if isinstance(location, _Marker) else memory_of(location, False).address
