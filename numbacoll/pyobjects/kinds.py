"""What kind of thing an argument is. Python decides that once for each type."""

import sys
from typing import Any

import numpy as np

from ..arrays import trees
from ..arrays.intake import NUMBERS
from ..jit import linker
from ..jit.functions import callback, constant, inline
from ..jit.structs import PyObject, Struct
from ..kernels.cpu.reductions import OPS_BY_NAME, Op, record_of
from ..numerics import ops
from . import capi as py
from . import dlpack
from .arena import Arena, adopt

# How `describe` gets at an argument's memory.
NDARRAY, SCALAR, CUPY, DLPACK, THROUGH_PYTHON = range(5)

_IMMUTABLE = ("jax", "jaxlib", "pyarrow", "tensorflow")


class Kind(Struct):
    reader: int
    is_tensor: bool
    table: dlpack.ExchangeTable  # for a tensor, if it has one
    increment_version: PyObject  # for a tensor: PyTorch's functions of these names
    is_grad_enabled: PyObject
    is_record_array: bool  # so an attribute named `mask` is only a field
    is_opaque_tensor: bool  # a subclass that may give its memory any meaning
    is_immutable: bool  # whatever it says through DLPack
    is_number: bool  # NumPy's float64 and complex128 are Python numbers too
    is_numpy_scalar: bool
    is_container: bool
    is_text_or_none: bool
    is_float: bool  # a real scalar that is no integer, and that a Python float holds exactly


_kinds: dict[type, Kind] = {}
_addresses: dict[type, int] = {}
_KINDS = constant("kinds", _addresses)


def _version_raiser(torch: Any) -> Any:
    """Give the function that takes a list of tensors. PyTorch's own does so from 2.5."""
    increment = torch.autograd.graph.increment_version
    return increment if torch.__version__ >= "2.5" else lambda tensors: list(map(increment, tensors))


@callback
def _classify(cls: Any) -> Kind:
    kind, torch, cupy = Kind.new(), sys.modules.get("torch"), sys.modules.get("cupy")
    kind.is_number, kind.is_numpy_scalar = issubclass(cls, NUMBERS), issubclass(cls, np.generic)
    kind.is_container = issubclass(cls, trees.CONTAINERS)
    kind.is_text_or_none = issubclass(cls, str | None)
    kind.is_immutable = any(base.__module__.partition(".")[0] in _IMMUTABLE for base in cls.__mro__)
    kind.is_record_array = issubclass(cls, np.recarray) and not hasattr(cls, "mask")
    kind.is_float = issubclass(cls, float | np.float32 | np.float16)
    if torch and cls in (torch.Tensor, torch.nn.Parameter):  # other subclasses may redefine their values
        kind.table = dlpack.table_of(cls)
    if torch and issubclass(cls, torch.Tensor):
        kind.is_tensor = True
        kind.increment_version = PyObject(linker.keep_for_ever(_version_raiser(torch)))
        kind.is_grad_enabled = PyObject(linker.keep_for_ever(torch.is_grad_enabled))
        kind.is_opaque_tensor = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    readers = {
        NDARRAY: issubclass(cls, np.ndarray),
        SCALAR: kind.is_number or kind.is_numpy_scalar,
        CUPY: cupy and issubclass(cls, cupy.ndarray),
        DLPACK: hasattr(cls, "__dlpack__"),
    }
    kind.reader = next((reader for reader, applies in readers.items() if applies), THROUGH_PYTHON)
    kind = _kinds.setdefault(cls, kind)
    _addresses[cls] = kind.address
    return kind


@inline
def kind_of(x: PyObject) -> Kind:
    kind = Kind(py.recall(_KINDS, py.type_of(x)))
    return kind if kind else _classify(py.type_of(x))


_BUILT_IN = constant("ops", OPS_BY_NAME)


@callback
def _bound(op: Any) -> Any:
    """Give the address of its record, with what keeps that alive."""
    if isinstance(op, ops.Reducer):
        op = op.bound()
    elif not isinstance(op, ops.BoundReducer):
        ops.check_name(op)
    return record_of(op).address, op


@inline
def op_of(arena: Arena, given: PyObject) -> Op:
    is_name = py.is_subtype(py.type_of(given), py.STR)  # a list has no hash
    op = Op(py.recall(_BUILT_IN, given) if is_name else 0)
    return op if op else Op(py.as_word(py.tuple_item(adopt(arena, _bound(given)), 0)))
