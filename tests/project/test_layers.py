"""Imports point one way."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "numbacoll"

# Each may import from itself and from those before it.
LAYERS = """
errors jit numerics arrays kernels control transport algorithms calls backends fused
execution dispatch program worlds communicator world launch bench testing __init__ cli __main__
""".split()  # noqa: SIM905


def test_each_layer_imports_only_from_those_before_it():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(parts[:-1])
                )
                for alias in node.names:
                    layer = f"{module}.{alias.name}".split(".")[1].replace("__version__", "__init__")
                    assert LAYERS.index(layer) <= LAYERS.index(parts[1]), f"{path} imports {layer}"


def test_the_tracker_needs_neither_numpy_nor_numbacoll():
    program = "import sys, numbacoll_tracker.cli, numbacoll_tracker.client;"
    program += "print({'numpy', 'numbacoll'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
