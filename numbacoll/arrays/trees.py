"""Nested dicts, lists and tuples, in Python: their leaves' paths, and a pytree with new leaves."""

import copy
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 64
CONTAINERS = (dict, list, tuple)
_KEY_TYPES = (str, int, float, bytes, type(None))


def plain_key(key: Any) -> Any:
    """Turn a NumPy scalar into its Python value, which is the same key."""
    return key.item() if hasattr(key, "item") else key


def key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    if not isinstance(key := plain_key(key), _KEY_TYPES):
        raise TypeError(
            f"a dict key of type {type(key).__name__} cannot be paired between ranks; use text or numbers"
        )
    return repr(key)


def _keys(node: Any) -> Any:
    return node if isinstance(node, dict) else range(len(node))


def flatten(tree: Any, label: str, depth: int = 0) -> list[tuple[str, Any]]:
    """List each leaf with its path, such as `x['layer'][0]`, in the pytree's own order."""
    if not isinstance(tree, CONTAINERS):
        return [(label, tree)]
    if depth == MAX_DEPTH:
        raise ValueError(
            f"{label[:40]}... is nested past the limit of {MAX_DEPTH} levels, or contains itself"
        )
    return [
        leaf for key in _keys(tree) for leaf in flatten(tree[key], f"{label}[{key_text(key)}]", depth + 1)
    ]


def _with_children(tree: Any, children: dict[Any, Any], in_place: bool = False) -> Any:
    """Give a container with some other children: itself if it has none, or else a copy unless `in_place`."""
    if not children:
        return tree
    result = list(tree) if isinstance(tree, tuple) else tree if in_place else copy.copy(tree)
    for key, child in children.items():
        result[key] = child
    return getattr(tree, "_make", tuple)(result) if isinstance(tree, tuple) else result


def copied(tree: Any) -> Any:
    """Copy a pytree's containers, and not its leaves."""
    children = {key: copied(child) for key in _keys(tree) if isinstance(child := tree[key], CONTAINERS)}
    return _with_children(tree, children) if children else copy.copy(tree)


def rebuild(tree: Any, leaves: Iterator[Any]) -> Any:
    """Give `tree` with its leaves replaced, in the order of `flatten`. A part with no new leaf is itself."""
    children = {}
    for key in _keys(tree):
        child = tree[key]
        if (new := rebuild(child, leaves) if isinstance(child, CONTAINERS) else next(leaves)) is not child:
            children[key] = new
    return _with_children(tree, children)


def overwrite(tree: Any, leaves: Iterator[Any], seen: set[int]) -> Any:
    """Do as `rebuild`, in the dicts and lists themselves.

    One that has been `seen` at another place is copied if it needs other leaves here.
    """
    is_first, children = id(tree) not in seen, {}
    seen.add(id(tree))
    for key in _keys(tree):
        child = tree[key]
        new = overwrite(child, leaves, seen) if isinstance(child, CONTAINERS) else next(leaves)
        if new is not child and not (type(new) is type(child) in _KEY_TYPES and repr(new) == repr(child)):
            children[key] = new
    return _with_children(tree, children, is_first)


def path_of(leaf: Any, tree: Any, label: str) -> str:
    return next((path for path, other in flatten(tree, label) if other is leaf), label)
