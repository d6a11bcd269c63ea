"""What is left to do at exit. It is registered with the package, so users' later handlers run before it."""

import atexit
from collections.abc import Callable

endings: set[Callable[[], None]] = set()


@atexit.register
def _end_all() -> None:
    for end in list(endings):
        end()
