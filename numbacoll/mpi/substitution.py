"""Makes `from mpi4py import MPI` give ours. The rest of mpi4py stays its own, if it is installed."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

INTERFACE_VERSION = "4.1.0"  # of mpi4py, whose names and arguments ours has


class _Settings(types.ModuleType):
    """It takes the place of `mpi4py.rc`."""

    initialize, finalize, threads, thread_level = True, None, True, "multiple"

    def __call__(self, **settings: Any) -> None:
        vars(self).update(settings)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == self._name:
            return importlib.machinery.ModuleSpec(name, self, is_package=name == "mpi4py")
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if self._name == "mpi4py":
            settings = sys.modules["mpi4py.rc"] = _Settings("mpi4py.rc")
            vars(module).update(rc=settings, __version__=INTERFACE_VERSION)
        else:
            sys.modules[self._name] = importlib.import_module(".MPI", __package__)


def install() -> None:
    sys.meta_path.insert(0, _Finder("mpi4py.MPI"))
    sys.meta_path.append(_Finder("mpi4py"))  # last, so that a real one is found before it
