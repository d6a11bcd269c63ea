"""The fingerprint by which ranks compare a reducer's code and what it captures."""

import enum
import hashlib
import types
from typing import Any

import numpy as np

from .captures import Function, Wrapper, globals_in, is_of_a_library, names_in

_SIMPLE = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)


class _Fingerprint:
    """Of an object that is not data it takes only the type, and the attributes that the code names."""

    def __init__(self) -> None:
        self._open = set[int]()

    def of(self, value: Any, names: frozenset[str]) -> Any:
        is_jitted = type(value).__module__.startswith("numba.") and hasattr(value, "py_func")
        value = value.function if isinstance(value, Wrapper) else value.py_func if is_jitted else value
        if isinstance(value, _SIMPLE):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        parts = self._parts(value, names)
        self._open.remove(id(value))
        return parts

    def _parts(self, value: Any, names: frozenset[str]) -> Any:
        if isinstance(value, tuple | list):
            return [self.of(item, names) for item in value]
        if isinstance(value, set | frozenset | dict):
            items = value.items() if isinstance(value, dict) else value
            return sorted(repr(self.of(item, names)) for item in items)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, self.of(value.co_consts, names)
        if isinstance(value, Function) and not is_of_a_library(value.__module__):
            names = frozenset(names_in(value.__code__))
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            used = {name: value.__globals__.get(name) for name in globals_in(value.__code__)}
            return self.of(
                (value.__code__, used, cells, value.__defaults__, value.__kwdefaults__ or None), names
            )
        if isinstance(value, types.ModuleType) and is_of_a_library(value.__name__):
            return value.__name__
        attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if name in names}
        return getattr(value, "__name__", type(value).__name__), self.of(attributes, names)


def fingerprint(function: Function) -> str:
    """Give a text that is the same on ranks whose code and captured values are."""
    return hashlib.sha256(repr(_Fingerprint().of(function, frozenset())).encode()).hexdigest()[:12]
