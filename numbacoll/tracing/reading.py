"""Reading a trace, event by event, and noting what it lacks."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbacoll_tracker.protocol import MAX_WORLD, plain

from ..errors import Error
from .file import FORMAT
from .parsing import CutShort, events_in


class TracePlace(NamedTuple):
    """Of a track: whose it is, and in which communicator."""

    process: int
    communicator: str
    rank: int
    size: int


class TracedCall(NamedTuple):
    """Times are in microseconds."""

    began: float
    length: float
    name: str
    size: int
    number: int  # of a collective; otherwise 0
    waited: float  # by a message
    peer: int | None
    failed: bool
    place: TracePlace


class Reader:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by process
        self.processes: dict[tuple[str, int], int] = {}  # by communicator and rank
        self.cut_short: list[str] = []  # the files that are
        self.gaps = collections.Counter[int]()  # by process: how often it has dropped calls
        self._communicators: dict[str, tuple[str, int]] = {}  # each one's name and size
        self._places: dict[tuple[int, int], TracePlace] = {}

    def _take(self, event: dict[str, Any]) -> TracedCall | None:
        about = event["args"]
        if event["ph"] == "X":
            peer = about.get("for")
            return TracedCall(
                float(event["ts"]),
                float(event["dur"]),
                str(event["name"]),
                int(about["bytes"]),
                int(about.get("n", 0)),
                float(about.get("waited", 0)),
                None if peer is None else int(peer),
                "failed" in about,
                self._places[event["pid"], event["tid"]],
            )
        if event["name"] == "process_name":
            self.names[int(event["pid"])] = plain(str(about["name"]))
        elif event["name"] == "thread_name":
            place = TracePlace(
                int(event["pid"]), str(about["communicator"]), int(about["rank"]), int(about["size"])
            )
            if (event["pid"], event["tid"]) in self._places:
                raise Error("it has calls that have been read already; give each trace once")
            if not 0 <= place.rank < place.size <= MAX_WORLD:
                raise ValueError
            self._places[event["pid"], event["tid"]] = place
            name = plain(str(about["name"])).partition(", as rank")[0]
            self._communicators.setdefault(place.communicator, (name, place.size))
            self.processes[place.communicator, place.rank] = place.process
        elif event["name"] == "gap":
            self.gaps[int(event["pid"])] += 1
        elif event["name"] == "numbacoll" and about["format"] != FORMAT:
            raise Error(
                plain(f"its format is {about['format']}, from release {about['release']}; upgrade numbacoll")
            )
        return None

    def calls_in(self, path: str) -> Iterator[TracedCall]:
        """Yield a file's calls. With "-" it is standard input."""
        count, name = 0, plain(path)
        try:
            with open(0 if path == "-" else path, "rb") as file:
                for event in events_in(file):
                    if not count and event["name"] != "numbacoll":
                        raise ValueError
                    if call := self._take(event):
                        yield call
                    count += 1
        except CutShort:
            self.cut_short.append(name)
        except (OSError, Error) as error:
            raise Error(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            if count:
                raise Error(f"cannot read {name}: event {count + 1} is not one of a trace") from None
        if not count:
            raise Error(f"cannot read {name}: it is not a trace that numbacoll has written")

    def absent_ranks(self) -> list[tuple[str, list[int]]]:
        """Give the ranks that no file has told of, with their communicator's name."""
        return [
            (name, absent)
            for communicator, (name, size) in self._communicators.items()
            if (absent := [rank for rank in range(size) if (communicator, rank) not in self.processes])
        ]
