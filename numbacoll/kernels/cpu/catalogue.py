"""The compiled CPU kernels, each loaded when it is first asked for."""

import functools
import re

from ...jit import cache, linker
from ...numerics.formulas import Formula
from . import exceptions


@functools.cache
def kernel(formula: Formula, modes: str) -> int:
    """Give a kernel's address. `modes` has a letter for each operand; see `frames`."""
    ours = isinstance(formula.function, str)

    def build(symbol: str) -> bytes:
        from ...jit.compiler import compile_kernel
        from .loops import rows_kernel

        return compile_kernel(rows_kernel(formula, modes), symbol, ours, "" if ours else exceptions.SYMBOL)

    name = f"kernel.{getattr(formula.function, '__name__', formula.function)}.{formula.output}.{modes}"
    key = f"{formula} {modes} {cache.of_kernels()}" if ours else None
    return linker.load(key, build, re.sub(r"[^\w.]", "", name, flags=re.ASCII))
