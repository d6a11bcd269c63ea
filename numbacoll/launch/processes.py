"""`spawn`: run a function on local ranks, and collect what it returns."""

import contextlib
import operator
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from numbacoll_tracker import Tracker


def spawn(fn: Callable[..., Any], world_size: int, args: Sequence[Any] = (), **init_kwargs: Any) -> list[Any]:
    """Call `fn(comm, *args)` in new processes on this host, whose output is printed here.

    Args:
        fn: What each rank runs. It may be defined in a notebook.
        world_size: The number of processes.
        args: Further arguments of `fn`, the same for all ranks.
        **init_kwargs: Arguments of `init`.

    Returns:
        The results, in rank order.

    Raises:
        Exception: That of the rank that failed first, with the rank and its traceback in a note. The rest
            are stopped.

    Example:
        nc.spawn(lambda comm: comm.allreduce(comm.rank), 3)
    """
    return run_processes(fn, world_size, args, init_kwargs, None)


def send_by_value(module: ModuleType | None) -> None:
    """Send a module's functions by value, since the ranks may be unable to import it."""
    import cloudpickle

    if module and module.__name__ in sys.modules and not module.__name__.startswith("numbacoll."):
        cloudpickle.register_pickle_by_value(module)


def _write(is_error: bool, data: bytes) -> None:
    print(data.decode(errors="replace"), end="", file=sys.stderr if is_error else sys.stdout, flush=True)


def run_processes(
    fn: Callable[..., Any],
    world_size: int,
    args: Sequence[Any],
    init_kwargs: Mapping[str, Any],
    limit: float | None,
) -> list[Any]:
    """Do as `spawn` does, with a `limit` in seconds on the whole run."""
    import cloudpickle  # these are not needed until now, and `import numbacoll` should be quick

    from . import outcomes
    from .group import MAX_LOCAL_RANKS, RankProcesses, describe_exit

    if not 1 <= operator.index(world_size) <= MAX_LOCAL_RANKS:
        raise ValueError(f"world_size must be from 1 to {MAX_LOCAL_RANKS}, not {world_size}")
    if taken := {"tracker", "rank", "token"} & init_kwargs.keys():
        raise TypeError(f"spawn sets {' and '.join(sorted(taken))} itself")
    # The function and the results go through nameless files that only the children inherit.
    with Tracker(world_size=world_size) as tracker, contextlib.ExitStack() as files:
        job = files.enter_context(tempfile.TemporaryFile())
        cloudpickle.dump((fn, tuple(args), dict(init_kwargs)), job)
        job.flush()
        replies = [files.enter_context(tempfile.TemporaryFile()) for _ in range(world_size)]
        env = tracker.worker_env() | {
            "NUMBACOLL_JOB": "",
            "NUMBACOLL_REPLACES": "",
            "PYTHONPATH": os.pathsep.join(p or os.getcwd() for p in sys.path),
        }
        with RankProcesses(_write) as group:
            for rank, reply in enumerate(replies):
                descriptors = (job.fileno(), reply.fileno())
                command = [sys.executable, "-Pm", f"{__package__}.child", *map(str, descriptors)]
                group.start(
                    rank, world_size, command, env | {"NUMBACOLL_RANK": str(rank)}, pass_fds=descriptors
                )
            in_time = group.wait(limit)

        ended, lost = {}, {}
        for rank, reply in enumerate(replies):
            reply.seek(0)
            if reply.read(1) == b"\1":
                ended[rank] = cloudpickle.load(reply)
            elif rank not in group.stopped or not in_time:
                how = describe_exit(group.exits[rank]) if in_time else f"was still running after {limit:g} s"
                lost[rank] = f"rank {rank} (pid {group.processes[rank].pid}) {how}"
        return outcomes.results(ended, lost)
