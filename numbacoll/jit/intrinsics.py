"""What compiled code needs and Python cannot spell: atomics, raw copies, and calls by address."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir

from .declarations import Separate, intrinsic
from .structs import Atomic, Struct

S = TypeVar("S", bound=Struct)

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
CACHE_LINE = 64
_LINE = ir.VectorType(I64, CACHE_LINE // 8)


def pointer(b: ir.IRBuilder, address: ir.Value, kind: ir.Type = I64) -> ir.Value:
    return b.inttoptr(address, kind.as_pointer())


def call_symbol(b: ir.IRBuilder, symbol: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(b.module.globals.get(symbol) or ir.Function(b.module, kind, symbol), args)


# Atomics. All are sequentially consistent: a load also acquires, a store also releases, and no later
# load passes a store.


@intrinsic(lambda b, word: b.load_atomic(pointer(b, word), "seq_cst", 8))
def atomic_load(word: Atomic) -> int: ...


@intrinsic(lambda b, word, value: b.store_atomic(value, pointer(b, word), "seq_cst", 8))
def atomic_store(word: Atomic, value: int) -> None: ...


@intrinsic(lambda b, word, value: b.store_atomic(value, pointer(b, word), "release", 8))
def atomic_release(word: Atomic, value: int) -> None:
    """Store a word with release ordering only, and so without waiting for the cache line."""


@intrinsic(lambda b, word, amount: b.atomic_rmw("add", pointer(b, word), amount, "seq_cst"))
def atomic_add(word: Atomic, amount: int) -> int: ...


@intrinsic(
    lambda b, word, value: b.zext(
        b.extract_value(b.cmpxchg(pointer(b, word), I64(0), value, "seq_cst"), 1), I64
    )
)
def atomic_claim(word: Atomic, value: int) -> bool:
    """Store `value` if the word is 0, and say whether it was."""


@intrinsic(lambda b: b.fence("seq_cst"))
def fence() -> None:
    """Keep plain loads and stores from passing this point, in either direction."""


def _relax(b: ir.IRBuilder) -> None:
    if b.module.triple.startswith("x86"):
        call_symbol(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif b.module.triple.startswith("aarch64"):
        call_symbol(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@intrinsic(_relax)
def relax() -> None:
    """Tell the core that this is a spin loop."""


# Memory


def _copy_bytes(b: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    places = pointer(b, target, I8), pointer(b, source, I8)
    call_symbol(b, "llvm.memmove.p0.p0.i64", ir.VoidType(), *places, count, I1(0))


@intrinsic(_copy_bytes)
def copy_bytes(target: int, source: int, count: int) -> None:
    """Copy that many bytes. The two ranges may overlap."""


def _copy_in_bulk(b: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    if not b.module.triple.startswith("x86"):
        return _copy_bytes(b, target, source, count)
    kind = ir.FunctionType(ir.LiteralStructType([I64] * 3), [I64] * 3)
    b.asm(kind, "rep movsb", "={di},={si},={cx},0,1,2,~{memory}", [target, source, count], side_effect=True)
    return None


@intrinsic(_copy_in_bulk)
def copy_in_bulk(target: int, source: int, count: int) -> None:
    """Copy between separate ranges with x86's string copy, which takes over the lines that it fills,
    unfetched.
    """


def _zero_bytes(b: ir.IRBuilder, target: ir.Value, count: ir.Value) -> None:
    call_symbol(b, "llvm.memset.p0.i64", ir.VoidType(), pointer(b, target, I8), I8(0), count, I1(0))


@intrinsic(_zero_bytes)
def zero_bytes(target: int, count: int) -> None: ...


def _copy_line(b: ir.IRBuilder, target: ir.Value, source: ir.Value, alignment: int = 1) -> ir.Value:
    return b.store(b.load(pointer(b, source, _LINE), align=1), pointer(b, target, _LINE), align=alignment)


@intrinsic(_copy_line)
def copy_line(target: int, source: int) -> None: ...


def _store_non_temporal(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    _copy_line(b, target, source, CACHE_LINE).set_metadata("nontemporal", b.module.add_metadata([I32(1)]))


@intrinsic(_store_non_temporal)
def store_line_non_temporal(target: int, source: int) -> None:
    """Copy to the start of a line, past the cache. It is weakly ordered until the next atomic update."""


def _prefetch(b: ir.IRBuilder, address: ir.Value, writes: int = 0) -> None:
    call_symbol(b, "llvm.prefetch.p0", ir.VoidType(), pointer(b, address, I8), I32(writes), I32(2), I32(1))


@intrinsic(_prefetch)
def prefetch(address: int) -> None:
    """Prefetch a line into the L2 cache. Any address is safe."""


@intrinsic(lambda b, address: _prefetch(b, address, 1))
def prefetch_to_write(address: int) -> None:
    """Prefetch a line, and take it from other cores."""


def stack_space(b: ir.IRBuilder, size: int, alignment: int) -> ir.Value:
    with b.goto_entry_block():
        space = b.alloca(ir.ArrayType(I8, size))
    space.align = alignment
    return b.ptrtoint(space, I64)


@intrinsic(lambda b: stack_space(b, 512, 256))
def stack_block() -> int:
    """Give 512 bytes on the calling function's stack, at a multiple of 256.

    Unaligned, a streaming kernel ran nine times slower in some processes.
    """


# Integers. `min` and `max` mean these in compiled code, since Numba's own take long to compile.


@intrinsic(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y))
def least(x: int, y: int) -> int: ...


@intrinsic(lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y))
def greatest(x: int, y: int) -> int: ...


def _mix(b: ir.IRBuilder, state: ir.Value, word: ir.Value) -> ir.Value:
    golden = I64(0x9E3779B97F4A7C15)
    product = b.mul(b.xor(state, word), golden)
    product = b.mul(b.xor(product, b.lshr(product, I64(32))), golden)
    return b.add(b.xor(product, b.lshr(product, I64(29))), golden)


@intrinsic(_mix)
def mix(state: int, word: int) -> int:
    """Give a 64-bit hash of a state and a word."""


def _fold_product(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    wide = ir.IntType(128)
    product = b.mul(b.zext(x, wide), b.zext(y, wide))
    return b.xor(b.trunc(product, I64), b.trunc(b.lshr(product, wide(64)), I64))


@intrinsic(_fold_product)
def fold_product(x: int, y: int) -> int:
    """Give the exclusive or of the two words of an unsigned 128-bit product."""


# These take arguments of any type, so `numba_types` spells them out one by one.


class Special:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__


def special(function: Any) -> Any:
    return Special(function)


@special
def on_stack(struct: type[S], count: int = 1) -> S:
    """Give a zeroed struct on the calling function's stack, or room for an array of a constant `count`."""


@special
def address_of(function: Separate[..., Any]) -> int:
    """Give a compiled function's address. It is loaded now, if it has not been."""


@special
def call_at(address: int, *args: int | Struct) -> int:
    """Call a compiled function by its address."""


@special
def fails(address: int, *args: int | Struct) -> bool:
    """Do as `call_at` does, but stop an exception here: it is left set, and the result says so."""


@special
def call_c(address: int, *args: int | Struct) -> int:
    """Call a C function that returns an `int`."""


@special
def unwind() -> None:
    """Leave by the exception that is set."""
