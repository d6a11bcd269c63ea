"""The program that each of `numbacoll run`'s processes runs: the user's script, and a note of its failure.

It is run by path and imports nothing of ours unasked, so a script pays only for what it imports itself. The
script takes this very module over, so that it is `__main__` to the end of the interpreter's shutdown.
"""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import time
import traceback
import types
from typing import Any

MAX_NOTE = 4096
_NO_INPUT = "EOFError: EOF when reading a line"


def _run(mode: str, names: dict[str, Any]) -> None:
    """Run the program as the interpreter does with `-m NAME`, a folder or archive, and a file."""
    given, run_module = sys.argv[0], runpy._run_module_as_main  # type: ignore[attr-defined]
    path, is_folder = os.path.abspath(given), mode == "path" and pkgutil.get_importer(given) is not None
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if mode == "module" else os.path.dirname(os.path.realpath(given))
    if mode == "module":
        sys.argv[0] = "-m"
        run_module(given)
    elif is_folder:
        sys.path[: int(not sys.flags.safe_path)] = [path]
        run_module("__main__", False)
    elif path.endswith(".pyc"):
        compiled = importlib.machinery.SourcelessFileLoader("__main__", path)
        names.update(__file__=path, __cached__=None, __loader__=compiled)
        exec(compiled.get_code("__main__"), names)  # type: ignore[arg-type]
    else:
        source = importlib.machinery.SourceFileLoader("__main__", path)
        names.update(__file__=path, __cached__=None, __loader__=source)
        exec(compile(source.get_data(path), path, "exec", dont_inherit=True), names)


def _story(error: BaseException) -> str:
    line = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
    return f"{line} (only the rank that --stdin names has input)" if line == _NO_INPUT else line


def main(names: dict[str, Any]) -> None:
    notes, mode, *sys.argv = sys.argv[1:]
    pid, own_files = os.getpid(), (__file__, runpy.run_path.__code__.co_filename)

    def note(is_echo: bool, status: int, text: str) -> None:
        if os.getpid() == pid:
            line = f"{int(is_echo)} {time.time():.6f} {status} {text}"
            os.pwrite(int(notes), line.encode(errors="replace")[:MAX_NOTE], 0)

    kept: dict[str, Any] = {
        name: names[name]
        for name in ("__name__", "__package__", "__spec__", "__annotations__")
        if name in names
    }
    names.clear()
    names.update(kept, __doc__=None, __loader__=None, __builtins__=builtins)
    try:
        if "mpi4py" in os.environ.get("NUMBACOLL_AS", "").lower():
            importlib.import_module("numbacoll.mpi.substitution").install()
        _run(mode, names)
    except SystemExit as leaving:
        code = leaving.code
        if status := code & 255 if isinstance(code, int) else int(code is not None):
            note(False, status, "" if isinstance(code, int) else _story(leaving))
        raise
    except Exception as error:
        note(type(error).__module__ == "numbacoll.errors", 1, _story(error))
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename in own_files:
            trace = trace.tb_next
        # Open communicators then abort at exit, with this as the reason.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
        sys.excepthook(type(error), error, trace)
        sys.exit(1)


if __name__ == "__main__":
    _own = dict(globals())  # what these functions see once the module has been emptied
    _own |= {name: types.FunctionType(_own[name].__code__, _own) for name in ("_run", "_story", "main")}
    _own["main"](globals())
