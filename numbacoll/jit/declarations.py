"""What the compiler must know of a function that compiled code calls: its kind, name and signature."""

import functools
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

from .structs import Member, PyObject, StructType

P = ParamSpec("P")
R = TypeVar("R")


@functools.cache
def _member(annotation: Any) -> Member:
    """Whatever is not a number or a struct is a Python object."""
    kind = typing.get_args(annotation)[0] if typing.get_origin(annotation) is typing.Annotated else annotation
    native = kind in (int, bool, float) or isinstance(kind, StructType)
    return Member.of(annotation if native else PyObject)


class Declaration(Generic[P, R]):
    by_name: ClassVar[dict[str, "Declaration[..., Any]"]] = {}

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function
        self.name = f"{function.__module__}.{function.__qualname__}"
        Declaration.by_name[self.name] = self

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        hints = self.function.__annotations__
        has_text = any(isinstance(hint, str) for hint in hints.values())
        return typing.get_type_hints(self.function, include_extras=True) if has_text else hints

    @functools.cached_property
    def parameters(self) -> list[Member]:
        code = self.function.__code__
        return [_member(self._hints[name]) for name in code.co_varnames[: code.co_argcount]]

    @functools.cached_property
    def result(self) -> Member | None:
        hint = self._hints["return"]
        return None if hint in (None, type(None), typing.NoReturn) else _member(hint)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise TypeError(f"only compiled code can call {self.name}")


class Inlined(Declaration[P, R]):
    """It is linked into its callers, under its name."""


class Separate(Declaration[P, R]):
    """Its address is in the word `NAME.slot`; while that is 0, calling the object `NAME.load` fills it in."""


class InPython(Declaration[P, R]):
    """The symbol `NAME` is a Python callable."""


class External(Declaration[P, R]):
    def __init__(self, function: Callable[P, R], symbol: str, failure: int | None) -> None:
        super().__init__(function)
        self.symbol, self.failure = symbol, failure


class Intrinsic(Declaration[P, R]):
    def __init__(self, function: Callable[P, R], emit: Callable[..., Any]) -> None:
        super().__init__(function)
        self.emit = emit


def intrinsic(emit: Callable[..., Any]) -> Callable[[Callable[P, R]], Intrinsic[P, R]]:
    """Declare what Python cannot spell. `emit(builder, *arguments)` writes its LLVM instructions."""
    return lambda function: Intrinsic(function, emit)
