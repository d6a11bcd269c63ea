"""Any fixed-size dtype as text that is the same on every rank, and back."""

import functools
import json
import re
from typing import Any

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import DType
from ..numerics.ops import signature

_OF_NUMPY = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?")


def private(dtype: DType) -> DType:
    """Give a dtype that stays as it is when someone renames the fields of this one, or the reverse."""
    return dtype if dtype.base.names is None else dtype.newbyteorder("|")


def _described(dtype: DType) -> Any:
    if dtype.subdtype:
        return [_described(dtype.base), dtype.shape]
    if dtype.fields is None or dtype.names is None:
        return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_described(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def _built(description: Any) -> DType:
    if isinstance(description, dict):
        fields: Any = description | {"formats": list(map(_built, description["formats"]))}
        return np.dtype(fields)
    if isinstance(description, list):
        return np.dtype((_built(description[0]), tuple(description[1])))
    return np.dtype(description) if _OF_NUMPY.fullmatch(description) else dtypes.of_ml_dtypes(description)


def decode(text: str) -> DType:
    """Give the dtype of that text, which never holds Python objects."""
    return private(_decoded(text))


@functools.lru_cache(256)
def _decoded(text: str) -> DType:
    try:
        return _built(json.loads(text))
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{text[:80]!r} is not a dtype") from error


def encode(dtype: DType) -> str | None:
    """Give None unless it is NumPy's or one of `ml_dtypes`, and an element's bytes are all of its value."""
    return _encoded(private(dtype))


@functools.lru_cache(256)
def _encoded(dtype: DType) -> str | None:
    try:
        text = json.dumps(_described(dtype))
        return text if _decoded(text) == dtype else None
    except (TypeError, ValueError):
        return None


def signature_of(dtype: DType) -> int:
    """Give the number by which ranks compare a dtype: its row in the table of dtypes, or else a hash."""
    return (
        dtypes.NAMES.index(dtypes.name(dtype)) if dtypes.is_numeric(dtype) else signature(str(encode(dtype)))
    )


def check_movable(dtype: DType, label: object) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"{label} has dtype {dtype}, whose elements only point to their values; "
            "pass its .tolist() to broadcast_object or allgather_object"
        )
    if not dtype.itemsize or not encode(dtype):
        raise TypeError(f"{label} has dtype {dtype}, which numbacoll does not take; view it as bytes")


def has_gaps(dtype: DType) -> bool:
    """Tell whether some bytes of an element belong to none of its fields."""
    parts = [dtype[name] for name in dtype.names or ()]
    return bool(parts) and sum(part.itemsize for part in parts) < dtype.itemsize
