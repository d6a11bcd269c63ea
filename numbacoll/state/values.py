"""The values of a state that are no arrays and never change, as the plain data that stands for them."""

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..pyobjects import serialization

COMMONEST = frozenset((int, float, bool, str, type(None)))


class NotPlain(TypeError):
    """It collects the keys on its way out of a state, so that a good one costs no paths."""

    def __init__(self, reason: str) -> None:
        self.reason, self.keys = reason, list[Any]()

    def __str__(self) -> str:
        path = "".join(f"[{key!r}]" for key in self.keys[:8]) + "..." * (len(self.keys) > 8)
        return f"state{path} {self.reason}"


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for below in direct:
        yield below
        yield from subclasses(below)


def class_named(name: str, base: type) -> Any:
    """Find the latest class of that name that this process has defined, or give None. It imports nothing."""
    return next((kind for kind in reversed(list(subclasses(base))) if name_of(kind) == name), None)


def form_of(x: Any, enums: frozenset[type] | None = None) -> Any:
    """Give a value's form, which is a dict only where msgpack has nothing for the value itself.

    `enums` has the classes that any worker of the job is sure to know.
    """
    if type(x) in COMMONEST:
        return x
    if isinstance(x, enum.Enum):
        if enums is not None and type(x) not in enums:
            raise NotPlain(
                f"is a {type(x).__name__}, which a newcomer lacks; define that before the job starts"
            )
        value = x.value if type(x.value) in COMMONEST else None
        return {"is": "enum", "class": name_of(type(x)), "name": x.name, "value": value}
    if isinstance(x, tuple):
        return {"is": "key", "items": [form_of(item, enums) for item in x]}
    if isinstance(x, set | frozenset):
        items = list(x) if COMMONEST.issuperset(map(type, x)) else [form_of(item, enums) for item in x]
        is_sortable = set(map(type, items)) in ({int}, {str})
        kind = "set" if isinstance(x, set) else "frozenset"
        return {"is": kind, "items": sorted(items) if is_sortable else sorted(items, key=repr)}
    if isinstance(x, np.generic) or type(x) in (bytes, bytearray, complex) or serialization.is_dtype(x):
        return x
    raise NotPlain(
        f"is of type {type(x).__name__}; use plain data, arrays, enums, random generators, "
        "and objects with state_dict and load_state_dict"
    )


def value_of(form: Any, is_strict: bool) -> Any:
    """Undo `form_of`. Unless it `is_strict`, a member of an enum that this process lacks gives its value."""
    if not isinstance(form, dict):
        return form
    if form["is"] != "enum":
        kind = {"key": tuple, "set": set, "frozenset": frozenset}[form["is"]]
        return kind(value_of(item, is_strict) for item in form["items"])
    if members := class_named(form["class"], enum.Enum):
        return members[form["name"]] if form["name"] in members.__members__ else members(form["value"])
    if is_strict:
        raise ValueError(f"the enum {form['class']} is not defined here")
    return form["name"] if form["value"] is None else form["value"]
