"""The scales of the scaled forms: numbers, or one-element arrays that are read when the kernel runs."""

from typing import Any, NoReturn

import numpy as np

from ..jit.functions import callback, inline
from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import views
from .buffer import Buffer


def wrapped(value: Any) -> np.int64:
    return np.int64((int(value) + 2**63) % 2**64 - 2**63)


def check_dtype(dtype: DType, label: str, work: DType) -> None:
    """Check the dtype of a scale that is an array."""
    if dtypes.kind(dtype) not in ("biuf" if work.kind == "f" else "biu"):
        wanted = "real" if work.kind == "f" else "an integer, as x is"
        raise TypeError(f"{label} is {dtype}, but it must be {wanted}")


def converted(value: Any, label: str, work: DType) -> np.generic:
    """Convert a number to a scalar of the `work` dtype, so that a new one never recompiles."""
    if isinstance(value, np.generic):
        dtypes.check(value.dtype, label)
        value = value.item()
    if isinstance(value, complex):
        check_dtype(dtypes.COMPLEX128, label, work)
    if work.kind == "f":
        with np.errstate(over="ignore"):
            return work.type(float(value))
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{label}={value} is fractional, but x holds integers")
    return wrapped(value)


@callback
def _not_one_element(scale: Buffer) -> NoReturn:
    label, shape = views.Label(scale), views.shape_of(scale)
    raise ValueError(f"{label} must be a number or an array of one element, not of shape {shape}")


@inline
def one_element(scale: Buffer) -> Buffer:
    """Check that a scale has one element, and view it with no dimensions."""
    if scale.size != scale.element.size:
        _not_one_element(scale)
    scale.ndim = 0
    return scale
