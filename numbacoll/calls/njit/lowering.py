"""The instructions with which a user's function fills in `Arguments`, enters the entry point, and raises."""

import threading
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from ...arrays import dtype_text
from ...jit.intrinsics import I64, pointer
from ...jit.structs import StructType
from . import abi
from .abi import NO_THREAD, Arguments, Operand
from .numba_types import COMMUNICATOR, REDUCER, place_of, read

_PYTHON_NUMBERS = (types.boolean, types.int64, types.float64, types.complex128)


class TypedValue(NamedTuple):
    kind: Any
    value: Any


NONE, ZERO = TypedValue(types.none, None), TypedValue(types.int64, I64(0))


class Raised(Exception):
    """Compiled code can raise only what it knew when it was compiled.

    Python gets the entry point's error instead. Numba makes an exception twice, first to check its class.
    """

    def __new__(cls) -> Any:
        error = abi.ERRORS[threading.get_ident()]
        if vars(error).pop("_is_checked", False):
            return abi.ERRORS.pop(threading.get_ident())
        vars(error)["_is_checked"] = True
        return error


def _raise_if(context: Any, b: ir.IRBuilder, condition: ir.Value, error: type, *args: str) -> None:
    """Emit a conditional `raise` statement, around which Numba knows how to drop its atomic counting of
    references.
    """
    with b.if_then(condition, likely=False):
        with b.if_then(b.not_(context.call_conv.check_try_status(b).in_try)):
            context.call_conv.return_user_exc(b, error, args)
        context.call_conv.set_static_user_exc(b, error, args)


def _store(b: ir.IRBuilder, struct: StructType, address: ir.Value, **fields: Any) -> None:
    for name, value in fields.items():
        word = (
            I64(value) if isinstance(value, int) else value if value.type == I64 else b.ptrtoint(value, I64)
        )
        b.store(word, pointer(b, place_of(b, struct, address, name)))


def _describe(context: Any, b: ir.IRBuilder, operand: ir.Value, given: TypedValue) -> ir.Value:
    """Fill in an `Operand`, and give where its elements are."""
    kind = given.kind
    if kind == types.none:
        _store(b, Operand, operand, form=abi.ABSENT)
        return None
    if isinstance(kind, types.Array):
        array, dtype = context.make_array(kind)(context, b, given.value), as_dtype(kind.dtype)
        data, form, ndim = array.data, abi.ARRAY if kind.mutable else abi.READ_ONLY, kind.ndim
        shape, strides = (array._get_ptr_by_name(name) for name in ("shape", "strides"))
        _store(b, Operand, operand, shape=shape, strides=strides, owner=array.meminfo)
    else:
        data = cgutils.alloca_once_value(b, context.get_value_as_data(b, kind, given.value))
        dtype, form, ndim = as_dtype(kind), abi.NUMBER if kind in _PYTHON_NUMBERS else abi.SCALAR, 0
        _store(b, Operand, operand, shape=0, strides=0, owner=0)
    text = context.insert_const_string(b.module, str(dtype_text.encode(dtype)))
    _store(b, Operand, operand, form=form, data=data, ndim=ndim)
    _store(b, Operand, operand, signature=dtype_text.signature_of(dtype), text=text)
    return data


def word_of(context: Any, b: ir.IRBuilder, given: TypedValue) -> ir.Value:
    """Convert a rank, a tag or a flag to a word."""
    if given.kind == types.none:
        return I64(abi.NOBODY)
    if isinstance(given.kind, types.Optional):
        optional = context.make_helper(b, given.kind, given.value)
        word = word_of(context, b, TypedValue(given.kind.type, optional.data))
        return b.select(cgutils.as_bool_bit(b, optional.valid), word, I64(abi.NOBODY))
    return context.cast(b, given.value, given.kind, types.int64)


def _op_fields(context: Any, b: ir.IRBuilder, op: TypedValue) -> dict[str, Any]:
    if op.kind == REDUCER:
        return {"op": 0, "reducer": op.value}
    if op.kind == types.unicode_type:
        return {
            "op": context.compile_internal(b, abi.op_word, types.int64(op.kind), [op.value]),
            "reducer": 0,
        }
    return {"op": abi.op_word(getattr(op.kind, "literal_value", "")), "reducer": 0}


def enter(
    context: Any,
    b: ir.IRBuilder,
    comm: ir.Value,
    method: str,
    *,
    op: TypedValue = NONE,
    rank: TypedValue = NONE,
    src: TypedValue = NONE,
    tag: TypedValue = ZERO,
    x: TypedValue = NONE,
    out: TypedValue = NONE,
    result: Any = types.int64,
) -> ir.Value:
    """Make a call, and give the scalar of the type `result` that the entry point has left for it."""
    arguments = b.ptrtoint(cgutils.alloca_once(b, ir.ArrayType(I64, Arguments.BYTES // 8)), I64)
    words = {name: word_of(context, b, given) for name, given in (("rank", rank), ("src", src), ("tag", tag))}
    _store(b, Arguments, arguments, method=abi.METHODS.index(method), **words, **_op_fields(context, b, op))
    if method in ("isend", "irecv"):
        _store(b, Arguments, arguments, runtime=context.nrt.get_nrt_api(b))
    operands = {"x": x, "out": out, "result": TypedValue(result, context.get_constant_null(result))}
    *_, place = [
        _describe(context, b, place_of(b, Arguments, arguments, name), given)
        for name, given in operands.items()
    ]
    entry = pointer(b, read(context, b, comm, "enter"), ir.FunctionType(I64, [I64, I64]))
    status = b.call(entry, [context.make_helper(b, COMMUNICATOR, comm).comm_handle, arguments])
    _raise_if(context, b, b.icmp_signed("==", status, I64(abi.RAISED)), Raised)
    _raise_if(context, b, b.icmp_signed("==", status, I64(NO_THREAD)), RuntimeError, abi.IN_PRANGE)
    return context.unpack_value(b, result, place)
