"""`numbacoll bench`."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click
import rich.box
import rich.console
import rich.table

from .. import errors
from ..bench import collectives, math
from ..launch.processes import spawn
from ..numerics import dtypes
from ..system import cores

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _sizes(context: Any, parameter: Any, text: str) -> list[int]:
    matches = [re.fullmatch(r"(\d+)([KMG]?)(i?B)?", part.strip(), re.IGNORECASE) for part in text.split(",")]
    if not all(matches):
        raise click.BadParameter("give byte counts such as 8,64K,1M")
    return [int(match[1]) * _UNITS[match[2].upper()] for match in matches if match]


def _print(rows: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        columns = list({name: None for row in rows for name in row})
        table = rich.table.Table(
            *(rich.table.Column(name, justify="right") for name in columns), box=rich.box.SIMPLE_HEAD
        )
        for row in rows:
            values = (row.get(name, "-") for name in columns)
            table.add_row(*(f"{v:,.2f}" if isinstance(v, float) else str(v) for v in values))
        rich.console.Console(width=140).print(table)
    if any(row["wrong"] for row in rows):
        raise click.ClickException("some results were wrong")


def _comparisons(rows: Iterable[math.Row], limit: str = "copy") -> list[dict[str, Any]]:
    return [
        {
            "case": r.case,
            "dtype": r.dtype,
            "wrong": r.wrong,
            **{f"{name} us": t * 1e6 for name, t in r.seconds.items()},
            f"% of {limit}": 100 * r.seconds[limit] / r.seconds["numbacoll"],
            **({"aim": r.aim} if r.aim else {}),
        }
        for r in rows
    ]


def _check_aims(rows: Sequence[dict[str, Any]]) -> None:
    missed = [
        f"{row['case']} in {row['dtype']} ({share:.0f}{name}, aim {row['aim']}%)"
        for row in rows
        for name, share in row.items()
        if name.startswith("% of") and share < row.get("aim", 0)
    ]
    if missed:
        raise click.ClickException(f"{len(missed)} aims were missed: {'; '.join(missed)}")


@click.command()
@click.argument(
    "what", default="allreduce", type=click.Choice([*collectives.CALLS, "math", "nccl"]), metavar="[WHAT]"
)
@click.option("-n", "ranks", default=2, show_default=True, type=click.IntRange(1), help="Local ranks.")
@click.option(
    "--sizes", default="8,1K,64K,1M,16M,128M", show_default=True, callback=_sizes, help="Bytes of x."
)
@click.option(
    "--dtype", default="float32", show_default=True, type=click.Choice(dtypes.NAMES), metavar="NAME"
)
@click.option("--backend", default="auto", show_default=True)
@click.option("--shared", is_flag=True, help="Use comm.empty() arrays.")
@click.option("--gpu", is_flag=True, help="Use CuPy arrays.")
@click.option("--threads", type=click.IntRange(1), help="For math; all cores by default.")
@click.option(
    "--seconds",
    default=0.3,
    show_default=True,
    type=click.FloatRange(0, min_open=True),
    help="For each figure.",
)
@click.option("--shrink", default=1, type=click.IntRange(1), help="Divide the sizes of math --gpu by this.")
@click.option("--check-aims", is_flag=True, help="Fail if a GPU figure is below its aim.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench(
    what: str,
    ranks: int,
    sizes: list[int],
    dtype: str,
    backend: str,
    shared: bool,
    gpu: bool,
    threads: int | None,
    seconds: float,
    shrink: int,
    check_aims: bool,
    as_json: bool,
) -> None:
    """Time a call, and check its results.

    WHAT is a collective's name (allreduce by default), math for the elementwise calls beside their
    peers, or nccl for our GPU allreduce beside CuPy's.
    """
    if shared and gpu:
        raise click.UsageError("--shared arrays are on the host, so they cannot go with --gpu")
    try:
        if what == "nccl":
            from ..bench import nccl

            rows = _comparisons(spawn(nccl.allreduce, ranks, (sizes, seconds))[0], "nccl")
        elif what == "math" and gpu:
            from ..bench import gpu as device

            rows = _comparisons(device.math(seconds, shrink))
        elif what == "math":
            rows = _comparisons(math.run(threads or cores.threads(), seconds))
        else:
            cases = [collectives.Case(what, size, dtype, shared) for size in sizes]
            results = spawn(collectives.run, ranks, (cases, seconds, gpu), backend=backend)[0]
            rows = [
                {
                    "bytes": case.size,
                    "dtype": dtype,
                    "time us": result.seconds * 1e6,
                    "algbw GB/s": case.size / result.seconds / 1e9,
                    "busbw GB/s": case.size / result.seconds / 1e9 * case.bus_factor(ranks),
                    "wrong": result.wrong,
                }
                for case, result in zip(cases, results)
            ]
    except (errors.Error, TypeError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    _print(rows, as_json)
    if check_aims:
        _check_aims(rows)
