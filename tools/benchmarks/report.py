"""Tables in Markdown, and the README's plot."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" if size >> 10 else f"{size} B"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, float) else str(value)


def table(title: str, heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def plot(path: str, sizes: Sequence[int], series: Mapping[str, Sequence[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    axes = figure.subplots()
    colours = ["#0b5cad", "#5aa2e6", "#d9730d", "#6b6b6b", "#a8a8a8"]
    for (name, times), colour, marker in zip(series.items(), colours, "oos^v"):
        axes.loglog(sizes, times, marker=marker, markersize=4, color=colour, label=name)
    axes.set_xticks(sizes, list(map(size_name, sizes)))
    axes.set_yticks([10**i for i in range(7)], ["1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s"])
    axes.minorticks_off()
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(
        "Allreduce of float32 on two ranks, called from Python (lower is faster)", loc="left", fontsize=10
    )
    axes.legend(frameon=False, ncols=2, fontsize=9)
    figure.savefig(path, dpi=110)
