"""How a process group's ranks meet through its store, with no tracker."""

import contextlib
import functools
import hmac
import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import torch.distributed as dist

from numbacoll_tracker import sockets
from numbacoll_tracker.client import Reminder
from numbacoll_tracker.handshake import world_key
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import name_ranks, plain
from numbacoll_tracker.release import RELEASE
from numbacoll_tracker.settings import NetworkSettings

from ..backends.routing import Options
from ..communicator import Communicator
from ..control import endpoint, host
from ..control.channel import Channel
from ..control.endpoint import Endpoint
from ..control.job import Job
from ..control.node import Node
from ..errors import RendezvousError
from ..jit.functions import preload
from ..system import linux
from ..world import handoff, joining
from ..world.membership import Membership
from . import secret
from .failures import Identity

_CALL = "numbacoll/world"
_LONGEST_SLEEP = 0.05


class _Hello(NamedTuple):
    """Its first three fields stay as they are in every release."""

    release: str
    nonce: bytes
    size: int
    machine: str
    address: str  # at which other hosts can reach it, if it knows one
    encrypt: bool | None


class _Rounds:
    """Rank 0 names each meeting anew, since a store may still have the keys of an earlier one."""

    def __init__(self, store: dist.Store, rank: int, identity: Identity, timeout: float) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, identity.ranks, timeout
        self._began, self._reminder = time.monotonic(), Reminder()
        self.world = os.urandom(16) if rank == 0 else b""
        if rank == 0:
            store.set(_CALL, self.world)

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("numbacoll", self.world.hex(), *parts)))

    def _until(self, is_ready: Callable[[], bool], name: str) -> None:
        while not is_ready():
            waited = time.monotonic() - self._began
            if waited > self._timeout:
                raise RendezvousError(f"after {self._timeout:g} s, {self._absent(name)}")
            if self._reminder.is_due():
                self._reminder.say(self._absent(name))
            time.sleep(min(0.001 + waited / 20, _LONGEST_SLEEP))

    def _absent(self, name: str) -> str:
        """Say which rank has not come.

        A meeting that has ended is an earlier one, so rank 0 has not opened this.
        """
        absent = [r for r in range(len(self._ranks)) if not self._store.check([self._key(name, r)])]
        if not absent or 0 in absent:
            absent = [0]
        return f"{name_ranks(self._ranks[rank] for rank in absent)} had not joined the process group"

    def fetch_secret(self) -> bytes:
        """Take the secret that rank 0 offers to this host's processes of the same user."""
        while not (found := handoff.fetch(self.world.hex(), self._timeout)):
            if time.monotonic() - self._began > self._timeout:
                raise RendezvousError(f"rank {self._ranks[0]} has left while the process group was forming")
            time.sleep(_LONGEST_SLEEP)
        return found

    def share(self, name: str, value: Any, size: int) -> list[Any]:
        """Gather every rank's value. Each must be new, for its rank to know the answer by."""
        store, mine, said_in, found = self._store, msgpack.packb(value), b"", list[bytes]()

        def is_answered() -> bool:
            nonlocal said_in, found
            if self._rank and name == "hello" and store.check([_CALL]):
                self.world = store.get(_CALL)
            if said_in != self.world:
                store.set(self._key(name, self._rank), mine)
                said_in = self.world
            if self._rank == 0 and store.check(keys := [self._key(name, rank) for rank in range(size)]):
                store.set(self._key(name), msgpack.packb(store.multi_get(keys)))
            if store.check([self._key(name)]):
                found = msgpack.unpackb(store.get(self._key(name)))
            return mine in found

        self._until(is_answered, name)
        return [msgpack.unpackb(entry) for entry in found]


