import ctypes
import hashlib
from pathlib import Path

import numpy as np

from numbacoll.jit import cache, linker
from numbacoll.kernels.cuda import launch, plans

from . import runtime

launched = []  # each launch's variant

# The tests of the compiler make real cubins. Here an image is just a name for the variant.
launch.cubin = lambda variant, capability: b"%d" % runtime.register(variant)


def _whole_grid(variant):
    import numba
    from numba.extending import intrinsic

    from numbacoll.kernels.cuda.loops import body_of

    body, kind = body_of(variant), numba.types.UniTuple(numba.int64, variant.words)

    @intrinsic
    def parameters(typing, address):
        def emit(context, builder, signature, args):
            return builder.load(builder.inttoptr(args[0], context.get_value_type(kind).as_pointer()))

        return kind(numba.int64), emit

    def grid(address, threads):
        words = parameters(address)
        for thread in range(threads):
            body(thread, threads, words)
        return 0

    return grid


def ctxGetCurrent():
    return runtime.getDevice() + 1 if getattr(runtime._thread, "has_context", False) else 0


def moduleLoadData(image):
    assert ctxGetCurrent()
    return int(image)


def moduleGetFunction(module, funcname):
    assert funcname == plans.ENTRY
    variant = runtime._objects[module]
    key = f"{variant} {cache.of_kernels()} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"
    ours = variant.is_builtin

    def build(symbol):
        from numbacoll.jit.compiler import compile_kernel

        return compile_kernel(_whole_grid(variant), symbol, standalone=ours)

    address = linker.load(key if ours else None, build)
    return runtime.register((variant, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(address), runtime.getDevice()))


def launchKernel(
    f,
    grid_dim_x,
    grid_dim_y,
    grid_dim_z,
    block_dim_x,
    block_dim_y,
    block_dim_z,
    shared_mem_bytes,
    stream,
    kernel_params,
    extra,
):
    variant, grid, device = runtime._objects[f]
    assert device == ctxGetCurrent() - 1, "a kernel runs in the context that loaded it"
    assert (
        0 < grid_dim_x < 2**31
        and block_dim_x <= 1024
        and (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z) == (1,) * 4
    )
    pointers = (ctypes.POINTER(ctypes.c_int64) * variant.words).from_address(kernel_params)
    words = np.array([pointer[0] for pointer in pointers])
    launched.append(variant)
    runtime.enqueue(stream, lambda: grid(words.ctypes.data, grid_dim_x * block_dim_x))
