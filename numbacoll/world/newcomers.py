"""Both ends of letting a newcomer in: where it waits, and rank 0's invitation.

The tracker only tells rank 0 who is waiting. An invitation states the job's terms, and is answered with a
refusal or with an address for the next world. The decision follows; if none does, the newcomer waits on.
"""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import Future
from typing import NamedTuple

from numbacoll_tracker import protocol
from numbacoll_tracker.client import Client, Reminder
from numbacoll_tracker.handshake import world_key
from numbacoll_tracker.membership import Member, Newcomer
from numbacoll_tracker.protocol import Message, ProtocolError, Refused, field, plain

from ..control import dialling
from ..control.agreement import Decision
from ..control.channel import TICK, Channel, reason_for
from ..control.node import Node
from ..control.wire import PEER_ERRORS, Wire
from ..errors import RendezvousError
from ..system.resources import Shortage

Terms = dict[str, str]  # what `elastic` was given, by name; empty for a job that calls `grow` itself

_ANSWER_SECONDS = 1.0  # for which a silent newcomer may hold the job up
_FIRST_PAUSE = 2.0  # before it is invited again; that doubles each time


def _difference(ours: Terms, theirs: Terms) -> str:
    if bool(ours) != bool(theirs):
        return f"only {'this worker' if ours else 'the job'} runs in nc.elastic"
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return f"{name} is {ours.get(name, 'absent')} here, but {theirs.get(name, 'absent')} in the job"
    return ""


class Admission(NamedTuple):
    node: Node  # which has its place
    parent_ranks: list[int | None]
    job_identity: str


class WaitingRoom:
    def __init__(self, node: Node, ticket: bytes, terms: Terms, backend: str) -> None:
        """Prepare to be invited. `node` is the one that the tracker knows.

        Each invitation gets another, which can go with it.
        """
        self._node, self._terms, self._backend = node, terms, backend
        self._admission: Future[Admission] = Future()
        self._turn = asyncio.Lock()
        node.place(0, 1, ticket, {})
        node.handlers["invite"], node.on_trouble = self._on_invite, self._refuse
        node.open()

    def _refuse(self, error: BaseException) -> None:
        if not self._admission.done():
            self._admission.set_exception(RendezvousError(f"this worker cannot join the job: {error}"))

    def _objection(self, invitation: Message) -> str:
        if self._backend == "shm" and field(invitation, "machine", str) != self._node.member.machine:
            return "backend 'shm' needs one host, but it shares no memory with the job's ranks"
        return plain(_difference(self._terms, field(invitation, "terms", dict)))

    async def _on_invite(self, peer: Wire, invitation: Message) -> None:
        if objection := self._objection(invitation):
            await peer.send({"error": objection})
            return self._refuse(Refused(objection))
        async with self._turn:
            if self._admission.done():
                return None
            with contextlib.ExitStack() as undo:
                try:
                    node = undo.enter_context(contextlib.closing(Node(self._node.endpoint)))
                except (OSError, RuntimeError) as error:
                    return self._refuse(Refused(f"it cannot listen: {reason_for(error)}"))
                await peer.send({"member": node.member})
                decision = Decision.parse(news := await peer.receive())
                decision.place(node, field(news, "key", int))
                ranks = [key if key < field(news, "old_size", int) else None for key in decision.members]
                self._admission.set_result(Admission(node, ranks, field(news, "job", str)))
                undo.pop_all()
        return None

    def wait(self, tracker: Client, job: str, timeout: float | None) -> Admission:
        """Wait to be let in, and then stop listening for invitations.

        It raises the tracker's errors as they are.
        """
        deadline, reminder = time.monotonic() + (timeout or float("inf")), Reminder()
        waiting = f"job {job!r} has not let this newcomer in; it is full, or has not called grow()"
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    return self._admission.result(TICK)
                if not self._turn.locked() and not self._admission.done():
                    tracker.check_ticket()
                if time.monotonic() > deadline:
                    raise RendezvousError(f"after {timeout:g} s, {waiting}")
                if reminder.is_due():
                    reminder.say(waiting)
        except BaseException:
            self._admission.add_done_callback(_give_back)
            raise
        finally:
            self._node.close()


