"""`Status`: what a receive or a probe tells of its message."""

from typing import Any, Self

from .constants import ANY_SOURCE, ANY_TAG, SUCCESS, UNDEFINED
from .datatypes import BYTE, Datatype
from .exceptions import leave_out
from .handles import C_HANDLES, referent

_FIELDS = ("source", "tag", "error", "count", "cancelled")


class Status:
    """Compiled code writes its fields. Its `count` is of bytes."""

    __slots__ = ("__weakref__", "cancelled", "count", "error", "source", "tag")
    source: int
    tag: int
    error: int
    count: int
    cancelled: bool

    def __new__(cls, status: "Status | None" = None) -> Self:
        self = object.__new__(cls)
        self.source, self.tag, self.error, self.count, self.cancelled = ANY_SOURCE, ANY_TAG, SUCCESS, 0, False
        if status is not None:
            if not isinstance(status, Status):
                raise TypeError(f"Status cannot be made from {type(status).__name__}")
            self.__setstate__(status.__getstate__())
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in _FIELDS:
            setattr(self, name, state[name])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.__getstate__()

    def __eq__(self, other: object) -> bool:
        return self.__getstate__() == other.__getstate__() if isinstance(other, Status) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        size = referent(datatype, Datatype).size
        return size and (UNDEFINED if self.count % size else self.count // size)

    def Get_elements(self, datatype: Datatype) -> int:
        found = referent(datatype, Datatype).elements_in(self.count)
        return UNDEFINED if found is None else found

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        typemap = referent(datatype, Datatype)
        self.count = count * typemap.size // (typemap.elements or 1)


leave_out(Status, C_HANDLES, "tomemory py2f f2py")
