"""The exceptions that numbacoll raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every numbacoll error."""


class RendezvousError(Error):
    """A world could not be joined."""


class CheckpointError(Error):
    """A checkpoint cannot be read or written. What its directory had is left as it is."""


class RankError(Error):
    """An error that has ranks at fault: `ranks`, in order."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(RankError):
    """Ranks made different calls. No buffer has changed, and the communicator still works."""


class RankFailedError(RankError):
    """A rank died, cannot be reached, or left while it was still needed."""


class CollectiveTimeoutError(RankError):
    """A live rank did not arrive in time."""


class DeadlockError(CollectiveTimeoutError):
    """Ranks wait for each other in a cycle, so none of them can ever go on."""


class AbortedError(RankError):
    """A rank called `abort`, or was interrupted."""


class Busy(Error):
    """Another thread is inside a call."""


class UnanimousError(Error):
    """Every rank raises this at the same point of a collective, so they are still in step."""


def missing_extra(what: str, extra: str) -> Error:
    return Error(f'{what}; install it with: pip install "numbacoll[{extra}]"')
