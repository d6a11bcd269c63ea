"""From a kernel's body to PTX and a cubin. All contact with numba-cuda is here. Needs no GPU."""

import functools
import re
import types
from typing import Any
from unittest import mock

import numpy as np

from ... import errors
from ...arrays import gpu
from ...numerics import formulas, rewriting
from . import libdevice
from .loops import body_of
from .packing import Packing
from .plans import ENTRY, Variant

_CUDA_12_PACKAGES = "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"  # which hold NVVM and nvJitLink


@functools.cache
def _numba_cuda() -> Any:
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 names it on import, and NumPy 2.5 has dropped it
        vars(np)["row_stack"] = np.vstack
    try:
        import numba_cuda  # noqa: F401
        from numba import cuda
    except ImportError as error:
        raise gpu.missing("GPU kernels need numba-cuda") from error
    from numba.cuda.core import ir, rewrites

    rewriting.register(rewrites, ir)
    _complete_ufuncs()
    return cuda


def _complete_ufuncs() -> None:
    """Give the GPU the loops that numba-cuda has only in its copy of the CPU's table."""
    from numba.cuda import ufuncs
    from numba.cuda.np import ufunc_db

    for ufunc in ufunc_db.get_ufuncs():
        loops = ufunc_db.get_ufunc_info(ufunc) | ufuncs.ufunc_db().get(ufunc, {})
        ufuncs.ufunc_db()[ufunc] = {name: libdevice.ported(ufunc, name, emit) for name, emit in loops.items()}


def _kernel(variant: Variant | Packing) -> Any:
    cuda, body = _numba_cuda(), body_of(variant)

    @cuda.jit
    def kernel(words: Any) -> None:
        body(cuda.grid(1), cuda.gridsize(1), words)

    return kernel


def ptx(variant: Variant | Packing, capability: tuple[int, int]) -> str:
    _numba_cuda()
    try:
        return _ptx(variant, capability)
    except Exception as error:
        if isinstance(variant, Packing) or variant.is_builtin:
            raise
        cause = formulas.explain(variant.formula.function, variant.formula.values, error)
        raise TypeError(f"for the GPU, numbacoll {cause}") from error


def _ptx(variant: Variant | Packing, capability: tuple[int, int]) -> str:
    import numba

    from ...jit.compiler import compiling

    kernel = _kernel(variant)
    from numba.cuda.compiler import _compile_pyfunc_with_fixup
    from numba.cuda.core.compiler_lock import global_compiler_lock

    signature = (numba.types.UniTuple(numba.int64, variant.words),)
    # Device functions ask Numba for the current GPU's capability, which would make a context of its own.
    device = types.SimpleNamespace(compute_capability=capability)
    with (
        compiling(),
        global_compiler_lock,
        mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device),
    ):
        library, _ = _compile_pyfunc_with_fixup(
            kernel.py_func, signature, device=False, cc=capability, abi="numba"
        )
        # `compile_ptx` has no switch for this. Fusing `a*b + c` on its own would change the CPU's bits.
        library._nvvm_options["fma"] = False
        text = library.get_asm_str(capability)
    (name,) = re.findall(r"\.entry\s+(\w+)", text)
    return text.replace(name, ENTRY)


def _link_error(log: str, text: str) -> errors.Error:
    """Explain why nvJitLink refused that PTX."""
    from cuda.bindings import nvjitlink

    major, minor = nvjitlink.version()
    problem = f"nvJitLink {major}.{minor} cannot assemble a GPU kernel: {' '.join(log.split())}"
    if "version" not in log:
        return errors.Error(problem)
    release = re.search(r"release (\d+\.\d+)", text)
    nvvm, linker = ("nvidia-nvvm", "nvidia-nvjitlink") if major > 12 else _CUDA_12_PACKAGES
    return errors.Error(
        f"{problem}; NVVM{f' {release[1]}' if release else ''}, which compiled it, is newer than nvJitLink, "
        f'as when PyTorch has pinned {linker}; to make them fit: pip install "{nvvm}=={major}.{minor}.*"'
    )


def assemble(text: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """Assemble PTX, and give the cubin and the assembler's report.

    The driver's own assembler may be older than the PTX.
    """
    from cuda.bindings import nvjitlink as link

    options = [f"-arch=sm_{capability[0]}{capability[1]}", "-Xptxas=-v", "-verbose", "-no-cache"]
    handle = link.create(len(options), options)
    try:
        data = text.encode()
        link.add_data(handle, link.InputType.PTX, data, len(data), "kernel.ptx")
        link.complete(handle)
        cubin, report = (
            bytearray(link.get_linked_cubin_size(handle)),
            bytearray(link.get_info_log_size(handle)),
        )
        link.get_linked_cubin(handle, cubin)
        link.get_info_log(handle, report)
    except link.nvJitLinkError as error:
        link.get_error_log(handle, log := bytearray(link.get_error_log_size(handle)))
        raise _link_error(log.decode(errors="replace").rstrip("\0") or str(error), text) from error
    finally:
        link.destroy(handle)
    return bytes(cubin), report.decode(errors="replace")
