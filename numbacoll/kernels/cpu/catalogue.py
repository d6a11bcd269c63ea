"""The compiled CPU kernels, each loaded when it is first asked for."""

import functools
from collections.abc import Callable
from typing import Any

from ...numerics.formulas import Formula
from . import loader


@functools.cache
def kernel(formula: Formula, modes: str) -> int:
    """The address of `kernel(frame, rows, length)`. `modes` has a letter for each operand."""

    def define() -> Callable[..., Any]:
        from .loops import rows_kernel

        return rows_kernel(formula, modes)

    return loader.load(f"{formula} {modes}" if isinstance(formula.function, str) else None, define)


def fingerprint() -> Callable[..., int]:
    return loader.builtin("kernels.cpu.objects", "fingerprint")


def sweep() -> Callable[..., int]:
    return loader.builtin("kernels.cpu.loops", "sweep")
