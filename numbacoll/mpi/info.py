"""`Info`, whose hints are kept and have no effect, as MPI allows; and the predefined `Errhandler`s."""

from collections.abc import Iterator
from typing import Any, Self

from .constants import ERR_ARG, ERR_ERRHANDLER, ERR_INFO, ERR_INFO_NOKEY
from .exceptions import MPIError
from .handles import MpiHandle, Referent


class _Hints(Referent):
    def __init__(self) -> None:
        self.values: dict[str, str] = {}


class Info(MpiHandle):
    """It is also a mapping of text, which is empty if it is null."""

    _kind, _error_class = "INFO", ERR_INFO

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        (info := cls._of(_Hints())).update(items or ())
        return info

    @classmethod
    def Create_env(cls, args: Any = None) -> Self:
        return cls.Create()

    def Dup(self) -> Self:
        return self.Create(self._valid().values)

    def Get(self, key: str) -> str | None:
        return self._valid().values.get(key)

    def Set(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"an Info's keys and values are text, not {key!r} and {value!r}")
        self._valid().values[key] = value

    def Delete(self, key: str) -> None:
        if self._valid().values.pop(key, None) is None:
            raise MPIError(ERR_INFO_NOKEY, repr(key))

    def Get_nkeys(self) -> int:
        return len(self._valid().values)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < self.Get_nkeys():
            raise MPIError(ERR_ARG, f"there is no key number {n}")
        return self.keys()[n]

    def _recipe(self) -> tuple[Any, ...]:
        return type(self).Create, (self.items(),)

    @property
    def _values(self) -> dict[str, str]:
        return self._state.values if self else {}

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._values[key]

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise KeyError(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def keys(self) -> list[str]:
        return list(self._values)

    def values(self) -> list[str]:
        return list(self._values.values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._values.items())

    def update(self, items: Any = (), **more: str) -> None:
        if not self:
            raise KeyError("it is INFO_NULL")
        for key, value in dict(items, **more).items():
            self.Set(key, value)

    def pop(self, key: str, *default: Any) -> Any:
        return self._values.pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._values.popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self._of(None)

    def clear(self) -> None:
        self._values.clear()


class Errhandler(MpiHandle):
    _kind, _error_class = "ERRHANDLER", ERR_ERRHANDLER

    def Free(self) -> None:
        self._valid()
        self.free()


INFO_NULL, INFO_ENV = Info._predefine("INFO_NULL"), Info._predefine("INFO_ENV", _Hints())
Errhandler._predefine("ERRHANDLER_NULL")
ERRORS_RETURN, _, _ = (
    Errhandler._predefine(name, Referent()) for name in ("ERRORS_RETURN", "ERRORS_ABORT", "ERRORS_ARE_FATAL")
)
