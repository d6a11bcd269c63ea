"""Whether a host's ranks may read each other's memory, which moves a large block in one copy and not two.

Linux allows it where one could attach a debugger: not under Yama's `ptrace_scope` of 1 or more.
"""

import os
import secrets

from ...jit.structs import layout_of
from ...system import linux
from ..state import Transport
from .layout import Seat


def _seats(transport: Transport) -> list[Seat]:
    first = transport.seat.address - transport.index * Seat.BYTES
    return [Seat(first + index * Seat.BYTES) for index in range(transport.local_size)]


def offer(transport: Transport) -> None:
    """Before a sync: post a random word, and where this process has it."""
    seat = transport.seat
    seat.pid, seat.pid_namespace, seat.proof = os.getpid(), linux.namespace("pid"), secrets.randbits(63) | 1
    seat.proof_address = seat.address + layout_of(Seat).fields["proof"][0]


def can_read(transport: Transport, seat: Seat) -> bool:
    if seat.pid_namespace != transport.seat.pid_namespace:
        return False  # its pid means another process here
    return linux.word_of_process(seat.pid, seat.proof_address) == seat.proof


def probe(transport: Transport) -> None:
    """After that sync, and before another."""
    transport.seat.can_read = all(can_read(transport, seat) for seat in _seats(transport))


def works(transport: Transport) -> bool:
    """After the second sync, all of the host's ranks reach the same answer."""
    return all(seat.can_read for seat in _seats(transport))
