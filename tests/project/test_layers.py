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

# Each may import from itself and from those before it. A module is in the longest that it starts with.
LAYERS = """
errors jit system pyobjects.capi pyobjects.capture_reader numerics arrays buffers kernels.cpu control
transport
p2p collectives pyobjects kernels backends fused tracing calls communicator world pytorch mpi launch
state checkpoint recovery bench testing __init__ cli __main__
""".split()  # noqa: SIM905
ENGINE = ("system", "buffers", "kernels.cpu", "control", "transport", "p2p", "collectives")


def _layer(module):
    return max((name for name in LAYERS if f"{module}.".startswith(f"numbacoll.{name}.")), key=len)


def _imports():
    """For each module, the package's own that it imports, inside functions too."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        text = re.sub(
            r"\nif TYPE_CHECKING:\n(    .*\n)+", "\n", path.read_text()
        )  # those are only for annotations
        for node in ast.walk(ast.parse(text)):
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
            is_marker = other.endswith("__init__") and other.count(".") > 1
            assert is_marker or LAYERS.index(_layer(other)) <= LAYERS.index(_layer(name)), (
                f"{name} imports {other}"
            )


def test_the_engine_never_calls_pythons_c_api_on_an_object():
    for name, imported in _imports().items():
        assert _layer(name) not in ENGINE or not any(".pyobjects." in other for other in imported), name


def test_the_algorithms_know_no_kind_of_link_between_hosts():
    for name, imported in _imports().items():
        kinds = [other for other in imported if ".tcp." in other or other.endswith(".simulated")]
        assert _layer(name) not in ("p2p", "collectives") or not kinds, name


def test_no_two_classes_share_a_name():
    """Only those may whose names mpi4py's interface dictates."""
    names = [
        node.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        if path.parent.name != "mpi" or node.name not in ("Group", "Message", "Op", "Request")
    ]
    assert {name for name in names if names.count(name) > 1} == set()


def test_no_imports_go_in_a_circle():
    graph = _imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_errors_lie_loose():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "errors"}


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
        text = sources.BY_MODULE[name].text.decode()
        is_code = (
            re.search("^@(inlined|intrinsic)|    @intrinsic", text, re.M)
            and "declarations import" not in text
        )
        assert not is_code or name.removeprefix("numbacoll.").startswith(cache._KERNELS + cache._COMPILER), (
            name
        )
        found += {other for other in graph[name] if other not in found and not other.endswith("__init__")}
