"""The compiled CPU kernels, each loaded when it is first asked for."""

import functools

from ...jit import linker
from ...numerics.formulas import Formula
from . import exceptions


@functools.cache
def kernel(formula: Formula, modes: str) -> int:
    """Its address. `modes` has a letter for each operand; see `frames`."""
    ours = isinstance(formula.function, str)

    def build(symbol: str) -> bytes:
        from ...jit.compiler import compile_kernel
        from .loops import rows_kernel

        return compile_kernel(rows_kernel(formula, modes), symbol, ours, "" if ours else exceptions.SYMBOL)

    return linker.load(f"{formula} {modes}" if ours else None, build)
