"""Whether a host's ranks may read each other's memory, which moves a large block in one copy and not two.

Linux allows it where one could attach a debugger: not under Yama's `ptrace_scope` of 1 or more.
"""

import os
import secrets

from ...jit.structs import layout_of
from ...system import linux
from ..state import Transport
from .layout import RankHeader


def offer(transport: Transport) -> None:
    """Post a random word, and where this process has it. A barrier must follow."""
    mine = transport.world_header
    mine.pid, mine.pid_namespace, mine.proof = os.getpid(), linux.namespace("pid"), secrets.randbits(63) | 1
    mine.proof_address = mine.address + layout_of(RankHeader).fields["proof"][0]


def can_read(transport: Transport, other: RankHeader) -> bool:
    if other.pid_namespace != transport.world_header.pid_namespace:
        return False  # its pid means another process here
    return linux.word_of_process(other.pid, other.proof_address) == other.proof


def probe(transport: Transport) -> None:
    """Try to read every rank's word, after that barrier and before another."""
    headers = transport.rank_headers.first(transport.local_size)
    transport.world_header.can_read = all(can_read(transport, other) for other in headers)


def works(transport: Transport) -> bool:
    """Tell whether all could. After the second barrier, the host's ranks reach the same answer."""
    return all(other.can_read for other in transport.rank_headers.first(transport.local_size))
