"""For ranks of the GPU tests: arrays to and from whichever CuPy they find."""

import contextlib
import ctypes
import functools
import os
import threading

import numpy as np


def on_own_device(comm, fn):
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if count < comm.world_size:
        os.environ["NCCL_HOSTID"] = f"rank{comm.rank}"
    if os.environ.get("NUMBACOLL_TESTS_WITHOUT_POOL"):  # so that compute-sanitizer sees each array's bounds
        cupy.cuda.set_allocator(None)
    cupy.cuda.Device(comm.rank % count).use()
    return fn(comm)


def up(x):
    """By way of bytes, since not every CuPy call knows bfloat16."""
    import cupy

    x = np.asarray(x)
    return cupy.asarray(np.ascontiguousarray(x).reshape(-1).view(np.uint8)).view(x.dtype).reshape(x.shape)


def down(x):
    return np.asarray((x.view(f"u{x.dtype.itemsize}") if x.dtype.name == "bfloat16" else x).get()).view(
        x.dtype
    )


_SPIN = """
extern "C" __global__ void spin(volatile int *words, int spare) { while (!words[0]) words[spare] = 1; }
"""


@functools.cache
def _spinner():
    import cupy

    return cupy.RawKernel(_SPIN, "spin")


@contextlib.contextmanager
def gpu_held(at_most=60):
    """Keep the current stream busy, as a slow kernel would, until the block ends or the seconds are up.

    It gives an event that is set from then on.
    A real GPU may not load a kernel meanwhile, so make each call once before.
    """
    import cupy

    runtime, gate = cupy.cuda.runtime, threading.Event()
    words = (ctypes.c_int * 2).from_address(runtime.hostAlloc(8, 3))
    words[0] = 0
    if hasattr(runtime, "enqueue"):
        runtime.enqueue(cupy.cuda.get_current_stream().ptr, gate.wait)
    else:
        _spinner()((1,), (1,), (np.uint64(ctypes.addressof(words)), np.int32(1)))

    def release():
        words[0] = 1
        gate.set()

    (timer := threading.Timer(at_most, release)).start()
    try:
        yield gate
    finally:
        timer.cancel()
        release()
