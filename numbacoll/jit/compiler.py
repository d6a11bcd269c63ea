"""From a Python function to an object file, by way of Numba. Imported only when the cache lacks one."""

import contextlib
import ctypes
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import codegen, compiler, config, ir, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.registry import cpu_target

from . import builds, intrinsics, linker, numba_types
from .declarations import Declaration

KERNEL_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Numba's own convention returns a status and writes the result through a pointer. Ours returns both,
# in two registers, so that C can call it as if it returned the result alone, and 0 after an exception.
_WRAPPER = """
define {{i64, i1}} @"{symbol}"({parameters}) {{
  %result = alloca i64
  %exception = alloca ptr
  store i64 0, ptr %result
  %status = call i32 @"{inner}"(ptr %result, ptr %exception{arguments})
  %raised = icmp ne i32 %status, 0
{on_exception}  %value = load i64, ptr %result
  %first = insertvalue {{i64, i1}} poison, i64 %value, 0
  %outcome = insertvalue {{i64, i1}} %first, i1 %raised, 1
  ret {{i64, i1}} %outcome
}}
"""
_REPORT = """  br i1 %raised, label %report, label %done
report:
  %record = load ptr, ptr %exception
  call void @"{listener}"(ptr %record)
  br label %done
done:
"""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let Numba compile, whatever the user has set. `NUMBA_DISABLE_JIT` is for debugging the user's own code.

    Ours cannot run uncompiled.
    """
    with global_compiler_lock:
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = was_disabled


def _wrapped(text: str, inner: str, count: int, symbol: str, listener: str = "") -> llvm.ModuleRef:
    words = [f"i64 %p{i}" for i in range(count)]
    arguments = "".join(f", {word}" for word in words)
    report = _REPORT.format(listener=listener) if listener else ""
    wrapper = _WRAPPER.format(
        symbol=symbol, inner=inner, parameters=", ".join(words), arguments=arguments, on_exception=report
    )
    return llvm.parse_assembly(text + wrapper + f'declare void @"{listener}"(ptr)' * bool(listener))


def _export_only(module: llvm.ModuleRef, symbol: str) -> None:
    """Hide all of a module's symbols but one.

    Numba's own names repeat between processes, so objects must not share any.
    """
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"


@compiling()
def compile_kernel(function: Callable[..., Any], symbol: str, standalone: bool, listener: str = "") -> bytes:
    """Compile a function of integers, which may call whatever Numba can compile.

    `standalone` code is for the cache, so it must link in a process that has not imported Numba.
    The C function named `listener` gets Numba's record of an exception.
    """
    count, machine = function.__code__.co_argcount, linker.target_machine()
    signature = numba.int64(*[numba.int64] * count)
    result = numba.njit(signature, **KERNEL_OPTIONS)(function).overloads[signature.args]
    module = _wrapped(result.library.get_llvm_str(), result.fndesc.mangled_name, count, symbol, listener)
    _export_only(module, symbol)
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    if standalone:
        for value in module.functions:
            if value.is_declaration and not value.name.startswith("llvm."):
                getattr(ctypes.pythonapi, value.name)
    return machine.emit_object(module)


class _Library(codegen.JITCodeLibrary):
    """It only keeps the LLVM code, which Numba's own would optimise twice and load."""

    def add_ir_module(self, module: Any) -> None:
        self.text = str(module)


@register_pass(mutates_CFG=False, analysis_only=False)
class _BoolsAsWords(FunctionPass):
    """Turns True and False into integers, so that a variable keeps one type."""

    _name = "numbacoll_bools_as_words"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for line in block.find_insts(ir.Assign):
                if isinstance(line.value, ir.Const) and isinstance(line.value.value, bool):
                    line.value.value = int(line.value.value)
        return True


def _if_it_holds(blocks: dict[int, Any], failure: int) -> int:
    """Find the block that follows an `assert` statement, given the one that raises."""
    targets = {label: set(block.terminator.get_targets()) for label, block in sorted(blocks.items())}
    failing = {failure}
    while jumps := {
        label for label in targets.keys() - failing if targets[label] and targets[label] <= failing
    }:
        failing |= jumps
    *_, last_test = (label for label in targets if label not in failing and targets[label] & failing)
    return (targets[last_test] - failing).pop()


@register_pass(mutates_CFG=True, analysis_only=False)
class _Assertions(FunctionPass):
    """Makes a failed `assert` go on as if it had held, after raising in the checked build.

    In the other, LLVM then drops the test.
    """

    _name = "numbacoll_assertions"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        for label, block in blocks.items():
            if not isinstance(block.terminator, ir.Raise):
                continue
            if not any(
                isinstance(x.value, ir.Global | ir.Const) and x.value.value is AssertionError
                for x in block.find_insts(ir.Assign)
            ):
                raise TypeError(f"compiled code cannot raise, as at {block.loc}; call a callback that does")
            onward = _if_it_holds(blocks, label)
            loc = block.terminator.loc
            function, line, result = (block.scope.make_temp(loc) for _ in range(3))
            call = [
                ir.Assign(ir.Global("fail", numba_types.assertion_failed, loc), function, loc),
                ir.Assign(ir.Const(loc.line - state.func_id.code.co_firstlineno, loc), line, loc),
                ir.Assign(ir.Expr.call(function, [line], (), loc), result, loc),
            ]
            block.body = [*call * builds.IS_CHECKED, ir.Jump(onward, loc)]
        return True


class _Pipeline(compiler.CompilerBase):
    """The passes that plain functions of words and structs need."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("numbacoll")
        for stage in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            _Assertions,
            untyped_passes.IRProcessing,
            _BoolsAsWords,
            typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(stage)
        passes.finalize()
        return [passes]


@functools.cache
def _translated(declaration: Declaration[..., Any]) -> tuple[str, str]:
    """Give a function's LLVM code, and its name there."""
    original: Any = declaration.function
    names = original.__globals__ | {
        "min": intrinsics.least,
        "max": intrinsics.greatest,
        "print": numba_types.print_words,
    }
    function = types.FunctionType(original.__code__, names, original.__name__)
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Library(target.codegen(), declaration.name)
    parameters = tuple(map(numba_types.numba_type, declaration.parameters))
    result = numba_types.numba_type(declaration.result)
    lowered = compiler.compile_extra(
        typing, target, function, parameters, result, flags, {}, library, _Pipeline
    )
    return library.text, lowered.fndesc.mangled_name


def _module_of(declaration: Declaration[..., Any], symbol: str) -> llvm.ModuleRef:
    module = _wrapped(*_translated(declaration), len(declaration.parameters), symbol)
    _export_only(module, symbol)
    return module


@compiling()
def compile_declared(declaration: Declaration[..., Any], symbol: str) -> bytes:
    """Compile a `compiled` function, with the `inline` ones that it calls."""
    module, machine = _module_of(declaration, symbol), linker.target_machine()
    while missing := [f.name for f in module.functions if f.is_declaration and f.name in numba_types.INLINED]:
        for name in missing:
            module.link_in(_module_of(numba_types.INLINED[name], name))
    _export_only(module, symbol)
    for function in module.functions:  # LLVM would keep many apart, for the code on their rare paths
        if not function.is_declaration and function.name != symbol:
            function.add_function_attribute("alwaysinline")
    module.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)
