"""C structs, declared once as annotated classes. Python and compiled code both use that declaration.

An instance is only an address, in either world: `Slot(address)` is a cast, and `Slot(0)` is false.
A field that is annotated with another struct points to it, unless it is `Inline`.
"""

import array
import ctypes
import functools
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")

# Words that different ranks write lie this far apart: two cache lines, since some CPUs fetch them in pairs.
LINE = 128

Inline = Annotated[T, "inline"]
OnNewLine = Annotated[T, "new line"]
UInt8 = Annotated[int, ctypes.c_uint8]
UInt16 = Annotated[int, ctypes.c_uint16]
Int32 = Annotated[int, ctypes.c_int32]
Float32 = Annotated[float, ctypes.c_float]


class Member(NamedTuple):
    """How a field, an array's item or a function's argument is stored."""

    kind: Any  # int, bool, float, or a subclass of `Struct`
    stored: Any  # its ctypes type; None if it is inline
    new_line: bool = False

    @classmethod
    def of(cls, annotation: Any) -> "Member":
        kind, *notes = typing.get_args(annotation) or [annotation]
        widths = [note for note in notes if isinstance(note, type)]
        stored = widths[0] if widths else ctypes.c_double if kind is float else ctypes.c_int64
        return cls(kind, None if "inline" in notes else stored, "new line" in notes)

    @property
    def size(self) -> int:
        return ctypes.sizeof(self.stored) if self.stored else self.kind.BYTES

    def read(self, address: int) -> Any:
        return self.kind(self.stored.from_address(address).value if self.stored else address)

    def write(self, address: int, value: Any) -> None:
        self.stored.from_address(address).value = value.address if isinstance(value, Struct) else value


class Layout(NamedTuple):
    fields: dict[str, tuple[int, Member]]  # with their offsets
    size: int


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@functools.cache
def layout_of(struct: "StructType") -> Layout:
    """Lay a struct out as a C compiler would. A subclass's fields follow its parent's."""
    fields, end, step = {}, 0, 8
    for name, annotation in typing.get_type_hints(struct, include_extras=True).items():
        member = Member.of(annotation)
        alignment = LINE if member.new_line else min(member.size, 8)
        fields[name] = round_up(end, alignment), member
        end, step = fields[name][0] + member.size, max(step, alignment)
    return Layout(fields, round_up(end, step))


def cell_of(struct: "Struct", name: str) -> Any:
    """Give a number's field as a ctypes object, whose `value` is read in a twentieth of the time."""
    offset, member = layout_of(type(struct)).fields[name]
    return member.stored.from_address(struct.address + offset)


class StructType(type):
    @property
    def BYTES(cls) -> int:
        return layout_of(cls).size


class Struct(metaclass=StructType):
    if TYPE_CHECKING:
        address: int

    def __init__(self, address: int) -> None:
        self.__dict__["address"] = address

    @classmethod
    def new(cls) -> Self:
        """Make one that is all zeros, and lives as long as this Python object does."""
        return cls._owning(cls.BYTES)

    @classmethod
    def _owning(cls, size: int) -> Self:
        memory = ctypes.create_string_buffer(size)
        struct = cls(ctypes.addressof(memory))
        vars(struct)["_memory"] = memory
        return struct

    def __bool__(self) -> bool:
        return self.address != 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Struct) and self.address == other.address

    if not TYPE_CHECKING:  # so that the type checker refuses a misspelt field

        def __getattr__(self, name):
            if name not in (fields := layout_of(type(self)).fields):
                raise AttributeError(name)
            offset, member = fields[name]
            return member.read(self.address + offset)

        def __setattr__(self, name, value):
            offset, member = layout_of(type(self)).fields[name]
            member.write(self.address + offset, value)


class Array(Struct, Generic[T]):
    """Items side by side. It does not know how many there are."""

    if TYPE_CHECKING:
        item: Member
    else:

        @classmethod
        @functools.cache
        def __class_getitem__(cls, item):
            return StructType(f"Array[{item!r}]", (cls,), {"item": Member.of(item)})

    @classmethod
    def of_length(cls, length: int) -> Self:
        """Make one of that many items, as `new` does."""
        return cls._owning(length * cls.item.size)  # type: ignore[misc]

    @classmethod
    def of(cls, words: Sequence[int]) -> Self:
        """Make an array of those words, which lives as long as this Python object does."""
        memory = array.array("q", words)
        made = cls(memory.buffer_info()[0])
        vars(made)["_memory"] = memory
        return made

    def __getitem__(self, index: int) -> T:
        return self.item.read(self.address + index * self.item.size)

    def __setitem__(self, index: int, value: T) -> None:
        self.item.write(self.address + index * self.item.size, value)

    def first(self, count: int) -> list[T]:
        return [self[index] for index in range(count)]


Words = Array[int]


class Atomic(Struct):
    """A word that threads or processes share. Compiled code goes through the `atomic_` intrinsics."""

    value: int


class PyObject(Struct):
    """Any Python object. Holding one does not keep it alive."""

    @property
    def value(self) -> Any:
        return ctypes.cast(self.address, ctypes.py_object).value
