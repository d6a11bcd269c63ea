"""`Job`: what one rank's communicators share, from `init` through every `split`, `shrink` and `grow`."""

import contextlib
import logging
import threading
import weakref
from typing import Any, Protocol

from numbacoll_tracker.protocol import Message, plain

from ..system.resources import Shortage
from . import stall_diagnosis
from .node import Node
from .stall_diagnosis import Activity
from .wire import Wire

log = logging.getLogger("numbacoll")


class _Channel(Protocol):
    node: Node
    identity: str
    label: str
    is_superseded: bool
    waits: Any
    status: Any
    after_goodbye: contextlib.ExitStack

    def abort(self, reason: str) -> object: ...

    def activity(self) -> Activity: ...

    def is_held_up(self) -> bool: ...


_initiators: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()  # the threads that have joined a job


def _users_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not thread.name.startswith("numbacoll-")]


class Job:
    def __init__(self, name: str) -> None:
        self.name = name
        self.identity = ""  # that of its first world
        self.channels: list[_Channel] = []
        self._told: set[str] = set()
        self._initiator, self._older_threads = (
            threading.current_thread(),
            weakref.WeakSet(threading.enumerate()),
        )
        _initiators.add(self._initiator)

    def has_one_thread(self) -> bool:
        """Tell whether the process has only one thread that is not numbacoll's own."""
        return len(_users_threads()) == 1

    def likely_threads(self) -> list[threading.Thread]:
        """List the threads that may well use the job: the one that joined it, and those started since."""
        return [
            thread
            for thread in _users_threads()
            if thread is self._initiator or not (thread in self._older_threads or thread in _initiators)
        ]

    def adopt(self, channel: _Channel) -> None:
        """Keep a channel in the job's list until it has closed."""
        self.identity = self.identity or channel.identity
        self.channels.append(channel)
        channel.after_goodbye.callback(self.channels.remove, channel)

    def mark(self, event: str, text: str) -> None:
        """Mark an event in the trace, if there is one."""

    def tell(self, event: str, text: str, level: int = logging.INFO) -> None:
        """Log an event, but only to a log that the user has set up, since an exception tells of a failure
        too.
        """
        self.mark(event, text)
        if log.hasHandlers():
            log.log(level, "job %r: %s", self.name, "; ".join(plain(s.strip()) for s in text.splitlines()))

    def warn_once(self, event: str, text: str, always: bool = False) -> None:
        """Tell of the first such event. If `always`, it goes to standard error where there is no log."""
        if event not in self._told:
            self._told.add(event)
            self.tell(event, text, logging.WARNING)
            if always and not log.hasHandlers():
                log.warning("numbacoll: %s", text)

    def spread_failures(self) -> None:
        """Tell the ranks of any communicator that an exception has hit while another was advancing it."""
        for channel in list(self.channels):
            if channel.status.failed.value:
                channel.abort("a call was interrupted")

    def others(self, channel: _Channel) -> list[_Channel]:
        return [other for other in list(self.channels) if other is not channel and not other.is_superseded]

    async def on_query(self, peer: Wire, request: Message) -> None:
        with contextlib.suppress(Shortage):  # being asked fails no job
            await peer.send(await self.query(request))

    async def query(self, request: Message) -> Message:
        """Answer `status` with this rank's communicators, or with what all ranks of the one to `survey` are
        doing.
        """
        channels = {channel.identity: channel for channel in list(self.channels) if not channel.is_superseded}
        if "survey" not in request:
            listed = [[identity, channel.label] for identity, channel in channels.items()]
            return {"job": self.name, "identity": self.identity, "communicators": listed}
        if not (channel := channels.get(str(request["survey"]))):
            return {"error": "it has closed"}
        node, members = channel.node, dict(channel.node.members)
        answers = await stall_diagnosis.survey(
            {rank: node.destination(rank) for rank in members}, node.server.key
        )
        ranks = [[rank, members[rank], doing and doing._asdict()] for rank, doing in answers.items()]
        return {"world_size": node.size, "ranks": ranks}
