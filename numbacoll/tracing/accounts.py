"""`Accounts`: where a trace's time went, by call and by rank.

In a collective, a rank waits from its own arrival until the last rank's, and that rank is the one waited
for. A message knows its own wait. The rest of a call's time is moving.
"""

import collections
import math
from dataclasses import dataclass

from .reading import Reader, TracedCall

_MAX_OPEN = 1 << 20  # collectives that some of their ranks have not been read for


@dataclass
class Time:
    """In microseconds."""

    calls: int = 0
    total: float = 0.0
    waiting: float = 0.0


def _size_class(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


class Accounts:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.by_call = collections.defaultdict[tuple[str, int], Time](Time)  # with its size, rounded up
        self.by_process = collections.defaultdict[int, Time](Time)
        self.began, self.ended = math.inf, -math.inf
        self.incomplete = 0  # the collectives that some of their ranks have no call for
        self._caused = collections.defaultdict[tuple[str, int], float](float)
        self._open = collections.OrderedDict[tuple[str, int], list[TracedCall]]()

    def _book(self, call: TracedCall, waited: float, peer: int | None) -> None:
        waited = min(waited, call.length)
        for time in (self.by_call[call.name, _size_class(call.size)], self.by_process[call.place.process]):
            time.calls, time.total, time.waiting = (
                time.calls + 1,
                time.total + call.length,
                time.waiting + waited,
            )
        if peer is not None:
            self._caused[call.place.communicator, peer] += waited

    def _tally(self, calls: list[TracedCall]) -> None:
        self.incomplete += len(calls) < calls[0].place.size
        last = max(calls, key=lambda call: call.began)
        for call in calls:
            self._book(call, last.began - call.began, last.place.rank)

    def add(self, call: TracedCall) -> None:
        self.began, self.ended = min(self.began, call.began), max(self.ended, call.began + call.length)
        if not call.number:
            return self._book(call, call.length if call.failed else call.waited, call.peer)
        calls = self._open.setdefault(key := (call.place.communicator, call.number), [])
        calls.append(call)
        if len(calls) >= call.place.size:
            self._tally(self._open.pop(key))
        elif len(self._open) > _MAX_OPEN:
            self._tally(self._open.popitem(last=False)[1])

    def close(self) -> None:
        while self._open:
            self._tally(self._open.popitem()[1])

    def waited_for(self) -> dict[int, float]:
        """Give by process how long the others waited for it, in all."""
        caused = dict.fromkeys(self.by_process, 0.0)
        for place, time in self._caused.items():
            if (process := self._reader.processes.get(place)) is not None:
                caused[process] = caused.get(process, 0) + time
        return caused

    def slowest(self) -> int | None:
        """Find the rank that held the others up.

        A rank's own waiting is taken off, so that in a chain it is the first that is named.
        """
        net = {
            process: time - self.by_process[process].waiting for process, time in self.waited_for().items()
        }
        return max(net, key=net.__getitem__) if any(self.waited_for().values()) else None
