"""Compile a Python function with Numba into an object file that exports one C function."""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba

from ...numerics.elements import COMPILE_OPTIONS

# Numba's own convention returns a status and writes the result through a pointer.
_WRAPPER = """
define i64 @"{name}"({parameters}) {{
  %result = alloca i64
  %exception = alloca ptr
  %status = call i32 @"{inner}"(ptr %result, ptr %exception, {parameters})
  %raised = icmp ne i32 %status, 0
  %value = load i64, ptr %result
  %answer = select i1 %raised, i64 -1, i64 %value
  ret i64 %answer
}}
"""


def compile_object(
    function: Callable[..., Any], name: str, machine: llvm.TargetMachine, standalone: bool
) -> bytes:
    """The C function returns -1 where the Python one raises.

    `standalone` code is for the cache, so it must link in a process that has not imported Numba.
    """
    count = function.__code__.co_argcount
    signature = numba.int64(*[numba.int64] * count)
    result = numba.njit(signature, **COMPILE_OPTIONS)(function).overloads[signature.args]
    parameters = ", ".join(f"i64 %p{i}" for i in range(count))
    wrapper = _WRAPPER.format(name=name, inner=result.fndesc.mangled_name, parameters=parameters)
    module = llvm.parse_assembly(result.library.get_llvm_str() + wrapper)
    # Numba's symbol names repeat between processes, so objects must not share any.
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    if standalone:
        for symbol in module.functions:
            if symbol.is_declaration and not symbol.name.startswith("llvm."):
                getattr(ctypes.pythonapi, symbol.name)
    return machine.emit_object(module)
