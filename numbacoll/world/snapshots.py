"""`Snapshot`: a copy of an elastic job's state, which puts the very same containers and arrays back.

The user's model and optimizer may hold those too, so nothing is replaced that can be written.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..arrays import libraries, trees
from ..arrays.libraries import NumPy, library_of
from ..fused.copying import copy_alike

_VALUES = (int, float, complex, str, bytes, type(None), np.generic)
_COMMONEST = frozenset((int, float, bool, str, type(None)))
_named_tuple: Any = collections.namedtuple
Outline = tuple[Any, ...]  # a state without its arrays' contents, as plain data


class _Array:
    __slots__ = ("copy", "given", "library", "plain_type")

    def __init__(self, given: Any, library: NumPy, copy: Any = None) -> None:
        self.given, self.library, self.copy = given, library, copy
        is_plain = library.can_receive(given) and not library.is_on_gpu(given)
        self.plain_type = type(given) if is_plain else None  # our own kernel can renew its copy

    def outline(self) -> Outline:
        library, x = self.library, self.given if self.copy is None else self.copy
        return "array", type(library).__name__, library.dtype_of(x), tuple(x.shape), library.is_on_gpu(x)


class _Branch:
    """A dict, list or tuple. A child is an `_Array`, a `_Branch`, or a value."""

    __slots__ = ("children", "given")

    def __init__(self, given: Any, children: dict[Any, Any]) -> None:
        self.given, self.children = given, children


class _Refusal(Exception):
    """It collects the keys on its way out, so that a good state costs no paths."""

    def __init__(self, reason: str) -> None:
        self.reason, self.keys = reason, list[Any]()


def _saved_branch(x: Any, old: Any, depth: int, stale: list[_Array]) -> _Branch:
    """Save a container. `old` is what was saved here before.

    Its arrays on the host are kept, and listed as `stale`.
    """
    if depth == trees.MAX_DEPTH:
        raise _Refusal(f"is nested past the limit of {depth} levels, or contains itself")
    children = dict(x.items() if isinstance(x, dict) else enumerate(x))
    before = old.children if type(old) is _Branch else {}
    for key, child in children.items():
        if (kind := type(child)) in _COMMONEST:
            continue
        if type(saved := before.get(key)) is _Array and saved.plain_type is kind:
            saved.given, children[key] = child, saved
            stale.append(saved)
            continue
        try:
            is_branch = isinstance(child, trees.CONTAINERS)
            children[key] = (
                _saved_branch(child, saved, depth + 1, stale) if is_branch else _saved_leaf(child, saved)
            )
        except _Refusal as refusal:
            refusal.keys.insert(0, key)
            raise
    return _Branch(x, children)


def _saved_leaf(x: Any, old: Any) -> Any:
    if isinstance(x, _VALUES):
        return x
    if not (library := library_of(type(x))):
        raise _Refusal(
            f"is of type {type(x).__name__}; use arrays, numbers, text, None, dicts, lists and tuples"
        )
    if type(old) is _Array and old.outline() == _Array(x, library).outline():
        return _Array(x, library, library.assign(old.copy, x))
    return _Array(x, library, library.copy(x))


def _restored(saved: Any) -> Any:
    if type(saved) is _Array:
        return saved.given if saved.copy is None else saved.library.assign(saved.given, saved.copy)
    if type(saved) is not _Branch:
        return saved
    given, children = saved.given, {key: _restored(child) for key, child in saved.children.items()}
    if isinstance(given, tuple):
        is_same = len(given) == len(children) and all(a is b for a, b in zip(given, children.values()))
        return given if is_same else getattr(given, "_make", tuple)(children.values())
    given.clear()
    given.update(children) if isinstance(given, dict) else given.extend(children.values())
    return given


def _leaves(saved: Any, path: str = "state") -> Iterator[tuple[str, Any]]:
    if type(saved) is not _Branch:
        yield path, saved
        return
    for key, child in saved.children.items():
        yield from _leaves(child, f"{path}[{trees.key_text(key)}]")


def _outline(saved: Any) -> Outline:
    if type(saved) is _Branch:
        kind = next(kind for kind in trees.CONTAINERS if isinstance(saved.given, kind))
        parts = [(key, _outline(child)) for key, child in saved.children.items()]
        return kind.__name__, parts, getattr(saved.given, "_fields", ())
    return saved.outline() if type(saved) is _Array else ("value", saved)


def _fitted(outline: Outline, own: Any, device: Callable[[], int]) -> Any:
    """Build a tree of that outline. It has the containers and arrays of `own`, wherever those fit."""
    form, *details = outline
    if form == "value":
        return details[0]
    if form == "array":
        name, dtype, shape, is_on_gpu = details
        library = libraries.BY_NAME[name]
        if type(own) is _Array and own.outline() == outline:
            return _Array(own.given if library.can_receive(own.given) else library.copy(own.copy), library)
        return _Array(library.empty(shape, dtype, device if is_on_gpu else None), library)
    kind, (parts, fields) = {kind.__name__: kind for kind in trees.CONTAINERS}[form], details
    if not (
        type(own) is _Branch and isinstance(own.given, kind) and getattr(own.given, "_fields", ()) == fields
    ):
        own = _Branch(_named_tuple("Named", fields)._make(fields) if fields else kind(), {})
    return _Branch(own.given, {key: _fitted(part, own.children.get(key), device) for key, part in parts})


class Fitting:
    """The state as another rank has it, but for the contents of its arrays."""

    def __init__(self, root: _Branch) -> None:
        self._root, groups = root, collections.defaultdict[bool, list[_Array]](list)
        for _, leaf in _leaves(root):
            if type(leaf) is _Array:
                groups[leaf.library.is_on_gpu(leaf.given)].append(leaf)
        self._groups = list(groups.values())

    def arrays(self) -> list[list[Any]]:
        """List the arrays of the host, and those of the GPU."""
        return [[leaf.given for leaf in group] for group in self._groups]

    def install(self, filled: list[list[Any]]) -> None:
        for group, arrays in zip(self._groups, filled):
            for leaf, array in zip(group, arrays):
                leaf.given = array
        _restored(self._root)


class Snapshot:
    def __init__(self, state: Any) -> None:
        if not isinstance(state, dict):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        self._state = state
        self._root: Any = None
        self._copy_alike = copy_alike.builtin(None)
        self.take()

    def take(self) -> None:
        stale: list[_Array] = []
        unlike: list[int] = []
        try:
            self._root = _saved_branch(self._state, self._root, 0, stale)
        except _Refusal as refusal:
            path = "".join(f"[{key!r}]" for key in refusal.keys[:8]) + "..." * (len(refusal.keys) > 8)
            raise TypeError(f"state{path} {refusal.reason}") from None
        self._copy_alike([leaf.given for leaf in stale], [leaf.copy for leaf in stale], unlike)
        for index in unlike:
            leaf = stale[index]
            leaf.copy, leaf.plain_type = leaf.library.copy(leaf.given), None

    def restore(self) -> None:
        _restored(self._root)

    def description(self) -> dict[str, str]:
        """Give by path what must be the same in the state that each worker starts with."""

        def text(leaf: Any) -> str:
            if type(leaf) is not _Array:
                return "a plain value"
            *_, dtype, shape, is_on_gpu = leaf.outline()
            return f"{dtype}{list(shape)}{' on cuda' * is_on_gpu}"

        return {path: text(leaf) for path, leaf in _leaves(self._root)}

    def outline(self) -> Outline:
        return _outline(self._root)

    def fit(self, outline: Outline, device: Callable[[], int]) -> Fitting:
        return Fitting(_fitted(outline, self._root, device))
