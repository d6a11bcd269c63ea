"""A `Snapshot` is a copy of a state, which puts the very same containers, arrays and objects back.

The user's program may hold those too, so nothing is replaced that can be written. Taking one has two stages.
`Capture` walks the state, checks it and hashes it; only `fill` then overwrites the last snapshot's copies.
"""

import collections
import copy
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arrays.trees import MAX_DEPTH
from ..pyobjects import serialization
from . import bulk
from .libraries import NumPy, library_of
from .objects import ADAPTERS, adapter_for
from .values import COMMONEST, NotPlain, form_of

SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (dict, *SEQUENCES)


class ArrayNode:
    __slots__ = ("copy", "given", "library", "plain_type")

    def __init__(self, given: Any, library: NumPy, copy: Any) -> None:
        self.given, self.library, self.copy = given, library, copy
        is_plain = library.can_write(given) and not library.is_on_gpu(given)
        self.plain_type = type(given) if is_plain else None  # compiled code can hash it, and renew its copy


class Branch:
    """A dict, whose children are a dict too, or a sequence. A child is a node or a value."""

    __slots__ = ("children", "given")

    def __init__(self, given: Any, children: Any) -> None:
        self.given, self.children = given, children

    def items(self) -> Iterator[tuple[Any, Any]]:
        return iter(self.children.items() if type(self.children) is dict else enumerate(self.children))


class MutableNode:
    """A set or a bytearray."""

    __slots__ = ("copy", "given")

    def __init__(self, given: Any, copy: Any) -> None:
        self.given, self.copy = given, copy


class ObjectNode:
    __slots__ = ("adapter", "given", "origin", "state")

    def __init__(self, given: Any, adapter: str, state: Any, origin: str | None) -> None:
        self.given, self.adapter, self.state = given, adapter, state
        self.origin = origin  # the path of the object that a newcomer loads the state into


NODES = (ArrayNode, Branch, MutableNode, ObjectNode)


