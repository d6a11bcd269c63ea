"""Gives a host's ranks the same memory: the first makes it, and the others ask for its descriptor."""

import asyncio
import contextlib
import os
import socket
from concurrent.futures import Future

from numbacoll_tracker.protocol import Message, field

from ...control.channel import Channel, reason_for
from ...control.wire import PEER_ERRORS, Wire
from ...system import resources
from ...system.linux import create_shared


def _close_unclaimed(passing: Future[int]) -> None:
    if not passing.cancelled() and not passing.exception():
        os.close(passing.result())


class DescriptorPassing:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._node = channel, channel.node
        self._offers: dict[int, asyncio.Future[tuple[int, asyncio.Queue[None]]]] = {}
        self._count = 0
        self._node.handlers["memory"] = self._on_memory

    def share(self, size: int, local: list[int], call: str) -> int:
        """Give a descriptor of new memory, for the caller to close. All the `local` ranks call this."""
        self._count += 1
        passing = self._node.post(self._pass(self._count, size, local))
        try:
            return self._channel.wait(passing, call)
        except BaseException as error:
            passing.add_done_callback(_close_unclaimed)
            if not isinstance(error, (*PEER_ERRORS, MemoryError, resources.Shortage)):
                raise
            if isinstance(error, ConnectionError):
                raise self._channel.cause(local[0]) from None
            raise self.failure(error) from error

    def failure(self, error: BaseException) -> Exception:
        """Abort the communicator for this rank's lack of shared memory, and give the error."""
        return self._channel.abort(f"cannot share memory: {reason_for(error)}").error()

    def _offer(self, number: int) -> asyncio.Future[tuple[int, asyncio.Queue[None]]]:
        return self._offers.setdefault(number, self._node.loop.create_future())

    async def _pass(self, number: int, size: int, local: list[int]) -> int:
        if self._node.rank != local[0]:
            with contextlib.closing(await self._node.dial(local[0], "memory", number=number)) as peer:
                return await peer.receive_descriptor()
        with resources.told_apart():
            descriptor = create_shared(size)
        try:
            served: asyncio.Queue[None] = asyncio.Queue()
            self._offer(number).set_result((descriptor, served))
            for _ in local[1:]:
                await served.get()
            return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        finally:
            self._offers.pop(number, None)

    async def _on_memory(self, peer: Wire, request: Message) -> None:
        number = field(request, "number", int)
        descriptor, served = await asyncio.shield(self._offer(number))
        if number in self._offers and peer.sock.family == socket.AF_UNIX:
            with resources.told_apart():
                socket.send_fds(peer.sock, [b"\0"], [descriptor])
            served.put_nowait(None)
