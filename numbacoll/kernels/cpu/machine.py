"""Intrinsics for raw memory, atomics and C calls. Addresses are plain 64-bit integers."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ...numerics.elements import I8, I32, I64

WORD = numba.int64
_LINE = ir.VectorType(I64, 8)


def _pointer(builder: Any, address: Any, kind: Any = I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@intrinsic
def peek(typing: Any, address: Any) -> Any:
    return WORD(WORD), lambda c, builder, s, args: builder.load(_pointer(builder, args[0]), align=1)


@intrinsic
def poke(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], _pointer(builder, args[0]), align=1)

    return numba.void(WORD, WORD), emit


@intrinsic
def poke_float(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], _pointer(builder, args[0], args[1].type), align=1)

    return numba.void(WORD, value), emit


@intrinsic
def atomic_load(typing: Any, address: Any) -> Any:
    """Sequentially consistent, so it also acquires."""
    return WORD(WORD), lambda c, builder, s, args: builder.load_atomic(
        _pointer(builder, args[0]), "seq_cst", 8
    )


@intrinsic
def atomic_store(typing: Any, address: Any, value: Any) -> Any:
    """Sequentially consistent, so it also releases, and no later atomic load passes it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], _pointer(builder, args[0]), "seq_cst", 8)

    return numba.void(WORD, WORD), emit


@intrinsic
def atomic_add(typing: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, args[0]), args[1], "seq_cst")

    return WORD(WORD, WORD), emit


@intrinsic
def relax(typing: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return numba.void(), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memmove(
            builder, _pointer(builder, args[0], I8), _pointer(builder, args[1], I8), args[2], 1
        )

    return numba.void(WORD, WORD, WORD), emit


@intrinsic
def copy_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.load(_pointer(builder, args[1], _LINE), align=1)
        builder.store(value, _pointer(builder, args[0], _LINE), align=1)

    return numba.void(WORD, WORD), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Into the L2 cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_pointer(builder, args[0], I8), I32(0), I32(2), I32(1)])

    return numba.void(WORD), emit


@intrinsic
def stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes past the cache, to a multiple of 16. Weakly ordered until the next atomic update."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.load(_pointer(builder, args[1], _LINE), align=1)
        store = builder.store(value, _pointer(builder, args[0], _LINE), align=16)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return numba.void(WORD, WORD), emit


@intrinsic
def stack_words(typing: Any) -> Any:
    """The address of 32 words on the calling function's stack, aligned to their size.

    Unaligned, a streaming kernel ran nine times slower in some processes.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.alloca_once(builder, I64, size=32)
        words.align = 256
        return builder.ptrtoint(words, I64)

    return WORD(), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.unpack_tuple(builder, args[1])
        return builder.call(_pointer(builder, args[0], ir.FunctionType(I64, [I64] * len(words))), words)

    return WORD(WORD, numba.types.UniTuple(WORD, len(arguments))), emit


def external(name: str, result: Any = WORD) -> Any:
    """An intrinsic that calls a C function of this process with a tuple of words."""
    returned = {WORD: I64, numba.int32: I32, numba.float64: ir.DoubleType()}[result]

    @intrinsic
    def invoke(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = cgutils.unpack_tuple(builder, args[0], len(arguments))
            kind = ir.FunctionType(returned, [I64] * len(words))
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), words)

        return result(numba.types.UniTuple(WORD, len(arguments)) if len(arguments) else arguments), emit

    return invoke


def symbol(name: str) -> Any:
    """An intrinsic that gives the address of a C global of this process."""

    @intrinsic
    def locate(typing: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, I8, name)
            return builder.ptrtoint(variable, I64)

        return WORD(), emit

    return locate
