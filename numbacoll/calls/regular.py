"""The calls on one array whose sizes every rank knows."""

import math
from typing import Any

import numpy as np

from ..algorithms import tasks
from ..algorithms.tasks import Move, Reduce, Run
from ..arrays import intake, layout, numbers, scales
from ..arrays.intake import Array
from ..numerics import dtypes, formulas, ops
from .request import Request, World, first_axis, result_array


def barrier(world: World, op: None, root: None, x: None, out: None) -> Request:
    return Request("barrier()")


def allgather(world: World, op: None, root: None, x: Any, out: Any) -> Request:
    return _gather(world, "allgather", None, x, out)


def gather(world: World, op: None, root: Any, x: Any, out: None) -> Request:
    root = world.peer(root, "root")
    return _gather(world, f"gather(root={root})", root, x, None)


def _gather(world: World, name: str, root: int | None, x: Any, out: Any) -> Request:
    receives = root in (None, world.rank)
    if numbers.is_number(x) and out is None:
        numbers.check(x, "x", None)
        everyone = np.empty(world.size * numbers.SIZE, np.uint8)
        return Request(
            f"{name} number",
            lambda: np.array(numbers.decode(everyone)) if receives else None,
            numbers=[tasks.gather(world.size, numbers.encode([x]), everyone, None)],
            scalars=True,
        )
    source = intake.view(x, "x")
    shape = (world.size, *source.shape)
    result, target = result_array(x, source, out, shape) if receives else (None, None)
    request = Request(f"{name} {intake.describe(source)}", lambda: result, scalars=np.isscalar(x))
    kept = source if _is_own_block(source, target, world.rank) else request.protect(source, [target])
    request.tasks.append(tasks.gather(world.size, kept, target, root)._replace(fresh=out is None))
    return request


def _is_own_block(source: Array, target: Array | None, rank: int) -> bool:
    """`allgather(out[rank], out=out)` needs no copy."""
    if target is None or not (source.flags.c_contiguous and target.flags.c_contiguous):
        return False
    return layout.pointer(source) == layout.pointer(target) + rank * source.nbytes


def alltoall(world: World, op: None, root: None, x: Any, out: Any) -> Request:
    source = intake.view(x, "x")
    length = source.nbytes // first_axis(source, "x", world.size)
    result, target = result_array(x, source, out, source.shape)
    request = Request(f"alltoall {intake.describe(source)}", lambda: result)
    kept = request.protect(source, [target])
    sends = [Run(rank, kept, rank * length, length) for rank in range(world.size)]
    receives = [Run(rank, target, rank * length, length, world.rank * length) for rank in range(world.size)]
    request.tasks.append(
        Move("alltoall", [kept], [source.nbytes] * world.size, sends, receives, fresh=out is None)
    )
    return request


def reduce_scatter(world: World, op: Any, root: None, x: Any, out: Any) -> Request:
    source = intake.view(x, "x")
    ops.check(op, source.dtype)
    each, extra = divmod(first_axis(source, "x"), world.size)
    rows = [each + (rank < extra) for rank in range(world.size)]
    shape = (rows[world.rank], *source.shape[1:])
    result, target = result_array(x, source, out, shape)
    request = Request(f"reduce_scatter({op}) {intake.describe(source)}", lambda: result)
    parts = [count * math.prod(shape[1:]) for count in rows]
    request.tasks.append(Reduce(request.protect(source, [target]), target, op, parts=parts))
    return request


def allreduce_scaled_add(world: World, op: Any, root: None, x: Any, y: Any, a: Any, b: Any) -> Request:
    target, source = intake.target(x, "x"), intake.view(y, "y")
    ops.check(op, source.dtype)
    if target.shape != source.shape:
        raise ValueError(f"x has shape {target.shape} and y has shape {source.shape}; they must be equal")
    work = formulas.scale_dtype(target.dtype, source.dtype)
    factors = [scales.scale(value, label, work) for value, label in ((a, "a"), (b, "b"))]
    given = [(label, f) for f, label in zip(factors, "ab") if not isinstance(f, np.generic)]
    intake.common_device([("x", target), ("y", source), *given])
    request = Request(
        f"allreduce_scaled_add({op}) {intake.describe(source)}", lambda: x, scalars=np.isscalar(y)
    )
    carrier = dtypes.FLOAT64 if work.kind == "f" else work
    first, second = (
        np.array(f, carrier) if isinstance(f, np.generic) else request.protect(f, [target]) for f in factors
    )
    request.tasks.append(Reduce(request.protect(source, [target]), target, op, scales=(first, second)))
    for index, value, array in ((2, a, first), (3, b, second)):
        if (
            work.kind == "f"
            and (type(value) is int or isinstance(value, float | np.floating))
            and (type(value) is not int or abs(value) < 2**63)
        ):
            request.stand_ins[index] = array
    return request
