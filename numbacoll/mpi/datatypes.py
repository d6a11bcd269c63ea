"""`Datatype`, its constructors, and the predefined ones."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from . import constants, typemaps
from .constants import ERR_ARG, ERR_TYPE, ORDER_C, TYPECLASS_COMPLEX, TYPECLASS_INTEGER, TYPECLASS_REAL
from .exceptions import MPIError, leave_out
from .handles import Attributed, predefined, referent
from .typemaps import TypeMap, TypePart, spaced

_COMBINERS = {n: name[9:] for name, n in vars(constants).items() if name.startswith("COMBINER_")}
_PREDEFINED_COMBINERS = ("NAMED", "VALUE_INDEX", "F90_INTEGER", "F90_REAL", "F90_COMPLEX")
_ADDRESSES = {  # the arguments that are in bytes
    "HVECTOR": ["stride"],
    "RESIZED": ["lb", "extent"],
    **{name: ["displacements"] for name in ("HINDEXED", "HINDEXED_BLOCK", "STRUCT")},
}


def integers(given: Any, length: int | None = None) -> list[int]:
    """Check a sequence of integers. If it must have a `length`, one integer stands for that many."""
    if length is not None and not np.iterable(given):
        return [operator.index(given)] * length
    found = list(map(operator.index, given))
    if length is not None and len(found) != length:
        raise ValueError(f"expected {length} integers, and got {len(found)}")
    return found


def _handle_of(typemap: TypeMap | None) -> "Datatype":
    """Give a handle that its receiver may free, unless the type is predefined."""
    if typemap is None or typemap.constant:
        return predefined[typemap.constant if typemap else "DATATYPE_NULL"]
    return Datatype._of(typemap.twin())


def _rebuilt(cls: Any, base: "Datatype", combiner: str, arguments: dict[str, Any]) -> Any:
    name = f"Create_{combiner.lower()}"
    return cls._of(getattr(base, name)(**arguments).Commit()._state)


class Datatype(Attributed):
    _kind, _error_class = "DATATYPE", ERR_TYPE
    _record = 0  # for compiled code: the address of its `TypeRecord`, once a call has used it

    def _refer_to(self, state: Any) -> None:
        self._state, self._record = state, 0

    def _committed(self) -> TypeMap:
        if not (typemap := self._valid()).is_committed:
            raise MPIError(ERR_TYPE, "the datatype has not been committed")
        self._record = typemap.record.address
        return typemap

    def Commit(self) -> Self:
        self._valid().is_committed = True
        return self

    # Sizes

    def Get_size(self) -> int:
        return self._valid().size

    def Get_extent(self) -> tuple[int, int]:
        return self._valid().lb, self._state.extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self._valid().true_lb, self._state.true_ub - self._state.true_lb

    size = property(Get_size)
    lb = property(lambda self: self.Get_extent()[0])
    extent = property(lambda self: self.Get_extent()[1])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))

    # Constructors

    @classmethod
    def _made(cls, made: TypeMap, combiner: str, base: TypeMap | None, **arguments: Any) -> Self:
        made.combiner, made.base, made.arguments = getattr(constants, f"COMBINER_{combiner}"), base, arguments
        made.is_committed = combiner in _PREDEFINED_COMBINERS
        return cls._of(made)

    def _blocks(self, combiner: str, starts: Sequence[int], lengths: Any, **arguments: Any) -> Self:
        return self._made(
            TypeMap([TypePart(self._valid(), starts, lengths)]), combiner, self._state, **arguments
        )

    def Dup(self) -> Self:
        made = self._made((old := self._valid()).twin(), "DUP", old)
        made._state.is_committed, made._state.attributes = old.is_committed, self._copied_attributes()
        return made

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        return self._blocks("CONTIGUOUS", [0], operator.index(count), count=operator.index(count))

    def _vector(self, combiner: str, unit: int, *given: int) -> Self:
        count, length, stride = integers(given)
        starts = spaced(count, stride * unit)
        return self._blocks(combiner, starts, length, count=count, blocklength=length, stride=stride)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", self._valid().extent, count, blocklength, stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", 1, count, blocklength, stride)

    def _indexed(self, combiner: str, unit: int, lengths: Any, displacements: Sequence[int]) -> Self:
        places, is_one = integers(displacements), combiner.endswith("BLOCK")
        lengths = operator.index(lengths) if is_one else integers(lengths, len(places))
        arguments = {"blocklength" if is_one else "blocklengths": lengths, "displacements": places}
        return self._blocks(combiner, [place * unit for place in places], lengths, **arguments)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("INDEXED", self._valid().extent, blocklengths, displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("HINDEXED", 1, blocklengths, displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed("INDEXED_BLOCK", self._valid().extent, blocklength, displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed("HINDEXED_BLOCK", 1, blocklength, displacements)

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence["Datatype"]
    ) -> Self:
        olds = [referent(datatype, Datatype) for datatype in datatypes]
        lengths, places = integers(blocklengths, len(olds)), integers(displacements, len(olds))
        made = typemaps.struct([TypePart(old, [at], n) for old, at, n in zip(olds, places, lengths)])
        return cls._made(made, "STRUCT", None, blocklengths=lengths, displacements=places, datatypes=olds)

    def Create_subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int = ORDER_C
    ) -> Self:
        lists = {"sizes": integers(sizes), "subsizes": integers(subsizes), "starts": integers(starts)}
        made = typemaps.subarray(self._valid(), **lists, order=order)
        return self._made(made, "SUBARRAY", self._state, **lists, order=order)

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        given = {"gsizes": gsizes, "distribs": distribs, "dargs": dargs, "psizes": psizes}
        lists = {name: integers(values) for name, values in given.items()}
        made = typemaps.darray(self._valid(), size, rank, order, *lists.values())
        return self._made(made, "DARRAY", self._state, size=size, rank=rank, **lists, order=order)

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = integers((lb, extent))
        made = TypeMap([TypePart(self._valid(), [0], 1)], (lb, extent))
        return self._made(made, "RESIZED", self._state, lb=lb, extent=extent)

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        wanted = referent(value, Datatype), referent(index, Datatype)
        return cls._of(next((pair._state for pair in _PAIRS if pair._state.pair == wanted), None))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        name = {TYPECLASS_INTEGER: "INTEGER", TYPECLASS_REAL: "REAL", TYPECLASS_COMPLEX: "COMPLEX"}[typeclass]
        if not (found := predefined.get(f"{name}{size}")):
            raise MPIError(ERR_ARG, f"there is no {name.lower()} type of {size} bytes")
        return cls._of(found._state)

    @classmethod
    def _of_fortran(cls, combiner: str, codes: list[str], **arguments: int) -> Self:
        if not codes:
            raise MPIError(ERR_ARG, f"no type has that precision and range: {arguments}")
        return cls._made(BY_CODE[codes[0]]._state.twin(), combiner, None, **arguments)

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._of_fortran("F90_INTEGER", [c for c in "bhil" if 10**r <= np.iinfo(c).max], r=r)

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._of_fortran("F90_REAL", _floats_with(p, r), p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._of_fortran("F90_COMPLEX", [code.upper() for code in _floats_with(p, r)], p=p, r=r)

    # What it was made from

    combiner = property(lambda self: self._valid().combiner)
    is_named = property(lambda self: self.combiner == constants.COMBINER_NAMED)
    is_predefined = property(lambda self: not self or _COMBINERS[self.combiner] in _PREDEFINED_COMBINERS)

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        typemap = self._valid()
        arguments = {name: x[:] if isinstance(x, list) else x for name, x in typemap.arguments.items()}
        if "datatypes" in arguments:
            arguments["datatypes"] = list(map(_handle_of, arguments["datatypes"]))
        return self if self.is_named else _handle_of(typemap.base), _COMBINERS[typemap.combiner], arguments

    def _contents(self) -> tuple[list[int], list[int], list[int], list[TypeMap]]:
        """List its constructor's integers, addresses, large counts and types, in the standard's order."""
        typemap = self._valid()
        numbers: list[int] = []
        addresses: list[int] = []
        has_count = False
        for name, value in typemap.arguments.items():
            if isinstance(value, list) and not has_count:  # it goes first, but for a darray's size and rank
                has_count = True
                numbers.insert(2 * (name == "gsizes"), len(value))
            if name != "datatypes":
                side = addresses if name in _ADDRESSES.get(_COMBINERS[typemap.combiner], ()) else numbers
                side += value if isinstance(value, list) else [value]
        return numbers, addresses, [], typemap.arguments.get("datatypes", [typemap.base] * bool(typemap.base))

    def Get_envelope(self) -> tuple[int, ...]:
        return *(len(own) for own in self._contents()), self.combiner

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        if self.is_named:
            raise MPIError(ERR_TYPE, f"{self.name} is predefined, and has no contents")
        numbers, addresses, counts, olds = self._contents()
        return numbers, addresses, counts, list(map(_handle_of, olds))

    envelope, contents = property(Get_envelope), property(Get_contents)

    def _recipe(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), *self.decode())

    # Type codes

    def tocode(self) -> str:
        if not self or not self._state.code:
            raise ValueError(f"the datatype {self.name!r} has no type code")
        return self._state.code

    @classmethod
    def fromcode(cls, code: str) -> Self:
        if code not in BY_CODE:
            raise ValueError(f"there is no datatype for the code {code!r}")
        return cls._of(BY_CODE[code]._state)

    @property
    def typechar(self) -> str:
        return (self._state.code or "V")[0] if self else ""

    @property
    def typestr(self) -> str:
        if not self or not self._state.code:
            return f"V{self.extent}" if self else ""
        return np.dtype(self._state.code).str[1:]

    # `spans` adds Pack and Unpack, since they take buffers.

    def Pack_size(self, count: int, comm: Any) -> int:
        return count * self.size


leave_out(Datatype, "external data representations", "Pack_external Unpack_external Pack_external_size")


def _floats_with(precision: int, exponent: int) -> list[str]:
    limits = {code: np.finfo(code) for code in "fdg"}
    return [c for c, x in limits.items() if precision <= x.precision and exponent <= -x.minexp * np.log10(2)]


_NAMES_BY_CODE = {  # the first is the one that a code gives
    "?": "C_BOOL CXX_BOOL LOGICAL1",
    "S": "CHAR CHARACTER",
    "U": "WCHAR",
    "b": "SIGNED_CHAR INT8_T INTEGER1",
    "h": "SHORT INT16_T INTEGER2 LOGICAL2",
    "i": "INT INT32_T INTEGER INTEGER4 LOGICAL LOGICAL4",
    "l": "LONG INT64_T INTEGER8 LOGICAL8 AINT OFFSET COUNT",
    "q": "LONG_LONG",
    "B": "UNSIGNED_CHAR UINT8_T BYTE PACKED",
    "H": "UNSIGNED_SHORT UINT16_T",
    "I": "UNSIGNED UINT32_T",
    "L": "UNSIGNED_LONG UINT64_T",
    "Q": "UNSIGNED_LONG_LONG",
    "e": "FLOAT16_T REAL2",
    "f": "FLOAT FLOAT32_T REAL REAL4",
    "d": "DOUBLE FLOAT64_T DOUBLE_PRECISION REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}
_ALIASES = """
UNSIGNED_INT=UNSIGNED SIGNED_SHORT=SHORT SIGNED_INT=INT SIGNED_LONG=LONG SIGNED_LONG_LONG=LONG_LONG
BOOL=C_BOOL
SINT8_T=INT8_T SINT16_T=INT16_T SINT32_T=INT32_T SINT64_T=INT64_T F_BOOL=LOGICAL F_INT=INTEGER F_FLOAT=REAL
F_DOUBLE=DOUBLE_PRECISION F_COMPLEX=COMPLEX F_FLOAT_COMPLEX=COMPLEX F_DOUBLE_COMPLEX=DOUBLE_COMPLEX
TWOINT=INT_INT LOGICAL16=DATATYPE_NULL INTEGER16=DATATYPE_NULL REAL16=DATATYPE_NULL COMPLEX4=DATATYPE_NULL
COMPLEX32=DATATYPE_NULL
"""
_OTHER_CODES = "c=S s=S 1s=S S1=S w=U 1w=U u=U U1=U p=l P=L n=l N=L Zf=F Zd=D Zg=G"

BY_CODE: dict[str, Datatype] = {}  # NumPy's characters and type strings, and the formats of `struct`


def _predefine(name: str, typemap: TypeMap) -> Datatype:
    typemap.name = f"MPI_{name}"
    return Datatype._predefine(name, typemap)


def _predefine_pair(name: str) -> Datatype:
    value, index = predefined[name]._state, predefined["INT"]._state
    pair = typemaps.struct([TypePart(value, [0], 1), TypePart(index, [max(value.size, index.size)], 1)])
    pair.pair = value, index
    return _predefine(f"{name}_INT", pair)


def _predefine_elements() -> None:
    for code, names in _NAMES_BY_CODE.items():
        dtype = np.dtype({"S": "b", "U": "I"}.get(code, code))
        make = functools.partial(
            TypeMap.of_element, dtype.name, dtype.itemsize, dtype.alignment, code + "1" * (code in "SU")
        )
        BY_CODE[code], *_ = (_predefine(name, make()) for name in names.split())
        BY_CODE.setdefault(dtype.str[1:] if code not in "SU" else code, BY_CODE[code])
    BY_CODE["E"] = _predefine("BFLOAT16_T", TypeMap.of_element("bfloat16", 2, 2, None))
    BY_CODE.update({pair.split("=")[0]: BY_CODE[pair[-1]] for pair in _OTHER_CODES.split()})


_predefine_elements()
DATATYPE_NULL, BYTE = Datatype._predefine("DATATYPE_NULL"), predefined["BYTE"]
_PAIRS = [_predefine_pair(name) for name in ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")]
predefined.update({pair.split("=")[0]: predefined[pair.split("=")[1]] for pair in _ALIASES.split()})
