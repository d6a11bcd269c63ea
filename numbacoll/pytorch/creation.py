"""Makes what `init_process_group` and `new_group` ask a plug-in for, and a communicator's group."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ..backends.store import Store
from ..communicator import Communicator
from ..world.membership import Membership
from .core import GroupCore, bases
from .failures import Identity
from .group import HAS_BACKENDS, Group, ReconfigurableGroup
from .methods import NAME


def _requested() -> Mapping[str, str]:
    """Give the back end of each device in the group that is being made. PyTorch does not tell a plug-in."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return frame.f_locals["backend_config"].get_device_backend_map() if frame else {}


def _check(own_names: Collection[str], options: Any, must_be_whole: bool) -> None:
    """Refuse what PyTorch would otherwise leave out in silence."""
    requested = _requested()
    if devices := [device for device, name in requested.items() if name == NAME and device != "cpu"]:
        raise ValueError(f"the back end {NAME} takes CPU tensors, and not those of {devices[0]}")
    others = {device: name for device, name in requested.items() if name not in own_names}
    for device, name in others.items():
        remedy = "make a group for each, with new_group(backend=...)"
        if must_be_whole:
            why = "with enable_reconfigure" if HAS_BACKENDS else "before PyTorch 2.14"
            raise ValueError(f"{NAME} cannot share a group with {device}:{name} {why}; {remedy}")
        kinds = dist.Backend.backend_type_map
        if kinds.get(name) == kinds[requested["cpu"]]:
            raise ValueError(f"PyTorch cannot tell {NAME} from {device}:{name} within one group; {remedy}")
    if options is not None and not others:
        raise ValueError(f"the back end {NAME} takes no pg_options, and was given {type(options).__name__}")


def create(settings: Any, options: Any, own_names: Collection[str]) -> Any:
    """Make a back end, or where that cannot be, a whole group. `own_names` are those that we answer to."""
    reconfigures = getattr(settings, "enable_reconfigure", False)
    _check(own_names, options, reconfigures or not HAS_BACKENDS)
    ranks, store, timeout = settings.global_ranks_in_group, settings.store, settings.timeout.total_seconds()
    identity = Identity(settings.group_id, ranks or list(range(settings.group_size)), settings.group_rank)
    if reconfigures:
        return ReconfigurableGroup(store, identity, timeout)
    if base := next((base for base in bases if ranks and set(ranks) <= set(base.identity.ranks)), None):
        core = base.part(store, identity, timeout)
    else:
        bases.append(core := GroupCore.of_own_world(store, identity, timeout))
    if not HAS_BACKENDS:
        return Group(core, store)
    from .backend import CpuBackend

    return CpuBackend(core)


def process_group(comm: Communicator) -> dist.ProcessGroup:
    """Give a communicator as a process group of PyTorch, as for DDP inside `nc.elastic`.

    Args:
        comm: Any communicator. It gives the same group each time, which lasts until it closes.

    Returns:
        The group. That of a whole world is also the default group meanwhile, unless there is one already.

    Example:
        ddp = DistributedDataParallel(model, process_group=process_group(comm))
    """
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be an nc.Communicator, not {type(comm).__name__}")
    if comm._dispatcher.unusable:
        raise comm._dispatcher.unavailable()
    if "_process_group" not in vars(comm):
        vars(comm)["_process_group"] = _adopt(comm)
    return vars(comm)["_process_group"]


def _adopt(comm: Communicator) -> Group:
    channel, membership = comm._channel, comm._membership
    assert isinstance(membership, Membership)
    name, tracker = f"{NAME}-{channel.identity}-{comm.rank}", membership.tracker
    identity = Identity(name, list(channel.node.world_ranks), comm.rank)
    shared = Store(tracker, channel.node.world) if tracker else dist.HashStore()
    group = Group(
        GroupCore(comm, identity, owns_comm=False), store := dist.PrefixStore(channel.identity, shared)
    )
    group._shared_store = shared  # PyTorch does not keep a Python store alive
    group._set_group_name(name)
    mapping = {own: rank for rank, own in enumerate(identity.ranks)}
    c10d._register_pg_in_world(group, NAME, store, name, f"cpu:{NAME}", mapping, add_to_default_tag=True)
    if not dist.is_initialized() and not channel.node.context:
        c10d._update_default_pg(group)
        bases.append(group.core)
    channel.after_goodbye.callback(_forget, group)
    return group


def _forget(group: Group) -> None:
    """Take a group out of PyTorch's tables, and if it is the default, the groups that were made from it."""
    if group is dist.group.WORLD:
        dist.destroy_process_group()
    elif group in c10d._world.pg_map:
        dist.destroy_process_group(group)
