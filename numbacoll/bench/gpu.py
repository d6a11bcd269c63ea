"""The GPU benchmarks, beside a device copy, `cupy.ElementwiseKernel`, PyTorch and bare NCCL."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..arrays import gpu
from ..backends import nccl
from ..communicator import Communicator
from ..fused.builtin import scaled_add
from ..numerics import dtypes
from .math import BROADCASTS, FLOATS, A, B, Row, add3, random
from .timing import seconds_per_call


def _torch() -> Any:
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def _upload(x: np.ndarray) -> Any:
    return gpu.cupy().asarray(x.view(np.uint8)).view(x.dtype)


def _download(x: Any) -> np.ndarray:
    return x.view(np.uint8).get().view(x.dtype)


def _row(
    case: str,
    out: Any,
    moved: int,
    calls: dict[str, Callable[[], Any]],
    expected: Callable[[], Any],
    budget: float,
) -> Row:
    """The copy moves as many bytes, read and written together, as the kernel must."""
    cupy = gpu.cupy()
    source, target = cupy.zeros(moved // 2, np.uint8), cupy.zeros(moved // 2, np.uint8)
    calls = {"copy": lambda: target.data.copy_from_device_async(source.data, source.nbytes), **calls}
    if not _torch():
        del calls["torch"]
    seconds = {
        name: seconds_per_call(call, budget, settle=cupy.cuda.runtime.deviceSynchronize)
        for name, call in calls.items()
    }
    right = expected()
    calls["numbacoll"]()
    return Row(case, out.dtype.name, seconds, int(np.count_nonzero(_download(out) != right)))


def _tensors(*arrays: Any) -> list[Any]:
    torch = _torch()
    return [torch and torch.from_dlpack(x.view(np.uint8)).view(getattr(torch, x.dtype.name)) for x in arrays]


def _broadcast(case: str, dtype: str, budget: float) -> Row:
    host = [random(shape, dtype, i) for i, shape in enumerate(BROADCASTS[case])]
    a, b, c, out = map(_upload, [*host, host[0]])
    ta, tb, tc, tout = _tensors(a, b, c, out)
    kernel = gpu.cupy().ElementwiseKernel(
        "T a, T b, T c", "T z", "z = T(float(a) + float(b) + float(c))", "add3"
    )
    torch = _torch()
    calls = {
        "numbacoll": lambda: add3(a, b, c, out=out),
        "cupy": lambda: kernel(a, b, c, out),
        "torch": lambda: torch.add(ta, tb, out=tout).add_(tc),
    }
    return _row(case, out, sum(x.nbytes for x in (a, b, c, out)), calls, lambda: add3(*host), budget)


def _scaled(case: str, count: int, dtype: str, budget: float) -> Row:
    x, y = (_upload(random(count, dtype, seed)) for seed in range(2))
    tx, ty = _tensors(x, y)
    kernel = gpu.cupy().ElementwiseKernel(
        "T y, float32 a, float32 b", "T x", "x = T(a * float(x) + b * float(y))", "axpby"
    )
    calls = {
        "numbacoll": lambda: scaled_add(x, y, a=A, b=B),
        "cupy": lambda: kernel(y, A, B, x),
        "torch": lambda: tx.mul_(A).add_(ty, alpha=B),
    }
    return _row(
        case, x, 3 * x.nbytes, calls, lambda: scaled_add(_download(x), _download(y), a=A, b=B), budget
    )


def math(budget: float) -> Iterator[Row]:
    gpu.device_count()
    for dtype in FLOATS:
        for case in BROADCASTS:
            yield _broadcast(case, dtype, budget)
        yield _scaled("a*x + b*y", (256 << 20) // dtypes.named(dtype).itemsize, dtype, budget)
    yield _scaled("16: a*x + b*y", 16, "float32", budget)


def allreduce(comm: Communicator, sizes: list[int], budget: float) -> list[Row]:
    cupy, library = gpu.cupy(), nccl.library()
    cupy.cuda.Device(comm.local_rank % gpu.device_count()).use()
    if gpu.device_count() < comm.world_size:  # ranks on one GPU must look like separate hosts
        os.environ["NCCL_HOSTID"] = f"rank{comm.rank}"
    identity = comm.broadcast_object(library.get_unique_id() if comm.rank == 0 else None)
    bare = library.NcclCommunicator(comm.world_size, identity, comm.rank)

    def row(size: int) -> Row:
        x, out = cupy.ones(size // 4, np.float32), cupy.zeros(size // 4, np.float32)
        arguments = (x.data.ptr, out.data.ptr, x.size, library.NCCL_FLOAT32, library.NCCL_SUM, 0)
        calls = {"nccl": lambda: bare.allReduce(*arguments), "numbacoll": lambda: comm.allreduce(x, out=out)}
        settle = cupy.cuda.runtime.deviceSynchronize
        seconds = {
            n: seconds_per_call(c, budget, lambda t: comm.allreduce(t, "max"), settle)
            for n, c in calls.items()
        }
        out.fill(0)
        calls["numbacoll"]()
        return Row(
            f"allreduce {size >> 20} MiB",
            "float32",
            seconds,
            int(np.count_nonzero(out.get() != comm.world_size)),
        )

    rows = list(map(row, sizes))
    bare.destroy()
    return rows
