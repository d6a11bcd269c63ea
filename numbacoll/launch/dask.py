"""One rank on each Dask worker."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from .. import errors
from . import cluster
from .outcomes import Outcome

try:
    import distributed
except ImportError as error:
    raise errors.missing_extra("this launcher needs Dask", "dask") from error

_POLL_SECONDS = 0.2

# Two runs at once could each take the only thread of some workers, and wait for the rest.
_one_run = threading.Lock()


def _held(client: Any, collection: Any, workers: Sequence[str]) -> tuple[Any, list[list[Any]]]:
    """Persist a collection, and give it with the futures of the partitions on each worker, in order."""
    from dask.core import flatten

    collection = client.persist(collection)
    futures = {future.key: future for future in distributed.futures_of(collection)}
    parts = [futures[key] for key in flatten(collection.__dask_keys__())]
    distributed.wait(parts)
    holders = client.who_has(parts)
    held: dict[str, list[Any]] = {worker: [] for worker in workers}
    for part in parts:
        if part.status == "error":
            part.result()
        held[
            min((w for w in holders[part.key] if w in held), key=lambda w: len(held[w]), default=workers[0])
        ].append(part)
    return collection, list(held.values())


def _workers(client: Any) -> list[str]:
    return sorted(client.nthreads())


def _start_tracker(contact: str, world_size: int, dask_worker: Any) -> dict[str, Any]:
    """Start a tracker where that worker listens. With `--contact-address`, that is not where others dial."""
    if contact.startswith("inproc"):
        return cluster.start_tracker("127.0.0.1", world_size)
    host, advertise = map(distributed.comm.get_address_host, (dask_worker.listen_address, contact))
    return cluster.start_tracker(host, world_size, advertise)


def run(
    client: Any, fn: Callable[..., Any], *args: Any, partitions: Any = None, **init_kwargs: Any
) -> list[Any]:
    """Call `fn(comm, *args)` once on each worker, and give the results in rank order.

    With `partitions`, a Dask collection, the call is `fn(comm, parts, *args)`: `parts` lists the
    partitions that the worker holds, which may be none. Other keywords go to `init`.
    """
    with _one_run:
        workers = _workers(client)
        if not workers:
            raise errors.RendezvousError("the Dask cluster has no workers")
        _, held = (None, None) if partitions is None else _held(client, partitions, workers)
        meeting = client.run(_start_tracker, workers[0], len(workers), workers=workers[:1])[workers[0]]
        name = f"numbacoll-{uuid.uuid4().hex}"
        futures = [
            client.submit(
                cluster.run_rank,
                fn,
                _Secret(init_kwargs | meeting | {"rank": rank}),
                *([held[rank]] if held else []),
                *args,
                key=f"{name}-{rank}",
                workers=[worker],
                allow_other_workers=False,
            )
            for rank, worker in enumerate(workers)
        ]
        ended: dict[int, Outcome | str] = {}

        def poll() -> dict[int, Outcome | str]:
            with contextlib.suppress(TimeoutError):
                distributed.wait(
                    [f for r, f in enumerate(futures) if r not in ended], _POLL_SECONDS, "FIRST_COMPLETED"
                )
            alive = _workers(client)  # a task that is tied to a lost worker would wait for it for ever
            for rank in set(range(len(workers))) - ended.keys():
                try:
                    if workers[rank] not in alive:
                        ended[rank] = f"rank {rank} was lost with its Dask worker, {workers[rank]}"
                    elif futures[rank].done():
                        ended[rank] = futures[rank].result(timeout=60)
                except Exception as error:
                    ended[rank] = f"rank {rank} was lost on Dask worker {workers[rank]}: {error!r}"
            return ended

        try:
            return cluster.collect(poll, len(workers))
        finally:
            client.cancel(futures)
            if workers[0] in _workers(client):
                client.run(cluster.stop_tracker, meeting["tracker"], workers=workers[:1], on_error="ignore")


class _Secret(dict[str, Any]):
    """Dask logs a failed task's arguments, and these hold the token."""

    def __repr__(self) -> str:
        return "<arguments of init>"
