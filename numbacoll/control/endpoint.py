"""Where a worker listens, and which addresses it offers."""

import contextlib
import ipaddress
import socket
from typing import NamedTuple

from numbacoll_tracker import sockets
from numbacoll_tracker.membership import MAX_OTHER_ADDRESSES
from numbacoll_tracker.settings import NetworkSettings

from ..system import linux


class Endpoint(NamedTuple):
    """The worlds that `shrink` and `grow` make inherit it."""

    bind: str
    addresses: tuple[str, ...]  # the first is the likeliest, and empty for "wherever you reach the tracker"
    ports: range
    tracker_host: str
    token: str
    settings: NetworkSettings


def only(address: str) -> tuple[str, tuple[str, ...]]:
    """Give the `bind` and `addresses` for one that the user has chosen."""
    return address, ("" if sockets.is_wildcard(address) else address,)


def beginning_with(address: str) -> tuple[str, tuple[str, ...]]:
    """Give the `bind` and `addresses` for all of this host's, unless that one is for loopback alone."""
    if sockets.is_loopback(address):
        return only(address)
    others = [own for own in linux.addresses_of_this_host() if own != address][:MAX_OTHER_ADDRESSES]
    if not others:
        return only(address)
    return "::" if ":" in "".join([address, *others]) else "0.0.0.0", (*only(address)[1], *others)


def of_interface(interface: str) -> str:
    """Give the address that a user means by an interface's name, or by an address."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(interface))
    if found := linux.addresses_of_interface(interface):
        return found[0]
    names = ", ".join(name for _, name in socket.if_nameindex())
    raise ValueError(f"interface {interface!r} has no address; give an address, or one of {names}")
