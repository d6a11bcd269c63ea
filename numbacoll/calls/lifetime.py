"""The end of a communicator: by `abort` or `close`, once it has been dropped, or at exit."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable

from numbacoll_tracker.protocol import plain

from .. import errors
from . import at_exit
from .dispatcher import Dispatcher

MAX_REASON = 2000


class Lifetime:
    """It refers to its `communicator` weakly. Handles and programs keep that alive."""

    def __init__(self, communicator: object, dispatcher: Dispatcher, close: Callable[[], None]) -> None:
        self._dispatcher, self._close = dispatcher, close
        self._closer: threading.Thread | None = None
        dispatcher.communicator = weakref.ref(communicator)
        self._finalizer = weakref.finalize(communicator, self._on_drop, repr(communicator))
        self._finalizer.atexit = False
        at_exit.endings.add(self.end_at_exit)

    def abort(self, reason: object) -> None:
        if not self._dispatcher.unusable:
            self._dispatcher.background.failure_is_known = True
            self._dispatcher.channel.abort(plain(str(reason)[:MAX_REASON]))

    def end(self, error: BaseException | None = None) -> None:
        """Close it, after telling the other ranks of the `error` that has ended its use."""
        is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if is_failing:
            self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))
        was_open = not self._dispatcher.unusable
        if was_open:
            self._dispatcher.locally("close", self._close)
        self._finalizer.detach()
        at_exit.endings.discard(self.end_at_exit)
        if was_open:
            self._dispatcher.request_table.warn_of_losses()
            self._raise_unreported(is_quiet=is_failing)

    def _has_lost_work(self) -> bool:
        """Tell whether work on a GPU has failed, and the caller has not been told."""
        return self._dispatcher.router.has_lost_work() and not self._dispatcher.background.failure_is_known

    def _raise_unreported(self, is_quiet: bool) -> None:
        """Raise what no call has. If it `is_quiet`, another exception is on its way."""
        dispatcher, failure = self._dispatcher, self._dispatcher.channel.liveness.failure
        if failure and dispatcher.router.gpu:
            at_exit.stuck_gpus.add(dispatcher.router.gpu.device)
        dispatcher.background.raise_unreported()
        if failure and self._has_lost_work():
            error = failure.error()
            error.add_note(
                "The GPU had not finished this communicator's calls, so their results are undefined."
            )
            raise error
        if not is_quiet:
            dispatcher.router.check_functions()

    def _end_unattended(self, error: BaseException | None = None) -> None:
        try:
            self.end(error)
        except errors.Busy:
            pass  # a daemon thread is still inside a call
        except (errors.Error, RuntimeError) as unreported:  # the second is a function's, on the GPU
            at_exit.fail(unreported)

    def _on_drop(self, name: str) -> None:
        """Close a communicator that the program has dropped.

        The collector may call this on any thread, the communicator's own too, so another one closes.
        """
        if self._dispatcher.unusable:
            return
        self._closer = threading.Thread(target=self._end_unattended, name="numbacoll-close", daemon=False)
        with contextlib.suppress(RuntimeError):  # no thread can start, so it is left for the exit
            self._closer.start()
        warnings.warn(f"unclosed {name}; call close(), or use it in a `with` block", ResourceWarning, 3)

    def end_at_exit(self) -> None:
        if self._closer and self._closer.is_alive():
            self._closer.join()
        self._end_unattended(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
