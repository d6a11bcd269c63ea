"""Links machine code into this process. With a warm cache that never imports Numba."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable

import llvmlite.binding as llvm

from . import cache

_lock = threading.RLock()
_addresses: dict[str, int] = {}
_private_names = itertools.count()

# A child must not inherit the lock, or a half-loaded object, from another thread.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def target() -> tuple[str, str]:
    """Give the CPU's name and features, as Numba chooses them."""
    chosen = os.environ.get("NUMBA_CPU_NAME", "")
    # LLVM also calls a CPU "generic" if it does not know it, but still knows its features.
    default = "" if chosen.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return chosen or llvm.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", default)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    name, features = target()
    triple = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if triple.name.startswith("x86") else "default"
    return triple.create_target_machine(name, features, 3, reloc, "jitdefault", jit=True)


def keep_for_ever(thing: object) -> int:
    """Keep an object alive, and give its address.

    Threads may run machine code that uses it while Python exits.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return id(thing)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    keep_for_ever(engine)
    return engine


def define(symbol: str, address: int) -> None:
    """Let machine code that is loaded from now on refer to an address by name."""
    llvm.add_symbol(symbol, address)


def load(key: str | None, build: Callable[[str], bytes], name: str = "kernel") -> int:
    """Give the address of a C function. `build(symbol)` gives an object file that exports it as `symbol`.

    With no key, as for users' code, it is built afresh and not stored. A debugger shows it by its `name`.
    """
    with _lock:
        if key in _addresses:
            return _addresses[key]
        if key is None:
            symbol = f"numbacoll.{name}.{next(_private_names)}"
            code = build(symbol)
        else:
            symbol = f"numbacoll.{name}.{cache.digest(key)[:12]}"
            code = cache.fetch(f"{key} {llvm.get_process_triple()} {target()}", lambda: build(symbol))
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        address = _engine().get_function_address(symbol)
        if key:
            _addresses[key] = address
        return address
