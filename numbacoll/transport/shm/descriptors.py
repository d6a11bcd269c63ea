"""The same memory on every rank of a host: the first rank makes it, and the others ask for its descriptor."""

import asyncio
import contextlib
import os
import socket

from numbacoll_tracker.protocol import Message, field

from ...control.channel import Channel, reason_for
from ...control.wire import PEER_ERRORS, Wire
from ...system import resources
from ...system.linux import create_shared
from .memory import Mapping


class DescriptorPassing:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._node = channel, channel.node
        self._offers: dict[int, asyncio.Future[tuple[int, asyncio.Queue[None]]]] = {}
        self._count = 0
        self._node.handlers["memory"] = self._on_memory

    def share(self, size: int, local: list[int], call: str) -> Mapping:
        """All the `local` ranks call this, with the same size."""
        if len(local) == 1:
            return Mapping(size)
        self._count += 1
        try:
            return self._channel.wait(self._node.post(self._map(self._count, size, local)), call)
        except (*PEER_ERRORS, MemoryError, resources.Shortage) as error:
            if isinstance(error, ConnectionError):
                raise self._channel.cause(local[0]) from None
            raise self._channel.abort(f"cannot share memory: {reason_for(error)}").error() from error

    def _offer(self, number: int) -> asyncio.Future[tuple[int, asyncio.Queue[None]]]:
        return self._offers.setdefault(number, self._node.loop.create_future())

    async def _map(self, number: int, size: int, local: list[int]) -> Mapping:
        if self._node.rank != local[0]:
            with contextlib.closing(await self._node.dial(local[0], "memory", number=number)) as peer:
                descriptor = await peer.receive_descriptor()
        else:
            with resources.told_apart():
                descriptor = create_shared(size)
        try:
            if self._node.rank == local[0]:
                served: asyncio.Queue[None] = asyncio.Queue()
                self._offer(number).set_result((descriptor, served))
                for _ in local[1:]:
                    await served.get()
            return Mapping(size, descriptor)
        finally:
            self._offers.pop(number, None)
            os.close(descriptor)

    async def _on_memory(self, peer: Wire, request: Message) -> None:
        number = field(request, "number", int)
        descriptor, served = await asyncio.shield(self._offer(number))
        if number in self._offers and peer.sock.family == socket.AF_UNIX:
            with resources.told_apart():
                socket.send_fds(peer.sock, [b"\0"], [descriptor])
            served.put_nowait(None)
