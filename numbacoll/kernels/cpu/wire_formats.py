"""The formats in which partial sums may cross between hosts, and their kernels.

A format cuts elements into blocks. A block is its scale, which is a wide element, and then a signed code of
8 or 4 bits for each element. With 4 bits, byte `i` has element `i` in its low half, and element `i + 128` in
its high half. A scale whose sign is set says that the block has infinities or NaNs: its highest code and that
one's negative then stand for the infinities, and the lowest code for NaN.
"""

import functools

from ...jit import cache, linker
from ...jit.structs import Struct
from ...numerics.dtypes import DType

BLOCK = 256  # elements, so that a scale adds 1.6% to 8 bits
BITS = (8, 4)


class WireFormat(Struct):
    """The addresses of kernels, whose first arguments are a target, a source and a count of elements."""

    block_bytes: int
    encode: int  # it also takes the residual, which it adds first, and in which it leaves what it drops
    decode: int  # it also takes a divisor
    accumulate: int  # it decodes, and adds to the target


def _load(name: str, bits: int, dtype: DType) -> int:
    def build(symbol: str) -> bytes:
        from ...jit.compiler import compile_kernel
        from .quantization import kernels_for

        return compile_kernel(kernels_for(bits, dtype, BLOCK)[name], symbol, True)

    return linker.load(f"{name} {bits} {dtype} {cache.of_kernels()}", build, f"kernel.{name}{bits}.{dtype}")


@functools.cache
def wire_format(bits: int, dtype: DType) -> WireFormat:
    """Give the format with that many bits for float32 or float64."""
    made = WireFormat.new()
    made.block_bytes = dtype.itemsize + BLOCK * bits // 8
    made.encode, made.decode, made.accumulate = (
        _load(name, bits, dtype) for name in ("encode", "decode", "accumulate")
    )
    linker.keep_for_ever(made)
    return made
