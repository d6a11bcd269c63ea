"""Teaches Numba our structs and declared functions. Every one of their values is a 64-bit word."""

import ctypes
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.core.types.misc import StringLiteral, VarArg
from numba.core.typing import templates
from numba.extending import models, register_model, typeof_impl

from . import builds, checks, intrinsics
from .declarations import Declaration, External, Inlined, InPython, Intrinsic, Separate
from .intrinsics import I1, I8, I32, I64, call_symbol, pointer
from .structs import Array, Member, PyObject, Struct, StructType, layout_of

OUTCOME = ir.LiteralStructType(
    [I64, I1]
)  # what a compiled function returns: its result, and whether it raised
INLINED: dict[str, Inlined[..., Any]] = {}  # those that have been called, by symbol

# Structs


class Reference(types.Type):
    def __init__(self, struct: Any) -> None:
        self.struct = struct
        super().__init__(f"{struct.__module__}.{struct.__name__}")

    def can_convert_to(self, context: Any, other: types.Type) -> Conversion | None:
        return (
            Conversion.safe
            if isinstance(other, Reference) and issubclass(self.struct, other.struct)
            else None
        )


class Bounded(Reference):
    """An array on the function's own stack, whose indices the checked build checks."""

    def __init__(self, struct: Any, length: int) -> None:
        super().__init__(struct)
        self.length, self.name = length, f"{self.name} of {length}"

    def unify(self, context: Any, other: types.Type) -> Reference | None:
        return (
            Reference(self.struct) if isinstance(other, Reference) and other.struct is self.struct else None
        )


imputils.lower_cast(Reference, Reference)(lambda context, b, given, wanted, address: address)


@register_model(Reference)
@register_model(Bounded)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, I64)


def numba_type(member: Member | None) -> types.Type:
    if member is None:
        return types.none
    if isinstance(member.kind, StructType):
        return Reference(member.kind)
    return types.float64 if member.kind is float else types.int64


def _llvm_type(member: Member) -> ir.Type:
    if member.kind is float:
        return ir.FloatType() if member.size == 4 else ir.DoubleType()
    return ir.IntType(8 * member.size)


def _widened(b: ir.IRBuilder, member: Member, value: ir.Value) -> ir.Value:
    if member.kind is float:
        return b.fpext(value, ir.DoubleType())
    return (b.sext if member.stored is ctypes.c_int32 else b.zext)(value, I64)


def _narrowed(b: ir.IRBuilder, member: Member, value: ir.Value) -> ir.Value:
    return (b.fptrunc if member.kind is float else b.trunc)(value, _llvm_type(member))


def _load(b: ir.IRBuilder, member: Member, address: ir.Value) -> ir.Value:
    if member.stored is None:
        return address
    return _widened(b, member, b.load(pointer(b, address, _llvm_type(member)), align=1))


def _store(b: ir.IRBuilder, member: Member, address: ir.Value, value: ir.Value) -> None:
    b.store(_narrowed(b, member, value), pointer(b, address, _llvm_type(member)), align=1)


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> types.Type | None:
        fields = layout_of(reference.struct).fields
        return types.int64 if name == "address" else numba_type(fields[name][1]) if name in fields else None


@imputils.lower_getattr_generic(Reference)
def _get_field(context: Any, b: ir.IRBuilder, reference: Reference, address: ir.Value, name: str) -> ir.Value:
    if name == "address":
        return address
    offset, member = layout_of(reference.struct).fields[name]
    return _load(b, member, b.add(address, I64(offset)))


@imputils.lower_setattr_generic(Reference)
def _set_field(context: Any, b: ir.IRBuilder, signature: Any, args: Any, name: str) -> None:
    offset, member = layout_of(signature.args[0].struct).fields[name]
    value = context.cast(b, args[1], signature.args[1], numba_type(member))
    _store(b, member, b.add(args[0], I64(offset)), value)


