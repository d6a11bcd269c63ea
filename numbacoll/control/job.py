"""`Job`: what one rank's communicators share, from `init` through every `split`, `shrink` and `grow`."""

import contextlib
import logging
from typing import Protocol

from numbacoll_tracker.protocol import Message, plain

from . import stall_diagnosis
from .node import Node
from .stall_diagnosis import Activity

log = logging.getLogger("numbacoll")


class _Channel(Protocol):
    node: Node
    identity: str
    label: str
    is_superseded: bool
    after_goodbye: contextlib.ExitStack

    def abort(self, reason: str) -> object: ...

    def activity(self) -> Activity: ...

    def is_held_up(self) -> bool: ...


class Job:
    def __init__(self, name: str) -> None:
        self.name = name
        self.identity = ""  # that of its first world
        self.channels: list[_Channel] = []
        self._told: set[str] = set()

    def adopt(self, channel: _Channel) -> None:
        """Until it has closed."""
        self.identity = self.identity or channel.identity
        self.channels.append(channel)
        channel.after_goodbye.callback(self.channels.remove, channel)

    def mark(self, event: str, text: str) -> None:
        """In the trace, if there is one."""

    def tell(self, event: str, text: str, level: int = logging.INFO) -> None:
        """Only to a log that the user has set up, since an exception tells of a failure too."""
        self.mark(event, text)
        if log.hasHandlers():
            log.log(level, "job %r: %s", self.name, "; ".join(plain(s.strip()) for s in text.splitlines()))

    def warn_once(self, event: str, text: str) -> None:
        if event not in self._told:
            self._told.add(event)
            self.tell(event, text, logging.WARNING)

    def others(self, channel: _Channel) -> list[_Channel]:
        return [other for other in list(self.channels) if other is not channel and not other.is_superseded]

    async def query(self, request: Message) -> Message:
        """For `status`: this rank's communicators, or what all ranks of the one to `survey` are doing."""
        channels = {channel.identity: channel for channel in list(self.channels) if not channel.is_superseded}
        if "survey" not in request:
            listed = [[identity, channel.label] for identity, channel in channels.items()]
            return {"job": self.name, "identity": self.identity, "communicators": listed}
        if not (channel := channels.get(str(request["survey"]))):
            return {"error": "it has closed"}
        node, members = channel.node, dict(channel.node.members)
        answers = await stall_diagnosis.survey(
            {rank: node.nearest_address(rank) for rank in members}, node.key
        )
        ranks = [[rank, members[rank], doing and doing._asdict()] for rank, doing in answers.items()]
        return {"world_size": node.size, "ranks": ranks}
