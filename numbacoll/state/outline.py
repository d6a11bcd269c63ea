"""Turns a snapshot into plain data and arrays on the host, and those into a snapshot of another process.

The plain data is the outline. Checkpoints hold it, so `docs/checkpoints.md` has its format.
"""

import collections
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arrays import layout
from . import libraries
from .libraries import Device, Spec
from .objects import ADAPTERS
from .origins import Origins, StandIn, digest_of
from .snapshot import NODES, ArrayNode, Branch, MutableNode, ObjectNode, Snapshot, walk
from .values import COMMONEST, class_named, form_of, name_of, value_of

_named_tuple: Any = collections.namedtuple
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_KINDS = {name_of(kind): kind for kind in (dict, list, tuple, collections.OrderedDict, collections.Counter)}


class Export(NamedTuple):
    outline: dict[str, Any]
    arrays: list[np.ndarray]  # in the order of the outline's


def spec_in(entry: Mapping[str, Any]) -> Spec:
    return Spec(entry["library"], entry["dtype"], tuple(entry["shape"]), entry["is_on_gpu"], entry["detail"])


def export(snapshot: Snapshot, origins: Origins) -> Export:
    """Describe a snapshot. Its arrays on the host are not copied, so it must last while they are used."""
    arrays: dict[ArrayNode, int] = {}
    numbers: dict[int, int] = {}
    outside = {id(node) for _, node in walk(snapshot.root, into_objects=False)}

    def form(node: Any) -> Any:
        if type(node) not in NODES:
            return form_of(node)
        if type(node) is ArrayNode:
            return {"is": "array", "index": arrays.setdefault(node, len(arrays))}
        if id(node) in numbers:
            return {"is": "same", "number": numbers[id(node)]}
        head = {"number": numbers.setdefault(id(node), len(numbers)), "class": name_of(type(node.given))}
        head["origin"] = origins.path_of(node)
        if type(node) is ObjectNode:
            return head | {"is": "object", "adapter": node.adapter, "state": form(node.state)}
        if type(node) is MutableNode:
            return head | {"is": "mutable", "value": form_of(node.copy)}
        if type(node.children) is dict:
            factory = getattr(getattr(node.given, "default_factory", None), "__name__", None)
            items = [[form_of(key), form(child)] for key, child in node.children.items()]
            return head | {"is": "dict", "items": items, "factory": factory}
        items = (
            node.children
            if COMMONEST.issuperset(map(type, node.children))
            else list(map(form, node.children))
        )
        if isinstance(node.given, tuple):
            return head | {"is": "tuple", "items": items, "fields": list(getattr(node.given, "_fields", ()))}
        return head | {"is": "list", "items": items, "limit": getattr(node.given, "maxlen", None)}

    root, entries = form(snapshot.root), []
    for node in arrays:
        entry = node.library.spec(node.copy)._asdict()
        if hasattr(node.given, "requires_grad"):  # which its copy does not
            entry["detail"] = node.library.spec(node.given).detail
        is_fortran = isinstance(node.copy, np.ndarray) and np.isfortran(node.copy)
        entry |= {"shape": list(entry["shape"]), "order": "F" if is_fortran else "C", "view": None}
        entry["is_read_only"] = isinstance(node.given, np.ndarray) and not node.given.flags.writeable
        entry["is_in_object"] = id(node) not in outside
        entry["origin"] = None if entry["is_in_object"] else origins.path_of(node)
        entry["is_unwritten_slice"] = bool(entry["origin"]) and origins.is_unwritten_slice(node)
        entries.append(entry)
    _note_views({index: node for node, index in arrays.items() if id(node) in outside}, entries)
    return Export({"root": root, "arrays": entries}, [node.library.to_host(node.copy) for node in arrays])


def _note_views(nodes: dict[int, ArrayNode], entries: list[dict[str, Any]]) -> None:
    """Give each array on the host that overlaps another its group, and its place in the group's memory."""
    views = {
        index: node.library.to_host(node.given)
        for index, node in nodes.items()
        if (node.plain_type or entries[index]["is_read_only"])
        and list(node.given.shape) == entries[index]["shape"]
    }
    indices, groups = list(views), dict[int, set[int]]()
    for i, j in layout.overlapping_pairs(list(views.values())):
        merged = groups.get(indices[i], {indices[i]}) | groups.get(indices[j], {indices[j]})
        groups |= dict.fromkeys(merged, merged)
    for group in {min(group): group for group in groups.values()}.values():
        starts, ends = zip(*(layout.bounds(views[index]) for index in group))
        for index in group:
            offset, strides = layout.pointer(views[index]) - min(starts), list(views[index].strides)
            entries[index]["view"] = [min(group), max(ends) - min(starts), offset, strides]


