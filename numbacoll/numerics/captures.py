"""What a user's function captures: globals, enclosed names, defaults, and attributes of the user's modules.

Numbers and arrays reach a kernel as words at each call. Anything else is compiled in, and watched.
"""

import copy
import dis
import functools
import inspect
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from ..pyobjects import capture_reader
from ..pyobjects.capture_reader import Read
from . import dtypes
from .dtypes import DType

SIGNATURE = "numbacoll_signature"  # the attribute that marks a copy for the pass in `rewriting`
_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "ml_dtypes", "numbacoll"}
_MISSING = object()
_WAYS = {"i": capture_reader.SIGNED, "u": capture_reader.UNSIGNED, "f": capture_reader.FLOAT}

Function = types.FunctionType
Module = types.ModuleType


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def names_in(code: types.CodeType) -> list[str]:
    """Give the names of the globals and attributes that it uses."""
    return sorted({name for inner in _codes_in(code) for name in inner.co_names})


@functools.lru_cache(256)
def globals_in(code: types.CodeType) -> list[str]:
    instructions = (line for inner in _codes_in(code) for line in dis.get_instructions(inner))
    return sorted({line.argval for line in instructions if line.opname == "LOAD_GLOBAL"})


def is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def is_library(value: Any) -> bool:
    return isinstance(value, Module) and is_of_a_library(value.__name__)


class _Captured:
    """Stands for a value whose words begin at `start`. Numba must not prune a branch by it."""

    start: int

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("a captured value is not known while compiling")

    __eq__ = __ne__ = __bool__
    __hash__ = object.__hash__


class CapturedNumber(_Captured):
    def __init__(self, dtype: DType, is_weak: bool, start: int) -> None:
        self.dtype, self.is_weak, self.start = dtype, is_weak, start


class CapturedArray(_Captured):
    """Its words are its address, its shape and its strides."""

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.ndim = copy.deepcopy(array.dtype), array.ndim
        self.is_contiguous, self.is_aligned = array.flags.c_contiguous, array.flags.aligned

    def fits(self, array: Any) -> bool:
        return (
            _is_array(array)
            and array.dtype == self.dtype
            and array.ndim == self.ndim
            and (flags := array.flags).c_contiguous == self.is_contiguous
            and flags.aligned == self.is_aligned
        )


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not hasattr(type(value), "mask")


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Wrapper:
    """A user's function with one of our decorators."""

    function: Any


class _Copier:
    """Copies a function, and the decorated ones that it calls, with `_replaced` captured values."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, Any] = {}

    def _replaced(self, value: Any, read: Read | None) -> Any:
        """Give what stands for a captured value.

        `read` gives the present value, unless it lies in a tuple.
        """
        raise NotImplementedError

    def _note(self, value: Any, read: Read | None) -> None:
        """Take note of something that is copied part by part."""

    def _read(self, read: Read, user: Function) -> Any:
        return self._copy(read(), user, read)

    def _copy(self, value: Any, user: Function, read: Read | None = None) -> Any:
        is_module = isinstance(value, Module) and not is_library(value)
        if not (is_module or isinstance(value, tuple | Wrapper)):
            return self._replaced(value, read)
        self._note(value, read)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(self._copy(item, user) for item in value)
        return self._module(value, user) if is_module else self.function(value.function)

    def _module(self, module: Module, user: Function) -> Module:
        """Copy only what that function may use of it. Modules may refer to each other."""
        if (module, user) not in self._copies:
            new = self._copies[module, user] = Module(module.__name__)
            names = [name for name in names_in(user.__code__) if hasattr(module, name)]
            space, size = vars(module), len(vars(module))
            self._note(True, lambda: len(space) == size)  # so that a name that it lacks may yet come
            for name in names:
                self._note(name, None)
                read = functools.partial(space.get, name, _MISSING) if name in space else None
                setattr(new, name, self._copy(getattr(module, name), user, read))
        return self._copies[module, user]

    def function(self, source: Function, operands: int = 0) -> Function:
        """Copy a function with its captured values replaced.

        The defaults of that many parameters are left out.
        """
        if source in self._copies:
            return self._copies[source]
        code, cells = source.__code__, tuple(types.CellType() for _ in source.__closure__ or ())
        names = {"__builtins__": source.__globals__["__builtins__"], "__name__": source.__module__}
        new = self._copies[source] = Function(code, names, source.__name__, None, cells)
        self._note(code, functools.partial(getattr, source, "__code__"))
        for name in globals_in(code):
            value = self._read(functools.partial(source.__globals__.get, name, _MISSING), source)
            names |= {} if value is _MISSING else {name: value}
        for cell, old in zip(cells, source.__closure__ or ()):
            if (value := self._read(functools.partial(_cell_contents, old), source)) is not _MISSING:
                cell.cell_contents = value
        parameters = list(inspect.signature(source, follow_wrapped=False).parameters.values())[operands:]
        defaults = [p for p in parameters if p.default is not p.empty]
        if defaults:
            self._note(source.__defaults__, functools.partial(getattr, source, "__defaults__"))
        new.__defaults__ = tuple(self._copy(p.default, source) for p in defaults if p.kind != p.KEYWORD_ONLY)
        new.__kwdefaults__ = {
            p.name: self._read(functools.partial((source.__kwdefaults__ or {}).get, p.name), source)
            for p in defaults
            if p.kind == p.KEYWORD_ONLY
        }
        return new


class _Freezer(_Copier):
    def _replaced(self, value: Any, read: Read | None) -> Any:
        return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set) else value


def freeze(function: Function) -> Function:
    """Give a copy that later changes to names, arrays, containers and the user's modules do not reach."""
    return _Freezer().function(function)


