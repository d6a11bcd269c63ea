"""What MPI's handles have in common. Several may refer to one object, and a null one refers to none."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from .constants import ERR_KEYVAL, ERR_OTHER, KEYVAL_INVALID
from .exceptions import MPIError, leave_out, refuse

C_HANDLES = "handles for C or Fortran libraries"

predefined: dict[str, Any] = {}  # by their names in `MPI`


def _named(name: str) -> Any:
    return predefined[name]


class Referent:
    """What a handle refers to."""

    constant = ""  # its name in `MPI`, if it is predefined


class MpiHandle:
    _state: Any = None  # its referent
    _constant = ""  # its name in `MPI`, if this very handle has one
    _kind: ClassVar[str]  # as in its null's name
    _error_class: ClassVar[int]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        (other,), self = (*args, *keywords.values()) or (None,), object.__new__(cls)
        if other is not None and not (isinstance(other, MpiHandle) and other._kind == cls._kind):
            raise TypeError(f"{cls.__name__} cannot be made from {type(other).__name__}")
        self._refer_to(None if other is None else other._state)
        return self

    def _refer_to(self, state: Any) -> None:
        self._state = state

    @classmethod
    def _of(cls, state: Any) -> Self:
        (self := object.__new__(cls))._refer_to(state)
        return self

    @classmethod
    def _predefine(cls, name: str, state: Referent | None = None) -> Self:
        self = predefined[name] = cls._of(state)
        self._constant = name
        if state:
            state.constant = name
        return self

    def _valid(self) -> Any:
        """Give the referent, or raise for a null handle."""
        if self._state is None:
            raise MPIError(self._error_class, f"it is {self._kind}_NULL, or has been freed")
        return self._state

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MpiHandle) or other._kind != self._kind:
            return NotImplemented
        return self._state is other._state

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self._state is not None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._constant:
            return _named, (self._constant,)
        if name := self._state.constant if self else f"{self._kind}_NULL":
            return type(self), (predefined[name],)
        return self._recipe()

    def _recipe(self) -> tuple[Any, ...]:
        """Say how to pickle one that the program has made."""
        raise ValueError(f"this {type(self).__name__} cannot be pickled")

    def _release(self) -> None:
        """Let go of what the referent holds."""

    def Free(self) -> None:
        if name := self._valid().constant:
            raise MPIError(self._error_class, f"{name} is predefined, and cannot be freed")
        self._release()
        self._refer_to(None)

    def free(self) -> None:
        """Free it, unless it is null or predefined."""
        if self and not self._state.constant:
            self.Free()
        elif not self._constant:
            self._refer_to(None)

    handle = property(lambda self: refuse(f"{type(self).__name__}.handle", C_HANDLES))

    def __init_subclass__(cls) -> None:
        if "_kind" in vars(cls):
            leave_out(cls, C_HANDLES, "fromhandle toint fromint py2f f2py")


def referent(handle: Any, kind: type[MpiHandle]) -> Any:
    """Check an argument's type, and give its referent."""
    if not isinstance(handle, kind):
        raise TypeError(f"expected an MPI.{kind.__name__}, not {type(handle).__name__}")
    return handle._valid()


class _Key(NamedTuple):
    kind: str
    copy: Callable[..., Any] | bool | None
    delete: Callable[..., Any] | None


_keys: dict[int, _Key] = {}  # a freed one stays, for the attributes that still have it
_numbers = itertools.count(100)


def _call_back(function: Callable[..., Any], *args: Any) -> Any:
    """Call a key's function. As in mpi4py, its exception is printed, and becomes an `MPI.Exception`."""
    try:
        return function(*args)
    except Exception as error:
        traceback.print_exc()
        raise MPIError(ERR_OTHER, f"an attribute's callback has raised {error!r}") from error


class Attributed(MpiHandle):
    """A handle whose referent has a `name`, and `attributes` by their keys."""

    def Get_name(self) -> str:
        return self._state.name if self else f"MPI_{self._kind}_NULL"

    def Set_name(self, name: str) -> None:
        self._valid().name = name

    name = property(Get_name, Set_name)

    @classmethod
    def Create_keyval(cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False) -> int:
        _keys[keyval := next(_numbers)] = _Key(cls._kind, copy_fn, delete_fn)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        cls._key(keyval)
        return KEYVAL_INVALID

    @classmethod
    def _key(cls, keyval: int) -> _Key:
        if not (key := _keys.get(keyval)) or key.kind != cls._kind:
            raise MPIError(ERR_KEYVAL, f"{keyval} is not a key from {cls.__name__}.Create_keyval")
        return key

    def Get_attr(self, keyval: int) -> Any:
        attributes = self._valid().attributes
        self._key(keyval)
        return attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._state.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        attributes, delete = self._valid().attributes, self._key(keyval).delete
        if keyval in attributes:
            value = attributes.pop(keyval)
            if delete:
                _call_back(delete, self, keyval, value)

    def _copied_attributes(self) -> dict[int, Any]:
        copies = {}
        for keyval, value in list(self._valid().attributes.items()):
            copy = _keys[keyval].copy
            value = _call_back(copy, self, keyval, value) if callable(copy) else value
            if copy and value is not NotImplemented:
                copies[keyval] = value
        return copies

    def _release(self) -> None:
        for keyval in reversed(list(self._state.attributes)):
            Attributed.Delete_attr(self, keyval)
