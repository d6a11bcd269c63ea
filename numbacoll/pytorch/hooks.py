"""The hook that compresses DDP's gradients between hosts."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.weak import WeakTensorKeyDictionary

from ..calls.operations import COMPRESSED_ALLREDUCE
from ..calls.quantizer import Quantizer
from . import plans
from .core import GroupCore
from .methods import NAME, GroupMethods
from .plans import BoundCall


class _Bucket(NamedTuple):
    codec: Quantizer
    starts: dict[int, int]  # where each parameter's elements begin, by its id


_buckets = WeakTensorKeyDictionary()  # by parameter


def _core_of(group: Any) -> GroupCore:
    if (group := dist.group.WORLD if group is None else group) is None:
        raise ValueError("there is no default process group, so give quantized_hook one as its state")
    backend = group if isinstance(group, GroupMethods) else None
    if backend is None and torch.device("cpu") in group._device_types:
        backend = group._get_backend(torch.device("cpu"))
    if not isinstance(backend := getattr(backend, "wrapped_pg", backend), GroupMethods):
        raise TypeError(f"quantized_hook needs a process group whose back end for the CPU is {NAME}")
    return backend.core


def _settings(state: Any) -> tuple[GroupCore, int]:
    group, bits = None, 8
    for part in state if isinstance(state, tuple | list) else [state]:
        if isinstance(part, dist.ProcessGroup):
            group = part
        elif isinstance(part, Quantizer):
            bits = part.bits
        elif part is not None:
            kinds = "None, a process group, an nc.Quantizer, or a pair of those"
            raise TypeError(f"the state of quantized_hook must be {kinds}, not {type(part).__name__}")
    return _core_of(group), bits


def _codec_for(bucket: dist.GradBucket, bits: int) -> Quantizer:
    """Give a bucket's codec. When DDP regroups its parameters, each takes its residual along."""
    parameters = bucket.parameters()
    ends = np.cumsum([0, *(parameter.numel() for parameter in parameters)]).tolist()
    starts, known = dict(zip(map(id, parameters), ends)), [_buckets.get(own) for own in parameters]
    if known[0] and known[0].starts == starts and known[0].codec.bits == bits:
        return known[0].codec
    new, residual = _Bucket(Quantizer(bits), starts), np.zeros(bucket.buffer().numel())
    for parameter, old, start, end in zip(parameters, known, ends, ends[1:]):
        for kept in old.codec._residuals.values() if old else ():
            residual[start:end] = kept[old.starts[id(parameter)] :][: end - start]
        _buckets[parameter] = new
    new.codec.load_state_dict({"bits": bits, "residuals": {"x": residual}})
    return new.codec


def quantized_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients, in fewer bits between hosts. It is for DDP's `register_comm_hook`.

    Args:
        state: None, for 8 bits on the default group; or a process group, an `nc.Quantizer` whose bits to
            take, or a pair of the two.
        bucket: What DDP passes.

    Example:
        ddp.register_comm_hook(nc.Quantizer(bits=4), quantized_hook)
    """
    (core, bits), gradients = _settings(state), bucket.buffer()
    if gradients.is_sparse:
        plan = plans.allreduce(core.identity, gradients, dist.ReduceOp.AVG)
    else:
        plan = BoundCall(
            [gradients], (COMPRESSED_ALLREDUCE, gradients, "avg", None, _codec_for(bucket, bits))
        )
    return core.queue.start(plan).get_future().then(lambda future: future.value()[0])
