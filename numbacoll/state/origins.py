"""`Origins` knows which of a state's containers, arrays and objects its worker started with.

Every worker runs the same program, and may hold those outside the state too. So where the job still has what
it started with, a newcomer's own is written. Where a step has put something else, that is made anew.
"""

import collections
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import bulk
from .objects import ADAPTERS
from .snapshot import ArrayNode, Known, ObjectNode, Snapshot, walk
from .values import subclasses


def digest_of(node: ArrayNode, x: Any) -> int:
    return bulk.digest([node.library.summary(x)], [])


def _memory_of(node: ArrayNode) -> tuple[Any, ...]:
    """Give what is equal for views of the same elements, as for the tensors of each new `state_dict()`."""
    x = node.given
    strides = x.stride() if hasattr(x, "stride") else getattr(x, "strides", None)
    return node.library.place(x)[0], strides, node.library.spec(x)[:4]


class StandIn(NamedTuple):
    """What a worker has made for something that the job started with, since its own did not fit."""

    path: str
    node: Any
    is_unwritten_slice: bool


class Origins:
    def __init__(self, start: Snapshot) -> None:
        self._own: dict[str, Any] = {}  # by path
        self._paths: dict[Any, str] = {}  # by `id`, and for an array by its memory too
        objects, arrays = {}, {}
        for path, node in walk(start.root):
            if type(node) is ObjectNode and id(node.given) not in objects:
                objects[id(node.given)] = node.origin = path
                self._own[path] = node.given
        for path, node in walk(start.root, into_objects=False):
            is_array = type(node) is ArrayNode
            if type(node) is ObjectNode or node is start.root or id(node.given) in self._paths:
                continue
            if not is_array or node.library.can_write(node.given):
                self._own[path], self._paths[id(node.given)] = node.given, path
                if is_array:
                    arrays[path] = node
                    self._paths.setdefault(_memory_of(node), path)
        self.known, self._objects = Known(frozenset(subclasses(enum.Enum)), objects), objects
        self._slices = {path: digest_of(node, node.copy) for path, node in _slices_among(arrays).items()}

    def adopt(self, stand_ins: Sequence[StandIn]) -> None:
        """Count these as what this worker started with, so that the next newcomer writes its own."""
        paths = {stand_in.path for stand_in in stand_ins}
        for known in (self._paths, self._objects):
            for key in [key for key, path in known.items() if path in paths]:
                del known[key]
        for path, node, is_unwritten_slice in stand_ins:
            self._own[path] = node.given
            (self._objects if type(node) is ObjectNode else self._paths)[id(node.given)] = path
            self._slices.pop(path, None)
            if type(node) is ArrayNode:
                self._paths.setdefault(_memory_of(node), path)
            if is_unwritten_slice:
                self._slices[path] = digest_of(node, node.copy)

    def path_of(self, node: Any) -> str | None:
        if type(node) is ObjectNode:
            return node.origin
        path = self._paths.get(id(node.given))
        if not path and type(node) is ArrayNode and node.library.can_write(node.given):
            return self._paths.get(_memory_of(node))
        return path

    def is_unwritten_slice(self, node: ArrayNode) -> bool:
        """Tell whether an array is part of one outside the state, such as a data set, and is unchanged."""
        path = self.path_of(node)
        if path in self._slices and self._slices[path] != digest_of(node, node.copy):
            del self._slices[path]
        return path in self._slices

    def own(self, now: Snapshot) -> dict[str, Any]:
        """Give by path what this worker started with, or for an object, what has taken its place."""
        nodes = [node for _, node in walk(now.root) if type(node) is ObjectNode]
        return self._own | {n.origin: n.given for n in nodes if n.origin and not ADAPTERS[n.adapter].can_make}

    def forget_absent(self, now: Snapshot) -> None:
        """Let go of the arrays and containers that the state no longer has."""
        kept = {self.path_of(node) for _, node in walk(now.root, into_objects=False)}
        kept.update(self._objects.values())
        self._own = {path: given for path, given in self._own.items() if path in kept}
        self._paths = {key: path for key, path in self._paths.items() if path in kept}


def _slices_among(arrays: dict[str, ArrayNode]) -> dict[str, ArrayNode]:
    """Keep the arrays whose allocation is not all in the state."""
    places = {path: node.library.place(node.given) for path, node in arrays.items()}
    sizes = {path: node.copy.nbytes for path, node in arrays.items()}
    covered = collections.Counter[Any]()
    for path, (_, whole) in places.items():
        covered[whole] += sizes[path]
    return {path: arrays[path] for path, (_, whole) in places.items() if covered[whole] < whole[1]}
