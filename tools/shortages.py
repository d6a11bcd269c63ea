"""Making this process short of a resource, for the chaos tool and the tests."""

import contextlib
import os
import resource
import threading
from collections.abc import Iterator
from pathlib import Path

KINDS = ("descriptors", "memory", "threads")


@contextlib.contextmanager
def short_of(kind: str, spare: int = 0) -> Iterator[None]:
    """It leaves about `spare` descriptors or MiB, or no thread."""
    with contextlib.ExitStack() as undo:

        def limit(what: int, value: int) -> None:
            undo.callback(resource.setrlimit, what, limits := resource.getrlimit(what))
            resource.setrlimit(what, (value, limits[1]))

        if kind == "threads":
            undo.callback(threading.stack_size, threading.stack_size(1 << 50))
        elif kind == "memory":
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limit(resource.RLIMIT_AS, mapped + ((2 + spare) << 20))
        else:
            limit(resource.RLIMIT_NOFILE, 256)
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            for descriptor in taken[:spare]:
                os.close(descriptor)
            for descriptor in taken[spare:]:
                undo.callback(os.close, descriptor)
        yield
