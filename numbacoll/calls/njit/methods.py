"""A communicator's methods, as Numba types and compiles them. The entry point checks the values.

They are not overloads, each of which takes Numba half a second, and buries an error in forty lines.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import errors, imputils
from numba.core.typing import templates
from numba.extending import register_model
from numba.np.numpy_support import as_dtype

from ...jit.intrinsics import I64
from ...numerics import ops
from . import abi
from .lowering import NONE, ZERO, TypedValue, enter, word_of
from .numba_types import REDUCER, CommunicatorType, HandleType, read

_FIELDS = ("rank", "world_size")
_STACKING, _SPLITTING = ("allgather", "gather"), ("alltoall", "reduce_scatter")
_ON_ROOT = ("reduce", "gather")
_INTEGERS = (types.Integer, types.IntEnumMember)
Kinds = Mapping[str, Any]

# Typing


def _parameters_of(method: str) -> inspect.Signature:
    from ..operations import TABLE  # only now, since every program that uses Numba imports this module

    return TABLE[method].parameters if method in TABLE else inspect.Signature()


def _require(label: str, kind: Any, allowed: tuple[type, ...], wanted: str) -> None:
    if not isinstance(kind, allowed):
        raise errors.TypingError(f"in compiled code, {label} must be {wanted}, not {kind}")


def _check_op(op: Any) -> None:
    if isinstance(op, types.StringLiteral):
        try:
            ops.check_name(op.literal_value)
        except ValueError as error:
            raise errors.TypingError(str(error)) from None
    elif op != REDUCER:
        _require("op", op, (types.UnicodeType,), "a name or a reducer")


def _check(method: str, kinds: Kinds) -> None:
    """Check the types of a method's arguments.

    A send or receive whose peer is always None may have None for its array.
    """
    for name, kind in kinds.items():
        if name == "op":
            _check_op(kind)
        elif name == "x" and method in _SPLITTING:
            _require(
                name, kind if getattr(kind, "ndim", 0) else str(kind), (types.Array,), "an array with an axis"
            )
        elif name == "x" and not kind == kinds.get("dst") == types.none:
            _require(name, kind, (types.Array, types.Number, types.Boolean), "an array or a number")
        elif name == "out" and not kind == kinds.get("src", types.none) == types.none:
            _require(name, kind, (types.Array,), "an array")
        elif name in ("dst", "src"):
            _require(name, getattr(kind, "type", kind), (*_INTEGERS, types.NoneType), "an integer or None")
        elif name in ("root", "tag"):
            _require(name, kind, _INTEGERS, "an integer")
        elif name == "exclusive":
            _require(name, kind, (types.Boolean,), "True or False")


def _number_from(x: Any, op: Any) -> Any:
    """Give the type of a reduced number.

    As in Python, a sum of bools is an integer, and an average of either a float.
    """
    name = getattr(op, "literal_value", "sum")
    if x in (types.boolean, types.int64) and name == "avg":
        return types.float64
    return types.int64 if x == types.boolean and name in ("sum", "prod") else x


def _written(method: str, kinds: Kinds) -> Any:
    """Give the type of what the call writes, which is what its blocking form gives on the root."""
    x, out = kinds.get("x"), kinds.get("out", types.none)
    if out != types.none or "tag" in kinds or x is None:
        return out
    if method in _STACKING:
        return types.Array(getattr(x, "dtype", x), getattr(x, "ndim", 0) + 1, "C")
    if method in _SPLITTING:
        return types.Array(x.dtype, x.ndim, "C")
    return _number_from(x, kinds["op"]) if "op" in kinds else x


def _result(method: str, kinds: Kinds) -> Any:
    written = _written(method, kinds)
    if method in ("isend", "irecv"):
        return HandleType(written)
    return types.Optional(written) if method in _ON_ROOT else written


class _BoundMethod(types.BoundFunction):
    def get_call_type(self, context: Any, args: Any, kwargs: Any) -> Any:
        if any("parfor_gufunc" in frame.func_id.func_name for frame in context.callstack):
            raise errors.TypingError(abi.IN_PRANGE)
        method = self.template.method
        python = _parameters_of(method)
        try:
            given = python.bind(*args, **dict(kwargs))
        except TypeError as error:
            raise errors.TypingError(f"{method}{python}: {error}") from None
        given.apply_defaults()
        kinds = {name: _as_type(context, name, kind) for name, kind in given.arguments.items()}
        _check(method, kinds)
        result = self.this.result if method == "wait" else _result(method, kinds)
        return templates.signature(result, *kinds.values(), recvr=self.this).replace(pysig=python)


@register_model(_BoundMethod)
def _model_of_method(manager: Any, method: _BoundMethod) -> Any:
    return manager[method.this]


def _as_type(context: Any, name: str, given: Any) -> Any:
    """Give the Numba type of an argument or its default.

    Only an op's name is worth knowing while compiling.
    """
    given = given.value if isinstance(given, types.Omitted) else given
    if not isinstance(given, types.Type):
        return types.literal(given) if isinstance(given, str) else context.resolve_value_type(given)
    return given if name == "op" else types.unliteral(given)


@functools.cache
def _template(method: str) -> type:
    return type(method, (), {"key": f"numbacoll.{method}", "method": method})


@templates.infer_getattr
class _CommunicatorAttributes(templates.AttributeTemplate):
    key = CommunicatorType

    def generic_resolve(self, kind: CommunicatorType, name: str) -> Any:
        if name in _FIELDS:
            return types.int64
        if name not in abi.METHODS or name == "wait":
            names = ", ".join([*_FIELDS, *abi.METHODS][:-1])
            raise errors.TypingError(f"compiled code cannot use a communicator's {name}; it has {names}")
        return _BoundMethod(_template(name), kind)


@templates.infer_getattr
class _HandleAttributes(templates.AttributeTemplate):
    key = HandleType

    def generic_resolve(self, kind: HandleType, name: str) -> Any:
        if name != "wait":
            raise errors.TypingError(f"compiled code cannot use a handle's {name}; it has wait")
        return _BoundMethod(_template(name), kind)


# Compiling


@imputils.lower_getattr_generic(CommunicatorType)
def _read_field(context: Any, b: ir.IRBuilder, kind: CommunicatorType, comm: ir.Value, name: str) -> ir.Value:
    return read(context, b, comm, name)


def _rows(
    context: Any, b: ir.IRBuilder, method: str, comm: ir.Value, given: Mapping[str, TypedValue]
) -> ir.Value:
    """Count the rows of a new result. Off the root, `gather` needs none."""
    rank, size = (read(context, b, comm, name) for name in _FIELDS)
    if method in _STACKING:
        is_root = b.icmp_signed("==", rank, word_of(context, b, given["root"]) if "root" in given else rank)
        return b.select(is_root, size, I64(0))
    rows = b.extract_value(context.make_array(given["x"].kind)(context, b, given["x"].value).shape, 0)
    extra = b.zext(b.icmp_signed("<", rank, b.srem(rows, size)), I64)
    return rows if method == "alltoall" else b.add(b.sdiv(rows, size), extra)


def _new_array(context: Any, b: ir.IRBuilder, kind: types.Array, rows: ir.Value, x: TypedValue) -> ir.Value:
    """Allocate a result with that many rows, whose other axes are the last of `x`."""
    lengths, dtype = [rows], as_dtype(kind.dtype)
    if kind.ndim > 1:
        shape = context.make_array(x.kind)(context, b, x.value).shape
        lengths += [b.extract_value(shape, axis) for axis in range(x.kind.ndim + 1 - kind.ndim, x.kind.ndim)]
    shape_kind = types.UniTuple(types.int64, kind.ndim)
    arguments = [context.make_tuple(b, shape_kind, lengths)]
    return context.compile_internal(b, lambda shape: np.empty(shape, dtype), kind(shape_kind), arguments)


def _call(
    context: Any, b: ir.IRBuilder, method: str, comm: ir.Value, given: dict[str, TypedValue]
) -> ir.Value:
    """Emit the call, which gives a new reference to what was written; or for isend and irecv, the handle."""
    written = _written(method, {name: argument.kind for name, argument in given.items()})
    x, out = given.get("x", NONE), given.get("out", NONE)
    is_new = out.kind == types.none and method in (*_STACKING, *_SPLITTING)
    if is_new:
        out = TypedValue(written, _new_array(context, b, written, _rows(context, b, method, comm, given), x))
    is_scalar = isinstance(written, types.Number | types.Boolean)
    scalar = enter(
        *(context, b, comm, method),
        op=given.get("op", NONE),
        rank=given.get("root") or given.get("dst", NONE),
        src=given.get("src", NONE),
        tag=given.get("tag") or given.get("exclusive", ZERO),
        x=x,
        out=out,
        result=written if is_scalar else types.int64,
    )
    if is_scalar or is_new:
        return scalar if is_scalar else out.value
    value = (
        context.get_dummy_value() if written == types.none else (x if out.kind == types.none else out).value
    )
    if method in ("isend", "irecv"):
        handle = context.make_helper(b, HandleType(written))
        handle.comm, handle.number, handle.result = comm, scalar, value
        written, value = HandleType(written), handle._getvalue()
    return imputils.impl_ret_borrowed(context, b, written, value)


def _lower(method: str, context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    names = _parameters_of(method).parameters
    comm, given = args[0], dict(zip(names, map(TypedValue, signature.args[1:], args[1:])))
    value = _call(context, b, method, comm, given)
    if method not in _ON_ROOT:
        return value
    kind = signature.return_type.type
    is_root = b.icmp_signed("==", read(context, b, comm, "rank"), word_of(context, b, given["root"]))
    with b.if_then(b.not_(is_root)):
        context.nrt.decref(b, kind, value)
    return b.select(is_root, context.make_optional_value(b, kind, value), context.make_optional_none(b, kind))


for _name in abi.METHODS[:-1]:
    imputils.lower_builtin(f"numbacoll.{_name}", CommunicatorType, types.VarArg(types.Any))(
        functools.partial(_lower, _name)
    )


@imputils.lower_builtin("numbacoll.wait", HandleType)
def _wait(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    handle = context.make_helper(b, signature.args[0], args[0])
    with b.if_then(b.icmp_signed("!=", handle.number, I64(0))):
        enter(context, b, handle.comm, "wait", rank=TypedValue(types.int64, handle.number))
    return imputils.impl_ret_borrowed(context, b, signature.return_type, handle.result)
