"""`init`: from arguments and the environment to a place in a world."""

import contextlib
import math
import operator
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbacoll_tracker import sockets
from numbacoll_tracker.client import Client, Place
from numbacoll_tracker.membership import DEFAULT_JOB
from numbacoll_tracker.protocol import MAX_WORLD, ProtocolError, Refused
from numbacoll_tracker.settings import NetworkSettings

from ..backends import routing
from ..communicator import Communicator
from ..control import endpoint
from ..control.channel import Channel
from ..control.endpoint import Endpoint
from ..control.job import Job, log
from ..control.node import Node
from ..control.server import answering
from ..errors import Error, RankError, RendezvousError
from ..jit.functions import preload
from ..system import cores, linux
from ..tracing import recorder
from . import launchers
from .forming import InheritedSettings, form
from .membership import Membership
from .newcomers import Admission, Reception, Terms, WaitingRoom
from .reconfiguration import Reconfiguration

_TRACKER_TIMEOUT = 30.0  # to reach a tracker that is still starting; `timeout` is for late ranks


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


def where_to_listen(interface: str | None, ports: Any) -> tuple[str | None, range]:
    """Give the address to listen on, if the user has chosen one, and the ports."""
    interface = _setting(interface, "INTERFACE")
    return interface and endpoint.of_interface(interface), sockets.ports_in(ports)


