"""`init`: from arguments and the environment to a place in a world."""

import contextlib
import ipaddress
import math
import operator
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from numbacoll_tracker import sockets
from numbacoll_tracker.client import Client
from numbacoll_tracker.membership import DEFAULT_JOB
from numbacoll_tracker.protocol import MAX_WORLD, ProtocolError, Refused

from ..backends import routing
from ..communicator import Communicator
from ..control.channel import Channel
from ..control.job import Job, log
from ..control.node import Endpoint, Node, show
from ..errors import Error, RankError, RendezvousError
from ..jit import system
from ..jit.functions import load_early
from ..kernels.cpu import cores
from . import launchers, membership

_TRACKER_PATIENCE = 30.0  # to reach a tracker that is still starting; `timeout` is for late ranks


def _setting(given: Any, name: str) -> Any:
    return given if given is not None else os.environ.get(f"NUMBACOLL_{name}") or None


def _integer(given: Any, name: str) -> int | None:
    value = _setting(given, name.upper())
    try:
        return None if value is None else int(value) if given is None else operator.index(value)
    except (TypeError, ValueError):
        label = name if given is not None else f"NUMBACOLL_{name.upper()}"
        raise (ValueError if given is None else TypeError)(
            f"{label} must be an integer, not {value!r}"
        ) from None


def _ports(given: Any) -> range:
    value = _setting(given, "PORTS")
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


def _interface_address(interface: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(interface))
    try:
        return system.address_of_interface(interface)
    except OSError as error:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise ValueError(
            f"interface {interface!r} has no IPv4 address; give an address, or one of {names}"
        ) from error


def where_to_listen(interface: str | None, ports: Any) -> tuple[str | None, range]:
    """The address, if the user has chosen one, and the ports."""
    interface = _setting(interface, "INTERFACE")
    return interface and _interface_address(interface), _ports(ports)


def locate(
    tracker: str | None, world_size: Any, rank: Any, job: str | None, token: str | None, timeout: float | None
) -> launchers.Meeting:
    """Fill in what was left out: from our own variables, and then from a launcher's."""
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}")
    tracker, job, token = _setting(tracker, "TRACKER"), _setting(job, "JOB"), _setting(token, "TOKEN")
    for name, value in (("tracker", tracker), ("job", job), ("token", token)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be text, not {type(value).__name__}")
    size, rank = _integer(world_size, "world_size"), _integer(rank, "rank")
    meeting = launchers.complete(launchers.Meeting(tracker, token or "", job, size, rank), timeout)
    if meeting.world_size is not None and not 1 <= meeting.world_size <= MAX_WORLD:
        raise ValueError(f"world_size must be from 1 to {MAX_WORLD}, not {meeting.world_size}")
    if meeting.rank is not None and not 0 <= meeting.rank < (meeting.world_size or MAX_WORLD):
        raise ValueError(
            f"rank {meeting.rank} is out of range for a world of {meeting.world_size or 'any size'}"
        )
    if meeting.tracker is None and (meeting.rank or (meeting.world_size or 1) > 1):
        raise RendezvousError(
            "a world of several ranks needs a tracker; pass tracker= or set NUMBACOLL_TRACKER"
        )
    return meeting._replace(job=meeting.job or DEFAULT_JOB)


@contextlib.contextmanager
def tracker_errors(address: str | None, verb: str = "join through") -> Iterator[None]:
    try:
        yield
    except (Refused, ProtocolError) as error:
        raise RendezvousError(f"cannot {verb} the tracker at {address}: {error}") from error
    except OSError as error:
        raise RendezvousError(f"cannot reach the tracker at {address}: {error}") from error


def connect(meeting: launchers.Meeting, timeout: float | None) -> Client:
    assert meeting.tracker
    with tracker_errors(meeting.tracker):
        return Client(meeting.tracker, meeting.token, timeout and min(timeout, _TRACKER_PATIENCE))


def assemble(
    channel: Channel, options: routing.Options, tracker: Client | None = None
) -> membership.Membership:
    """Without a `tracker`, the channel's node must know every member."""
    try:
        member = membership.form(channel, options, tracker)
    except BaseException as error:
        with contextlib.closing(channel):
            if not isinstance(error, RendezvousError):  # every rank finds that one for itself
                channel.give_up(error)
        if isinstance(error, RankError):
            raise RendezvousError(f"the world broke up while forming: {error}") from error
        raise
    where = f" {channel.label}" * bool(channel.label)
    channel.job.tell("join", f"joined{where} as {channel.node.name(channel.rank)} of {channel.size}")
    return member


def init(
    tracker: str | None = None,
    *,
    world_size: int | None = None,
    rank: int | None = None,
    job: str | None = None,
    token: str | None = None,
    backend: str = "auto",
    device: int | None = None,
    exact: bool = False,
    timeout: float | None = 600.0,
    interface: str | None = None,
    ports: str | tuple[int, int] | None = None,
) -> Communicator:
    """Join a world. What is left out comes from `NUMBACOLL_*` variables, or from a launcher's.

    With no tracker anywhere, the world is this process alone. `timeout` bounds the join, and every
    later wait for a live but late rank. `interface` and `ports` say where this worker listens.
    """
    system.check()
    options = routing.Options(backend, None if device is None else operator.index(device), bool(exact))
    bind, port_range = where_to_listen(interface, ports)
    meeting = locate(tracker, world_size, rank, job, token, timeout)
    try:
        routing.check(options)
    except Error as error:  # this host lacks something, which `form` will find again
        if meeting.tracker is None:
            raise
        log.warning("%s (joining only to tell the other ranks)", error)
    # Before any rank is waiting for this one.
    load_early(backwards=(os.getpid() if meeting.rank is None else meeting.rank) % 2 == 1)

    began = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        client = endpoint = None
        if meeting.tracker:
            client = cleanup.enter_context(contextlib.closing(connect(meeting, timeout)))
            # On the tracker's own host, loopback says nothing of where the others can reach us.
            beside = client.wildcard if sockets.is_loopback(client.local_host) else None
            endpoint = Endpoint(
                bind or beside or client.local_host, port_range, client.tracker_host, meeting.token
            )
        try:
            node = Node(endpoint)
        except OSError as error:
            raise RendezvousError(f"this worker cannot listen: {error}") from error
        with contextlib.ExitStack() as until_placed, tracker_errors(meeting.tracker):
            until_placed.callback(node.close)
            if client:
                left = timeout and max(timeout - (time.monotonic() - began), 0.01)
                terms = {"job": meeting.job, "world_size": meeting.world_size, "rank": meeting.rank}
                node.look = show(
                    {"state": "forming", "tracker": meeting.tracker, "member": node.member, **terms}
                )
                node.place(*client.join(node.member, left, backend=backend, exact=options.exact, **terms))
            else:
                node.place(0, 1, os.urandom(16), {})
            until_placed.pop_all()
        member = assemble(Channel(node, timeout, Job(str(meeting.job))), options, client)
        cleanup.pop_all()
    cores.share_with([node.members[rank].pid for rank in member.dispatcher.connections.machines.local])
    return Communicator(member)
