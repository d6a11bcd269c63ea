"""A node's window: a Unix socket at which its own user can see what it does, with no tracker and no token."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.protocol import Message

from ..system import linux
from . import wire
from .wire import Wire

StatusQuery = Callable[[Message], Awaitable[Message]]
ANSWER_SECONDS = 3.0  # a survey waits one for each rank


def _prefix() -> str:
    return f"numbacoll-window-{os.geteuid()}-"


def open_one() -> socket.socket:
    status_listener = sockets.own(socket.socket(socket.AF_UNIX))
    try:
        status_listener.bind(f"\0{_prefix()}{os.getpid()}-{os.urandom(8).hex()}")
        status_listener.listen()
        status_listener.setblocking(False)
    except OSError:
        status_listener.close()
        raise
    return status_listener


async def serve(status_listener: socket.socket, query: StatusQuery) -> None:
    """Answer status queries. Nothing that goes wrong here may fail the job."""

    async def answer(peer: Wire) -> None:
        with contextlib.closing(peer), contextlib.suppress(Exception):
            wire.check_same_user(peer.sock)
            async with asyncio.timeout(ANSWER_SECONDS):
                await peer.send(await query(await peer.receive(protocol.MAX_GREETING)))

    answering: set[asyncio.Task[None]] = set()
    while True:
        try:
            await wire.readable(status_listener)
            answering.add(task := asyncio.create_task(answer(Wire(status_listener.accept()[0]))))
            task.add_done_callback(answering.discard)
            await asyncio.sleep(0)  # so that another user's descriptor is back before the next is taken
        except (OSError, MemoryError):
            await asyncio.sleep(0.01)


def on_this_host() -> dict[str, int]:
    """List this user's status sockets, each with its pid."""
    found = re.finditer(rf"@({_prefix()}(\d+)-[0-9a-f]+)$", linux.unix_sockets(), re.MULTILINE)
    return {f"\0{match[1]}": int(match[2]) for match in found}


async def ask(address: str, request: Message) -> Message:
    with contextlib.closing(await wire.connect_locally(address, request)) as peer:
        return protocol.accepted(await peer.receive())
