"""From the arguments of each of a process group's collectives to one of our calls.

Each takes the group's `Identity` first. PyTorch also has short forms, with a tensor for a list of one, and
an op or a root for the options.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..calls.bind import pytorch, pytorch_vector
from ..calls.operations import BARRIER
from ..kernels.cpu.reductions import sum_known_as
from . import sparse
from .failures import Identity

_OPS = {  # by number, since looking an enum up takes half a microsecond
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
Tensors = tuple[Tensor, ...]


class BoundCall(NamedTuple):
    results: list[Tensor]
    call: tuple[Any, ...]  # a method, and its arguments
    finish: Callable[[], None] | None = None  # it completes the results, once the call has run


def plain(tensor: Tensor) -> Tensor:
    """Unwrap a tensor. A functional collective gives a wrapper, which waits when it is first used."""
    return tensor if type(tensor) is Tensor or not hasattr(tensor, "trigger_wait") else tensor.trigger_wait()


def only(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return plain(tensors)
    if len(tensors) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not a list of {len(tensors)}")
    return plain(tensors[0])


def _all(tensors: Sequence[Tensor]) -> Tensors:
    return tuple(map(plain, tensors))


def _one_for_each(size: int, tensors: Sequence[Any]) -> Tensors:
    if len(tensors) == 1 and not isinstance(tensors[0], Tensor):
        tensors = tensors[0]
    if len(tensors) != size:
        raise ValueError(f"the list must have a tensor for each of the {size} ranks, not {len(tensors)}")
    return _all(tensors)


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _root(opts: Any) -> Any:
    return getattr(opts, "rootRank", opts)


def _at(size: int, root: Any, tensor: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(tensor if rank == root else None for rank in range(size))


# Reductions


def _op_in(opts: Any) -> str | None:
    given = getattr(opts, "reduceOp", opts)
    return _OPS.get(getattr(given, "op", given).value)


def _reduction(
    group: Identity,
    opts: Any,
    outputs: Tensors,
    inputs: Tensors,
    call: Callable[..., tuple[Any, ...]],
    has_result: bool = True,
) -> BoundCall:
    """Bind a reduction, for which `call(op, outputs, inputs)` gives our call."""
    op = _op_in(opts)
    if op == "avg" and inputs and all(map(_is_integer, inputs)):

        @torch.inference_mode()
        def divide() -> None:
            for output in {output.data_ptr(): output for output in outputs if has_result}.values():
                output.div_(group.size, rounding_mode="trunc")

        return BoundCall(list(outputs), call(sum_known_as("avg"), outputs, inputs), divide)
    if op:
        return BoundCall(list(outputs), call(op, outputs, inputs))
    given = getattr(opts, "reduceOp", opts)
    if given != ReduceOp.PREMUL_SUM:
        raise ValueError(f"numbacoll has no op {getattr(given, 'op', given)}")
    if not all(tensor.is_floating_point() for tensor in inputs):
        raise TypeError("PREMUL_SUM needs floating-point tensors")
    scaled = tuple(_widened(tensor) * given.factor for tensor in inputs)
    sums = tuple(_widened(tensor).clone() for tensor in outputs)

    @torch.inference_mode()
    def round_once() -> None:
        for output, total in zip(outputs, sums):
            output.copy_(total)

    return BoundCall(list(outputs), call(sum_known_as("premul_sum"), sums, scaled), round_once)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def allreduce(group: Identity, tensors: Any, opts: Any = ReduceOp.SUM) -> BoundCall:
    x = only(tensors)
    op = _op_in(opts)
    if x.is_sparse:
        return BoundCall([x], sparse.all_reduce(x, op))
    if op and (op != "avg" or x.is_floating_point()):  # the commonest call is worth a short cut
        return BoundCall([x], (pytorch.ALL_REDUCE, x, x, op))
    return _reduction(group, opts, (x,), (x,), lambda op, out, x: (pytorch.ALL_REDUCE, out[0], x[0], op))


def allreduce_coalesced(group: Identity, tensors: Sequence[Tensor], opts: Any = ReduceOp.SUM) -> BoundCall:
    xs = _all(tensors)
    return _reduction(group, opts, xs, xs, lambda op, out, x: (pytorch.ALL_REDUCE_MANY, out, x, op))


def reduce(group: Identity, tensors: Any, opts: Any = 0, op: Any = ReduceOp.SUM) -> BoundCall:
    x, root = (only(tensors),), _root(opts)
    how = opts if hasattr(opts, "reduceOp") else op
    return _reduction(
        group, how, x, x, lambda op, out, x: (pytorch.REDUCE, out[0], x[0], op, root), root == group.rank
    )


def reduce_scatter(
    group: Identity, outputs: Any, inputs: Sequence[Any], opts: Any = ReduceOp.SUM
) -> BoundCall:
    parts = _one_for_each(group.size, inputs)
    if _is_even(parts):
        return _reduction(
            group, opts, (only(outputs),), parts, lambda op, out, x: (pytorch.REDUCE_SCATTER, out, (x,), op)
        )
    return _reduction(
        group, opts, (only(outputs),), parts, lambda op, out, x: (pytorch.REDUCE_TO_EACH, out[0], x, op)
    )


def reduce_scatter_single(
    group: Identity, output: Tensor, input: Tensor, opts: Any = ReduceOp.SUM
) -> BoundCall:
    return reduce_scatter_single_coalesced(group, [output], [input], opts)


def reduce_scatter_single_coalesced(
    group: Identity, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = ReduceOp.SUM
) -> BoundCall:
    _pairs(outputs, inputs)
    return _reduction(
        group, opts, _all(outputs), _all(inputs), lambda op, out, x: (pytorch.REDUCE_SCATTER, out, x, op)
    )


# Moving data


def barrier(group: Identity, opts: Any = None) -> BoundCall:
    return BoundCall([], (BARRIER,))


def broadcast(group: Identity, tensors: Any, opts: Any = 0) -> BoundCall:
    x = only(tensors)
    return BoundCall([x], (pytorch.BROADCAST, x, _root(opts)))


def allgather(group: Identity, outputs: Sequence[Any], inputs: Any, opts: Any = None) -> BoundCall:
    parts, x = _one_for_each(group.size, outputs), only(inputs)
    call = (
        (pytorch.ALL_GATHER, (parts,), (x,))
        if _is_even(parts)
        else (pytorch_vector.ALL_GATHER, parts, (x,) * group.size)
    )
    return BoundCall(list(parts), call)


def allgather_coalesced(
    group: Identity, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
) -> BoundCall:
    """Bind the call in which `outputs[rank][i]` gets that rank's `inputs[i]`."""
    for row in outputs:
        _pairs(row, inputs)
    columns = tuple(_one_for_each(group.size, [row[i] for row in outputs]) for i in range(len(inputs)))
    if not all(map(_is_even, columns)):
        raise ValueError("the outputs for one input must have the same size")
    return BoundCall(
        [tensor for row in outputs for tensor in row], (pytorch.ALL_GATHER, columns, _all(inputs))
    )


