"""Finds ranks that wait for each other in a cycle, from what each says of its own wait. It does no I/O.

A rank's account is of one moment. If two accounts agree on how many records have passed between their ranks,
none was under way, so neither wait can end before the other has. A slow rank or network gives no cycle.
The waits may be in different communicators of one world, so ranks are numbered as in the world.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from numbacoll_tracker.protocol import Message, ProtocolError

from .stall_diagnosis import Counts, Needs


class Account(NamedTuple):
    """A wait that nothing else in its process can end."""

    communicator: str
    label: str
    where: str
    entered: int  # the collectives that it has begun there
    needs: Needs | None  # None if it waits in the last of those
    awaited: int  # a rank that it is held up by
    is_alone: bool  # the process has no other thread, so its other communicators stand still too
    called: dict[str, int]  # by communicator: the collectives that it has called, started ones included
    counts: dict[str, Counts]  # of those that had no thread at work on their messages

    @classmethod
    def parse(cls, reply: Message) -> "Account | None":
        try:
            return cls(**reply) if reply else None
        except TypeError as error:
            raise ProtocolError("malformed account") from error


Accounts = Mapping[int, Account | None]


def _precedence(rank: int, account: Account) -> tuple[bool, int, int]:
    """Order the ranks. A cycle is left for its first to find; in a scrambled order, the rest give up soon."""
    return account.needs is None, account.entered, rank * 0x9E3779B1 % 2**32


class _Graph:
    """It holds the ranks that are stuck, if all that have not been asked yet are."""

    def __init__(self, accounts: Accounts, me: int, mine: Account) -> None:
        self._accounts = accounts
        self.stuck = {
            rank: account
            for rank, account in accounts.items()
            if account and (account.needs is None or _precedence(rank, account) >= _precedence(me, mine))
        }
        self._counts = {
            (communicator, rank, peer): (sent, heard)
            for rank, account in self.stuck.items()
            for communicator, counts in account.counts.items()
            for peer, sent, heard in counts
        }
        while free := [rank for rank in self.stuck if not self.awaited_by(rank)]:
            self.stuck = {rank: account for rank, account in self.stuck.items() if rank not in free}

    def _holds_up(self, peer: int, rank: int) -> bool:
        if peer not in self._accounts:
            return True
        mine, other = self.stuck[rank], self.stuck.get(peer)
        where = mine.communicator
        if not other or not (other.is_alone or other.communicator == where):
            return False
        if mine.needs is None:
            return other.called.get(where, mine.entered) < mine.entered
        is_quiet = (
            self._counts.get((where, rank, peer), (0, 0))
            == self._counts.get((where, peer, rank), (0, 0))[::-1]
        )
        return where in other.counts and is_quiet

    def _late_rank(self, rank: int) -> int:
        """Follow a collective's waiters to a rank that is not known to be among them."""
        mine, seen = self.stuck[rank], set()
        while rank not in seen and (other := self._accounts.get(rank)):
            if (other.communicator, other.entered, other.needs) != (mine.communicator, mine.entered, None):
                break
            seen.add(rank)
            rank = other.awaited
        return rank

    def awaited_by(self, rank: int) -> list[int]:
        if (needs := self.stuck[rank].needs) is None:
            return sorted(peer for peer in {*self.stuck, self._late_rank(rank)} if self._holds_up(peer, rank))
        return next((group for group in needs if all(self._holds_up(peer, rank) for peer in group)), [])

    def unasked(self) -> dict[int, str]:
        """Give the ranks to ask next, each with a communicator in which it is waited for."""
        return {
            peer: account.communicator
            for rank, account in self.stuck.items()
            for peer in self.awaited_by(rank)
            if peer not in self._accounts
        }

    def cycle(self) -> dict[int, list[int]]:
        """Give each rank's awaited ones, without the ranks that only wait for the cycle."""
        edges = {rank: self.awaited_by(rank) for rank in sorted(self.stuck)}
        while outside := edges.keys() - {peer for peers in edges.values() for peer in peers}:
            edges = {rank: peers for rank, peers in edges.items() if rank not in outside}
        return edges


Cycle = dict[int, tuple[Account, list[int]]]


async def find(me: int, mine: Account, ask: Callable[[dict[int, str]], Awaitable[Accounts]]) -> Cycle:
    """Give each rank of a cycle that this one waits for, with its wait and its awaited ranks; or none."""
    accounts: dict[int, Account | None] = {me: mine}
    while me in (graph := _Graph(accounts, me, mine)).stuck:
        if not (ranks := dict(sorted(graph.unasked().items())[: len(accounts)])):
            return {rank: (graph.stuck[rank], peers) for rank, peers in graph.cycle().items()}
        accounts |= {**dict.fromkeys(ranks), **await ask(ranks)}
    return {}
