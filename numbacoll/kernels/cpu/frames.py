"""How a CPU kernel is called: `kernel(frame, rows, length)`, where the frame says where its operands lie."""

from ...jit.structs import Array, Inline, Struct

MAX_OPERANDS = 13  # the output, eight inputs, a divisor or captured values, and the x, a and b of an update

# How an operand moves along a row. A streamed one is a contiguous output that goes past the cache.
CONTIGUOUS, CONSTANT, STRIDED, STREAMED = MODES = tuple("cksn")
ECHOED = "e"  # a contiguous output that is also stored `step` bytes further on
BLOCK_BYTES = 256  # what is streamed at a time


class KernelOperand(Struct):
    pointer: int
    step: int
    row_step: int


Frame = Array[Inline[KernelOperand]]
