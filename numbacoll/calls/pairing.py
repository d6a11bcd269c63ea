"""Whether the messages of all ranks' programs meet, found out before any of them runs."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from ..buffers import views
from ..errors import MismatchError
from ..fused.recording import Recorded
from ..p2p import blocking
from ..p2p.blocking import NO_PEER, MessageStep
from ..pyobjects.work import listed
from ..transport import steps
from . import mismatch
from .call import COLLECTIVE
from .scheduling import has_scope

# A message as plain data: its text, and for the send and the receive, the peer, and the array and tag.
Message = tuple[str, dict[bool, tuple[int, str]]]


def messages_of(calls: Sequence[Recorded]) -> list[list[Message]]:
    """Group a program's messages: those before the first collective, those between it and the second, and so
    on.
    """
    stretches: list[list[Message]] = [[]]
    for call in calls:
        if has_scope(call, COLLECTIVE):
            stretches.append([])
        for step in listed(call.work.first):
            if step.kind == steps.MESSAGE:
                message = MessageStep(step.address)
                sides = {True: (message.dst, step.source), False: (message.src, step.target)}
                described = {
                    sends: (peer, f"{views.text_of(x)} {message.tag}")
                    for sends, (peer, x) in sides.items()
                    if peer != NO_PEER
                }
                stretches[-1] += [(blocking.text_of(message), described)] * bool(described)
    return stretches


def _pair_off(queues: list[collections.deque[Message]]) -> None:
    """Take away every send that its peer is ready to receive, as running them would."""
    ready = list(range(len(queues)))
    while ready:
        if not (queue := queues[rank := ready.pop()]):
            continue
        sides = queue[0][1]
        for sends, (peer, array) in list(sides.items()):
            if queues[peer] and queues[peer][0][1].get(not sends) == (rank, array):
                del sides[sends], queues[peer][0][1][not sends]
                if not queues[peer][0][1]:
                    queues[peer].popleft()
                    ready.append(peer)
        if not sides:
            queue.popleft()
            ready.append(rank)


def _awaited(queue: collections.deque[Message]) -> set[int]:
    return {peer for peer, _ in queue[0][1].values()}


def all_meet(everyone: Sequence[Any]) -> bool:
    """Tell whether no message is left for a call outside the programs, once `mismatch_in` has found no
    mismatch.
    """
    return not any(sides for stretches in everyone for _, sides in stretches[-1])


def mismatch_in(everyone: Sequence[Any], name: Callable[[int], str]) -> MismatchError | None:
    """Find a mismatch in the ranks' `messages_of`.

    After the last collective, a peer may go on outside its program.
    """
    for number, stretch in enumerate(zip(*everyone)):
        queues = list(map(collections.deque, stretch))
        _pair_off(queues)
        stuck = {rank for rank, queue in enumerate(queues) if queue}
        while number == len(everyone[0]) - 1 and (
            hopeful := {r for r in stuck if not _awaited(queues[r]) & stuck}
        ):
            stuck -= hopeful
        if stuck:
            peers = {peer for rank in stuck for peer in _awaited(queues[rank])}
            notes = dict.fromkeys(peers, "has no such message at that point of its program")
            return mismatch.of_message(notes | {rank: queues[rank][0][0] for rank in stuck}, name)
    return None
