"""Finding ranks that wait for each other in a cycle, from what each says of its own wait.

A rank's account is of one moment. If two accounts agree on how many records have passed between their ranks,
none was under way, so neither wait can end before the other has. A slow rank or network gives no cycle.
"""

from collections.abc import Awaitable, Callable, Mapping

from .stall_diagnosis import Activity

Accounts = Mapping[int, Activity | None]


def _precedence(rank: int, doing: Activity) -> tuple[int, int]:
    """A cycle is left for its first rank to find. In a scrambled order, the others give up soon."""
    return doing.entered, rank * 0x9E3779B1 % 2**32


class _Graph:
    """Of the ranks that are stuck, if all that have not been asked yet are."""

    def __init__(self, accounts: Accounts, me: int, mine: Activity) -> None:
        self._asked = accounts.keys()
        self.stuck = {
            rank: doing
            for rank, doing in accounts.items()
            if doing and doing.counts is not None and not doing.failure
            if doing.needs is None or _precedence(rank, doing) >= _precedence(me, mine)
        }
        self._counts = {
            (rank, peer): (sent, heard)
            for rank, doing in self.stuck.items()
            for peer, sent, heard in doing.counts or ()
        }
        while free := [rank for rank in self.stuck if not self.awaited_by(rank)]:
            self.stuck = {rank: doing for rank, doing in self.stuck.items() if rank not in free}

    def _holds_up(self, peer: int, rank: int) -> bool:
        is_quiet = self._counts.get((rank, peer), (0, 0)) == self._counts.get((peer, rank), (0, 0))[::-1]
        return peer not in self._asked or (peer in self.stuck and is_quiet)

    def awaited_by(self, rank: int) -> list[int]:
        doing = self.stuck[rank]
        if doing.needs is None:
            return [peer for peer, other in self.stuck.items() if other.entered < doing.entered]
        return next((group for group in doing.needs if all(self._holds_up(p, rank) for p in group)), [])

    def unasked(self) -> list[int]:
        return sorted({peer for rank in self.stuck for peer in self.awaited_by(rank)} - self._asked)

    def cycle(self) -> dict[int, list[int]]:
        """Each rank's awaited ones, without the ranks that only wait for the cycle."""
        edges = {rank: self.awaited_by(rank) for rank in sorted(self.stuck)}
        while outside := edges.keys() - {peer for peers in edges.values() for peer in peers}:
            edges = {rank: peers for rank, peers in edges.items() if rank not in outside}
        return edges


async def find(
    me: int, mine: Activity, ask: Callable[[list[int]], Awaitable[Accounts]]
) -> dict[int, tuple[Activity, list[int]]]:
    """For a rank that waits for a message. Each rank of a cycle, with its wait; none if there is no cycle."""
    accounts: dict[int, Activity | None] = {me: mine}
    while me in (graph := _Graph(accounts, me, mine)).stuck:
        if not (ranks := graph.unasked()[: len(accounts)]):
            return {rank: (graph.stuck[rank], peers) for rank, peers in graph.cycle().items()}
        accounts |= {**dict.fromkeys(ranks), **await ask(ranks)}
    return {}