def all_gather_single(group: Identity, output: Tensor, input: Tensor, opts: Any = None) -> BoundCall:
    return BoundCall([output], (pytorch.ALL_GATHER, (plain(output),), (plain(input),)))


def all_gather_single_coalesced(
    group: Identity, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
) -> BoundCall:
    _pairs(outputs, inputs)
    return BoundCall(list(outputs), (pytorch.ALL_GATHER, _all(outputs), _all(inputs)))


def gather(group: Identity, outputs: Sequence[Any], inputs: Any, opts: Any = 0) -> BoundCall:
    parts, root = _one_for_each(group.size, outputs) if outputs else (), _root(opts)
    return BoundCall(list(parts), (pytorch_vector.GATHER, parts, _at(group.size, root, only(inputs)), root))


def gather_single(group: Identity, output: Tensor, input: Tensor, opts: Any = 0) -> BoundCall:
    parts = plain(output).view(group.size, -1).unbind() if _root(opts) == group.rank else ()
    return gather(group, parts, input, opts)._replace(results=[output])


def scatter(group: Identity, outputs: Any, inputs: Sequence[Any], opts: Any = 0) -> BoundCall:
    parts, root, out = _one_for_each(group.size, inputs) if inputs else (), _root(opts), only(outputs)
    return BoundCall([out], (pytorch_vector.SCATTER, _at(group.size, root, out), parts, root))


def alltoall(
    group: Identity, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
) -> BoundCall:
    return BoundCall(
        list(outputs),
        (pytorch_vector.ALL_TO_ALL, _one_for_each(group.size, outputs), _one_for_each(group.size, inputs)),
    )


def _rows(size: int, name: str, tensor: Tensor, given: Sequence[int]) -> tuple[int, ...]:
    rows = tuple(map(int, given)) or (len(tensor) // size,) * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != len(tensor):
        how = f"into {list(rows)} for" if given else "evenly among"
        raise ValueError(f"the {name}'s {len(tensor)} rows cannot be split {how} {size} ranks")
    return rows


def all_to_all_single(
    group: Identity,
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    opts: Any = None,
) -> BoundCall:
    rows = (
        _rows(group.size, "output", output, output_split_sizes),
        _rows(group.size, "input", input, input_split_sizes),
    )
    return BoundCall([output], (pytorch_vector.ALL_TO_ALL_ROWS, plain(output), plain(input), *rows))
