"""What a user's function captures: a copy in which that is frozen, and a fingerprint of it for the check."""

import copy
import enum
import hashlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "ml_dtypes", "numbacoll"}
_SIMPLE = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)

_COPY = " (frozen)"  # cloudpickle sends a module by name if there is one of that name

Function = types.FunctionType
Module = types.ModuleType
Replace = Callable[[Any], Any]


def names_in(code: types.CodeType) -> Iterator[str]:
    """Of the globals and attributes that it uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _is_bound(cell: types.CellType) -> bool:
    return cell != types.CellType()


def blank_copy(function: Function) -> Function:
    """It captures nothing yet, so that what it will capture may refer to it."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    names = {"__builtins__": function.__builtins__, "__name__": function.__module__}
    return Function(function.__code__, names, function.__name__, None, cells)


def fill(target: Function, source: Function, replace: Replace) -> Function:
    """Give a blank copy `replace(value)` for each value that the source captures."""
    for name in set(names_in(source.__code__)) & source.__globals__.keys():
        target.__globals__[name] = replace(source.__globals__[name])
    for new, old in zip(target.__closure__ or (), source.__closure__ or ()):
        if _is_bound(old):
            new.cell_contents = replace(old.cell_contents)
    target.__defaults__ = source.__defaults__ and tuple(map(replace, source.__defaults__))
    target.__kwdefaults__ = {name: replace(value) for name, value in (source.__kwdefaults__ or {}).items()}
    return target


def map_tuple(replace: Replace, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """A named tuple stays one."""
    return getattr(items, "_make", tuple)(map(replace, items))


def _is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _is_of_a_library(value.__name__)


def map_module(replace: Replace, module: Module, user: Function, copies: dict[int, Module]) -> Module:
    """A copy with only what that function may use of it. Modules may refer to each other."""
    if id(module) not in copies:
        new = copies[id(module)] = Module(f"{module.__name__.removesuffix(_COPY)}{_COPY}")
        names = [name for name in names_in(user.__code__) if hasattr(module, name)]
        vars(new).update({name: replace(getattr(module, name)) for name in names})
    return copies[id(module)]


def freeze(function: Function) -> Function:
    """A copy that later changes to names, arrays, containers and the user's own modules do not reach."""
    modules: dict[int, Module] = {}

    def frozen(value: Any) -> Any:
        if isinstance(value, tuple):
            return map_tuple(frozen, value)
        if is_users_module(value):
            return map_module(frozen, value, function, modules)
        return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set) else value

    return fill(blank_copy(function), function, frozen)


class _Fingerprint:
    """Of an object that is not data it takes only the type, and the attributes that the code names."""

    def __init__(self, unwrap: Replace) -> None:
        self._unwrap, self._open = unwrap, set[int]()

    def of(self, value: Any, names: frozenset[str]) -> Any:
        value = self._unwrap(value)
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
        if isinstance(value, Function) and not _is_of_a_library(value.__module__):
            names = frozenset(names_in(value.__code__))
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_bound(cell)]
            used = {name: value.__globals__.get(name) for name in names}
            return self.of(
                (value.__code__, used, cells, value.__defaults__, value.__kwdefaults__ or None), names
            )
        if isinstance(value, types.ModuleType) and _is_of_a_library(value.__name__):
            return value.__name__
        attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if name in names}
        return getattr(value, "__name__", type(value).__name__), self.of(attributes, names)


def fingerprint(function: Function, unwrap: Replace) -> str:
    """The same on ranks whose code and captured values are. `unwrap` gives a decorated function's own."""
    return hashlib.sha256(repr(_Fingerprint(unwrap).of(function, frozenset())).encode()).hexdigest()[:12]
