"""The leaves of a pytree of dicts, lists and tuples, which ranks pair by a hash of their paths."""

from typing import Any, NoReturn

from ..arrays import trees
from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import mix, on_stack
from ..jit.structs import Array, Inline, PyObject, Struct, UInt8, Words
from . import capi as py
from .arena import Arena, adopt, allocate, keep
from .describe import NDARRAY
from .kinds import kind_of

_Bytes = Array[UInt8]
_TEXT_KEY, _OTHER_KEY = 1, 2


class Leaf(Struct):
    next: "Leaf"  # in the pytree's own order
    path: int
    given: PyObject
    # For the call to fill in:
    partner: "Leaf"  # the leaf of `out` with the same path, or else itself
    source: Buffer
    target: Buffer
    is_number: bool  # in a broadcast, None and text travel as numbers do
    maker: PyObject  # for an immutable array: what makes the result one of its kind
    is_endangered: bool  # writing some target changes its source
    result: PyObject


class PyTree(Struct):
    tree: PyObject  # null if the argument is a leaf itself
    as_given: PyObject  # for a started call: a copy of the tree
    label: PyObject
    first: Leaf
    last: Leaf
    count: int


class Ranked(Struct):
    key: int
    leaf: Leaf
    index: int  # for a ranking of anything else


Ranking = Array[Inline[Ranked]]


@inline
def _add_leaf(arena: Arena, pytree: PyTree, given: PyObject, path: int) -> None:
    leaf = Leaf(allocate(arena, Leaf.BYTES))
    leaf.given, leaf.path, leaf.partner, leaf.result = given, path, leaf, given
    if pytree.last:
        pytree.last.next = leaf
    else:
        pytree.first = leaf
    pytree.last, pytree.count = leaf, pytree.count + 1


@inline
def _is_container(x: PyObject) -> bool:
    return py.type_of(x) != NDARRAY and kind_of(x).is_container


@compiled
def hash_bytes(state: int, start: int, size: int) -> int:
    for i in range(size >> 3):
        state = mix(state, Words(start)[i])
    rest = size & 7
    for i in range(size & -8, size):
        rest = rest << 8 | _Bytes(start)[i]
    return mix(state, rest)


@callback
def _simple_key(key: Any) -> Any:
    """Give the text or 64-bit integer that stands for the key, or else its text as bytes."""
    text, plain = trees.key_text(key), trees.plain_key(key)
    if type(plain) is int and -(2**63) <= plain < 2**63:
        return plain
    return plain if type(plain) is str and plain == plain.encode(errors="replace").decode() else text.encode()


@compiled
def hash_key(arena: Arena, path: int, key: PyObject) -> int:
    """Give the path that goes on through that key."""
    kind, size, overflow = py.type_of(key), on_stack(Words, 1), on_stack(py.Int32s, 1)
    if kind == py.STR:
        start = py.as_utf8(key, size)
        if start:
            return hash_bytes(mix(path, _TEXT_KEY), start, size[0])
        py.clear_exception()
    elif kind == py.INT:
        number = py.as_checked_word(key, overflow)
        if not overflow[0]:
            return mix(mix(path, 0), number)
    simple = adopt(arena, _simple_key(key))
    if py.type_of(simple) == py.BYTES:
        return hash_bytes(mix(path, _OTHER_KEY), py.bytes_start(simple), py.bytes_size(simple))
    return hash_key(arena, path, simple)


@callback
def _plain_container(node: Any) -> Any:
    return {key: node[key] for key in node} if isinstance(node, dict) else [node[i] for i in range(len(node))]


@callback
def _too_deep(pytree: PyTree) -> NoReturn:
    trees.flatten(pytree.tree.value, pytree.label.value)
    raise ValueError(f"{pytree.label.value} changed while it was being read")


@compiled
def _descend(arena: Arena, pytree: PyTree, node: PyObject, path: int, depth: int) -> None:
    """Add the leaves below a node.

    The arena keeps each node, since another thread may take it out of its container meanwhile.
    """
    if not _is_container(node):
        _add_leaf(arena, pytree, node, path)
        return
    if depth == trees.MAX_DEPTH:
        _too_deep(pytree)
    kind = py.type_of(node)
    if kind == py.DICT:
        cursor = on_stack(py.DictCursor)
        while py.advance_cursor(node, cursor):
            item = keep(arena, cursor.item)
            _descend(arena, pytree, item, hash_key(arena, path, cursor.key), depth + 1)
    elif kind == py.LIST:
        for i in range(py.list_size(node)):
            _descend(arena, pytree, keep(arena, py.list_item(node, i)), mix(mix(path, 0), i), depth + 1)
    elif kind == py.TUPLE:
        for i in range(py.tuple_size(node)):
            _descend(arena, pytree, py.tuple_item(node, i), mix(mix(path, 0), i), depth + 1)
    else:
        _descend(arena, pytree, adopt(arena, _plain_container(node)), path, depth)


