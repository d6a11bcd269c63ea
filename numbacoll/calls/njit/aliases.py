"""Tells Numba that a call's result is one of its arguments.

With `parallel=True`, Numba drops a loop whose array it takes for unused, and moves loops past each other.
"""

from typing import Any

from numba import types
from numba.core import ir, ir_utils

from .numba_types import CommunicatorType, HandleType


def _note_aliases(
    line: ir.Assign,
    args: Any,
    typemap: Any,
    function: Any,
    aliases: dict[str, set[str]],
    shared: set[str],
) -> None:
    """Mark a call's arrays as `shared`, as the function's arguments are, since a handle may give one back."""
    call = line.value
    if not (typemap and isinstance(call, ir.Expr) and call.op == "call"):
        return
    if not isinstance(getattr(typemap.get(call.func.name), "this", None), CommunicatorType | HandleType):
        return
    kinds = types.Array | types.Optional | types.BaseTuple
    names = [x.name for x in line.list_vars() if isinstance(typemap.get(x.name), kinds)]
    for name in names:
        aliases.setdefault(name, set()).update(set(names) - {name})
    while names:
        shared.add(name := names.pop())
        names += aliases.get(name, set()) - shared


ir_utils.alias_analysis_extensions[ir.Assign] = _note_aliases