def walk(node: Any, path: str = "state", into_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield the nodes from this one down, each with its path, and no values."""
    yield path, node
    if type(node) is ObjectNode and into_objects:
        yield from walk(node.state, path) if type(node.state) in NODES else ()
    for key, child in node.items() if type(node) is Branch else ():
        if type(child) in NODES:
            yield from walk(child, f"{path}[{key!r}]", into_objects)


class Known(NamedTuple):
    """What every worker of a job has from its start."""

    enums: frozenset[type]
    objects: Mapping[int, str]  # by `id`: its path in the state that the worker started with


class Snapshot:
    def __init__(self, root: Branch) -> None:
        self.root = root

    def fill(self) -> None:
        """Copy the arrays, if that is still to do. It may be repeated after an exception."""

    def restore(self, is_rollback: bool) -> dict[Any, Any]:
        """Put the values back, and give the state's entries."""
        restoration = _Restoration(is_rollback)
        for _, node in walk(self.root, into_objects=False):  # first those that a read-only array may view
            if type(node) is ArrayNode and node.library.can_write(node.given):
                restoration.of(node, False)
        return restoration.of(self.root, False)


class _Restoration:
    def __init__(self, is_rollback: bool) -> None:
        self._is_rollback, self._done = is_rollback, dict[tuple[int, bool], Any]()

    def of(self, node: Any, is_new: bool) -> Any:
        """Give a node's value. What an object loads `is_new`, since the object may keep it."""
        if type(node) not in NODES:
            return node
        if (key := (id(node), is_new)) not in self._done:
            self._done[key] = self._made(node, is_new)
        return self._done[key]

    def _made(self, node: Any, is_new: bool) -> Any:
        given = node.given
        if type(node) is ArrayNode:
            return node.library.copy(node.copy) if is_new else node.library.assign(given, node.copy)
        if type(node) is ObjectNode:
            ADAPTERS[node.adapter].put(given, self.of(node.state, True))
            if self._is_rollback:
                ADAPTERS[node.adapter].forget_step(given)
            return given
        if type(node) is MutableNode:
            contents = node.copy
        elif type(node.children) is dict:
            contents = {key: self.of(child, is_new) for key, child in node.children.items()}
        else:
            contents = [self.of(child, is_new) for child in node.children]
        if isinstance(given, tuple):
            is_same = len(given) == len(contents) and all(a is b for a, b in zip(given, contents))
            return given if is_same else getattr(given, "_make", tuple)(contents)
        return refill(copy.copy(given) if is_new else given, contents)


def refill(container: Any, contents: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # the `update` of a `Counter` would add
            container[key] = value
    else:
        container.update(contents) if isinstance(container, set) else container.extend(contents)
    return container


def _kind_of(library: NumPy, x: Any) -> tuple[Any, ...]:
    """Give what an array on the host and its copy have in common."""
    return *library.spec(x)[:3], isinstance(x, np.ndarray) and np.isfortran(x)


class Spares:
    """It keeps the copies that a checkpoint was last written from. New pages cost far more than a copy."""

    def __init__(self) -> None:
        self._kept: list[tuple[tuple[Any, ...], Any]] = []

    def exchange(self, lent: Snapshot) -> dict[tuple[Any, ...], list[Any]]:
        """Keep the copies that are being written now, and give the earlier ones by their kind."""
        nodes = {id(node.copy): node for _, node in walk(lent.root) if type(node) is ArrayNode}
        free = collections.defaultdict(list)
        for kind, earlier in self._kept:
            if id(earlier) not in nodes:
                free[kind].append(earlier)
        self._kept = [(_kind_of(n.library, n.copy), n.copy) for n in nodes.values() if n.plain_type]
        return free


class Capture(Snapshot):
    """It raises `NotPlain` for whatever could not be handed to another process."""

    def __init__(
        self,
        entries: dict[Any, Any],
        known: Known | None,
        last: Snapshot | None = None,
        free: Mapping[tuple[Any, ...], list[Any]] | None = None,
    ) -> None:
        """Walk a state's entries. Nothing is `known` at the start.

        `fill` overwrites the `last` snapshot's copies; or, if any are given, only those that are `free`.
        """
        self._known, self._reuses, self._free = known, free is None, free
        self._values: list[Any] = []  # and whatever else the hash covers, apart from arrays
        self._arrays: list[ArrayNode] = []
        self._seen: dict[int, Any] = {}  # nodes, by the `id` of what they stand for
        self._taken: set[int] = set()  # the copies that are reused, by `id`
        self._origins: set[str] = set()
        self._may_differ: Container[int] = ()
        self.uncompared: set[ArrayNode] = set()
        self.root = self._branch(entries, last and last.root, 0)
        self._seen.clear()

    def _branch(self, x: Any, old: Any, depth: int) -> Branch:
        if depth == MAX_DEPTH:
            raise NotPlain(f"is nested past the limit of {depth} levels, or contains itself")
        values, before = self._values, old.children if type(old) is Branch else ()
        if isinstance(x, dict):
            children: Any = dict(x.items())
            keys, items = list(children), children.items()
            values.append(keys if COMMONEST.issuperset(map(type, keys)) else list(map(self._form, keys)))
            earlier = before.get if type(before) is dict else {}.get
        else:
            children = list(x)
            if COMMONEST.issuperset(map(type, children)):
                values.append(children)
                return Branch(x, children)
            items, earlier = enumerate(children), dict(enumerate(before if type(before) is list else ())).get
            values.append(len(children))
        seen, reuses = self._seen, self._reuses and not self._may_differ
        for key, child in items:
            if (kind := type(child)) in COMMONEST:
                values.append(child)
                continue
            node: Any = earlier(key)
            is_as_before = type(node) is ArrayNode and node.given is child and node.plain_type is kind
            if is_as_before and reuses and id(child) not in seen and id(node.copy) not in self._taken:
                seen[id(child)] = children[key] = node  # the commonest case, in the fewest steps
                self._taken.add(id(node.copy))
                self._arrays.append(node)
                continue
            try:
                children[key] = self._node(child, node, depth + 1)
            except NotPlain as refusal:
                refusal.keys.insert(0, key)
                raise
        return Branch(x, children)

    def _form(self, x: Any) -> Any:
        return form_of(x, self._known and self._known.enums)

    def _node(self, x: Any, old: Any, depth: int) -> Any:
        if node := self._seen.get(id(x)):
            return node
        if library := library_of(x):
            node = self._array(x, library, old)
        elif isinstance(x, tuple):
            return self._branch(x, old, depth)
        elif isinstance(x, _CONTAINERS):
            node = self._branch(x, old, depth)
        elif isinstance(x, set) or type(x) is bytearray:
            node = MutableNode(x, copy.copy(x))
            self._values.append(self._form(x))
        elif not isinstance(x, np.generic) and (adapter := adapter_for(x)):
            node = self._object(x, adapter, old, depth)
        else:
            self._values.append(self._form(x))
            return x.copy() if type(x) is np.void else x
        self._seen[id(x)] = node
        return node

    def _array(self, x: Any, library: NumPy, old: Any) -> ArrayNode:
        node = ArrayNode(x, library, None)
        if self._reuses and type(old) is ArrayNode and id(old.copy) not in self._taken:
            is_plain = node.plain_type and node.plain_type is old.plain_type
            if is_plain or (old.library is library and library.spec(old.copy)[1:4] == library.spec(x)[1:4]):
                node.copy = old.copy
                self._taken.add(id(old.copy))
        elif self._free and node.plain_type and (alike := self._free.get(_kind_of(library, x))):
            node.copy = alike.pop()
        if self._may_differ and hasattr(x, "data_ptr") and x.data_ptr() in self._may_differ:
            self.uncompared.add(node)
        self._arrays.append(node)
        return node

    def _origin_of(self, x: Any, adapter: str, old: Any) -> str | None:
        if not self._known:
            return None
        origin = self._known.objects.get(id(x))
        if not origin and type(old) is ObjectNode and type(old.given) is type(x):
            origin = old.origin  # it takes the place of one that a newcomer has
        if ADAPTERS[adapter].can_make:
            return self._known.objects.get(id(x))
        if not origin or origin in self._origins:
            raise NotPlain(
                f"is a {type(x).__name__} that a newcomer lacks; have it in the state from the start"
            )
        self._origins.add(origin)
        return origin

    def _object(self, x: Any, adapter: str, old: Any, depth: int) -> ObjectNode:
        origin, outer, self._may_differ = (
            self._origin_of(x, adapter, old),
            self._may_differ,
            ADAPTERS[adapter].may_differ(x),
        )
        state = self._node(
            ADAPTERS[adapter].get(x), old.state if type(old) is ObjectNode else None, depth + 1
        )
        self._may_differ = outer
        return ObjectNode(x, adapter, state, origin)

    def digest(self, is_compared: bool = True) -> int:
        """Give a hash of all that must be the same on every rank, once the arrays have passed their check."""
        try:
            arrays, others = [], []
            for node in self._arrays:
                if is_compared and node not in self.uncompared:
                    arrays.append(node.given if node.plain_type else node.library.summary(node.given))
                elif node.plain_type or not node.library.is_on_gpu(node.given):
                    others.append(node.given if node.plain_type else node.library.to_host(node.given))
            return bulk.digest(arrays, others) ^ zlib.crc32(serialization.pack(self._values)) * 0x9E3779B1
        except (TypeError, ValueError):
            self._find_the_fault()
            raise

    def _find_the_fault(self) -> None:
        for path, node in walk(self.root):
            try:
                if type(node) is ArrayNode:
                    bulk.digest([], [node.given if node.plain_type else node.library.summary(node.given)])
                elif type(node) is Branch:
                    serialization.pack([form_of(x) for _, x in node.items() if type(x) not in NODES])
            except (TypeError, ValueError) as error:
                reason = str(error).removesuffix(", or pass pickle=True on every rank")
                raise TypeError(f"{path} cannot be handed to another rank: {reason}") from None

    def fill(self) -> None:
        plain = []
        for node in self._arrays:
            if node.copy is None:
                node.copy = node.library.copy(node.given)
            elif node.plain_type:
                plain.append(node)
            else:
                node.copy = node.library.assign(node.copy, node.given)
        for index in bulk.copy_alike([node.given for node in plain], [node.copy for node in plain]):
            plain[index].copy = plain[index].library.copy(plain[index].given)
        self._arrays, self._values, self._free = [], [], None
