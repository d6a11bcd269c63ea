"""Whether a host's ranks may read each other's memory, which moves a large block in one copy and not two.

Linux allows it where one could attach a debugger: not under Yama's `ptrace_scope` of 1 or more.
"""

import ctypes
import os
import secrets

from ..fabric import Fabric
from ..native import words as w

_libc = ctypes.CDLL(None)
_Vector = ctypes.c_int64 * 2


def _word(fabric: Fabric, index: int, field: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(fabric.bell(index) + field)


def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def offer(fabric: Fabric) -> None:
    """Before a sync: post a random word, and where this process has it."""
    me = fabric.topology.index
    for field, value in (
        (w.RANK_PID, os.getpid()),
        (w.RANK_NAMESPACE, _namespace()),
        (w.RANK_PROOF, secrets.randbits(63)),
        (w.RANK_PROOF_ADDRESS, fabric.bell(me) + w.RANK_PROOF),
    ):
        _word(fabric, me, field).value = value


def can_read(fabric: Fabric, index: int) -> bool:
    if _word(fabric, index, w.RANK_NAMESPACE).value != _namespace():
        return False  # its pid means another process here
    found, one = ctypes.c_int64(), ctypes.c_ulong(1)
    here, there = (
        _Vector(ctypes.addressof(found), 8),
        _Vector(_word(fabric, index, w.RANK_PROOF_ADDRESS).value, 8),
    )
    _libc.process_vm_readv(_word(fabric, index, w.RANK_PID).value, here, one, there, one, ctypes.c_ulong(0))
    return found.value == _word(fabric, index, w.RANK_PROOF).value


def probe(fabric: Fabric) -> None:
    """After that sync, and before another."""
    readable = all(can_read(fabric, index) for index in range(len(fabric.topology.local)))
    _word(fabric, fabric.topology.index, w.RANK_CAN_READ).value = readable


def conclude(fabric: Fabric) -> None:
    """After the second sync, all of the host's ranks reach the same answer."""
    fabric.context[w.LENDS] = all(
        _word(fabric, i, w.RANK_CAN_READ).value for i in range(len(fabric.topology.local))
    )
