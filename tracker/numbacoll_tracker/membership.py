"""Who is waiting for which job, and who gets which rank. No I/O and no clock."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .protocol import MAX_NAME, MAX_WORLD, ProtocolError, Refused, name_ranks, plain

DEFAULT_JOB = "default"
MAX_OTHER_ADDRESSES = 15


class Member(NamedTuple):
    """A worker, as the others need to know it."""

    hostname: str
    pid: int
    machine: str  # equal for workers that can share memory
    address: str  # empty for "wherever you reach the tracker"
    port: int
    other_addresses: tuple[str, ...] = ()  # for hosts that cannot reach the first

    @classmethod
    def parse(cls, fields: Any) -> "Member":
        if not isinstance(fields, list) or tuple(map(type, fields)) != (str, int, str, str, int, list):
            raise ProtocolError("malformed member")
        hostname, pid, machine, address, port, others = fields
        if len(others) > MAX_OTHER_ADDRESSES or not set(map(type, others)) <= {str}:
            raise ProtocolError("malformed member")
        if max(map(len, (hostname, machine, address, *others))) > MAX_NAME or not 0 <= port < 65536:
            raise ProtocolError("a member's name or port is out of range")
        return cls(hostname, pid, machine, address, port, tuple(others))

    @property
    def identity(self) -> bytes:
        """What tells its listener from any other."""
        return f"{self.machine} {self.pid} {self.port}".encode()

    def __str__(self) -> str:
        return f"{plain(self.hostname)}, pid {self.pid}"


class Newcomer(NamedTuple):
    """A worker that waits to be let into an elastic job. Its `ticket` stands in for a world's id."""

    ticket: bytes
    member: Member

    @classmethod
    def parse(cls, fields: Any) -> "Newcomer":
        if not isinstance(fields, list) or list(map(type, fields)) != [bytes, list]:
            raise ProtocolError("malformed newcomer")
        return cls(fields[0], Member.parse(fields[1]))


class Terms(NamedTuple):
    """What all workers of a job must agree on."""

    release: str
    world_size: int
    backend: str
    exact: bool | None
    ranks_given: bool
    elastic: bool = False
    encrypt: bool | None = None


_REMEDIES = {
    "release": "; install the same numbacoll everywhere",
    "encrypt": "; give all the same encrypt= or NUMBACOLL_ENCRYPT",
}


class Conflict(Refused):
    """The workers of a job disagree, so none of them can go on."""


def _difference(job: str, name: str, ours: Any, first: object, theirs: Any, member: Member) -> str:
    if name == "ranks_given":
        return f"workers of job {job!r} mix given and omitted ranks ({first}; {member})"
    remedy = _REMEDIES.get(name, "")
    return f"workers of job {job!r} differ in {name}: {ours!r} ({first}) and {theirs!r} ({member}){remedy}"


def check_newcomer(job: str, terms: Terms, member: Member, theirs: Terms) -> None:
    """Check a newcomer to an elastic job that is running on these `terms`.

    Its rank and world size do not matter.
    """
    if not theirs.elastic:
        raise Refused(f"the name {job!r} is taken by an elastic job; pass elastic=True, or another job=")
    for name in ("release", "backend", "exact", "encrypt"):
        if (ours := getattr(terms, name)) != (other := getattr(theirs, name)):
            raise Refused(_difference(job, name, ours, "the running ranks", other, member))


def neighbours(rank: int, size: int) -> list[int]:
    """List a rank's neighbours in the control graph: a binary tree for short paths, and a double ring to
    survive deaths.
    """
    tree = {(rank - 1) // 2, 2 * rank + 1, 2 * rank + 2}
    ring = {(rank + step) % size for step in (-2, -1, 1, 2)}
    return sorted(peer for peer in tree | ring if 0 <= peer < size and peer != rank)


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


@dataclass
class Gathering:
    """A world that is still forming. Workers are known by any hashable ticket."""

    job: str
    terms: Terms
    members: dict[Any, Member] = field(default_factory=dict)
    ranks: dict[Any, int] = field(default_factory=dict)
    _holders: dict[int, Member] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if max(map(len, (self.job, self.terms.backend, self.terms.release))) > MAX_NAME:
            raise Refused(f"a job, back end or release name is past the limit of {MAX_NAME} characters")
        if not 1 <= self.terms.world_size <= MAX_WORLD:
            raise Refused(f"world_size must be from 1 to {MAX_WORLD}, not {self.terms.world_size}")

    def add(self, ticket: Any, member: Member, terms: Terms, rank: int | None) -> None:
        if rank is not None and not 0 <= rank < terms.world_size:
            raise Refused(f"rank {rank} is out of range for a world of {terms.world_size}")
        for name, ours, theirs in zip(Terms._fields, self.terms, terms):
            if ours != theirs:
                first = next(iter(self.members.values()))
                raise Conflict(_difference(self.job, name, ours, first, theirs, member))
        if rank is not None:
            if rank in self._holders:
                raise Refused(f"rank {rank} of job {self.job!r} is taken ({self._holders[rank]})")
            self._holders[rank] = member
            self.ranks[ticket] = rank
        self.members[ticket] = member

    def remove(self, ticket: Any) -> None:
        del self.members[ticket]
        if ticket in self.ranks:
            del self._holders[self.ranks.pop(ticket)]

    @property
    def full(self) -> bool:
        return len(self.members) == self.terms.world_size

    def order(self) -> list[Any]:
        """Tickets in rank order: as given, or else host by host in natural order."""
        if self.terms.ranks_given:
            return sorted(self.members, key=self.ranks.__getitem__)

        def place(ticket: Any) -> tuple[Any, ...]:
            member = self.members[ticket]
            return _natural(member.hostname), member.machine, member.pid

        return sorted(self.members, key=place)

    def progress(self) -> str:
        text = f"{len(self.members)} of {self.terms.world_size} workers of job {self.job!r} arrived"
        if self.terms.ranks_given:
            absent = set(range(self.terms.world_size)) - self._holders.keys()
            text += f"; {name_ranks(absent)} did not"
        return text