@contextlib.contextmanager
def located(
    tracker: str | None,
    world_size: Any,
    rank: Any,
    job: str | None,
    token: str | None,
    timeout: float | None,
    ports: Any = None,
) -> Iterator[launchers.Meeting]:
    """Fill in what was left out: from our own variables, and then from a launcher's.

    The block asks the tracker for a place.
    """
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}")
    has_own = world_size is not None or not launchers.inherits_ours()
    if has_own or "NUMBACOLL_RANK" not in os.environ:
        tracker, job, token = _setting(tracker, "TRACKER"), _setting(job, "JOB"), _setting(token, "TOKEN")
    for name, value in (("tracker", tracker), ("job", job), ("token", token)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be text, not {type(value).__name__}")
    size = _integer(world_size, "world_size") if has_own else None
    rank = _integer(rank, "rank") if has_own or rank is not None else None
    with launchers.completed(
        launchers.Meeting(tracker, token or "", job, size, rank), timeout, ports
    ) as meeting:
        _check(meeting)
        yield meeting._replace(job=meeting.job or DEFAULT_JOB)


def _check(meeting: launchers.Meeting) -> None:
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


@contextlib.contextmanager
def tracker_errors(address: str | None, verb: str = "join through") -> Iterator[None]:
    try:
        yield
    except (Refused, ProtocolError) as error:
        raise RendezvousError(f"cannot {verb} the tracker at {address}: {error}") from error
    except OSError as error:
        raise RendezvousError(f"cannot reach the tracker at {address}: {error}") from error


def connect(
    meeting: launchers.Meeting, timeout: float | None, settings: NetworkSettings | None = None
) -> Client:
    assert meeting.tracker
    with tracker_errors(meeting.tracker):
        return Client(meeting.tracker, meeting.token, timeout and min(timeout, _TRACKER_TIMEOUT), settings)


def _tell_of_joining(channel: Channel, how: str = "") -> None:
    where = f" {channel.label}" * bool(channel.label)
    channel.job.tell("join", f"joined{where} as {channel.node.name(channel.rank)} of {channel.size}{how}")


@contextlib.contextmanager
def _forming(channel: Channel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with contextlib.closing(channel):
            if not isinstance(error, RendezvousError):  # every rank finds that one for itself
                channel.give_up(error)
        if isinstance(error, RankError):
            raise RendezvousError(f"the world broke up while forming: {error}") from error
        raise


def assemble(channel: Channel, options: routing.Options, complete: bool = True) -> Membership:
    """Form a world. If `complete`, the channel's node knows every member."""
    with _forming(channel):
        dispatcher = form(channel, options, InheritedSettings(), complete=complete)
    _tell_of_joining(channel)
    return Membership(dispatcher, options)


def _come_in(channel: Channel, options: routing.Options, parent_ranks: list[int | None]) -> Membership:
    """Enter a running job as a newcomer, which goes through a death meanwhile as the others do."""
    reconfiguration, dispatcher = (
        Reconfiguration(channel, options, InheritedSettings(), is_elastic=True),
        None,
    )
    with _forming(channel):
        try:
            dispatcher = reconfiguration.form() or reconfiguration.finish(None)
        finally:
            reconfiguration.close(kept=dispatcher.channel if dispatcher else None)
    if dispatcher.channel is not channel:
        channel.close()
    ranks = [parent_ranks[key] for key in reconfiguration.keys]
    if all(rank is None for rank in ranks):
        dispatcher.close()
        raise RendezvousError("all of the job's own ranks died while they let this worker in")
    _tell_of_joining(dispatcher.channel, ", a newcomer")
    return Membership(dispatcher, options, parent_ranks=ranks)


class JoinRequest(NamedTuple):
    """The arguments of `init`."""

    tracker: str | None
    world_size: int | None
    rank: int | None
    job: str | None
    token: str | None
    backend: str
    device: int | None
    exact: bool | None
    timeout: float | None
    interface: str | None
    ports: str | tuple[int, int] | None
    elastic: bool
    encrypt: bool | None
    silence: float | None


def _endpoint(client: Client, bind: str | None, ports: range, token: str) -> Endpoint:
    """Choose where this rank listens.

    On the tracker's own host, loopback says nothing of where the others can reach us.
    """
    beside = client.wildcard if sockets.is_loopback(client.local_host) else None
    where = endpoint.only(bind) if bind else endpoint.beginning_with(beside or client.local_host)
    return Endpoint(*where, ports, client.tracker_host, token, client.settings)


def _take_place(
    client: Client,
    node: Node,
    meeting: launchers.Meeting,
    request: JoinRequest,
    terms: Terms,
    deadline: float | None,
) -> Admission | None:
    """Get a place for `node`; or as a newcomer, for another. This closes `node` unless it gets the place."""

    def time_left() -> float | None:
        return deadline and max(deadline - time.monotonic(), 0.01)

    job, replaces = str(meeting.job), launchers.is_replacement(meeting)
    asked = {"job": job, "world_size": meeting.world_size, "rank": meeting.rank}
    answer = {"tracker": meeting.tracker, "member": node.member, **asked}
    node.server.query = answering({"state": "forming", **answer})
    exact = None if request.exact is None else bool(request.exact)
    asked |= {"exact": exact, "elastic": request.elastic, "replaces": replaces}
    with contextlib.ExitStack() as until_placed, tracker_errors(meeting.tracker):
        until_placed.callback(node.close)
        place = client.join_or_wait(node.member, time_left(), request.backend, **asked)
        if isinstance(place, Place):
            node.place(*place)
            until_placed.pop_all()
            return None
        routing.check(routing.Options(request.backend, request.device, False))  # the job must not hear of it
        node.server.query = answering({"state": "growing", **answer})
        waiting_room = WaitingRoom(node, place, terms, request.backend)
        until_placed.pop_all()
        return waiting_room.wait(client, job, time_left())


def _prepare(meeting: launchers.Meeting, request: JoinRequest, options: routing.Options) -> Job:
    """Do what may fail or take long, before any rank is waiting for this one."""
    if launchers.is_replacement(meeting) and not request.elastic:
        raise RendezvousError("a replacement can only join an elastic job; use nc.elastic or elastic=True")
    job = recorder.new_job(str(meeting.job))
    try:
        routing.check(options)
    except Error as error:  # this host lacks something, which `form` will find again
        if meeting.tracker is None:
            raise
        log.warning("%s (joining only to tell the other ranks)", error)
    preload(backwards=(os.getpid() if meeting.rank is None else meeting.rank) % 2 == 1)
    return job


def join(request: JoinRequest, terms: Terms) -> Membership:
    """Join a job through its tracker. A newcomer must have the job's `terms`."""
    linux.check()
    device, timeout = request.device, request.timeout
    exact = None if request.exact is None else bool(request.exact)
    options = routing.Options(request.backend, None if device is None else operator.index(device), exact)
    bind, ports = where_to_listen(request.interface, request.ports)
    settings = NetworkSettings.of(request.encrypt, request.silence)
    where = request.tracker, request.world_size, request.rank, request.job, request.token
    with contextlib.ExitStack() as cleanup:
        with located(*where, timeout, request.ports) as meeting:
            job = _prepare(meeting, request, options)
            deadline = timeout and time.monotonic() + timeout
            client = (
                cleanup.enter_context(contextlib.closing(connect(meeting, timeout, settings)))
                if meeting.tracker
                else None
            )
            try:
                node = Node(_endpoint(client, bind, ports, meeting.token) if client else None)
            except OSError as error:
                raise RendezvousError(f"this worker cannot listen: {error}") from error
            admission = client and _take_place(client, node, meeting, request, terms, deadline)
        if not client:
            node.place(0, 1, os.urandom(16), {})
        if client and admission:
            job.identity = admission.job_identity
            membership = _come_in(Channel(admission.node, timeout, job), options, admission.parent_ranks)
            node = membership.channel.node
            client.moved(node.rank, node.size, node.world, node.member)
        else:
            membership = assemble(
                Channel(node, timeout, job), options, complete=len(node.members) == node.size
            )
        cleanup.pop_all()
    membership.tracker, membership.reception = client, Reception(client, terms) if request.elastic else None
    launchers.note_joining(meeting)
    cores.share_with([node.members[rank].pid for rank in membership.dispatcher.connections.machines.local])
    return membership


def init(
    tracker: str | None = None,
    *,
    world_size: int | None = None,
    rank: int | None = None,
    job: str | None = None,
    token: str | None = None,
    backend: str = "auto",
    device: int | None = None,
    exact: bool | None = None,
    timeout: float | None = 600.0,
    interface: str | None = None,
    ports: str | tuple[int, int] | None = None,
    elastic: bool = False,
    encrypt: bool | None = None,
    silence: float | None = None,
) -> Communicator:
    """Join a world. What is left out comes from `NUMBACOLL_*` variables, or from a launcher's.

    Args:
        tracker: Its `"host:port"`. With no tracker anywhere, the world is this process alone.
        world_size: The number of ranks, by default the tracker's.
        rank: This one's. If all workers omit it, ranks go host by host.
        job: A name that keeps worlds apart while they form.
        token: The tracker's secret.
        backend: "auto", "shm", "tcp", "nccl", "gloo", or a plug-in's name.
        device: This rank's GPU.
        exact: Which dtypes get the defined value from a library: the halves with None, all with True, and
            none with False.
        timeout: The seconds to wait for the join, and later for a live but late rank. None waits for ever.
        interface, ports: Where this worker listens.
        elastic: Whether the job keeps its name, so that a later worker waits here for the job's `grow`.
        encrypt: With None, connections between hosts are encrypted. True adds TCP within a host, and GPU
            arrays between hosts. False is for a trusted network.
        silence: The seconds after which a silent host or path has failed; 10 by default.

    Returns:
        The communicator of the whole world.

    Raises:
        RendezvousError: If the tracker cannot be reached, the workers disagree, or some do not come.
        ValueError: If an argument or a variable is bad.

    Example:
        with nc.init() as comm:
            print(comm.allreduce(comm.rank))
    """
    where = tracker, world_size, rank, job, token
    request = JoinRequest(
        *where, backend, device, exact, timeout, interface, ports, bool(elastic), encrypt, silence
    )
    return Communicator(join(request, {}))
