"""The sum of sparse tensors, such as the gradients of `Embedding(sparse=True)`."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..calls.bind import composite
from ..calls.dispatcher import Dispatcher
from ..numerics.combining_tree import fold
from ..numerics.ops import signature


def all_reduce(x: Tensor, op: str | None) -> tuple[Any, ...]:
    """Give our call. The result is coalesced, and its values have the defined bits."""
    if op not in ("sum", "avg") or not x.is_cpu:
        raise TypeError("a sparse tensor must be on the CPU, and takes only SUM and AVG")
    if op == "avg" and not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"AVG of a sparse tensor needs floats, not {x.dtype}")
    dtype = str(x.dtype).removeprefix("torch.")
    text = f"all_reduce({op}) sparse {dtype}{list(x.shape)}, with {x.sparse_dim()} sparse axes"
    return composite.PYTHON_COLLECTIVE, text, signature(text), functools.partial(_reduce, x, op)


def _reduce(x: Tensor, op: str, dispatcher: Dispatcher) -> None:
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        own = x.detach().coalesce()
        indices, values = (dispatcher.on_host("allgatherv", part) for part in (own.indices().T, own.values()))
        union, places = torch.cat(indices).unique(dim=0, return_inverse=True)
        wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
        parts = [(own, rows.to(wide)) for own, rows in zip(places.split(list(map(len, indices))), values)]
        _, sums = fold(_added, parts)
        total = (sums / len(values) if op == "avg" else sums).to(x.dtype)
        x.copy_(torch.sparse_coo_tensor(union.T, total, x.shape, is_coalesced=True, check_invariants=False))


def _added(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Add two sets of rows, each of which comes after its rows' sorted numbers."""
    numbers, places = torch.cat([left[0], right[0]]).unique(return_inverse=True)
    rows = left[1].new_zeros((len(numbers), *left[1].shape[1:]))
    rows[places[: len(left[0])]] = left[1]
    rows[places[len(left[0]) :]] += right[1]
    return numbers, rows
