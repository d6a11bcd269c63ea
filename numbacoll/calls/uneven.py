"""The calls whose sizes are discovered: scatter, and the forms that take or give lists of arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..algorithms.tasks import Move, Run
from ..arrays import intake
from ..arrays.intake import Array, Family
from ..numerics import dtypes
from .request import Request, Uneven, World, first_axis

Shape = tuple[int, ...]


def _pattern(array: Array) -> str:
    return intake.describe(array, ("*", *array.shape[1:]))


def _parts(world: World, parts: Any) -> list[Array]:
    if len(parts) == 1 and isinstance(parts[0], type):
        raise TypeError(f"parts must be a list of arrays, not {parts[0].__name__}")
    if len(parts) != world.size:
        raise ValueError(f"parts must have one array for each of the {world.size} ranks, not {len(parts)}")
    arrays = [intake.view(part, f"parts[{i}]") for i, part in enumerate(parts)]
    intake.common_device((f"parts[{i}]", array) for i, array in enumerate(arrays))
    for i, array in enumerate(arrays):
        first_axis(array, f"parts[{i}]")
        if _pattern(array) != _pattern(arrays[0]):
            raise (TypeError if array.dtype != arrays[0].dtype else ValueError)(
                f"parts[{i}] is {_pattern(array)} but parts[0] is {_pattern(arrays[0])}; "
                "only first axes may differ"
            )
    return arrays


def _listed(
    text: str, like: Any, model: Array, lengths: Sequence[int], move: Move, positions: Sequence[int]
) -> Request:
    """Complete `move` with a part from each rank. Parts are views of one array, which is quicker to make."""
    edges = list(itertools.accumulate(lengths, initial=0))
    whole = Family.of(like, model).empty((edges[-1], *model.shape[1:]), model.dtype)
    target, row = intake.view(whole, "the result"), _row_bytes(model)
    receives = [Run(r, target, edges[r] * row, n * row, positions[r]) for r, n in enumerate(lengths)]
    cuts = tuple(itertools.starmap(slice, itertools.pairwise(edges)))
    return Request(text, lambda: whole, [move._replace(receives=receives)], cuts=cuts)


def _row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.itemsize


def allgatherv(world: World, op: None, root: None, x: Any, out: None) -> Uneven:
    return _gatherv(world, "allgatherv", None, x)


def gatherv(world: World, op: None, root: Any, x: Any, out: None) -> Uneven:
    root = world.peer(root, "root")
    return _gatherv(world, f"gatherv(root={root})", root, x)


def _gatherv(world: World, name: str, root: int | None, x: Any) -> Uneven:
    source = intake.view(x, "x")
    claim, text = first_axis(source, "x"), f"{name} {_pattern(source)}"
    receives = root in (None, world.rank)

    def resolve(lengths: list[int]) -> Request:
        sends = [Run(r, source, 0, source.nbytes) for r in (range(world.size) if root is None else [root])]
        move = Move("gatherv", [source], [length * _row_bytes(source) for length in lengths], sends, [])
        return (
            _listed(text, x, source, lengths, move, [0] * world.size)
            if receives
            else Request(text, tasks=[move])
        )

    return Uneven(text, claim, resolve)


def alltoallv(world: World, op: None, root: None, *parts: Any) -> Uneven:
    sources = _parts(world, parts)
    model, text = sources[0], f"alltoallv {_pattern(sources[0])}"
    row = _row_bytes(model)

    def resolve(table: list[list[int]]) -> Request:
        sends = [Run(rank, source, 0, source.nbytes) for rank, source in enumerate(sources)]
        move = Move("alltoallv", sources, [row * sum(lengths) for lengths in table], sends, [])
        positions = [row * sum(lengths[: world.rank]) for lengths in table]
        return _listed(text, parts[0], model, [lengths[world.rank] for lengths in table], move, positions)

    return Uneven(text, [source.shape[0] for source in sources], resolve)


def spread(parts: Any) -> Any:
    """A list's arrays as a call's arguments. Anything else becomes its type, for `_parts` to refuse."""
    return () if parts is None else parts if isinstance(parts, (list, tuple)) else (type(parts),)


def scatter(world: World, op: None, root: Any, x: Any, out: None) -> Uneven:
    root = world.peer(root, "root")
    if world.rank != root:
        return _scatter(world, "scatter", root, [], [], [])
    source = intake.view(np.array(x) if isinstance(x, list | tuple) and all(map(np.isscalar, x)) else x, "x")
    first_axis(source, "x", world.size)
    return _scatter(world, "scatter", root, [x], [source], [source.shape[1:]] * world.size)


def scatterv(world: World, op: None, root: Any, *parts: Any) -> Uneven:
    root = world.peer(root, "root")
    sources = _parts(world, parts) if world.rank == root else []
    return _scatter(world, "scatterv", root, parts if sources else [], sources, [s.shape for s in sources])


def _scatter(
    world: World, name: str, root: int, given: Sequence[Any], sources: list[Array], shapes: list[Shape]
) -> Uneven:
    """Only the root claims anything: the dtype, each rank's shape, and the kind of array."""
    text, claim, own = f"{name}(root={root})", None, None
    if sources:
        own = Family.of(given[0], sources[0])
        claim = [dtypes.name(sources[0].dtype), list(map(list, shapes)), own.torch, own.kind]

    def resolve(claims: list[Any]) -> Request:
        dtype_name, shapes, torch, kind = claims[root]
        dtype = dtypes.named(dtype_name)
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        if name == "scatter":
            sends = [
                Run(rank, source, rank * size, size) for source in sources for rank, size in enumerate(sizes)
            ]
        else:
            sends = [Run(rank, source, 0, source.nbytes) for rank, source in enumerate(sources)]

        family = own or Family(torch, kind, 0 if kind == "cpu" else world.device())
        result = family.empty(tuple(shapes[world.rank]), dtype)
        receive = Run(root, intake.view(result, "the result"), 0, sizes[world.rank], sum(sizes[: world.rank]))
        move = Move(
            name, sources, [sum(sizes) * (rank == root) for rank in range(world.size)], sends, [receive]
        )
        scalar = type(result) is np.ndarray and not result.ndim
        return Request(text, lambda: result[()] if scalar else result, [move], scalars=scalar)

    return Uneven(text, claim, resolve)
