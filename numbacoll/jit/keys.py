"""The cache's key for one compiled function, made from the code that is loaded.

It covers the function's bytecode and that of the inline functions which it reaches, with the constants,
struct fields and signatures that they name. So an edit recompiles only the functions whose code it changes.
"""

import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

from . import builds, sources
from .declarations import Declaration, External, Inlined, Intrinsic
from .structs import Array, Member, Struct, StructType, layout_of

_CONSTANTS = (int, float, str, bytes, tuple, Struct, StructType, Declaration)


@functools.cache
def named_by(declaration: Declaration[..., Any]) -> dict[str, Any]:
    """Give the globals that a function may use, and the attributes of modules among them."""
    names, space = declaration.function.__code__.co_names, declaration.function.__globals__
    found = {name: space[name] for name in names if name in space}
    for prefix, module in list(found.items()):
        if isinstance(module, types.ModuleType):
            found |= {f"{prefix}.{name}": vars(module)[name] for name in names if name in vars(module)}
    return {name: value for name, value in found.items() if isinstance(value, _CONSTANTS)}


def _member(member: Member | None) -> object:
    return member and (member.kind.__name__, member.stored and member.stored.__name__)


@functools.cache
def _interface(declaration: Declaration[..., Any]) -> str:
    """Describe what the callers of a function depend on."""
    function, members = declaration.function, [*declaration.parameters, declaration.result]
    parts: list[object] = [declaration.name, type(declaration).__name__, list(map(_member, members))]
    parts += [function.__code__.co_varnames[: len(members) - 1], _constant(function.__defaults__)]
    if isinstance(declaration, External):
        parts += [declaration.symbol, declaration.failure]
    if isinstance(declaration, Intrinsic) and (source := sources.BY_MODULE.get(function.__module__)):
        parts.append(hashlib.sha256(source.text).hexdigest())
    return repr(parts)


def _constant(value: Any) -> object:
    if isinstance(value, Declaration):
        return _interface(value)
    if isinstance(value, StructType):
        return value.__name__, value.BYTES
    if isinstance(value, Struct):  # its address differs between processes, and is never compiled in
        return type(value).__name__, vars(value).get("symbol")
    return list(map(_constant, value)) if isinstance(value, tuple) else value


def _fields(declaration: Declaration[..., Any]) -> Iterator[object]:
    """Describe the fields that a function may use, of all the structs that it can come by."""
    named, names = named_by(declaration).values(), declaration.function.__code__.co_names
    members = [*declaration.parameters, *(x.result for x in named if isinstance(x, Declaration))]
    structs = [member.kind for member in members if member] + [
        x if isinstance(x, type) else type(x) for x in named
    ]
    seen = set()
    for struct in structs:
        if struct in seen or not isinstance(struct, StructType):
            continue
        seen.add(struct)
        if issubclass(struct, Array) and (item := getattr(struct, "item", None)):
            structs.append(item.kind)
            yield struct.__name__, _member(item), item.size
        fields = layout_of(struct).fields
        for name in filter(fields.__contains__, names):
            offset, member = fields[name]
            structs.append(member.kind)
            yield struct.__name__, name, offset, _member(member)


@functools.cache
def _body(declaration: Declaration[..., Any]) -> bytes:
    function, code = declaration.function, declaration.function.__code__
    constants = [
        constant for constant in code.co_consts if constant is not function.__doc__ or constant is None
    ]
    named = [(name, _constant(value)) for name, value in named_by(declaration).items()]
    parts = _interface(declaration), code.co_code, code.co_names, constants, named, list(_fields(declaration))
    if builds.IS_CHECKED:  # a failed check tells its line, counted from the function's first
        parts += ([line and line - code.co_firstlineno for *_, line in code.co_lines()],)  # type: ignore[assignment]
    return hashlib.sha256(repr(parts).encode()).digest()


def key_of(declaration: Declaration[..., Any]) -> str:
    parts = [declaration]
    for part in parts:
        parts += dict.fromkeys(
            x for x in named_by(part).values() if isinstance(x, Inlined) and x not in parts
        )
    return hashlib.sha256(b"".join(map(_body, parts))).hexdigest()
