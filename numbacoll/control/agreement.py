"""How the survivors of a failure agree on who is left, though more may die meanwhile.

The lowest rank that is not gone coordinates. Each other survivor offers it a fresh address and
waits for the decision. The coordinator watches every rank until it has offered, is gone, or
reports the decision of an earlier coordinator, which then stands. A rank hangs up on one
coordinator before it offers to the next, so it never takes part in two decisions.

`grow` goes the same way, so that a death in the middle of it needs no rules of its own.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, ProtocolError, field

from .liveness import Liveness
from .node import Node
from .wire import PEER_ERRORS, Wire

_RECHECK_SECONDS = 2.5  # to reach a rank that has been reported lost; time for one repeated SYN
_QUIET_SECONDS = 0.1  # with no offer, after which the rest are probed; a probe costs as much as an offer
_LOOKAHEAD = 16  # candidates probed together, so that a lost host costs one wait and not one for each rank


class Decision(NamedTuple):
    world: bytes
    members: dict[int, Member]  # by old rank; newcomers count on from the old world's size

    def message(self) -> Message:
        return {"world": self.world, "members": sorted(self.members.items())}

    def place(self, node: Node, key: int) -> None:
        node.place(
            list(self.members).index(key),
            len(self.members),
            self.world,
            dict(enumerate(self.members.values())),
        )

    @classmethod
    def parse(cls, message: Message) -> "Decision":
        try:
            members = {int(rank): Member.parse(member) for rank, member in field(message, "members", list)}
        except (TypeError, ValueError) as error:
            raise ProtocolError("malformed decision") from error
        return cls(field(message, "world", bytes), members)


class Agreement:
    def __init__(self, node: Node, liveness: Liveness) -> None:
        self.node, self._liveness = node, liveness
        self._decision: asyncio.Future[Decision] = node.loop.create_future()
        self._offers: dict[int, Member] = {}
        self._growing: set[int] = set()  # those whose offers come from `grow`
        self._gone: set[int] = set()
        self._probes: dict[int, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        node.handlers["shrink"] = self._on_shrink

    def _decide(self, decision: Decision) -> None:
        if not self._decision.done():
            self._decision.set_result(decision)
        self._changed.set()

    def _take_offer(self, rank: int, member: Member, grows: object) -> None:
        self._offers[rank] = member
        (self._growing.add if grows else self._growing.discard)(rank)
        self._changed.set()

    async def _on_shrink(self, peer: Wire, request: Message) -> None:
        """Answer an offer, or a probe that has no member, with the decision when there is one."""
        if request.get("member") is not None:
            self._take_offer(self.node.caller(request), Member.parse(request["member"]), request.get("grows"))
        await peer.send((await asyncio.shield(self._decision)).message())

    async def _call(self, rank: int, member: Member | None) -> None:
        timeout = _RECHECK_SECONDS if rank in self._liveness.lost else 0
        try:
            grows = self.node.rank in self._growing
            reply = await self.node.ask(rank, "shrink", timeout=timeout, member=member, grows=grows)
            self._decide(Decision.parse(reply))
        except PEER_ERRORS:
            self._gone.add(rank)
            self._changed.set()

    def _probe(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self._gone and (rank not in self._probes or self._probes[rank].done()):
                self._probes[rank] = self.node.spawn(self._call(rank, None))

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _undecided(self) -> list[int]:
        return [rank for rank in range(self.node.size) if rank not in self._offers and rank not in self._gone]

    async def agree(self, member: Member, joiners: Sequence[Member] | None = None) -> Decision:
        """Give the decision on who is in the next world. In `grow` there is a list of `joiners`.

        The coordinator's come in, if every survivor is growing.
        """
        me = self.node.rank
        self._take_offer(me, member, joiners is not None)
        for candidate in range(me):
            if candidate in self._gone or self._decision.done():
                continue
            if candidate in self._liveness.lost:
                self._probe(range(candidate + 1, min(me, candidate + _LOOKAHEAD)))
            offer = self.node.spawn(self._call(candidate, member))
            while candidate not in self._gone and not self._decision.done():
                await self._next_change()
            offer.cancel()
        if not self._decision.done():
            self._probe(self._liveness.lost - {me})
            while undecided := not self._decision.done() and self._undecided():
                try:
                    async with asyncio.timeout(_QUIET_SECONDS):
                        await self._next_change()
                except TimeoutError:
                    self._probe(undecided)
            survivors = {
                rank: offer for rank, offer in sorted(self._offers.items()) if rank not in self._gone
            }
            if joiners and self._growing >= survivors.keys():
                survivors |= dict(enumerate(joiners, self.node.size))
            self._decide(Decision(os.urandom(16), survivors))
        return self._decision.result()
