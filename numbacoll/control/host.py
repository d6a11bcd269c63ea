"""Which processes count as being on one host."""

import hashlib
import os

from ..system import linux


def identity() -> str:
    """Give a name that is equal for exactly those processes that can hand each other shared memory.

    That takes an abstract Unix socket, so the same kernel and network namespace, and the same user.
    """
    text = f"{linux.boot()} {linux.namespace('net')} {os.geteuid()}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
