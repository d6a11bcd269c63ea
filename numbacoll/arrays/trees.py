"""Nested dicts, lists and tuples: their leaves in an order that all ranks share, and back again."""

import copy
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 64
CONTAINERS = (dict, list, tuple)
_KEY_TYPES = (str, int, float, bytes, type(None))


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, key))})"
    if hasattr(key, "item"):  # a NumPy scalar is the same key as its Python value
        key = key.item()
    if not isinstance(key, _KEY_TYPES):
        raise TypeError(
            f"a dict key of type {type(key).__name__} cannot be paired between ranks; use text or numbers"
        )
    return repr(key)


def _ordered(node: dict[Any, Any]) -> list[tuple[str, Any]]:
    return sorted(((_key_text(key), key) for key in node), key=lambda pair: pair[0])


def flatten(tree: Any, label: str, depth: int = 0) -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `x['layer'][0]`."""
    if not isinstance(tree, CONTAINERS):
        return [(label, tree)]
    if depth == MAX_DEPTH:
        raise ValueError(
            f"{label[:40]}... is nested past the limit of {MAX_DEPTH} levels, or contains itself"
        )
    keys = _ordered(tree) if isinstance(tree, dict) else [(str(i), i) for i in range(len(tree))]
    return [leaf for text, key in keys for leaf in flatten(tree[key], f"{label}[{text}]", depth + 1)]


def rebuild(tree: Any, leaves: Iterator[Any]) -> Any:
    """`tree` with its leaves replaced, in the order of `flatten`. A part with no new leaf is itself."""
    if not isinstance(tree, CONTAINERS):
        return next(leaves)
    keys = [key for _, key in _ordered(tree)] if isinstance(tree, dict) else range(len(tree))
    children = {key: rebuild(tree[key], leaves) for key in keys}
    if all(child is tree[key] for key, child in children.items()):
        return tree
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(children.values())
    result = copy.copy(tree)
    for key, child in children.items():
        result[key] = child
    return result