def _give_back(admission: Future[Admission]) -> None:
    if not admission.exception():
        admission.result().node.close()


class JoiningWorker(NamedTuple):
    """A newcomer that has accepted, and is waiting for the decision."""

    member: Member
    peer: Wire


class Reception:
    """Every rank of an elastic job has one, since any may become rank 0."""

    def __init__(self, tracker: Client | None, terms: Terms) -> None:
        self._tracker, self._terms = tracker, terms
        self._pauses: dict[bytes, tuple[float, float]] = {}  # by ticket: when it ends, and its length

    def waiting(self) -> list[Newcomer]:
        """List the newcomers that rank 0 is to invite now."""
        listed = self._tracker.newcomers() if self._tracker else []
        if not self._pauses:
            return listed
        self._pauses = {n.ticket: self._pauses[n.ticket] for n in listed if n.ticket in self._pauses}
        return [n for n in listed if self._pauses.get(n.ticket, (0, 0))[0] < time.monotonic()]

    async def _invite(self, channel: Channel, newcomer: Newcomer, joiners: list[JoiningWorker]) -> None:
        node, seconds = channel.node, min(_ANSWER_SECONDS, (channel.timeout or float("inf")) / 2)
        assert node.endpoint
        address, key = (
            node.server.nearest_address(newcomer.member),
            world_key(node.endpoint.token, newcomer.ticket),
        )
        invitation = {"op": "invite", "terms": self._terms, "machine": node.member.machine}
        try:
            with contextlib.ExitStack() as undo:
                async with asyncio.timeout(seconds):
                    peer = undo.enter_context(
                        contextlib.closing(await dialling.dial(address, key, invitation))
                    )
                    reply = protocol.accepted(await peer.receive())
                joiners.append(JoiningWorker(Member.parse(reply.get("member")), peer))
                undo.pop_all()
        except (*PEER_ERRORS, Shortage) as error:
            pause = 2 * self._pauses.get(newcomer.ticket, (0, _FIRST_PAUSE / 2))[1]
            self._pauses[newcomer.ticket] = time.monotonic() + pause, pause
            reason = error if isinstance(error, Refused | ProtocolError | Shortage) else "it does not answer"
            channel.job.tell(
                "refusal", f"a newcomer ({newcomer.member}) is left out: {reason}", logging.WARNING
            )

    def invite(self, channel: Channel, room: int, joiners: list[JoiningWorker]) -> None:
        """Fill `joiners`, in the order of their coming. The caller must `dismiss` them in the end."""

        async def invite_all(chosen: list[Newcomer]) -> None:
            accepted: list[list[JoiningWorker]] = [[] for _ in chosen]
            try:
                await asyncio.gather(*(self._invite(channel, *pair) for pair in zip(chosen, accepted)))
            finally:
                joiners.extend(joiner for one in accepted for joiner in one)

        if chosen := self.waiting()[: max(room, 0)]:
            channel.node.post(invite_all(chosen)).result()


def announce(channel: Channel, joiners: list[JoiningWorker], decision: Decision) -> None:
    """Tell the joiners the decision, over the old world's `channel`.

    One that is not in it waits on, once it is dismissed.
    """

    async def tell() -> None:
        news = decision.message() | {"old_size": channel.size, "job": channel.job.identity}
        for key, joiner in enumerate(joiners, channel.size):
            with contextlib.suppress(*PEER_ERRORS):  # forming will find it gone
                if key in decision.members:
                    await joiner.peer.send(news | {"key": key})

    channel.node.post(tell()).result()


def dismiss(joiners: list[JoiningWorker]) -> None:
    for joiner in joiners:
        joiner.peer.close()