def _route_to(target: str) -> str:
    """Give this host's address on the way to a target. It is empty if there is no way, or it is loopback."""
    with contextlib.suppress(OSError):
        family, *_, address = socket.getaddrinfo(target, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # which sends nothing
            return "" if sockets.is_loopback(own := probe.getsockname()[0]) else own
    return ""


def _route_to_store(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _route_to(store.host) if isinstance(store, dist.TCPStore) else ""


def _require_same(what: str, values: list[Any], identity: Identity, remedy: str = "") -> None:
    if others := [rank for rank, value in enumerate(values) if value != values[0]]:
        first, other = identity.ranks[0], identity.ranks[others[0]]
        shown = "" if what == "token" else plain(f": {values[0]!r} and {values[others[0]]!r}")
        raise RendezvousError(f"ranks {first} and {other} differ in {what}{shown}{remedy}")


def _address_for(rank: int, hellos: list[_Hello]) -> str:
    """Choose a rank's address. It is empty if the rank has none that the other hosts could reach."""
    if hellos[rank].address or len({hello.machine for hello in hellos}) == 1:
        return hellos[rank].address or "127.0.0.1"
    beacon = next((hello.address for hello in hellos if hello.address), socket.gethostname())
    return _route_to(beacon)


def _meet(rounds: _Rounds, hello: _Hello, identity: Identity) -> list[_Hello]:
    heard = rounds.share("hello", hello, len(identity.ranks))
    _require_same(
        "release", [entry[0] for entry in heard], identity, "; install the same numbacoll everywhere"
    )
    _require_same("world size", [entry[2] for entry in heard], identity)
    hellos = [_Hello(*entry) for entry in heard]
    _require_same("NUMBACOLL_ENCRYPT", [entry.encrypt for entry in hellos], identity)
    return hellos


def _secret_of(
    rounds: _Rounds, rank: int, hellos: list[_Hello], identity: Identity, token: str, own: bytes
) -> bytes:
    """Give rank 0's `own` secret; or none, between hosts on a network that the user trusts."""
    if len({hello.machine for hello in hellos}) == 1:
        return rounds.fetch_secret() if rank else own
    if hellos[0].encrypt is False:
        return b""
    share, nonces = functools.partial(rounds.share, size=len(hellos)), [hello.nonce for hello in hellos]
    return secret.through_tls(share, rank, identity.ranks, rounds.world, nonces, token, own)


def _contexts(
    store: dist.Store, key: str, identity: Identity, own: int, base: Channel, ranks: list[int], timeout: float
) -> list[int]:
    """Gather each member's context. `ranks` are their numbers in the base."""
    keys, began, reminder = [f"{key}/{rank}" for rank in range(identity.size)], time.monotonic(), Reminder()

    def absent() -> list[int]:
        return [rank for rank, own in enumerate(keys) if not store.check([own])]

    store.set(keys[identity.rank], str(own))
    while not store.check(keys):
        waited, gone = time.monotonic() - began, {*base.liveness.lost, *base.liveness.departed}
        if gone and (left := [identity.ranks[rank] for rank in absent() if ranks[rank] in gone]):
            raise RendezvousError(f"{name_ranks(left)} had failed or left, and cannot join the process group")
        if (is_over := waited > timeout) or reminder.is_due():
            text = f"{name_ranks(identity.ranks[rank] for rank in absent())} had not joined the process group"
            if is_over:
                raise RendezvousError(f"after {timeout:g} s, {text}")
            reminder.say(text)
        time.sleep(min(0.0003 + waited / 4, _LONGEST_SLEEP))
    return list(map(int, store.multi_get(keys)))


def join_within(
    base: Membership, ranks: list[int], store: dist.Store, key: str, identity: Identity, timeout: float
) -> Communicator:
    """Form a group of some of another's `ranks`, on its thread, sockets and memory. The rest do nothing.

    The `key` must be new to the store.
    """

    def meet(own: int) -> tuple[list[int], list[int]]:
        return ranks, _contexts(store, key, identity, own, base.channel, ranks, timeout)

    return Communicator(base.part(meet, f"group {identity.name}", timeout))


def join(store: dist.Store, identity: Identity, timeout: float, job: Job, label: str) -> Communicator:
    """Form a group that is a world of its own."""
    linux.check()
    rank = identity.rank
    size, token, settings = len(identity.ranks), os.environ.get("NUMBACOLL_TOKEN", ""), NetworkSettings.of()
    interface = (
        os.environ.get("NUMBACOLL_INTERFACE") or os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    )
    chosen, ports = joining.where_to_listen(interface or None, None)
    preload(backwards=rank % 2 == 1)
    rounds, own = _Rounds(store, rank, identity, timeout), os.urandom(32)

    with contextlib.ExitStack() as offer, contextlib.ExitStack() as until_placed:
        if rank == 0 and size > 1:
            offer.enter_context(handoff.offering(rounds.world.hex(), own))
        address = chosen or _route_to_store(store)
        hellos = _meet(
            rounds,
            _Hello(RELEASE, os.urandom(16), size, host.identity(), address, settings.encrypt),
            identity,
        )
        token += _secret_of(rounds, rank, hellos, identity, token, own).hex()
        if not chosen and len({entry.machine for entry in hellos}) == 1:
            chosen = "127.0.0.1"
        node, trouble = None, "it has no address that other hosts can reach; set NUMBACOLL_INTERFACE"
        try:
            if address := chosen or _address_for(rank, hellos):
                where = endpoint.only(address) if chosen else endpoint.beginning_with(address)
                node = Node(Endpoint(*where, ports, address, token, settings))
                until_placed.callback(node.close)
        except OSError as error:
            trouble = str(error)
        proof = hmac.digest(world_key(token, rounds.world), b"store", "sha256")
        members, proofs, _ = zip(
            *rounds.share("member", [node.member if node else trouble, proof, rank], size)
        )
        for other, member in zip(identity.ranks, members):
            if isinstance(member, str):
                raise RendezvousError(f"rank {other} cannot listen: {plain(member)}")
        _require_same("token", list(proofs), identity, secret.TOKEN_REMEDY)
        assert node
        node.place(rank, size, rounds.world, dict(enumerate(map(Member.parse, members))))
        until_placed.pop_all()
    return Communicator(joining.assemble(Channel(node, timeout, job, label), Options("auto", None, False)))
