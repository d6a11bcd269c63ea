"""`numbacoll compile`."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial

import click
import numpy as np

from ..calls.bind import (
    pytorch_vector,  # noqa: F401
)
from ..calls.njit import entry  # noqa: F401
from ..fused.builtin import decay_add, scaled_add, scaled_subtract
from ..jit import cache
from ..jit.declarations import Declaration
from ..jit.functions import compiled
from ..kernels.cpu import reductions
from ..kernels.cpu.wire_formats import BITS, wire_format
from ..mpi import bind_collectives, bind_messages  # noqa: F401
from ..numerics import dtypes, ops
from ..recovery import loop  # noqa: F401
from ..system import cores
from ..transport.tcp import records  # noqa: F401

_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_OPS = ("sum", "avg", "min", "max")


def _scaled_forms(name: str) -> None:
    x = np.ones(2, dtypes.named(name))
    for form in (scaled_add, scaled_subtract, decay_add):
        form(x, x, a=1, b=1)


def _tasks(names: Sequence[str], chosen: Sequence[ops.Name]) -> list[Callable[[], object]]:
    functions = [function for function in Declaration.by_name.values() if isinstance(function, compiled)]
    tasks: list[Callable[[], object]] = [function.load for function in functions]
    for name in names:
        dtype = dtypes.named(name)
        taken = [op for op in chosen if dtypes.kind(dtype) in ops.TABLE[op].kernels]
        tasks += [partial(reductions.load_kernels, op, dtype) for op in taken]
        tasks += [
            partial(wire_format, bits, dtypes.widened(dtype)) for bits in BITS if dtypes.kind(dtype) == "f"
        ]
        tasks += [partial(_scaled_forms, name)] * (dtypes.kind(dtype) in "iuf")
    return tasks


def _do_share(names: Sequence[str], chosen: Sequence[ops.Name], index: int, count: int) -> None:
    cache.keep_quiet()
    for task in _tasks(names, chosen)[index::count]:
        task()


@click.command()
@click.option(
    "--dtype", "names", multiple=True, default=_DTYPES, type=click.Choice(dtypes.NAMES), show_default=True
)
@click.option(
    "--op", "chosen", multiple=True, default=_OPS, type=click.Choice(list(ops.TABLE)), show_default=True
)
def compile(names: tuple[str, ...], chosen: tuple[ops.Name, ...]) -> None:
    """Fill the cache for this CPU, as for an image or a read-only home. Options may be repeated.

    It compiles the whole engine, and for these dtypes the reductions by these ops, compression and the
    scaled forms.
    """
    if problem := cache.why_unwritable():
        raise click.ClickException(problem)
    count = cores.available()
    with concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_do_share, names, chosen, count=count), range(count)))
    click.echo(cache.summary())
