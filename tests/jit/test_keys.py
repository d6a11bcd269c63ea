"""An edit recompiles the functions whose machine code it may change, and no others."""

import sys
import types

import pytest

from numbacoll.jit import keys

SOURCE = '''
from numbacoll.jit.functions import callback, compiled, external, inline, text
from numbacoll.jit.intrinsics import on_stack
from numbacoll.jit.structs import Array, Inline, Int32, Struct, Words

LIMIT, NAME = 5, text("a")

class Inner(Struct):
    before: int
    value: int
    after: int

class Outer(Struct):
    inner: Inner
    items: Array[Inline[Inner]]

@inline
def clipped(value: int, least: int = 0) -> int:
    """It clips."""
    return max(min(value, LIMIT), least)

@external("abs", failure=-7)
def size_of(value: Int32) -> Int32: ...

@callback
def ask(thing: object) -> Outer:
    return 1

@compiled
def leaf(outer: Outer, more: int = 1) -> int:
    return clipped(outer.inner.value) + more

@compiled
def caller(outer: Outer) -> int:
    return leaf(outer) + 100

@compiled
def indexer(index: int) -> int:
    return size_of(ask(NAME).items[index].before)
'''


def _keys(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "sample", module := types.ModuleType("sample"))
    exec(source, vars(module))
    return {name: keys.key_of(getattr(module, name)) for name in ("leaf", "caller", "indexer")}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("It clips.", "It does clip.", ""),
        ("@compiled\ndef leaf", "# A comment.\n\n@compiled\ndef leaf", ""),
        ("return 1\n", "return 2\n", ""),
        ("+ 100", "+ 101", "caller"),
        ("+ more", "- more", "leaf"),
        ("more: int = 1", "more: int = 2", "leaf caller"),
        ("least: int = 0", "least: int = 1", "leaf"),
        ("max(min(", "min(min(", "leaf"),
        ("NAME = 5,", "NAME = 6,", "leaf"),
        ('text("a")', 'text("b")', "indexer"),
        ("    value: int\n", "    value: Int32\n", "leaf"),
        ("    before: int\n", "    before: int\n    more: int\n", "leaf indexer"),
        ("    after: int\n", "    after: int\n    more: int\n", "indexer"),
        ("failure=-7", "failure=-1", "indexer"),
        ('"abs"', '"labs"', "indexer"),
        ("def size_of(value: Int32)", "def size_of(value: int)", "indexer"),
        ("@compiled\ndef leaf", "@inline\ndef leaf", "leaf caller"),
    ],
)
def test_an_edit_changes_the_keys_that_depend_on_it(monkeypatch, old, new, changed):
    assert SOURCE.count(old) == 1
    before, after = _keys(SOURCE, monkeypatch), _keys(SOURCE.replace(old, new), monkeypatch)
    assert [name for name in before if before[name] != after[name]] == changed.split()
