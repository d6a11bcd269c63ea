"""The words that Python lays out for the elementwise kernels. Offsets are in bytes."""

# A frame has one record for each operand, the output first, and nine at most.
POINTER, STEP, ROW_STEP, RECORD = 0, 8, 16, 24

# How an operand moves along the innermost axis.
CONTIGUOUS, CONSTANT, STRIDED = "c", "k", "s"
STREAMED = "n"  # a contiguous output that goes past the cache, a block at a time
BLOCK_BYTES = 256

# A sweep: this header, the length of each axis (innermost first, at least two), and then for
# each operand its source, the offset of its first element, and its stride along each axis.
KERNEL, OPERANDS, AXES, LENGTHS = 0, 8, 16, 24
SOURCE, START, STRIDES = 0, 8, 16

# Sources: an array, a Python number to convert, or the element's index.
ARRAY, FLOAT32, FLOAT64, INTEGER, INDEX = range(5)