class Survey(_Copier):
    """What a function captures now, and how to read that again quickly.

    Its `copy` has stand-ins for the numbers and arrays. Surveys with the same `key` can share their code.
    """

    def __init__(self, function: Function, operands: int) -> None:
        super().__init__()
        self._key: list[Any] = []
        self._fixed: list[tuple[Read, Any]] = []
        self._numbers: list[tuple[Read, type, int]] = []
        self._arrays: list[tuple[Read, CapturedArray]] = []
        self.others: list[Any] = []  # the things that are compiled in
        self.copy = self.function(function, operands)
        self.functions = [new for new in self._copies.values() if isinstance(new, Function)]
        self.word_count = len(self._numbers)
        for _, array in self._arrays:
            array.start, self.word_count = self.word_count, self.word_count + 1 + 2 * array.ndim
        self.key, self._read_numbers = tuple(self._key), capture_reader.reader(self._fixed, self._numbers)
        self.read = self._read_with_arrays if self._arrays else self._read_numbers
        """Gives the numbers as bytes, and then the arrays; or None if the function needs a new survey."""

    def _note(self, value: Any, read: Read | None) -> None:
        self._fixed += [(read, value)] if read else []
        is_data = isinstance(value, str | bytes) or dtypes.is_number(value)
        token = repr(value) if is_data else len(value) if isinstance(value, tuple) else id(value)
        self._key.append((type(value), token))
        self.others += [] if isinstance(value, tuple | types.CodeType) or value is _MISSING else [value]
        self._copies[id(value)] = None, value  # so that its address stays its own

    def _replaced(self, value: Any, read: Read | None) -> Any:
        if _is_array(value):
            self._arrays.append((read or (lambda: value), array := CapturedArray(value)))
            self._key.append(tuple(vars(array).values()))
            return array
        if dtypes.is_number(value) and read and (dtype := np.asarray(value).dtype).kind not in "bO":
            return self._number(value, read, dtype)
        self._note(value, read)
        return value

    def _number(self, value: Any, read: Read, dtype: DType) -> CapturedNumber:
        number = CapturedNumber(dtype, not isinstance(value, np.generic), len(self._numbers))
        self._key.append((type(value), dtype))
        if dtype.kind == "c":
            self._fixed.append((lambda: type(read()), type(value)))
            self._numbers += [(lambda: float(read().real), float, capture_reader.FLOAT)]
            self._numbers += [(lambda: float(read().imag), float, capture_reader.FLOAT)]
        else:
            self._numbers.append((read, type(value), _WAYS[dtypes.kind(dtype)]))
        if type(value) is int and dtype.kind == "u":
            self._fixed.append((lambda: type(now := read()) is int and 2**63 <= now < 2**64, True))
        return number

    def _read_with_arrays(self) -> tuple[Any, ...] | None:
        if (values := self._read_numbers()) is None:
            return None
        values = values or (b"",)
        for read, array in self._arrays:
            if not array.fits(value := read()):
                return None
            values += (value,)
        return values


def words_dtype(count: int) -> DType:
    """Give the dtype of the one operand in which a kernel takes that many words of captured values."""
    return np.dtype(f"V{8 * count}")
