"""Users' scalar functions: checked, and compiled again when what they capture asks for it."""

import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from . import captures
from .captures import Function, Survey
from .dtypes import DType
from .fingerprints import fingerprint

if TYPE_CHECKING:
    from .entries import Entry

V = TypeVar("V", bound="Version")


def parameters_of(function: Function) -> dict[str, Any]:
    """Give each one's default, or `inspect.Parameter.empty`."""
    found = inspect.signature(function, follow_wrapped=False).parameters
    return {name: parameter.default for name, parameter in found.items()}


_IMMUTABLE = (types.ModuleType, int, float, complex, str, bytes, type(None), np.generic, np.dtype, enum.Enum)


class Version:
    """A function's code, for as long as only the values of its captured numbers and arrays change."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._entries = survey, dict[Hashable, "Entry"]()
        self.name = survey.copy.__name__
        self.has_mutables = not all(callable(x) or isinstance(x, _IMMUTABLE) for x in survey.others)
        self.is_steady = not survey.word_count and all(map(captures.is_library, survey.others))
        """Whether it names nothing but libraries, so that what it captures need not be read again."""
        self.captured = (captures.words_dtype(survey.word_count),) * bool(survey.word_count)
        """The dtype of its kernels' last input, if they need one for the captured values."""

    def entry(self, operands: Sequence[DType], are_weak: Sequence[bool]) -> "Entry":
        from .entries import entry_for

        if (key := (*operands, *are_weak)) not in self._entries:
            self._entries[key] = entry_for(self._survey, operands, are_weak)
        return self._entries[key]


class UserFunction(captures.Wrapper, Generic[V]):
    """Its first `arity` parameters are operands. Any others keep their defaults, as constants."""

    arity: int

    def __init__(self, function: Callable[..., Any]) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, not {type(function).__name__}")
        if function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TypeError(f"{function.__name__} must take plain arguments, not *args or **kwargs")
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.function = function
        self._versions: dict[Hashable, V] = {}
        self._latest: tuple[Callable[[], tuple[Any, ...] | None], Any] = type(None), None  # it reads None

    def _new_version(self, survey: Survey) -> V:
        raise NotImplementedError

    def now(self) -> tuple[V, tuple[Any, ...]]:
        """Give the version for what it captures now, and the values: the numbers' bytes, and the arrays."""
        read, version = self._latest
        while (values := read()) is None:
            survey = Survey(self.function, self.arity)
            version = self._versions.get(survey.key) or self._versions.setdefault(
                survey.key, self._new_version(survey)
            )
            read, version = self._latest = survey.read, version
        return version, values

    def state(self, with_contents: bool) -> tuple[Any, ...]:
        """Give what compares equal for as long as a call would do the same.

        A reducer runs uncompiled on Python numbers, so it may also read objects that Numba cannot.
        """
        version, values = self.now()
        arrays = [(x.shape, x.tobytes()) if with_contents else x.__array_interface__ for x in values[1:]]
        return version, values[:1], arrays, version.has_mutables and fingerprint(self.function)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Send it as a plain function would go, so that it captures the names of its new process."""
        import cloudpickle

        module, name = self.function.__module__, self.function.__qualname__
        by_value = module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()
        if not by_value and getattr(sys.modules.get(module), name, None) is self:
            return name
        return type(self), (self.function,)