@inline
def flatten(arena: Arena, x: PyObject, label: PyObject) -> PyTree:
    pytree = PyTree(allocate(arena, PyTree.BYTES))
    pytree.label = label
    if _is_container(x):
        pytree.tree = x
        _descend(arena, pytree, x, 0, 0)
    else:
        _add_leaf(arena, pytree, x, 0)
    return pytree


@compiled
def sort(ranking: Ranking, count: int) -> None:
    """Sort the leaves by key, with Shell's sort."""
    gap = 1
    while gap < count // 3:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, count):
            key, leaf, index, j = ranking[i].key, ranking[i].leaf, ranking[i].index, i
            while j >= gap and ranking[j - gap].key > key:
                ranking[j].key, ranking[j].leaf = ranking[j - gap].key, ranking[j - gap].leaf
                ranking[j].index = ranking[j - gap].index
                j -= gap
            ranking[j].key, ranking[j].leaf, ranking[j].index = key, leaf, index
        gap //= 3


@compiled
def by_path(arena: Arena, pytree: PyTree) -> Ranking:
    ranking, leaf = Ranking(allocate(arena, pytree.count * Ranked.BYTES)), pytree.first
    for i in range(pytree.count):
        ranking[i].key, ranking[i].leaf = leaf.path, leaf
        leaf = leaf.next
    sort(ranking, pytree.count)
    return ranking


@callback
def _copied(tree: Any) -> Any:
    return trees.copied(tree)


@compiled
def _copy_containers(arena: Arena, node: PyObject) -> PyObject:
    kind = py.type_of(node)
    if kind == py.DICT:
        copy, cursor = adopt(arena, py.copy_dict(node)), on_stack(py.DictCursor)
        while py.advance_cursor(copy, cursor):
            if _is_container(cursor.item):
                py.set_dict_item(copy, cursor.key, _copy_containers(arena, cursor.item))
        return copy
    if kind != py.LIST:
        return adopt(arena, _copied(node))
    copy = adopt(arena, py.get_slice(node, 0, py.list_size(node)))
    for i in range(py.list_size(copy)):
        if _is_container(py.list_item(copy, i)):
            py.fill_list(copy, i, py.new_reference(_copy_containers(arena, py.list_item(copy, i))))
    return copy


@inline
def remember(arena: Arena, pytree: PyTree) -> None:
    """Copy its containers, which their owner may change before a started call ends."""
    pytree.as_given = _copy_containers(arena, pytree.tree)


@compiled
def restore(arena: Arena, pytree: PyTree) -> None:
    """Go on with the remembered containers, if the owner's have changed."""
    then, now = pytree.first, flatten(arena, pytree.tree, pytree.label).first
    while bool(then) and bool(now) and then.path == now.path and then.given == now.given:
        then, now = then.next, now.next
    if bool(then) or bool(now):
        pytree.tree = pytree.as_given


@callback
def _rebuild(tree: Any, leaves: Any, in_place: int) -> Any:
    return trees.overwrite(tree, iter(leaves), set()) if in_place else trees.rebuild(tree, iter(leaves))


@compiled
def rebuild(arena: Arena, pytree: PyTree, in_place: bool) -> PyObject:
    """Give the pytree with each leaf's `result` in its place."""
    if not pytree.tree:
        return pytree.first.result
    results, leaf = adopt(arena, py.new_list(0)), pytree.first
    while leaf:
        py.append(results, leaf.result)
        leaf = leaf.next
    return adopt(arena, _rebuild(pytree.tree, results, in_place))


def named_leaves(pytree: PyTree) -> list[tuple[str, Leaf]]:
    """Give each leaf with its path, for an error. If the pytree has changed meanwhile, they are numbered."""
    leaves, leaf = [], pytree.first
    while leaf:
        leaves.append(leaf)
        leaf = leaf.next
    now = trees.flatten(pytree.tree.value, pytree.label.value)
    if [id(given) for _, given in now] != [leaf.given.address for leaf in leaves]:
        return [(f"leaf {number}", leaf) for number, leaf in enumerate(leaves)]
    return [(path, leaf) for (path, _), leaf in zip(now, leaves)]
