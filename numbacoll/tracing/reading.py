"""Reading a trace, line by line, so that its size does not matter."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbacoll_tracker.protocol import plain

from ..errors import Error
from .file import FORMAT, MAX_LINE, OPENING

_decode = json.JSONDecoder(parse_constant=int).decode  # so that NaN is an error


class Place(NamedTuple):
    """Of a lane: whose it is, and in which communicator."""

    process: int
    communicator: str
    rank: int
    size: int


class Call(NamedTuple):
    """Times are in microseconds."""

    began: float
    length: float
    name: str
    size: int
    number: int  # of a collective; otherwise 0
    waited: float  # by a message
    peer: int | None
    failed: bool
    place: Place


class Reader:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by process
        self.processes: dict[tuple[str, int], int] = {}  # by communicator and rank
        self._places: dict[tuple[int, int], Place] = {}

    def _take(self, event: dict[str, Any]) -> Call | None:
        about = event["args"]
        if event["ph"] == "X":
            peer = about.get("for")
            return Call(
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
            place = Place(
                int(event["pid"]), str(about["communicator"]), int(about["rank"]), int(about["size"])
            )
            self._places[event["pid"], event["tid"]] = place
            self.processes[place.communicator, place.rank] = place.process
        elif event["name"] == "numbacoll" and about["format"] != FORMAT:
            raise Error(
                plain(f"its format is {about['format']}, from release {about['release']}; upgrade numbacoll")
            )
        return None

    def calls_in(self, path: str) -> Iterator[Call]:
        """The last line may be torn, by a rank that was killed or is writing now."""
        number = 1
        try:
            with open(path, "rb") as file:
                if file.read(len(OPENING)) != OPENING:
                    raise Error("it is not a trace that numbacoll has written")
                file.seek(2)
                while line := file.readline(MAX_LINE):
                    number += 1
                    try:
                        event = _decode(line.rstrip(b",\n").decode())
                    except ValueError:
                        if file.read(3).strip(b"]\n"):
                            raise
                        return
                    if call := self._take(event):
                        yield call
        except (OSError, Error) as error:
            raise Error(f"cannot read {plain(path)}: {getattr(error, 'strerror', error)}") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise Error(f"cannot read {plain(path)}: line {number} is not one of a trace") from None