def _operator(function: Any, arity: int, signature: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Define an operator whose first operand is a struct."""

    class Template(templates.AbstractTemplate):
        def generic(self, args: Any, kwargs: Any) -> Any:
            return signature(*args) if len(args) == arity and isinstance(args[0], Reference) else None

    templates.infer_global(function)(Template)

    @imputils.lower_builtin(function, Reference, *[types.Any] * (arity - 1))
    def lower(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> Any:
        if isinstance(array := signature.args[0], Bounded) and function in (
            operator.getitem,
            operator.setitem,
        ):
            with b.if_then(b.icmp_unsigned(">=", args[1], I64(array.length)), likely=False):
                _fail(context, b, I64(0), f"an index is outside its array of {array.length}")
        return emit(b, array.struct, *args)


def _item(b: ir.IRBuilder, array: Any, start: ir.Value, index: ir.Value) -> ir.Value:
    return b.add(start, b.mul(index, I64(array.item.size)))


_operator(bool, 1, types.boolean, lambda b, struct, x: b.icmp_signed("!=", x, I64(0)))
_operator(operator.not_, 1, types.boolean, lambda b, struct, x: b.icmp_signed("==", x, I64(0)))
_operator(operator.eq, 2, lambda x, y: types.boolean(x, x), lambda b, struct, x, y: b.icmp_signed("==", x, y))
_operator(operator.ne, 2, lambda x, y: types.boolean(x, x), lambda b, struct, x, y: b.icmp_signed("!=", x, y))
_operator(
    operator.getitem,
    2,
    lambda array, index: numba_type(array.struct.item)(array, types.int64),
    lambda b, array, start, index: _load(b, array.item, _item(b, array, start, index)),
)
_operator(
    operator.setitem,
    3,
    lambda array, index, value: types.none(array, types.int64, numba_type(array.struct.item)),
    lambda b, array, start, index, value: _store(b, array.item, _item(b, array, start, index), value),
)


def _symbol(b: ir.IRBuilder, name: str) -> ir.Value:
    return b.ptrtoint(b.module.globals.get(name) or ir.GlobalVariable(b.module, I8, name), I64)


@imputils.lower_constant(Reference)
def _constant(context: Any, b: ir.IRBuilder, reference: Reference, constant: Struct) -> ir.Value:
    """Addresses differ between processes, so a constant is null or has a symbol."""
    return _symbol(b, vars(constant)["symbol"]) if constant else I64(0)


typeof_impl.register(Struct)(lambda constant, context: Reference(type(constant)))

# Calls


def _unwind_if(context: Any, b: ir.IRBuilder, raised: ir.Value) -> None:
    with b.if_then(raised, likely=False):
        context.call_conv.return_exc(b)


def _call_python(
    context: Any, b: ir.IRBuilder, symbol: str, codes: str, args: Sequence[ir.Value], gives_object: bool
) -> ir.Value:
    """Emit a call of a Python function. `codes` are those of `Py_BuildValue`.

    A result that is None counts as 0.
    """
    state = call_symbol(b, "PyGILState_Ensure", I32)
    kind = ir.FunctionType(I64, [I64, I64], var_arg=True)
    text = _text(context, b, f"({codes})")
    function = cgutils.get_or_insert_function(b.module, kind, "PyObject_CallFunction")
    result = b.call(function, [_symbol(b, symbol), text, *args])
    raised, answer = b.icmp_signed("==", result, I64(0)), cgutils.alloca_once_value(b, result)
    if not gives_object:
        with b.if_then(b.not_(raised)):
            with b.if_then(b.icmp_signed("!=", result, _symbol(b, "_Py_NoneStruct"))):
                b.store(call_symbol(b, "PyLong_AsUnsignedLongLongMask", I64, result), answer)
            call_symbol(b, "Py_DecRef", ir.VoidType(), result)
    call_symbol(b, "PyGILState_Release", ir.VoidType(), state)
    _unwind_if(context, b, raised)
    return b.load(answer)


def _text(context: Any, b: ir.IRBuilder, text: str) -> ir.Value:
    return b.ptrtoint(context.insert_const_string(b.module, text), I64)


def _fail(context: Any, b: ir.IRBuilder, line: ir.Value, problem: str) -> None:
    """Raise `AssertionError`. The `line` is counted from the function's first."""
    name = f"{context.fndesc.modname}.{context.fndesc.qualname}"
    _call_python(
        context, b, checks.FAILED, "sLs", [_text(context, b, name), line, _text(context, b, problem)], False
    )


def _print(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
    """Print literal text, integers, and the addresses of structs."""
    texts = [getattr(kind, "literal_value", None) for kind in signature.args]
    words = [_text(context, b, text) if isinstance(text, str) else arg for text, arg in zip(texts, args)]
    _call_python(
        context, b, checks.PRINT, "".join("sL"[not isinstance(text, str)] for text in texts), words, False
    )


def _address_of(context: Any, b: ir.IRBuilder, function: Separate[..., Any]) -> ir.Value:
    slot = pointer(b, _symbol(b, f"{function.name}.slot"))
    # The slot is stored only once the code is in place, and the acquiring load sees that code.
    with b.if_then(b.icmp_signed("==", b.load_atomic(slot, "acquire", 8), I64(0)), likely=False):
        _call_python(context, b, f"{function.name}.load", "", [], False)
    return b.load(slot)


def _call_at(b: ir.IRBuilder, result: ir.Type, address: ir.Value, *args: ir.Value) -> ir.Value:
    return b.call(pointer(b, address, ir.FunctionType(result, [I64] * len(args))), args)


def _result(context: Any, b: ir.IRBuilder, outcome: ir.Value) -> ir.Value:
    _unwind_if(context, b, b.extract_value(outcome, 1))
    return b.extract_value(outcome, 0)


def _call_declared(context: Any, b: ir.IRBuilder, function: Declaration[..., Any], *args: ir.Value) -> Any:
    result = function.result
    if isinstance(function, Intrinsic):
        return function.emit(b, *args)
    if isinstance(function, Separate):
        return _result(context, b, _call_at(b, OUTCOME, _address_of(context, b, function), *args))
    if isinstance(function, Inlined):
        INLINED[function.name] = function
        return _result(context, b, call_symbol(b, function.name, OUTCOME, *args))
    if isinstance(function, InPython):
        codes = "".join("O" if member.kind is PyObject else "L" for member in function.parameters)
        return _call_python(context, b, function.name, codes, args, bool(result and result.kind is PyObject))
    assert isinstance(function, External)
    given = [_narrowed(b, member, arg) for member, arg in zip(function.parameters, args)]
    value = call_symbol(b, function.symbol, _llvm_type(result) if result else ir.VoidType(), *given)
    if function.failure is not None:
        _unwind_if(context, b, b.icmp_signed("==", value, value.type(function.failure)))
    return result and _widened(b, result, value)


class DeclarationType(types.Callable, types.Dummy):
    """Something to call. `typer` gives a call's signature, and `emit(context, builder, signature, args)`."""

    def __init__(self, name: str, subject: Any, typer: Callable[..., Any], emit: Callable[..., Any]) -> None:
        super().__init__(name)
        self.subject, self._typer = subject, typer

        def lower(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            value = emit(context, b, signature, args)
            return context.get_dummy_value() if signature.return_type == types.none else value

        _lowerings[name] = lower

    def get_call_type(self, context: Any, args: Any, kwargs: Any) -> Any:
        return self._typer(context, args, kwargs)

    def get_call_signatures(self) -> Any:
        return (), False

    def get_impl_key(self, signature: Any) -> Any:
        key = _lowerings[self.name]
        if key not in _installed:
            _installed.add(key)
            cpu_target.target_context.insert_func_defn([(key, key, (VarArg(types.Any),))])
        return key


_lowerings: dict[str, Callable[..., Any]] = {}
_installed: set[Callable[..., Any]] = set()
register_model(DeclarationType)(models.OpaqueModel)


@functools.cache
def _declared(function: Declaration[..., Any]) -> DeclarationType:
    python = inspect.signature(function.function)
    python = python.replace(  # a bool is a word too
        parameters=[p.replace(default=0) if p.default is False else p for p in python.parameters.values()]
    )
    wanted = dict(zip(python.parameters, map(numba_type, function.parameters)))
    signature = numba_type(function.result)(*wanted.values()).replace(pysig=python)

    def typer(context: Any, args: Any, kwargs: Any) -> Any:
        given = python.bind(*args, **dict(kwargs)).arguments
        return signature if all(context.can_convert(given[name], wanted[name]) for name in given) else None

    return DeclarationType(
        function.name, function, typer, lambda c, b, _, args: _call_declared(c, b, function, *args)
    )


@functools.cache
def _cast(struct: StructType) -> DeclarationType:
    signature = Reference(struct)(types.int64)
    return DeclarationType(
        f"type[{Reference(struct)}]", struct, lambda *_: signature, lambda c, b, _, args: args[0]
    )


@templates.infer_getattr
class _Size(templates.AttributeTemplate):
    key = DeclarationType

    def resolve_BYTES(self, struct: DeclarationType) -> types.Type:
        return types.int64


@imputils.lower_getattr(DeclarationType, "BYTES")
def _size(context: Any, b: ir.IRBuilder, struct: DeclarationType, value: ir.Value) -> ir.Value:
    return I64(struct.subject.BYTES)


def _on_stack(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    struct = signature.args[0].subject
    if issubclass(struct, Array):
        return intrinsics.stack_space(b, struct.item.size * signature.args[1].literal_value, 16)
    space = intrinsics.stack_space(b, struct.BYTES, 16)
    intrinsics.zero_bytes.emit(b, space, I64(struct.BYTES))
    return space


def _stack_signature(struct: DeclarationType, *count: Any) -> Any:
    is_bounded = count and builds.IS_CHECKED
    return (Bounded(struct.subject, count[0].literal_value) if is_bounded else Reference(struct.subject))(
        struct, *count
    )


@intrinsics.special
def assertion_failed(line: int) -> None:
    """Stand for the `raise` of an `assert` statement."""


@intrinsics.special
def print_words(*values: int | str | Struct) -> None:
    """Stand for `print`."""


def _words(result: types.Type) -> Callable[..., Any]:
    return lambda *args: result(
        *(arg if isinstance(arg, Reference | StringLiteral) else types.int64 for arg in args)
    )


_SPECIALS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "on_stack": (_stack_signature, _on_stack),
    "assertion_failed": (
        _words(types.none),
        lambda c, b, _, args: _fail(c, b, args[0], "an assertion has failed"),
    ),
    "print_words": (_words(types.none), _print),
    "address_of": (types.int64, lambda c, b, signature, args: _address_of(c, b, signature.args[0].subject)),
    "call_at": (_words(types.int64), lambda c, b, _, args: _result(c, b, _call_at(b, OUTCOME, *args))),
    "fails": (_words(types.boolean), lambda c, b, _, args: b.extract_value(_call_at(b, OUTCOME, *args), 1)),
    "call_c": (_words(types.int64), lambda c, b, _, args: b.sext(_call_at(b, I32, *args), I64)),
    "unwind": (types.none, lambda c, b, *_: _unwind_if(c, b, I1(1))),
}


@functools.cache
def _special(name: str) -> DeclarationType:
    typer, emit = _SPECIALS[name]
    return DeclarationType(name, None, lambda context, args, kwargs: typer(*args), emit)


typeof_impl.register(Declaration)(lambda function, context: _declared(function))
typeof_impl.register(StructType)(lambda struct, context: _cast(struct))
typeof_impl.register(intrinsics.Special)(lambda special, context: _special(special.name))
