"""`numbacoll report`."""

import heapq
from collections.abc import Iterator, Sequence

import click

from numbacoll_tracker.protocol import plain

from .. import errors
from ..tracing.accounts import Accounts
from ..tracing.reading import Reader

_MAX_ROWS = 24


def _time(microseconds: float) -> str:
    unit, scale = ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("us", 1)
    return f"{microseconds / scale:,.1f} {unit}"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}" if size else ""


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    shown = [heading, *rows[:_MAX_ROWS]]
    widths = [max(map(len, column)) for column in zip(*shown)]
    yield ""
    for first, *rest in shown:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
    if len(rows) > _MAX_ROWS:
        yield f"and {len(rows) - _MAX_ROWS} more"


def _lines(accounts: Accounts, names: dict[int, str]) -> Iterator[str]:
    caused, slowest, times = accounts.waited_for(), accounts.slowest(), accounts.by_process
    total, waiting = sum(t.total for t in times.values()), sum(t.waiting for t in times.values())
    calls, span = sum(t.calls for t in times.values()), accounts.ended - accounts.began
    yield f"{calls:,} calls of {len(times)} ranks in {_time(span)}. Times are summed over the ranks."
    yield f"In calls: {_time(total)}, of which {_time(total - waiting)} moving and {_time(waiting)} waiting."
    yield from _table(
        ["Call", "Size up to", "Calls", "Time", "Moving", "Waiting"],
        [
            [plain(name), _size(size), f"{t.calls:,}", *map(_time, (t.total, t.total - t.waiting, t.waiting))]
            for (name, size), t in sorted(accounts.by_call.items(), key=lambda item: -item[1].total)
        ],
    )
    yield from _table(
        ["Rank", "Moving", "Waiting", "Waited for"],
        [
            [names.get(p, "?"), *map(_time, (times[p].total - times[p].waiting, times[p].waiting, caused[p]))]
            for p in sorted(caused, key=lambda p: -caused[p])
        ],
    )
    if slowest is not None:
        share = f"{_time(caused[slowest])}, {caused[slowest] / waiting:.0%} of all waiting"
        yield f"\nThe others waited most for {names.get(slowest, '?')}: {share}."


def _omissions(accounts: Accounts, reader: Reader) -> list[str]:
    omissions = [f"{name} is cut short" for name in reader.cut_short]
    for name, ranks in reader.absent_ranks():
        listing = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
        omissions.append(f"{name} lacks rank{'s' * (len(ranks) > 1)} {listing}; give every host's file")
    omissions += [f"{reader.names.get(process, '?')} has dropped calls" for process in reader.gaps]
    if accounts.incomplete:
        omissions.append(f"{accounts.incomplete:,} of the collectives lack the call of some rank")
    return omissions


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
def report(paths: tuple[str, ...]) -> None:
    """Show where the time of a trace went. Give each host's file, if they wrote their own."""
    accounts = Accounts(reader := Reader())
    try:
        for call in heapq.merge(*map(reader.calls_in, paths), key=lambda call: call.began):
            accounts.add(call)
    except errors.Error as error:
        raise click.ClickException(str(error)) from error
    accounts.close()
    if omissions := _omissions(accounts, reader):
        shown = omissions[:_MAX_ROWS] + [f"and {len(omissions) - _MAX_ROWS} more"] * (
            len(omissions) > _MAX_ROWS
        )
        click.echo("\n  ".join(["The trace is incomplete, and so are these sums:", *shown]) + "\n")
    click.echo("\n".join(_lines(accounts, reader.names)) if accounts.by_call else "the trace has no calls")
