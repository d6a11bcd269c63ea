"""Whether a host's ranks may read each other's memory, which moves a large block in one copy and not two.

Linux allows it where one could attach a debugger: not under Yama's `ptrace_scope` of 1 or more.
"""

import os
import secrets

from ...jit.structs import layout_of
from ...system import linux
from ..state import Transport
from .layout import RankHeader


def _rank_headers(transport: Transport) -> list[RankHeader]:
    first = transport.rank_header.address - transport.index * RankHeader.BYTES
    return [RankHeader(first + index * RankHeader.BYTES) for index in range(transport.local_size)]


def offer(transport: Transport) -> None:
    """Before a sync: post a random word, and where this process has it."""
    rank_header = transport.rank_header
    rank_header.pid, rank_header.pid_namespace, rank_header.proof = (
        os.getpid(),
        linux.namespace("pid"),
        secrets.randbits(63) | 1,
    )
    rank_header.proof_address = rank_header.address + layout_of(RankHeader).fields["proof"][0]


def can_read(transport: Transport, rank_header: RankHeader) -> bool:
    if rank_header.pid_namespace != transport.rank_header.pid_namespace:
        return False  # its pid means another process here
    return linux.word_of_process(rank_header.pid, rank_header.proof_address) == rank_header.proof


def probe(transport: Transport) -> None:
    """After that sync, and before another."""
    transport.rank_header.can_read = all(
        can_read(transport, rank_header) for rank_header in _rank_headers(transport)
    )


def works(transport: Transport) -> bool:
    """After the second sync, all of the host's ranks reach the same answer."""
    return all(rank_header.can_read for rank_header in _rank_headers(transport))
