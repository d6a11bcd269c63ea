"""Telling this process's lack of a resource from a peer's failure, which the system reports alike."""

import contextlib
import errno
import resource
from collections.abc import Iterator

_LACKING = {
    errno.EMFILE: "file descriptors (raise `ulimit -n`)",
    errno.ETOOMANYREFS: "file descriptors (raise `ulimit -n`)",
    errno.ENFILE: "the system's file descriptors",
    errno.ENOBUFS: "socket buffers",
    errno.ENOMEM: "memory",
    errno.EADDRNOTAVAIL: "local ports or addresses",
}


class Shortage(Exception):
    """It is no `OSError`, so that nothing takes it for the loss of a peer."""


def check(number: int | None) -> None:
    """Raise if this `errno` is a shortage."""
    if number in _LACKING:
        raise Shortage(f"it ran out of {_LACKING[number]}")


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _LACKING


@contextlib.contextmanager
def told_apart() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        check(error.errno)
        raise


def allow_descriptors(count: int) -> None:
    """Raise this process's own limit of descriptors to that many, as far as the system's allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))
