"""The text that stands for a sharded entry among the shared ones. It says all but the number of its rows."""

import functools
import json
from typing import Any

from ..arrays import dtype_text
from .libraries import Spec, library_of


def text_of(name: Any, x: Any) -> str:
    if not (library := library_of(x)) or not len(x.shape):
        kind = "an array with no axis" if library else f"of type {type(x).__name__}"
        raise TypeError(f"state[{name!r}] is sharded, so it must be an array of rows, and it is {kind}")
    spec = library.spec(x)
    if hasattr(x, "mask") and hasattr(x, "filled"):
        raise TypeError(f"state[{name!r}] is a masked array; use its .data or .filled()")
    dtype_text.check_movable(spec.dtype, f"state[{name!r}]")
    return _text(spec._replace(shape=spec.shape[1:]))


@functools.lru_cache(256)
def _text(row: Spec) -> str:
    return json.dumps(
        [json.loads(str(dtype_text.encode(row.dtype))), row.shape, row.library, row.is_on_gpu, row.detail]
    )


@functools.lru_cache(256)
def _row(text: str) -> Spec:
    dtype, shape, library, is_on_gpu, detail = json.loads(text)
    return Spec(library, dtype_text.decode(json.dumps(dtype)), tuple(shape), is_on_gpu, detail)


def spec_from(text: str, count: int) -> Spec:
    return (row := _row(text))._replace(shape=(count, *row.shape))
