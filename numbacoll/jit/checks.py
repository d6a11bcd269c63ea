"""What compiled code calls when a check fails, and to print."""

import linecache
from typing import Any, NoReturn

from . import linker
from .declarations import Declaration

FAILED, PRINT = "numbacoll.check_failed", "numbacoll.print"


def _failed(name: str, line: int, problem: str) -> NoReturn:
    """Raise for the function of that name. Its `line` is counted from the first."""
    code = Declaration.by_name[name].function.__code__
    text = linecache.getline(code.co_filename, code.co_firstlineno + line).strip()
    raise AssertionError(f"{problem} in {name}, at {code.co_filename}:{code.co_firstlineno + line}: {text}")


def _print(*values: Any) -> None:
    print(*values, flush=True)


linker.define(FAILED, linker.keep_for_ever(_failed))
linker.define(PRINT, linker.keep_for_ever(_print))
