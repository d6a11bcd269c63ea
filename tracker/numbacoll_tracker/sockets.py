"""Sockets as every part of numbacoll wants them: addresses, liveness, and closing in a forked child."""

import contextlib
import errno
import ipaddress
import math
import os
import socket
import weakref
from collections.abc import Sequence
from typing import Any

_MOST_PROBES = 127

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(sock: socket.socket) -> socket.socket:
    """Close this socket in forked children, where a copy would hide the parent's death."""
    _open.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_open):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not (host and port.isdecimal() and 0 < int(port) < 65536) or (":" in host and not bracketed):
        raise ValueError(f"{address!r} is not an address; write host:port, or [::1]:port for IPv6")
    return host[1:-1] if bracketed else host, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def unmapped(host: str) -> str:
    """Give an IPv4 address as itself, where a dual-stack socket reports it as `::ffff:a.b.c.d`."""
    return str(getattr(ipaddress.ip_address(host), "ipv4_mapped", None) or host)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(unmapped(host)).is_loopback


def is_wildcard(host: str) -> bool:
    return ipaddress.ip_address(host).is_unspecified


def ports_in(given: Any) -> range:
    """Give the ports to listen on, from an argument or else the environment. 0 stands for any."""
    value = os.environ.get("NUMBACOLL_PORTS") or None if given is None else given
    if value is None:
        return range(1)
    with contextlib.suppress(TypeError, ValueError):
        first, last = map(
            int, value.split("-") if isinstance(value, str) else value if isinstance(value, tuple) else ()
        )
        if 0 < first <= last < 65536:
            return range(first, last + 1)
    raise ValueError(
        f"ports must be the first and last of a range, as '7000-7100' or (7000, 7100), not {value!r}"
    )


def wildcard() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, ports: Sequence[int]) -> socket.socket:
    """Listen, without blocking, on the first free port of `ports`."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    for port in ports:
        try:
            sock = socket.create_server(
                (address[0], port, *address[2:]),
                family=family,
                backlog=65535,
                dualstack_ipv6=address[0] == "::",
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            sock.setblocking(False)
            return own(sock)
    which = f"port {ports[0]}" if len(ports) == 1 else f"every port from {ports[0]} to {ports[-1]}"
    raise OSError(errno.EADDRINUSE, f"{which} on {host} is already in use")


def keep_alive(sock: socket.socket, silence: float, user_timeout: float = 0) -> None:
    """Probe an idle connection, which also keeps firewalls from forgetting it.

    With no `user_timeout`, the kernel gives up only well after `silence` seconds.
    """
    interval = math.ceil(silence / 60)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", min(2, int(silence) // 2)),
        ("TCP_KEEPINTVL", interval),
        ("TCP_KEEPCNT", _MOST_PROBES),
        ("TCP_USER_TIMEOUT", int(user_timeout * 1000)),
    ):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def watch_liveness(sock: socket.socket, silence: float) -> None:
    """Have the kernel break this connection when the peer's host has been silent for so many seconds.

    Never for a data socket: the user timeout also fires on a live peer that is not reading yet.
    """
    keep_alive(sock, silence, silence)
