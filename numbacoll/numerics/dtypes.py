"""The dtypes that numbacoll computes with, and how they promote."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]

BOOL, BYTE = np.dtype(bool), np.dtype(np.uint8)
INT64, UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)


class DTypeRow(NamedTuple):
    """A dtype. To add one, give it a row here, and say in `elements` how it is loaded and stored."""

    dlpack: tuple[int, int]  # its type code and its bits
    computed_in: str | None = None  # for a half: the dtype that its arithmetic is done in
    ranks_as: str | None = None  # for one that NumPy lacks: it promotes and casts as this one does


_BITS = (8, 16, 32, 64)
TABLE = {
    "bool": DTypeRow((6, 8)),
    **{f"int{bits}": DTypeRow((0, bits)) for bits in _BITS},
    **{f"uint{bits}": DTypeRow((1, bits)) for bits in _BITS},
    "float16": DTypeRow((2, 16), computed_in="float32"),
    "bfloat16": DTypeRow((4, 16), computed_in="float32", ranks_as="float16"),
    "float32": DTypeRow((2, 32)),
    "float64": DTypeRow((2, 64)),
    "complex64": DTypeRow((5, 64)),
    "complex128": DTypeRow((5, 128)),
}
NAMES = tuple(TABLE)
BY_DLPACK = {row.dlpack: name for name, row in TABLE.items()}
_UNLISTED = DTypeRow((-1, 0))

# Calls that only move data take these from DLPack too.
_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
FLOAT8_BY_DLPACK = {(code, 8): f"float8_{form}" for code, form in enumerate(_FLOAT8S, 7)}


def of_ml_dtypes(name: str) -> DType:
    import ml_dtypes  # only here, so that a program without its dtypes never waits for it

    return np.dtype(getattr(ml_dtypes, name))


@functools.cache
def named(name: str) -> DType:
    is_foreign = TABLE.get(name, _UNLISTED).ranks_as or name.startswith("float8_")
    return of_ml_dtypes(name) if is_foreign else np.dtype(name)


@functools.lru_cache(64)
def name(dtype: DType) -> str:
    """Give `dtype.name`, which takes NumPy microseconds."""
    return dtype.name


def is_numeric(dtype: DType) -> bool:
    """Tell whether we compute with a dtype. Any other is opaque: its bytes can only be moved."""
    return name(dtype) in TABLE and dtype.isnative


def check(dtype: DType, label: object) -> None:
    if name(dtype) not in NAMES:
        raise TypeError(f"{label} has dtype {dtype}; use bool, an integer, a float or a complex dtype")
    if not dtype.isnative:
        raise TypeError(
            f"{label} has the big-endian dtype {dtype.str}; convert it with .astype('{name(dtype)}')"
        )


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and name(dtype) == "bfloat16"


def is_half(dtype: DType) -> bool:
    return TABLE.get(name(dtype), _UNLISTED).computed_in is not None


def ranked(dtype: DType) -> DType:
    model = TABLE.get(name(dtype), _UNLISTED).ranks_as
    return named(model) if model else dtype


def kind(dtype: DType) -> str:
    return ranked(dtype).kind


def widened(dtype: DType) -> DType:
    """Give the dtype that arithmetic on this one is done in."""
    wide = TABLE.get(name(dtype), _UNLISTED).computed_in
    return named(wide) if wide else dtype


def promote(strong: Iterable[DType], weak: Iterable[type] = ()) -> DType:
    """NumPy 2's promotion of dtypes and Python number types. The two halves together give float32."""
    given = set(strong)
    result = np.result_type(*map(ranked, given), *(number() for number in weak))
    if result == FLOAT16 and any(map(is_bfloat16, given)):
        return FLOAT32 if FLOAT16 in given else named("bfloat16")
    return result


def casts_same_kind(source: DType, target: DType) -> bool:
    return np.can_cast(ranked(source), ranked(target), "same_kind")


def is_number(value: object) -> bool:
    """Tell whether it is a Python number, or a scalar of a dtype that we compute with."""
    return (
        is_numeric(value.dtype)
        if isinstance(value, np.generic)
        else type(value) in (bool, int, float, complex)
    )


def holds(dtype: DType, number: Any) -> bool:
    """Tell whether a Python number lies in a dtype's range. An integer must also be exact there."""
    if kind(dtype) in "iu":
        return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        rounded = complex(np.array(number, COMPLEX128 if kind(dtype) == "c" else FLOAT64).astype(dtype))
    return rounded == number if type(number) is int else np.isfinite(rounded) == np.isfinite(number)
