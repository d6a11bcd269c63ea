"""Telling from PyTorch's own structs that a tensor is an ordinary one. Its methods take ten times as long.

Those structs are private, so their fields are looked for in a sample. If one is not found, or a tensor is
anything but ordinary, the methods decide.
"""

from typing import Any

import numpy as np

from ..jit.functions import inline
from ..jit.structs import PyObject, Struct, Words

_SAMPLE_BYTES = 4937  # unlike any other word nearby


class Fields(Struct):
    """Each place is in words."""

    implementation: int  # in the Python object
    storage: int  # these two in the implementation
    keys: int
    start: int  # and these in the storage
    length: int
    plain_keys: int  # the dispatch keys of a dense CPU tensor that is not lazy; 0 if a field was not found


def _place_of(value: int, address: int, most: int) -> int:
    """It reads no further than the value."""
    for place in range(most):
        if Words(address)[place] == value:
            return place
    raise LookupError


def find(torch: Any, fields: Fields) -> None:
    try:
        with torch.inference_mode(False):
            sample = torch.from_numpy(np.empty(_SAMPLE_BYTES, np.uint8))
        storage, keys = sample.untyped_storage(), torch._C._dispatch_keys(sample).raw_repr()
        fields.implementation = _place_of(sample._cdata, id(sample), type(sample).__basicsize__ // 8)
        fields.storage = _place_of(storage._cdata, sample._cdata, 8)
        fields.keys = _place_of(keys, sample._cdata, 24)
        fields.start = _place_of(sample.data_ptr(), storage._cdata, 8)
        fields.length = _place_of(_SAMPLE_BYTES, storage._cdata, 10)
    except (AttributeError, LookupError):
        return
    fields.plain_keys = keys if type(sample) is torch.Tensor else 0


@inline
def is_ordinary(fields: Fields, tensor: PyObject, end: int) -> bool:
    """Its memory holds its values, and its storage reaches the address `end`."""
    if not fields.plain_keys:
        return False
    implementation = Words(Words(tensor.address)[fields.implementation])
    storage = Words(implementation[fields.storage])
    if implementation[fields.keys] & ~fields.plain_keys or not storage:
        return False
    return storage[fields.start] != 0 and end <= storage[fields.start] + storage[fields.length]
