"""Asking ranks what they are doing, and working out from the answers who holds a call up."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from numbacoll_tracker.protocol import Message, ProtocolError, field

from . import dialling
from .wire import PEER_ERRORS

ANSWER_SECONDS = 1.0
_AT_ONCE = 256


Needs = list[list[int]]  # a wait for messages ends once it has heard from some rank of each group
Counts = list[list[int]]  # for each peer of messages: its rank, and the records sent to it and heard from it


def _table(reply: Message, name: str, width: int | None = None) -> list[list[int]] | None:
    rows = field(reply, name, list, None)
    for row in rows or ():
        if not isinstance(row, list) or not set(map(type, row)) <= {int} or width not in (None, len(row)):
            raise ProtocolError(f"malformed {name}")
    return rows


class Activity(NamedTuple):
    entered: int  # collectives begun
    call: str | None = None  # the one that it has been waiting in for a while
    needs: Needs | None = None  # None for a collective
    counts: Counts | None = None  # None if the rank may still do something else
    failure: str | None = None
    elsewhere: str | None = None  # its wait in another communicator of the job
    algorithm: str | None = None  # of a collective

    @classmethod
    def parse(cls, reply: Message) -> "Activity":
        return cls(
            field(reply, "entered", int),
            field(reply, "call", str, None),
            _table(reply, "needs"),
            _table(reply, "counts", 3),
            field(reply, "failure", str, None),
            field(reply, "elsewhere", str, None),
            field(reply, "algorithm", str, None),
        )

    @property
    def wait(self) -> str:
        """For one with a `call`."""
        return str(self.call) if self.needs is not None else f"#{self.entered}: {self.call}"


async def survey(
    destinations: Mapping[int, tuple[dialling.Address, int]], key: bytes, **fields: bool
) -> dict[int, Activity | None]:
    """Ask for each rank's activity. It is None for one that is silent, as when stopped or holding the GIL.

    The gone are left out.
    """
    answers: dict[int, Activity | None] = {}
    room = asyncio.Semaphore(_AT_ONCE)

    async def ask(rank: int) -> None:
        address, context = destinations[rank]
        async with room:
            with contextlib.suppress(*PEER_ERRORS):
                try:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        answers[rank] = Activity.parse(
                            await dialling.ask(address, key, {"op": "status", "context": context, **fields})
                        )
                except TimeoutError:
                    answers[rank] = None

    await asyncio.gather(*map(ask, destinations))
    return answers


def culprits(answers: Mapping[int, Activity | None], waiter: int) -> list[int]:
    """Whom `waiter` is held up by. A rank that is itself only waiting for another is passed over."""

    def awaited(rank: int) -> set[int]:
        doing = answers.get(rank)
        if doing is None or doing.call is None:
            return set()
        if doing.needs is not None:
            return set().union(*doing.needs) - {rank}
        return {r for r, other in answers.items() if other is None or other.entered < doing.entered}

    reached, frontier, ends = {waiter}, [waiter], set()
    while frontier:
        rank = frontier.pop()
        peers = awaited(rank)
        if not peers:
            ends.add(rank)
        frontier += peers - reached
        reached |= peers
    return sorted(ends - {waiter} or awaited(waiter))  # a cycle has no end
