"""A communicator, a handle and a reducer as Numba's types."""

from typing import Any, NoReturn

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_cast, lower_constant
from numba.core.typeconv import Conversion
from numba.extending import NativeValue, box, models, register_model, typeof_impl, unbox

from numbacoll_tracker.release import __version__

from ...jit.intrinsics import I8, I64, pointer
from ...jit.structs import PyObject, StructType, layout_of
from ...numerics import ops
from . import abi
from .abi import CommHandle


class CommunicatorType(types.Type):
    def __init__(self) -> None:
        """Name the type after the layouts.

        Numba's cache goes by the name, so another release's code is not loaded.
        """
        super().__init__(f"Communicator_{ops.signature(__version__ + abi.layouts()) % 2**24:06x}")


class HandleType(types.Type):
    """`result` is what its `wait` gives. Handles of different kinds can share a list, and then give None."""

    def __init__(self, result: types.Type) -> None:
        self.result = result
        super().__init__(f"Handle[{result}]")

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        return HandleType(types.none) if isinstance(other, HandleType) else None

    def can_convert_to(self, context: Any, other: types.Type) -> Any:
        return Conversion.safe if other == HandleType(types.none) else None


class ReducerType(types.Type):
    def __init__(self) -> None:
        super().__init__("Reducer")


COMMUNICATOR, REDUCER = CommunicatorType(), ReducerType()
_records: dict[object, Any] = {}  # the records of reducers that compiled code has been given
typeof_impl.register(ops.Reducer)(lambda value, context: REDUCER)


@register_model(CommunicatorType)
class _CommunicatorModel(models.StructModel):
    def __init__(self, manager: Any, kind: CommunicatorType) -> None:
        super().__init__(
            manager, kind, [("meminfo", types.MemInfoPointer(types.voidptr)), ("comm_handle", types.int64)]
        )


@register_model(HandleType)
class _HandleModel(models.StructModel):
    def __init__(self, manager: Any, kind: HandleType) -> None:
        super().__init__(
            manager, kind, [("comm", COMMUNICATOR), ("number", types.int64), ("result", kind.result)]
        )


@register_model(ReducerType)
class _ReducerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ReducerType) -> None:
        super().__init__(manager, kind, I64)


def place_of(b: ir.IRBuilder, struct: StructType, address: ir.Value, name: str) -> ir.Value:
    return b.add(address, I64(layout_of(struct).fields[name][0]))


def read(context: Any, b: ir.IRBuilder, comm: ir.Value, name: str) -> ir.Value:
    """Emit the load of a field of a communicator's `CommHandle`."""
    comm_handle = context.make_helper(b, COMMUNICATOR, comm).comm_handle
    return b.load(pointer(b, place_of(b, CommHandle, comm_handle, name)))


def _word_from(c: Any, new_object: ir.Value) -> ir.Value:
    """Turn a new object into a word, which is 0 if an exception was raised in its place."""
    word = cgutils.alloca_once_value(c.builder, I64(0))
    with c.builder.if_then(cgutils.is_not_null(c.builder, new_object)):
        c.builder.store(c.pyapi.long_as_longlong(new_object), word)
        c.pyapi.decref(new_object)
    return c.builder.load(word)


@unbox(CommunicatorType)
def _unbox_communicator(kind: CommunicatorType, thing: ir.Value, c: Any) -> NativeValue:
    comm = c.context.make_helper(c.builder, kind)
    comm.comm_handle = _word_from(c, c.pyapi.object_getattr_string(thing, "_njit_handle"))
    comm.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.get_null_value(I8.as_pointer()), thing)
    return NativeValue(comm._getvalue(), is_error=c.pyapi.c_api_error())


@lower_constant(CommunicatorType)
def _refuse_global(context: Any, b: ir.IRBuilder, kind: CommunicatorType, comm: object) -> NoReturn:
    raise TypingError(
        "compiled code cannot use a global or enclosed communicator, which it would keep for ever; "
        "pass the communicator as an argument"
    )


@box(CommunicatorType)
def _box_communicator(kind: CommunicatorType, value: ir.Value, c: Any) -> ir.Value:
    thing = c.builder.inttoptr(read(c.context, c.builder, value, "communicator"), c.pyapi.pyobj)
    c.pyapi.incref(thing)
    c.context.nrt.decref(c.builder, kind, value)
    return thing


def _address_of_op(reducer: ops.Reducer) -> int:
    """Give a record that lasts. If what the reducer captures may change, it only leads to the reducer."""
    from ...jit import linker
    from ...kernels.cpu.reductions import Op, record_of

    if (bound := reducer.bound()).version.is_steady:
        return _records.setdefault(bound, record_of(bound)).address
    if reducer not in _records:
        record = Op.new()
        record.given = PyObject(linker.keep_for_ever(reducer))
        _records.setdefault(reducer, record)
    return _records[reducer].address


@unbox(ReducerType)
def _unbox_reducer(kind: ReducerType, thing: ir.Value, c: Any) -> NativeValue:
    function = c.pyapi.unserialize(c.pyapi.serialize_object(_address_of_op))
    word = _word_from(c, c.pyapi.call_function_objargs(function, [thing]))
    c.pyapi.decref(function)
    return NativeValue(word, is_error=c.pyapi.c_api_error())


@lower_constant(ReducerType)
def _constant_reducer(context: Any, b: ir.IRBuilder, kind: ReducerType, reducer: ops.Reducer) -> ir.Value:
    return b.ptrtoint(context.add_dynamic_addr(b, _address_of_op(reducer), "a reducer"), I64)


@lower_cast(HandleType, HandleType)
def _forget_result(
    context: Any, b: ir.IRBuilder, given: HandleType, wanted: HandleType, value: ir.Value
) -> Any:
    old, new = context.make_helper(b, given, value), context.make_helper(b, wanted)
    new.comm, new.number = old.comm, old.number
    return new._getvalue()
