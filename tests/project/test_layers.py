"""Imports point one way."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from numbacoll.jit import cache, sources

PACKAGE = Path(__file__).parents[2] / "numbacoll"

# Each may import from itself and from those before it.
LAYERS = """
errors jit numerics arrays kernels control transport algorithms backends fused tracing calls communicator
world pytorch launch bench testing __init__ cli __main__
""".split()  # noqa: SIM905


def _imports():
    """For each module, the package's own that it imports, inside functions too."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), name.rpartition(".")[0]
                )
                for alias in node.names:
                    choices = (f"{base}.{alias.name}", base, f"{base}.__init__")
                    graph[name].add(next(choice for choice in choices if choice in modules))
    return graph


def test_each_layer_imports_only_from_those_before_it():
    for name, imported in _imports().items():
        for other in imported:
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(name.split(".")[1]), (
                f"{name} imports {other}"
            )


def test_no_imports_go_in_a_circle():
    graph = _imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_errors_and_the_communicator_lie_loose():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "errors", "communicator"}


def test_the_tracker_needs_neither_numpy_nor_numbacoll():
    program = "import sys, numbacoll_tracker.cli, numbacoll_tracker.client;"
    program += "print({'numpy', 'numbacoll'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_the_launcher_loads_neither_numpy_nor_the_engine():
    program = "import sys, numbacoll.cli.run; print({'numpy', 'numbacoll.communicator'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_every_public_name_is_there_once_the_package_is_imported():
    program = "import numbacoll as nc; nc.backends.Backend; print(set(nc.__all__) - set(dir(nc)));"
    program += "from numbacoll import *"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_key_of_a_kernel_covers_every_module_that_kernels_are_made_of():
    found, graph = ["numbacoll.kernels.cpu.loops", "numbacoll.kernels.cuda.loops"], _imports()
    for name in found:
        is_code = re.search(
            "^@(inlined|intrinsic)|    @intrinsic", sources.BY_MODULE[name].text.decode(), re.M
        )
        assert not is_code or name.removeprefix("numbacoll.").startswith(cache._KERNELS + cache._COMPILER), (
            name
        )
        found += {other for other in graph[name] if other not in found and not other.endswith("__init__")}
