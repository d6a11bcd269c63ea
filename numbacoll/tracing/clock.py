"""`Clock`: the trace's time. It starts from the wall clock, and then follows rank 0's."""

import contextlib
import time

from numbacoll_tracker.protocol import Message, field

from ..control.node import Node
from ..control.wire import PEER_ERRORS, Wire
from ..system.resources import Shortage

_PINGS = 8
_PERIOD_SECONDS = 10.0  # two hosts' clocks drift apart by some microseconds in a second


class Clock:
    def __init__(self, origin: int) -> None:
        self.offset = max(time.time_ns() - origin, 0) - time.monotonic_ns()  # from the monotonic clock

    def microseconds(self) -> float:
        return (time.monotonic_ns() + self.offset) / 1000

    async def answer(self, peer: Wire, request: Message) -> None:
        with contextlib.suppress(Shortage):
            for _ in range(_PINGS):
                await peer.receive()
                await peer.send({"now": time.monotonic_ns(), "offset": self.offset})

    async def set_by_rank_0(self, node: Node) -> None:
        """Set the clock by the quickest round trip to rank 0.

        Within that, the two are taken for one clock, which is exact.
        """
        samples = []
        with contextlib.suppress(*PEER_ERRORS, Shortage):  # it may have gone, or keep no trace
            with contextlib.closing(await node.dial(0, "clock")) as peer:
                for _ in range(_PINGS):
                    sent = time.monotonic_ns()
                    await peer.send({})
                    reply, back = await peer.receive(), time.monotonic_ns()
                    samples.append((back - sent, field(reply, "now", int) - (sent + back) // 2))
            trip, ahead = min(samples)
            is_same = 2 * abs(ahead) <= trip
            self.offset = field(reply, "offset", int) + (0 if is_same else ahead)
            if not is_same:
                node.loop.call_later(_PERIOD_SECONDS, lambda: node.spawn(self.set_by_rank_0(node)))
