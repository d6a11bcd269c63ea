"""The scales of the scaled forms: numbers, or one-element arrays that are read when the kernel runs."""

from typing import Any

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import intake
from .intake import Array


def wrapped(value: int) -> np.int64:
    return np.int64((value + 2**63) % 2**64 - 2**63)


def one_element(value: Any, label: str) -> Array:
    array = intake.view(value, label)
    if array.size != 1:
        raise ValueError(f"{label} must be a number or an array of one element, not of shape {array.shape}")
    return array


def scale(value: Any, label: str, work: DType) -> Array | np.generic:
    """A number comes back as a scalar of the `work` dtype, so that a new one never recompiles."""
    if isinstance(value, np.generic):
        dtypes.check(value.dtype, label)
        value = value.item()
    if isinstance(value, int | float):
        if work.kind == "f":
            with np.errstate(over="ignore"):
                return work.type(float(value))
        if isinstance(value, float) and not value.is_integer():
            raise ValueError(f"{label}={value} is fractional, but x holds integers")
        return wrapped(int(value))
    array = one_element(value, label)
    if dtypes.kind(array.dtype) not in ("biuf" if work.kind == "f" else "biu"):
        wanted = "real" if work.kind == "f" else "an integer, as x is"
        raise TypeError(f"{label} is {array.dtype}, but it must be {wanted}")
    return array
