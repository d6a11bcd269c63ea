"""For ranks of the GPU tests: arrays to and from whichever CuPy they find."""

import os

import numpy as np


def on_own_device(comm, fn):
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if count < comm.world_size:
        os.environ["NCCL_HOSTID"] = f"rank{comm.rank}"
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
