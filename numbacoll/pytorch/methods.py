"""The methods that PyTorch calls, which are the same on a `ProcessGroup` and on a `Backend`."""

import datetime
from collections.abc import Callable
from typing import Any

from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import profiler

from ..calls.bind import composite
from ..calls.bind.addressing import ANY
from . import plans
from .compilers import eager, refuse_tracing
from .core import GroupCore
from .work import Work

NAME = "numbacoll"


def _seconds_in(opts: Any) -> float:
    """Give the timeout of a call's options, or 0. Raise for any other option that would be dropped."""
    if getattr(opts, "config", None) is not None:
        raise ValueError(f"the back end {NAME} takes no config")
    if getattr(opts, "rootTensor", 0):
        raise ValueError("a call has one tensor on each rank, so rootTensor must be 0")
    return timeout.total_seconds() if (timeout := opts.timeout).days >= 0 else 0


def _collective(name: str, planner: Callable[..., plans.BoundCall]) -> Callable[..., Work | None]:
    """Make a collective's method. As with NCCL, one whose options say that it is not `asyncOp` gives None."""

    @eager
    def call(self: "GroupMethods", *args: Any, timeout: Any = None, **keywords: Any) -> Work | None:
        queue, opts = self.core.queue, keywords.get("opts") or (args and args[-1])
        is_started, seconds = getattr(opts, "asyncOp", None), 0.0
        try:
            if self._may_be_traced and (_is_tracing() or _len_torch_dispatch_stack()):
                refuse_tracing()
            if is_started is not None:
                seconds = _seconds_in(opts)
            elif isinstance(opts, datetime.timedelta):  # the end of a short form
                args, seconds = args[:-1], opts.total_seconds()
            seconds = timeout.total_seconds() if timeout else seconds
            plan = planner(queue.identity, *args, **keywords)
        except Exception as error:
            plan = plans.BoundCall([], composite.refusal(name, error))
        make = queue.run if is_started is False else queue.start
        if not profiler._is_profiler_enabled:
            return make(plan, seconds)
        with profiler.record_function(f"{NAME}:{name}"):
            return make(plan, seconds)

    return call


class GroupMethods:
    core: GroupCore
    _may_be_traced = True  # its calls do not pass PyTorch's dispatcher, where tracers see them

    allreduce = allreduce_sparse = _collective("all_reduce", plans.allreduce)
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
    gather_single = _collective("gather", plans.gather_single)
    scatter = _collective("scatter", plans.scatter)
    alltoall = _collective("all_to_all", plans.alltoall)
    all_to_all_single = alltoall_base = _collective("all_to_all", plans.all_to_all_single)

    @eager
    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Make a barrier with a timeout, or with options that have one. Its error names every late rank."""
        self.barrier(timeout=getattr(opts, "timeout", opts)).wait()  # type: ignore[union-attr]

    @eager
    def _post(self, tensors: Any, peer: int, tag: int, receives: bool) -> Work:
        if self._may_be_traced:
            refuse_tracing()
        return self.core.messages.post(tensors, peer, tag, receives)

    @eager
    def send(self, tensors: Any, dstRank: int, tag: int) -> Work:
        return self._post(tensors, dstRank, tag, False)

    @eager
    def recv(self, tensors: Any, srcRank: int, tag: int) -> Work:
        return self._post(tensors, srcRank, tag, True)

    @eager
    def recv_anysource(self, tensors: Any, tag: int) -> Work:
        return self._post(tensors, ANY, tag, True)

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self.core.comm._dispatcher._called()

    def _set_sequence_number_for_group(self) -> None:
        """Do nothing, since every rank counts its calls from 0."""

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.core.comm._channel.timeout = timeout.total_seconds() if timeout > datetime.timedelta() else None

    def abort(self, reason: str = "its process group was aborted") -> None:
        self.core.abort(reason)

    def shutdown(self) -> None:
        self.core.close()
