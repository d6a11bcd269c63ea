"""Reads `--hosts`, and hostfiles in Open MPI's and MPICH's forms."""

import re
from collections.abc import Iterable
from pathlib import Path

from .group import MAX_LOCAL_RANKS

MAX_HOSTS = 1024
_MAX_BYTES = 1 << 20
_NAME = r"(?P<user>\w[\w.-]*@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]+)\])"
_HOST = re.compile(rf"{_NAME}(?::(?P<count>\d+))?|(?P<bare>[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*)", re.ASCII)
_COUNTS, _LIMITS = ("slots", "cpu", "count"), ("max_slots", "max-slots")

Hosts = dict[str, int]  # the ranks on each, in their order


def _entry(text: str) -> tuple[str, int | None]:
    first, *options = re.sub(r"\s*=\s*", "=", text).split()
    if not (match := _HOST.fullmatch(first)):
        raise ValueError(f"{first!r:.80} is not a host; write NAME, NAME:RANKS or NAME slots=RANKS")
    values = dict(option.partition("=")[::2] for option in options)
    for key, value in values.items():
        if key not in _COUNTS + _LIMITS or not value.isdecimal():
            raise ValueError(f"{f'{key}={value}'!r:.80} is not understood; write slots=RANKS")
    count = next((values[key] for key in _COUNTS if key in values), match["count"])
    count = count or next(iter(values.values()), None)  # Open MPI takes a limit alone for the count
    name = (match["user"] or "") + (match["name"] or match["ipv6"] or match["bare"])
    return name, None if count is None else int(count)


def _hosts(entries: Iterable[tuple[str, str]], default: int | None) -> Hosts:
    """Add up the entries, each of which comes with its place. A host that is given twice gets the sum."""
    hosts, has_default = Hosts(), False
    for place, text in entries:
        try:
            name, count = _entry(text)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        hosts[name] = hosts.get(name, 0) + ((default or 1) if count is None else count)
        has_default |= count is None
        if hosts[name] > MAX_LOCAL_RANKS or len(hosts) > MAX_HOSTS:
            raise ValueError(
                f"{place}: the limits are {MAX_HOSTS} hosts, and {MAX_LOCAL_RANKS} ranks on each"
            )
    if not any(hosts.values()):
        raise ValueError("no host has any ranks")
    if default and not has_default:
        raise ValueError("-n gives the ranks of each host that has no count of its own, and all have one")
    return {name: count for name, count in hosts.items() if count}


def from_option(text: str, default: int | None) -> Hosts:
    return _hosts((("--hosts", entry) for entry in text.split(",") if entry.strip()), default)


def from_file(path: str, default: int | None) -> Hosts:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path!r}: {error.strerror}") from error
    if len(text) > _MAX_BYTES:
        raise ValueError(f"the hostfile {path!r} is past the limit of {_MAX_BYTES} characters")
    lines = enumerate((line.partition("#")[0] for line in text.split("\n")), 1)
    return _hosts(((f"{path!r}, line {number}", line) for number, line in lines if line.strip()), default)
