"""Load machine code into this process. A warm start never imports Numba."""

import ctypes
import functools
import hashlib
import importlib
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from ...jit import cache

_lock = threading.RLock()
_addresses: dict[str, int] = {}
_private_names = itertools.count()

# A child must not inherit the lock, or a half-loaded object, from another thread.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def target() -> tuple[str, str]:
    """The CPU's name and features, as Numba chooses them."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    default = "" if name.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", default)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = target()
    triple = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if triple.name.startswith("x86") else "default"
    return triple.create_target_machine(name, features, 3, reloc, "jitdefault", jit=True)


@functools.cache
def _linker() -> llvm.ExecutionEngine:
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # threads may run its code while Python exits
    return linker


def load(key: str | None, define: Callable[[], Callable[..., Any]]) -> int:
    """The address of `define()`, compiled as a C function of 64-bit integers.

    With no key, as for users' code, it is compiled afresh and not stored.
    """
    with _lock:
        if key in _addresses:
            return _addresses[key]
        name = "numbacoll_" + (hashlib.sha256(key.encode()).hexdigest() if key else str(next(_private_names)))

        def build() -> bytes:
            from .compiler import compile_object

            return compile_object(define(), name, target_machine(), standalone=key is not None)

        code = cache.fetch(f"{key} {target()}", build) if key else build()
        _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
        _linker().finalize_object()
        address = _linker().get_function_address(name)
        if key:
            _addresses[key] = address
        return address


def function(module: str, name: str) -> int:
    """`load` for a function at the top level of one of this package's modules."""
    return load(f"{module}.{name}", lambda: getattr(importlib.import_module(f"numbacoll.{module}"), name))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80


@functools.cache
def builtin(module: str, name: str) -> Callable[..., int]:
    """A compiled function as a Python builtin, with no dispatcher and no unboxing.

    It receives the `ndarray` type, the address of its arguments, and their count.
    """
    definition = _MethodDef(name.encode(), function(module, name), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # CPython borrows it for ever
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), id(np.ndarray), None)
