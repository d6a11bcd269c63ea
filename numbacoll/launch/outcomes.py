"""How a rank's function ended, and which of several failures came first."""

import contextlib
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from ..errors import RankError, RankFailedError, RendezvousError
from ..world.joining import init


class Outcome(NamedTuple):
    value: Any = None
    error: bytes | None = None  # pickled apart, so that one that cannot be restored still has its traceback
    trace: str = ""
    echo: bool = False  # the error only reports what another rank did
    when: float = 0.0
    summary: str = ""


def run_rank(fn: Callable[..., Any], args: Sequence[Any], init_kwargs: Mapping[str, Any]) -> Outcome:
    when = 0.0
    try:
        with init(**init_kwargs) as comm:
            try:
                return Outcome(fn(comm, *args))
            finally:
                when = time.time()
    except BaseException as error:
        return failed(error, when)


def failed(error: BaseException, when: float = 0.0) -> Outcome:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    echo = isinstance(error, RankError | RendezvousError)
    return Outcome(
        None,
        pickled,
        "".join(traceback.format_exception(error)),
        echo,
        when or time.time(),
        f"{type(error).__name__}: {error}",
    )


def results(outcomes: Mapping[int, Outcome], lost: Mapping[int, str]) -> list[Any]:
    """Give the values in rank order, or else raise the first cause. `lost` ranks ended with no outcome."""
    failures = sorted((o.echo, o.when, rank) for rank, o in outcomes.items() if o.error is not None)
    if lost and (not failures or failures[0][0]):
        raise RankFailedError("; ".join(lost.values()), lost)
    if not failures:
        return [outcomes[rank].value for rank in sorted(outcomes)]
    rank = failures[0][2]
    error: BaseException = RankFailedError(f"rank {rank} failed", [rank])
    with contextlib.suppress(Exception):
        restored = cloudpickle.loads(outcomes[rank].error)
        error = restored if isinstance(restored, Exception) else error
    error.add_note(f"\nRaised on rank {rank}:\n{outcomes[rank].trace}")
    for echo, _, other in failures[1:]:
        trace = outcomes[other].trace
        error.add_note(
            f"Then on rank {other}: {outcomes[other].summary}"
            if echo
            else f"Raised on rank {other}:\n{trace}"
        )
    raise error
