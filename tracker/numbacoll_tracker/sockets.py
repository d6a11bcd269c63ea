"""Sockets as every part of numbacoll wants them: addresses, liveness, and closing in a forked child."""

import errno
import ipaddress
import os
import socket
import weakref
from collections.abc import Sequence

# A silent host is given up after this long. Probes start after 2 s and repeat each second.
SILENCE_SECONDS = 10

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


def watch_liveness(sock: socket.socket) -> None:
    """Have the kernel break this connection when the peer's host falls silent.

    Never for a data socket: the user timeout also fires on a live peer that is not reading yet.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", 2),
        ("TCP_KEEPINTVL", 1),
        ("TCP_KEEPCNT", SILENCE_SECONDS - 2),
        ("TCP_USER_TIMEOUT", SILENCE_SECONDS * 1000),
    ):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
