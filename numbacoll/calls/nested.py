"""allreduce, reduce and broadcast: the calls that also take numbers and nested structures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..algorithms import tasks
from ..algorithms.tasks import Reduce
from ..arrays import intake, layout, numbers, trees
from ..arrays.intake import Array
from ..numerics import dtypes, ops
from .request import Request, World, result_array


def allreduce(world: World, op: Any, root: None, x: Any, out: Any) -> Request:
    ops.check_name(op)
    return _reduction(world, f"allreduce({op})", op, None, x, out)


def reduce(world: World, op: Any, root: Any, x: Any, out: Any) -> Request:
    ops.check_name(op)
    root = world.peer(root, "root")
    return _reduction(world, f"reduce({op}, root={root})", op, root, x, out)


def _title(name: str, leaves: Sequence[tuple[str, Any]], parts: Sequence[str]) -> str:
    if [path for path, _ in leaves] == ["x"]:
        return f"{name} {parts[0]}"
    return f"{name} {{{', '.join(f'{path}: {part}' for (path, _), part in zip(leaves, parts))}}}"


def _reduction(world: World, name: str, op: ops.Op, root: int | None, x: Any, out: Any) -> Request:
    receives = root in (None, world.rank)
    leaves = trees.flatten(x, "x")
    outs = trees.flatten(out, "x") if out is not None and receives else [(path, None) for path, _ in leaves]
    if [path for path, _ in outs] != [path for path, _ in leaves]:
        raise ValueError("out must have the same structure as x")
    request, parts = Request(""), []
    results: list[Any] = []
    plain: list[int] = []  # where the Python numbers are among the leaves
    jobs: list[tuple[Array, Array | None]] = []
    for (path, leaf), (_, into) in zip(leaves, outs):
        if numbers.is_number(leaf) and (into is None or numbers.is_number(into)):
            numbers.check(leaf, path, op)
            plain.append(len(results))
            parts.append("number")
            results.append(leaf)
            continue
        scalar = isinstance(leaf, (np.generic, *intake.NUMBERS))
        if scalar and (into is None or isinstance(into, np.generic)):
            source: Array = np.array(leaf)
            dtypes.check(source.dtype, path)
            target, result, request.scalars = source, _Scalar(source), True
        elif into is None:
            source = target = intake.target(leaf, path) if receives else intake.view(leaf, path)
            result = leaf
        else:
            source = intake.view(leaf, path)
            result, target = result_array(leaf, source, into, source.shape)
            request.scalars |= scalar
        ops.check(op, source.dtype)
        jobs.append((source, target if receives else None))
        parts.append(intake.describe(source))
        results.append(result)

    request.text = _title(name, leaves, parts)
    request.tasks = [Reduce(kept, job[1], op, root) for kept, job in zip(_unshared(request, jobs), jobs)]
    given = [results[i] for i in plain]
    mine = numbers.encode(given)
    everyone = np.empty(world.size * mine.size, np.uint8)
    if plain:
        request.numbers.append(tasks.gather(world.size, mine, everyone, None))
        request.scalars = True

    def finish() -> Any:
        if not receives:
            return None
        values = numbers.decode(everyone)
        for k, i in enumerate(plain):
            results[i] = numbers.like(given[k], numbers.reduce(values[k :: len(plain)], op))
        return trees.rebuild(x if out is None else out, map(_Scalar.read, results))

    request.finish = finish
    fits = type(x) in (bool, float) or (type(x) is int and abs(x) < 2**63)
    if fits and out is None and root is None:
        request.refill = _refiller(op, mine, everyone)
    return request


def _refiller(op: ops.Op, mine: np.ndarray, everyone: np.ndarray) -> Callable[[Any], Callable[[], Any]]:
    def finish() -> Any:
        return numbers.reduce(numbers.decode(everyone), op)

    def refill(x: Any) -> Callable[[], Any]:
        mine.data[:] = numbers.pack(x)
        return finish

    return refill


class _Scalar:
    """A NumPy scalar's stand-in, which the call can write."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @staticmethod
    def read(result: Any) -> Any:
        return result.array[()] if isinstance(result, _Scalar) else result


def _unshared(request: Request, jobs: Sequence[tuple[Array, Array | None]]) -> list[Array]:
    """Each job's source, copied if any job but its own, element for element, would overwrite it."""
    if len(jobs) == 1:
        return [request.protect(jobs[0][0], [jobs[0][1]], in_place=True)]
    intake.common_device((f"leaf {i}", source) for i, (source, _) in enumerate(jobs))
    arrays = [(i, True, source is target, source) for i, (source, target) in enumerate(jobs)]
    arrays += [(i, False, True, t) for i, (source, t) in enumerate(jobs) if t is not None and t is not source]
    endangered = set()
    for pair in layout.overlapping_pairs([array for *_, array in arrays]):
        for (i, read, _, a), (j, _, written, b) in (
            [arrays[k] for k in order] for order in (pair, pair[::-1])
        ):
            if read and written and not (i == j and layout.coincide(a, b)):
                endangered.add(i)
    return [request.copy_of(source) if i in endangered else source for i, (source, _) in enumerate(jobs)]


def broadcast(world: World, op: None, root: Any, x: Any, out: None) -> Request:
    root = world.peer(root, "root")
    leaves = trees.flatten(x, "x")
    request, parts = Request(""), []
    results: list[Any] = []
    plain: list[int] = []
    arrays: list[tuple[str, Array]] = []
    for path, leaf in leaves:
        if numbers.is_number(leaf):
            numbers.check(leaf, path, None)
            plain.append(len(results))
            parts.append("number")
            results.append(leaf)
            continue
        if isinstance(leaf, np.generic):
            array: Array = np.array(intake.view(leaf, path))
            results.append(_Scalar(array))
            request.scalars = True
        else:
            array = intake.view(leaf, path) if world.rank == root else intake.target(leaf, path)
            results.append(leaf)
        arrays.append((path, array))
        parts.append(intake.describe(array))
        request.tasks.append(tasks.broadcast(world.rank, world.size, array, root))
    intake.common_device(arrays)
    request.text = _title(f"broadcast(root={root})", leaves, parts)
    packed = numbers.encode([results[i] for i in plain])
    if plain:
        request.numbers.append(tasks.broadcast(world.rank, world.size, packed, root))
        request.scalars = True

    def finish() -> Any:
        for i, value in zip(plain, numbers.decode(packed)):
            results[i] = numbers.like(results[i], value)
        return trees.rebuild(x, map(_Scalar.read, results))

    request.finish = finish
    return request
