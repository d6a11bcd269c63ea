"""`Group`: a process group, as PyTorch calls it from Python and from C++."""

import atexit
import contextlib
import datetime
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from .. import errors
from ..calls.bind.addressing import ANY
from ..communicator import Communicator
from ..tracing.recorder import new_job
from . import plans, rendezvous
from .failures import Identity
from .messages import GroupMessages
from .ordering import GroupQueue
from .work import Work

NAME = "numbacoll"
_TESTED = "2.13."

if not torch.__version__.startswith(_TESTED):
    raise errors.missing_extra(
        f"the back end {NAME} needs PyTorch {_TESTED}x, not {torch.__version__}", "torch"
    )


def _collective(name: str, planner: Callable[..., plans.BoundCall]) -> Callable[..., Work | None]:
    """Make a collective's method. As with NCCL, one whose options say that it is not `asyncOp` gives None."""

    def call(self: "Group", *args: Any, **keywords: Any) -> Work | None:
        try:
            plan = planner(self._size, *args, **keywords)
        except Exception as error:
            plan = plans.refusal(name, error)
        is_started = getattr(keywords.get("opts") or (args and args[-1]), "asyncOp", True)
        make = self._line.start if is_started else self._line.run
        if not profiler._is_profiler_enabled:
            return make(plan)
        with profiler.record_function(f"{NAME}:{name}"):
            return make(plan)

    return call


class Group(dist.ProcessGroup):
    _comms: tuple[Communicator, Communicator]  # for collectives, and for messages

    def __init__(self, settings: Any) -> None:
        super().__init__(settings.group_rank, settings.group_size)
        self._size, self._store, self._name, self._description = settings.group_size, settings.store, "", ""
        identity = Identity(settings.group_id, settings.global_ranks_in_group or list(range(self._size)))
        world = dist.group.WORLD
        job = world._comms[0]._channel.job if isinstance(world, Group) else None
        try:
            job, label = (job, f"group {identity.name}") if job else (new_job("torch.distributed"), "")
            with contextlib.ExitStack() as undo:
                timeout = settings.timeout.total_seconds()
                comm = rendezvous.join(self._store, settings.group_rank, identity, timeout, job, label)
                undo.enter_context(comm)
                posted = comm._membership.split(
                    0, None, Communicator, f"the messages of group {identity.name}"
                )
                assert posted
                self._comms = comm, undo.enter_context(posted)
                self._line = GroupQueue(comm._dispatcher, identity)
                undo.callback(self._line.close)
                self._messages = GroupMessages(self._comms[1], identity)
                undo.pop_all()
        except errors.Error as error:
            raise identity.translated(error) from None
        atexit.register(self._end_at_exit)

    allreduce = _collective("all_reduce", plans.allreduce)
    allreduce_coalesced = _collective("all_reduce", plans.allreduce_coalesced)
    reduce = _collective("reduce", plans.reduce)
    reduce_scatter = _collective("reduce_scatter", plans.reduce_scatter)
    reduce_scatter_single = _reduce_scatter_base = _collective("reduce_scatter", plans.reduce_scatter_single)
    reduce_scatter_single_coalesced = _collective("reduce_scatter", plans.reduce_scatter_single_coalesced)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    barrier = _collective("barrier", plans.barrier)
    broadcast = _collective("broadcast", plans.broadcast)
    allgather = _collective("all_gather", plans.allgather)
    allgather_coalesced = _collective("all_gather", plans.allgather_coalesced)
    all_gather_single = _allgather_base = _collective("all_gather", plans.all_gather_single)
    all_gather_single_coalesced = _collective("all_gather", plans.all_gather_single_coalesced)
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather = _collective("gather", plans.gather)
    scatter = _collective("scatter", plans.scatter)
    alltoall = _collective("all_to_all", plans.alltoall)
    all_to_all_single = alltoall_base = _collective("all_to_all", plans.all_to_all_single)

    def send(self, tensors: Any, dstRank: int, tag: int) -> Work:
        return self._messages.post(tensors, dstRank, tag, receives=False)

    def recv(self, tensors: Any, srcRank: int, tag: int) -> Work:
        return self._messages.post(tensors, srcRank, tag, receives=True)

    def recv_anysource(self, tensors: Any, tag: int) -> Work:
        return self._messages.post(tensors, ANY, tag, receives=True)

    # PyTorch would ask a C++ back end for these, and this group has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        for comm in self._comms:
            comm._channel.timeout = timeout.total_seconds()

    # The end

    def abort(self, reason: str = "its process group was aborted") -> None:
        for comm in self._comms:
            comm.abort(reason)
        self.shutdown()

    def shutdown(self) -> None:
        atexit.unregister(self._end_at_exit)
        if not self._comms[0]._dispatcher.unusable:
            with contextlib.closing(self._comms[0]), contextlib.closing(self._messages):
                self._line.close()

    def _end_at_exit(self) -> None:
        """Close the group at exit. Its threads must be out of PyTorch's code before the interpreter ends."""
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is None:
            self.shutdown()
        else:
            self.abort(f"{type(error).__name__}: {error}")
