"""`Op`: the predefined ones and a program's own, on objects and on spans."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..numerics import dtypes
from ..numerics.combining_tree import fold
from ..numerics.ops import TABLE
from .constants import ERR_OP
from .datatypes import Datatype
from .exceptions import MPIError
from .handles import MpiHandle, Referent, predefined, referent
from .memory import buffer
from .spans import Span, span_of
from .typemaps import TypeMap


class OpDefinition(Referent):
    """What an `Op` refers to."""

    function: Any = None  # a program's own, which takes two buffers or objects, and a datatype
    commutes = True
    is_logical = False  # so the engine takes only its bools

    def __init__(self, on_objects: Any, on_arrays: Any = None, kinds: Any = (), engines: Any = None) -> None:
        """`kinds` are those of the dtypes that it takes. `engines` is the engine's name for it."""
        self.on_objects, self.on_arrays, self.kinds, self.engines = on_objects, on_arrays, kinds, engines

    @property
    def label(self) -> str:
        return self.constant or getattr(self.function, "__name__", "a function")

    def check(self, typemap: TypeMap) -> None:
        kind = "pair" if typemap.pair else dtypes.kind(typemap.dtype)
        if not self.function and kind not in list(self.kinds):
            raise MPIError(ERR_OP, f"{self.label} is not defined for {typemap.name or 'this datatype'}")

    def reduce(self, rows: list[Span]) -> Span:
        """Combine the ranks' spans, which it may overwrite, and give the one that has the result."""
        if self.function:
            return fold(self._call, rows)
        typemap = rows[0].typemap
        dtype = (
            np.dtype([("value", typemap.pair[0].dtype), ("index", "i")]) if typemap.pair else typemap.dtype
        )
        arrays = [row.packed().owner.view(dtype).astype(dtypes.widened(dtype)) for row in rows]
        with np.errstate(all="ignore"):
            rows[-1].fill(fold(self.on_arrays, arrays).astype(dtype))
        return rows[-1]

    def _call(self, left: Span, right: Span) -> Span:
        typemap, size = left.typemap, left.items * left.typemap.extent
        buffers = [buffer.fromaddress(span.address, size, False, span.owner) for span in (left, right)]
        self.function(*buffers, predefined.get(typemap.constant) or Datatype._of(typemap))
        return right


class Op(MpiHandle):
    _kind, _error_class = "OP", ERR_OP

    def _refer_to(self, state: Any) -> None:
        """Compiled code reads the engine's name for it, and a bit for each dtype that it takes as it is."""
        self._state, self._engines = state, state and state.engines
        kinds = "b" if state and state.is_logical else TABLE[self._engines].kernels if self._engines else ""
        names = [name.replace("bfloat", "float") for name in dtypes.NAMES]
        self._dtypes = sum(1 << index for index, name in enumerate(names) if name[0] in kinds)

    def __call__(self, x: Any, y: Any) -> Any:
        if not self:
            raise ValueError("OP_NULL cannot be called")
        return self._state.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        definition = OpDefinition(lambda x, y: function(x, y, None))
        definition.function, definition.commutes = function, bool(commute)
        return cls._of(definition)

    def _recipe(self) -> tuple[Any, ...]:
        return type(self).Create, (self._state.function, self._state.commutes)

    def Is_commutative(self) -> bool:
        return self._valid().commutes

    is_commutative = property(Is_commutative)
    is_predefined = property(lambda self: not self or bool(self._state.constant))

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        left, right = span_of(inbuf, False), span_of(inoutbuf, True)
        require_alike(left, right)
        referent(self, Op).check(left.typemap)
        self._state.reduce([left, right])


def described(name: str, op: Any, root: int | None = None) -> str:
    """Word a reduction, for ranks to compare. One of objects may have any function as its op."""
    label = op._state.label if isinstance(op, Op) and op else getattr(op, "__name__", "a function")
    return f"{name}({label}{'' if root is None else f', root={root}'})"


def misfit(source: Span, target: Span) -> ValueError:
    sent, received = (f"{x.items} of {x.typemap.name or 'a derived type'}" for x in (source, target))
    return ValueError(f"a send buffer with {sent} does not fit a receive buffer with {received}")


def require_alike(source: Span, target: Span) -> None:
    if source.typemap.dtype != target.typemap.dtype or source.size != target.size:
        raise misfit(source, target)


def _located(beats: Callable[[Any, Any], Any]) -> tuple[Any, ...]:
    """Make MINLOC or MAXLOC. Of equal values, the one with the lower index wins."""

    def on_objects(x: Any, y: Any) -> tuple[Any, Any]:
        (a, i), (b, j) = x, y
        return (b, j) if beats(b, a) or (not beats(a, b) and j < i) else (a, i)

    def on_arrays(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        is_tied = (x["value"] == y["value"]) & (y["index"] < x["index"])
        return np.where(beats(y["value"], x["value"]) | is_tied, y, x)

    return on_objects, on_arrays, ["pair"]


_PREDEFINED = {
    "SUM": (operator.add, np.add, "biufc", "sum"),
    "PROD": (operator.mul, np.multiply, "biufc", "prod"),
    "MIN": (lambda x, y: y if y < x else x, np.minimum, "biuf", "min"),
    "MAX": (lambda x, y: y if y > x else x, np.maximum, "biuf", "max"),
    "BAND": (operator.and_, np.bitwise_and, "biu", "band"),
    "BOR": (operator.or_, np.bitwise_or, "biu", "bor"),
    "BXOR": (operator.xor, np.bitwise_xor, "biu", "bxor"),
    "LAND": (lambda x, y: bool(x) and bool(y), np.logical_and, "biu", "band"),
    "LOR": (lambda x, y: bool(x) or bool(y), np.logical_or, "biu", "bor"),
    "LXOR": (lambda x, y: bool(x) != bool(y), np.logical_xor, "biu", "bxor"),
    "MINLOC": _located(operator.lt),
    "MAXLOC": _located(operator.gt),
    "REPLACE": (lambda x, y: y,),
    "NO_OP": (lambda x, y: x,),
}
for _name, _row in _PREDEFINED.items():
    _definition = OpDefinition(*_row)
    _definition.is_logical = _name in ("LAND", "LOR", "LXOR")
    Op._predefine(_name, _definition)
Op._predefine("OP_NULL")
SUM: Op = predefined["SUM"]