class Fitting:
    """It makes a snapshot of an export, out of this worker's `own` containers, arrays and objects."""

    def __init__(self, given: Export, own: Mapping[str, Any] | None, device: Device) -> None:
        """With no `own`, nothing is given a copy, and an object is left as its state."""
        self._entries, self._received = given.outline["arrays"], given.arrays
        self._own, self._is_for_a_job, self._device = own or {}, own is not None, device
        self._nodes: dict[int, Any] = {}
        self._arrays: dict[int, ArrayNode] = {}
        self._matched: set[str] = set()  # origins; the job may have several views of one's elements
        self._memory: dict[int, np.ndarray] = {}  # by group
        self.stand_ins: list[StandIn] = []
        self._prototypes = {name_of(type(x)): x for x in self._own.values() if isinstance(x, dict | list)}
        for index, entry in enumerate(self._entries):
            self._match(index, entry)
        self.snapshot = Snapshot(self._node(given.outline["root"]))

    def _copy(self, index: int) -> Any:
        entry = self._entries[index]
        array = np.asarray(self._received[index], order=entry["order"])
        return libraries.from_host(array, spec_in(entry), self._device)

    def _match(self, index: int, entry: dict[str, Any]) -> None:
        """Use this worker's own array, if the job's is the one that it started with."""
        x, spec = self._own.get(entry["origin"], ()), spec_in(entry)
        if (library := libraries.library_of(x)) is None or library.spec(x)[:4] != spec[:4]:
            return
        node = ArrayNode(x[...] if entry["origin"] in self._matched else x, library, self._copy(index))
        if entry["is_unwritten_slice"] and digest_of(node, x) != digest_of(node, node.copy):
            return  # nothing shows that this worker's may be written
        self._arrays[index] = node
        self._matched.add(entry["origin"])
        if entry["view"] and node.plain_type:
            array, (group, size, _, strides) = library.to_host(x), entry["view"]
            if (array.nbytes, list(array.strides)) == (size, strides) and array.flags.forc:
                self._memory[group] = array.ravel("K").view(np.uint8)

    def _array(self, index: int) -> ArrayNode:
        if index not in self._arrays:
            entry, made = self._entries[index], self._copy(index)
            library, spec = libraries.library_of(made), spec_in(entry)
            assert library
            given = made
            if entry["view"] and self._is_for_a_job:
                group, size, offset, strides = entry["view"]
                memory = self._memory.setdefault(group, np.empty(size, np.uint8))
                view = np.ndarray(spec.shape, spec.dtype, memory, offset, strides)
                if memory.flags.owndata:  # the worker's own is written only when the snapshot is restored
                    view[...] = self._received[index]
                given = libraries.from_host(view, spec, None)
            is_apart = given is not made or entry["is_in_object"] or not self._is_for_a_job
            self._arrays[index] = ArrayNode(given, library, made if is_apart else library.copy(made))
            if entry["is_read_only"]:
                given.flags.writeable, self._arrays[index].plain_type = False, None
            elif entry["origin"] and entry["origin"] not in self._matched:
                self._matched.add(entry["origin"])
                self.stand_ins.append(
                    StandIn(entry["origin"], self._arrays[index], entry["is_unwritten_slice"])
                )
        return self._arrays[index]

    def _container(self, form: dict[str, Any]) -> Any:
        own, kind = self._own.get(form["origin"]), form["is"]
        if name_of(type(own)) == form["class"]:
            return own
        if kind == "tuple" and form["fields"]:
            named = class_named(form["class"], tuple)
            if getattr(named, "_fields", None) != tuple(form["fields"]):
                named = _named_tuple("Named", form["fields"], rename=True)
            return tuple.__new__(named, form["fields"])
        if form["class"] == "collections.deque":
            return collections.deque(maxlen=form["limit"])
        if form["class"] == "collections.defaultdict" and form["factory"] in _FACTORIES:
            return collections.defaultdict(_FACTORIES[form["factory"]])
        if form["class"] not in _KINDS and form["class"] in self._prototypes:
            return copy.copy(self._prototypes[form["class"]])
        return _KINDS.get(form["class"], _KINDS[f"builtins.{kind}"])()

    def _object(self, form: dict[str, Any]) -> Any:
        adapter, state = ADAPTERS[form["adapter"]], self._node(form["state"])
        given = self._own.get(form["origin"])
        if name_of(type(given)) != form["class"]:
            if adapter.can_make:
                given = adapter.make(Snapshot(Branch({}, {0: state})).restore(False)[0])
            elif self._is_for_a_job:
                raise ValueError(f"{form['origin']} is a {form['class']} there, but not here")
            else:
                return state
        return ObjectNode(given, form["adapter"], state, form["origin"])

    def _node(self, form: Any) -> Any:
        if not isinstance(form, dict):
            return form
        kind = form["is"]
        if kind == "array":
            return self._array(form["index"])
        if kind == "same":
            return self._nodes[form["number"]]
        if kind == "object":
            node = self._object(form)
        elif kind == "mutable":
            value, own = value_of(form["value"], self._is_for_a_job), self._own.get(form["origin"])
            mutable = set if isinstance(value, set) else bytearray
            node = MutableNode(own if isinstance(own, mutable) else mutable(), mutable(value))
        elif kind == "dict":
            items = {value_of(key, self._is_for_a_job): self._node(x) for key, x in form["items"]}
            node = Branch(self._container(form), items)
        elif kind in ("list", "tuple"):
            node = Branch(self._container(form), [self._node(item) for item in form["items"]])
        else:
            return value_of(form, self._is_for_a_job)
        self._nodes[form["number"]] = node
        is_kept = type(node) in NODES and kind != "tuple"  # a tuple is made again when it is restored
        if is_kept and form["origin"] and node.given is not self._own.get(form["origin"]):
            self.stand_ins.append(StandIn(form["origin"], node, False))
        return node


def description(snapshot: Snapshot) -> dict[str, str]:
    """Give by path what a state's arrays and objects are, and list its other keys."""
    found = {f"state[{key!r}]": "present" for key in snapshot.root.children}
    for path, node in walk(snapshot.root):
        if type(node) is ArrayNode:
            found[path] = str(node.library.spec(node.copy)._replace(is_on_gpu=False))
        elif type(node) is ObjectNode:
            found[path] = f"a {type(node.given).__name__}"
    return found


def empty_arrays(outline: Mapping[str, Any]) -> list[np.ndarray]:
    return [np.empty(entry["shape"], entry["dtype"]) for entry in outline["arrays"]]
