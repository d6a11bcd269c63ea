"""A rank of the benchmarks between hosts. It takes orders over a Unix socket, which no link delays.

Each library's function imports it, yields, joins, and yields its calls, which take a source and a target.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from typing import Any

import numpy as np

from namespaces import Hosts

Calls = dict[str, Callable[[np.ndarray, np.ndarray], object]]
_ERRORS = {"8 bits": 0.02, "4 bits": 0.3}  # of a compressed sum, over its norm


def _numbacoll(rank: int, size: int) -> Iterator[Calls]:
    import numbacoll as nc

    nc.init().close()  # a world of one loads the code that every program needs
    yield {}
    with nc.init(os.environ["TRACKER"], rank=rank, world_size=size) as comm:
        codecs = nc.Quantizer(8), nc.Quantizer(4)
        yield {
            "allreduce": lambda x, out: comm.allreduce(x),
            "8 bits": lambda x, out: comm.allreduce(x, compress=codecs[0]),
            "4 bits": lambda x, out: comm.allreduce(x, compress=codecs[1]),
            "broadcast": lambda x, out: comm.broadcast(x),
            "allgather": lambda x, out: comm.allgather(x, out=out.reshape(size, -1)),
            "reduce_scatter": lambda x, out: comm.reduce_scatter(x, out=out),
            "alltoall": lambda x, out: comm.alltoall(x.reshape(size, -1), out=out.reshape(size, -1)),
            "barrier": lambda x, out: comm.barrier(),
        }


def _gloo(rank: int, size: int) -> Iterator[Calls]:
    import torch.distributed as dist
    from torch import from_numpy as tensor

    yield {}
    dist.init_process_group("gloo", f"tcp://{Hosts.address(0)}:29500", rank=rank, world_size=size)
    yield {
        "allreduce": lambda x, out: dist.all_reduce(tensor(x)),
        "broadcast": lambda x, out: dist.broadcast(tensor(x), 0),
        "allgather": lambda x, out: dist.all_gather_into_tensor(tensor(out), tensor(x)),
        "reduce_scatter": lambda x, out: dist.reduce_scatter_tensor(tensor(out), tensor(x)),
        "alltoall": lambda x, out: dist.all_to_all_single(tensor(out), tensor(x)),
        "barrier": lambda x, out: dist.barrier(),
    }
    dist.destroy_process_group()


def _open_mpi(rank: int, size: int) -> Iterator[Calls]:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    yield {}
    MPI.Init()
    comm = MPI.COMM_WORLD
    yield {
        "allreduce": lambda x, out: comm.Allreduce(MPI.IN_PLACE, x),
        "broadcast": lambda x, out: comm.Bcast(x),
        "allgather": comm.Allgather,
        "reduce_scatter": comm.Reduce_scatter_block,
        "alltoall": comm.Alltoall,
        "barrier": lambda x, out: comm.Barrier(),
    }
    MPI.Finalize()


LIBRARIES = {"numbacoll": _numbacoll, "Gloo": _gloo, "Open MPI": _open_mpi}


def _arrays(name: str, count: int, rank: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the source, the target, and the right result. Sums of these are exact in any order."""
    pattern, block = np.arange(count, dtype=np.float32) % 251, count // size
    mine, owners = slice(rank * block, (rank + 1) * block), np.arange(size, dtype=np.float32)
    source, total = pattern + rank, pattern * size + owners.sum()
    if name == "allgather":
        source, right = source[mine], pattern + owners.repeat(block)
    elif name == "alltoall":
        right = np.tile(pattern[mine], size) + owners.repeat(block)
    else:
        right = {"broadcast": pattern, "reduce_scatter": total[mine]}.get(name, total)
    is_in_place = name in ("allreduce", "broadcast", *_ERRORS)
    return source, source if is_in_place else np.full_like(right, -1), right


def _serve(library: str, path: str, size: int, rank: int) -> None:
    stages, driver = LIBRARIES[library](rank, size), Client(path)

    def on_cue(function: Callable[..., Any], *arguments: Any) -> Any:
        driver.send("ready")
        time.sleep(max(0, driver.recv() - time.monotonic()))
        result = function(*arguments)
        driver.send(time.monotonic())
        return result

    next(stages)
    driver.send(os.getpid())
    calls = on_cue(next, stages)
    for name, count in iter(driver.recv, None):
        source, target, right = _arrays(name, count, rank, size)
        on_cue(calls[name], source, target)
        driver.recv()  # checking would take the CPU from ranks that are still in the call
        driver.send(bool(np.linalg.norm(target - right) <= _ERRORS.get(name, 0) * np.linalg.norm(right)))
    next(stages, None)


if __name__ == "__main__":
    _serve(*sys.argv[1:3], int(sys.argv[3]), int((sys.argv[4:] or [os.environ["OMPI_COMM_WORLD_RANK"]])[0]))
