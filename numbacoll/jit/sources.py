"""The package's source files, as they were when it was imported.

Many modules are imported late, such as those that compile a kernel. They are loaded from this copy, so a
process that outlives an upgrade never mixes two releases, and the cache's keys are those of its own code.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Source(NamedTuple):
    path: str
    text: bytes
    modified: float


def _read_all() -> dict[str, Source]:
    found = {}
    for folder, folders, names in os.walk(_PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        package = "numbacoll" + folder.removeprefix(_PACKAGE).replace(os.sep, ".")
        for stem in (name[:-3] for name in names if name.endswith(".py") and name[:-3].isidentifier()):
            with open(path := os.path.join(folder, f"{stem}.py"), "rb", buffering=0) as file:
                module = f"{package}.{stem}".removesuffix(".__init__")
                found[module] = Source(path, file.read(), os.fstat(file.fileno()).st_mtime)
    return found


BY_MODULE = _read_all()


class _Loader(SourceFileLoader):
    """Python's own loader, which compares its bytecode cache with the copy and not with the file."""

    def path_stats(self, path: str) -> dict[str, Any]:
        return {"mtime": BY_MODULE[self.name].modified, "size": len(BY_MODULE[self.name].text)}

    def get_data(self, path: str) -> bytes:
        return BY_MODULE[self.name].text if path == self.path else super().get_data(path)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = None if name.startswith("numbacoll.testing") else BY_MODULE.get(name)
        return source and spec_from_file_location(name, source.path, loader=_Loader(name, source.path))


def load_from_the_copy() -> None:
    """Go ahead of other import hooks. pytest's would rewrite the engine's `assert` statements."""
    sys.meta_path[:] = [_Finder, *(finder for finder in sys.meta_path if finder is not _Finder)]


load_from_the_copy()
