"""The dtypes that numbacoll takes, and how they promote."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

DType = np.dtype[Any]

BOOL, BYTE = np.dtype(bool), np.dtype(np.uint8)
INT16, INT64, UINT64 = np.dtype(np.int16), np.dtype(np.int64), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)

NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


@functools.cache
def named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # only here, so that a program without bfloat16 never waits for it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@functools.lru_cache(64)
def name(dtype: DType) -> str:
    """`dtype.name`, which takes microseconds."""
    return dtype.name


def check(dtype: DType, label: str) -> None:
    if name(dtype) not in NAMES:
        raise TypeError(f"{label} has dtype {dtype}; use bool, an integer, a float or a complex dtype")
    if not dtype.isnative:
        raise TypeError(
            f"{label} has the big-endian dtype {dtype.str}; convert it with .astype('{name(dtype)}')"
        )


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and name(dtype) == "bfloat16"


def is_half(dtype: DType) -> bool:
    return name(dtype) in ("float16", "bfloat16")


def _ranked(dtype: DType) -> DType:
    """bfloat16 promotes and casts as float16 does."""
    return FLOAT16 if is_bfloat16(dtype) else dtype


def kind(dtype: DType) -> str:
    return _ranked(dtype).kind


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on this one is done in."""
    return FLOAT32 if is_half(dtype) else dtype


def promote(strong: Iterable[DType], weak: Iterable[type] = ()) -> DType:
    """NumPy 2's promotion of dtypes and Python number types. The two halves together give float32."""
    given = set(strong)
    result = np.result_type(*map(_ranked, given), *(number() for number in weak))
    if result == FLOAT16 and any(map(is_bfloat16, given)):
        return FLOAT32 if FLOAT16 in given else named("bfloat16")
    return result


def casts_same_kind(source: DType, target: DType) -> bool:
    return np.can_cast(_ranked(source), _ranked(target), "same_kind")
