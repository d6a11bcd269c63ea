"""Which processes count as being on one host."""

import hashlib
import os
import socket
import sys
from pathlib import Path


def identity() -> str:
    """A name that is equal for exactly those processes that can hand each other shared memory.

    That takes an abstract Unix socket, so the same kernel and network namespace, and the same user.
    """
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    return hashlib.sha256(f"{boot} {namespace} {os.geteuid()}".encode()).hexdigest()[:16]
