"""Finds where the ranks' shared entries differ, once their hashes have.

Rounding is mended, and nothing else.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import errors
from ..calls.dispatcher import Dispatcher, PythonCall
from ..pyobjects import serialization
from . import libraries
from .libraries import bytes_of
from .origins import digest_of
from .snapshot import NODES, ArrayNode, Branch, Capture, MutableNode, ObjectNode, walk
from .values import form_of

# By the bytes of a real number, how many units in the last place rounding may account for. The bound for
# float32 is tight, so that a small step whose gradient was never reduced does not pass for rounding.
_UNITS = {1: 1, 2: 2, 4: 32, 8: 4096, 16: 4096}
_SAMPLE = 4096
_REMEDY = "make it the same on all ranks, as with allreduce, or name its key in local= or sharded="
_ROW_REMEDY = "only the number of a sharded entry's rows may differ"
_BUFFER_REMEDY = "put a module itself into the state, and not its state_dict(), if its buffers differ"


def differs_by_rounding(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Tell whether two arrays are equal, or floats whose differences are all within their rounding errors.

    An element near zero may come from cancellation, so it may be off by as much as a typical one.
    """
    if ours.dtype.names:
        return all(differs_by_rounding(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.kind == "c":
        return differs_by_rounding(np.stack([ours.real, ours.imag]), np.stack([theirs.real, theirs.imag]))
    if "float" not in ours.dtype.name:
        return np.array_equal(bytes_of(ours), bytes_of(theirs))
    import ml_dtypes

    with np.errstate(all="ignore"):
        unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        a, b = ours[unequal].astype(np.float64), theirs[unequal].astype(np.float64)
        sample = np.abs(theirs.flat[:: theirs.size // _SAMPLE + 1].astype(np.float64))
        sample = np.sort(sample[np.isfinite(sample) & (sample > 0)])
        typical, epsilon = (
            sample[(len(sample) - 1) // 2] if len(sample) else 0,
            float(ml_dtypes.finfo(ours.dtype).eps),
        )
        are_counts = (
            ours.itemsize > 2 and len(a) and ((a % 1 == 0) & (b % 1 == 0) & (abs(b) < 1 / epsilon)).all()
        )
        is_near = np.isfinite(a - b) & (
            abs(a - b) <= _UNITS[ours.itemsize] * epsilon * np.maximum(abs(b), typical)
        )
        return bool(is_near.all() and not are_counts)


def _leaves(capture: Capture) -> Iterator[tuple[str, Any, Branch | None, Any]]:
    """Yield all that is compared: its path, itself, and for a value, its container and key."""
    for path, node in walk(capture.root):
        if type(node) is Branch:
            yield path, node, None, None
            for key, child in node.items():
                if type(child) not in NODES:
                    yield f"{path}[{key!r}]", child, node, key
        elif type(node) is ObjectNode and type(node.state) not in NODES:
            yield path, node.state, None, None
        elif type(node) is not ObjectNode and node not in capture.uncompared:
            yield path, node, None, None


def _summary(leaf: Any) -> tuple[str, Any]:
    """Give what a leaf is, and what stands for its value."""
    if type(leaf) is ArrayNode:
        return str(leaf.library.spec(leaf.copy)._replace(is_on_gpu=False)), digest_of(leaf, leaf.copy)
    if type(leaf) is Branch:
        return "a dict" if type(leaf.children) is dict else f"a sequence of {len(leaf.children)}", None
    value = leaf.copy if type(leaf) is MutableNode else leaf
    if isinstance(value, float | complex | np.generic) and type(value) is not np.str_:
        return f"a {np.asarray(value).dtype}", value
    return f"a {type(value).__name__}", (serialization.pack(form_of(value)), repr(value)[:60])


def _problem(path: str, ours: tuple[str, Any] | None, theirs: tuple[str, Any] | None) -> str:
    """Describe a difference that the summaries show to be more than rounding, or give an empty text."""
    if not ours or not theirs or ours[0] != theirs[0]:
        return f"{path} is {theirs[0] if theirs else 'absent'} on rank 0, and {ours[0] if ours else 'absent'}"
    if isinstance(ours[1], tuple):
        return f"{path} is {theirs[1][1]} on rank 0, and {ours[1][1]}" * (ours[1][0] != theirs[1][0])
    if (
        ours[1] is None
        or type(ours[1]) is int
        or differs_by_rounding(np.asarray(ours[1]), np.asarray(theirs[1]))
    ):
        return ""
    return f"{path} is {theirs[1]} on rank 0, and {ours[1]}"


def _compare(call: PythonCall, dispatcher: Dispatcher, capture: Capture, rows: dict[str, str]) -> list[str]:
    """Give rank 0's values to the capture, and list each rank's first problem."""
    call.agree("elastic, comparing the ranks' states")
    leaves = {path: (leaf, container, key) for path, leaf, container, key in _leaves(capture)}
    ours = {path: _summary(leaf) for path, (leaf, *_) in leaves.items()}
    ours |= {path: (text, ours[path][1]) for path, text in rows.items()}
    theirs = dispatcher.on_host("broadcast_object", ours, 0, False)
    problems = (_problem(path, ours.get(path), theirs.get(path)) for path in theirs | ours)
    problem = next(filter(None, problems), "")
    unequal = [
        path for path, own in ours.items() if not problem and type(own[1]) is int and own != theirs[path]
    ]
    found, lists = zip(*dispatcher.share("differences", (problem, unequal)))
    if any(found):
        return list(found)
    for path, (leaf, container, key) in leaves.items():
        if container and not isinstance(ours[path][1], tuple):
            container.children[key] = (
                type(leaf)(theirs[path][1]) if isinstance(leaf, float) else theirs[path][1]
            )
    for path in sorted(set().union(*lists)):
        node = leaves[path][0]
        array = (own := node.library.to_host(node.copy)).copy()
        dispatcher.on_host("broadcast", bytes_of(array), 0)
        if path in unequal and not differs_by_rounding(own, array):
            problem = problem or f"{path} has other values on rank 0 than"
        elif path in unequal:
            node.copy = libraries.from_host(array, node.library.spec(node.copy), dispatcher.router.device)
    return dispatcher.share("problems", problem)


def equalize(dispatcher: Dispatcher, capture: Capture, rows: dict[str, str]) -> None:
    """Make a filled capture equal to rank 0's, or raise on all ranks. It is collective.

    `rows` says by path what the sharded entries are.
    """
    problems = dispatcher.collectively("elastic", lambda call: _compare(call, dispatcher, capture, rows))
    if first := next(filter(None, problems), ""):
        ranks = [rank for rank, problem in enumerate(problems) if problem]
        alike = dispatcher.channel.names([rank for rank in ranks if problems[rank] == first])
        remedy = _BUFFER_REMEDY if "running_" in first or "num_batches" in first else _REMEDY
        text = f"{first} on {alike}; {_ROW_REMEDY if first.startswith(tuple(rows)) else remedy}"
        raise errors.MismatchError(f"a step has left the ranks with different states: {text}", ranks)
