"""`Tracker`: the server on a background thread."""

import asyncio
import errno
import secrets
import socket
import threading
from collections.abc import Sequence
from typing import Any, Self

from . import sockets
from .protocol import MAX_WORLD
from .server import Registry, serve


class Tracker:
    """Serves from the moment it is made until `close()`, or the end of a `with` block.

    `world_size` is the default for workers that give none. `advertise` is the host that workers
    should dial, where that is not `host`. `token=None` generates one; `token=""` asks for none,
    which is allowed on loopback only.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        world_size: int | None = None,
        *,
        advertise: str | None = None,
        token: str | None = None,
    ) -> None:
        if world_size is not None and not 1 <= world_size <= MAX_WORLD:
            raise ValueError(f"world_size must be from 1 to {MAX_WORLD}, not {world_size}")
        self._token = secrets.token_hex(16) if token is None else token
        self._world_size = world_size
        listener = sockets.listen(host.strip("[]"), [port])
        bound, port = listener.getsockname()[:2]
        if not self._token and not sockets.is_loopback(bound):
            listener.close()
            raise ValueError(f"listening on {host} needs a token; set NUMBACOLL_TOKEN to a random secret")
        name = advertise or (socket.gethostname() if sockets.is_wildcard(bound) else bound)
        self.address = sockets.format_address(name.strip("[]"), port)
        self._registry = Registry(listener, self._token, world_size)
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=(serve(listener, self._registry, self._stop),),
            name="numbacoll-tracker",
            daemon=True,
        )
        self._thread.start()

    @classmethod
    def on_all_addresses(cls, ports: Sequence[int], token: str | None) -> Self:
        """Start one on the first of those ports that is free."""
        for port in ports[:-1]:
            try:
                return cls(sockets.wildcard(), port, token=token)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return cls(sockets.wildcard(), ports[-1], token=token)

    def worker_args(self) -> dict[str, Any]:
        """Keyword arguments for `numbacoll.init`."""
        args = {"tracker": self.address, "token": self._token, "world_size": self._world_size}
        return {name: value for name, value in args.items() if value is not None}

    def worker_env(self) -> dict[str, str]:
        """Give `worker_args()` as environment variables."""
        return {f"NUMBACOLL_{name.upper()}": str(value) for name, value in self.worker_args().items()}

    def wait(self, timeout: float | None = None) -> None:
        """Return once a job has run and all workers have left; raise `TimeoutError` otherwise."""
        if not self._registry.finished.wait(timeout):
            forming = [gathering.progress() for gathering in list(self._registry.forming.values())]
            running = [f"job {world.job!r} is running" for world in list(self._registry.worlds)]
            raise TimeoutError(f"after {timeout} s, " + ("; ".join(forming + running) or "no worker came"))

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()
