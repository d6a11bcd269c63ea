"""One rank in each of several Ray actors."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import errors
from . import cluster
from .outcomes import Outcome

try:
    import ray
except ImportError as error:
    raise errors.missing_extra("this launcher needs Ray", "ray") from error


class _Rank:
    def start_tracker(self, world_size: int) -> dict[str, Any]:
        return cluster.start_tracker(ray.util.get_node_ip_address(), world_size)

    def run(self, fn: Callable[..., Any], init_kwargs: Mapping[str, Any], *args: Any) -> Outcome:
        return cluster.run_rank(fn, init_kwargs, *args)


def run(
    fn: Callable[..., Any],
    world_size: int,
    *args: Any,
    resources: Mapping[str, float] | None = None,
    **init_kwargs: Any,
) -> list[Any]:
    """Call `fn(comm, *args)` in `world_size` actors, and give the results in rank order.

    `resources` is what each rank reserves, by default `{"CPU": 1}`. Other keywords go to `init`.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    bundle = dict(resources or {"CPU": 1})
    group = ray.util.placement_group([bundle] * world_size)  # all or none, so no rank waits for a place
    try:
        timeout = init_kwargs.get("timeout", 600.0)
        if not ray.wait([group.ready()], timeout=timeout)[0]:
            raise errors.RendezvousError(
                f"Ray found no room for {world_size} ranks of {bundle} within {timeout:g} s"
            )
        options = {
            "num_cpus": bundle.pop("CPU", 0),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
            "resources": bundle,
            "scheduling_strategy": ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group),
        }
        actors = [ray.remote(_Rank).options(**options).remote() for _ in range(world_size)]
        meeting = ray.get(actors[0].start_tracker.remote(world_size))
        pending = {
            a.run.remote(fn, init_kwargs | meeting | {"rank": r}, *args): r for r, a in enumerate(actors)
        }
        ended: dict[int, Outcome | str] = {}

        def poll() -> dict[int, Outcome | str]:
            for reference in ray.wait(list(pending), timeout=0.2)[0]:
                rank = pending.pop(reference)
                try:
                    ended[rank] = ray.get(reference)
                except ray.exceptions.RayError as error:
                    ended[rank] = f"rank {rank} was lost with its Ray actor: {error}"
            return ended

        return cluster.collect(poll, world_size)
    finally:
        ray.util.remove_placement_group(group)  # which ends its actors
