"""`GroupMessages`: a group's sends and receives.

As with Gloo, any thread may post them, and they advance unasked: a thread looks at those that are unfinished.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import errors
from ..calls import handles
from ..calls.bind import posted
from ..calls.bind.addressing import ANY
from ..communicator import Communicator
from .failures import Identity
from .plans import only
from .work import Work

_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 0.002
_REFUSAL_BYTES = 512
_finishing = threading.Lock()


class Message(Work):
    handle: Any = None
    landing: torch.Tensor | None = None  # for a receive that cannot go straight into its tensor

    def __init__(self, owner: "GroupMessages", tensors: list[torch.Tensor], peer: int) -> None:
        super().__init__(tensors)
        self.peer, self.is_finished = peer, False  # the former is never ANY once the latter is true
        self._owner, self._callbacks = owner, list[Callable[[], object]]()

    def finish(self, error: Exception | None) -> None:
        with _finishing:
            self._error, self.is_finished = error, True
        while self._callbacks:
            self._callbacks.pop(0)()

    def is_completed(self) -> bool:
        return self.is_finished

    def _await(self, seconds: float | None) -> None:
        self._owner.wait_for(self, seconds)

    def _when_finished(self, callback: Callable[[], object]) -> bool:
        with _finishing:
            self._callbacks += [callback] * (not self.is_finished)
            return not self.is_finished

    def _source_rank(self) -> int:
        return self.peer

    source_rank = _source_rank


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten a tensor, since the two ends must agree in dtype and size but not in shape.

    It is a copy unless it is contiguous.
    """
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        what = f"is on {tensor.device}" if not tensor.is_cpu else f"has layout {tensor.layout}"
        raise TypeError(f"the tensor {what}, and the back end numbacoll takes only dense CPU tensors")
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.dim() == 1 else tensor.contiguous().view(-1)


class GroupMessages:
    def __init__(self, comm: Communicator, identity: Identity) -> None:
        self._comm, self._dispatcher, self._identity = comm, comm._dispatcher, identity
        self._unfinished: dict[Message, bool] = {}
        self._has_work, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="numbacoll-messages", daemon=True)

    def post(self, tensors: Any, peer: int, tag: int, receives: bool) -> Message:
        message = Message(self, list(tensors), peer)
        try:
            flat = _flat(tensor := only(tensors))
            message.handle = (self._comm.irecv if receives else self._comm.isend)(flat, peer, tag=tag)
            if receives and tensor.dim() != 1 and not tensor.is_contiguous():
                message.landing = flat.view(tensor.shape)
        except errors.Error as error:
            raise self._identity.translated(error) from None
        except (TypeError, ValueError) as error:
            message.handle = self._refusal(error, peer, tag, receives)
            raise
        finally:
            if is_posted := message.handle is not None and bool(message.handle._call):
                self._unfinished[message] = True
            if is_posted and not self._has_work.is_set():
                self._wake()
        if not is_posted:
            message.finish(None)
        return message

    def _wake(self) -> None:
        self._dispatcher.connections.caller_is_waiting = lambda waiter: False  # another thread may yet send
        with _finishing:
            if not self._thread.ident and not self._is_closed:
                self._thread.start()
        self._has_work.set()

    def _refusal(self, error: Exception, peer: int, tag: int, receives: bool) -> Any:
        """Make the notice that takes a message's place, and tells the peer why.

        It is None if the peer or the tag is bad.
        """
        reason = f"{type(error).__name__}: {error}".encode(errors="replace")[:_REFUSAL_BYTES]
        method = posted.REFUSED_RECEIVE if receives else posted.REFUSED_SEND
        with contextlib.suppress(TypeError, ValueError):
            return self._dispatcher.post(method, reason, peer, tag, self._comm)
        return None

    def _finish(self, message: Message) -> None:
        """Give a message its outcome once its handle is done, unless another thread is doing so."""
        if not self._unfinished.pop(message, False):
            return
        outcome = None
        try:
            message.handle.wait()
            if message.peer is ANY:
                message.peer = message.handle.envelope.src
            if message.landing is not None:
                only(message._results).detach().copy_(message.landing)
        except Exception as error:
            outcome = self._identity.translated(error)
        message.finish(outcome)

    def _poll(self) -> bool:
        """Finish those that are done, and tell whether any bytes have moved."""
        before = self._dispatcher.connections.matcher.moved
        for message in list(self._unfinished):
            if message.handle.done():
                self._finish(message)
        return self._dispatcher.connections.matcher.moved != before

    def _serve(self) -> None:
        sleep_time = _LONGEST_SLEEP
        while self._has_work.wait() and not self._is_closed:
            time.sleep(sleep_time)
            if self._unfinished:
                sleep_time = 0 if self._poll() else min(2 * sleep_time + _SHORTEST_SLEEP, _LONGEST_SLEEP)
            else:
                self._has_work.clear()
                if self._unfinished or self._is_closed:
                    self._has_work.set()
                sleep_time = _LONGEST_SLEEP

    def wait_for(self, message: Message, seconds: float | None) -> None:
        began = time.monotonic()
        while not message.is_finished:
            if seconds is None and message in self._unfinished:
                with contextlib.suppress(errors.Error):  # which its handle raises again
                    self._dispatcher.request_table.wait(handles.WAIT_ANY, (message.handle,))
                self._finish(message)
            elif self._poll():
                continue
            if not message.is_finished:
                if (waited := time.monotonic() - began) > (seconds or math.inf):
                    raise self._late(message.peer, waited)
                time.sleep(min(_SHORTEST_SLEEP + waited / 8, _LONGEST_SLEEP))

    def _late(self, peer: int, seconds: float) -> Exception:
        late = [] if peer is ANY else [peer]
        awaited = self._dispatcher.channel.names(late) or "any rank"
        text = f"wait() gave up after {seconds:.3g} s; the message is still posted, and waits for {awaited}"
        return self._identity.translated(errors.CollectiveTimeoutError(text, late))

    def stop(self) -> None:
        """End the thread, before the communicator closes."""
        self._is_closed = True
        self._has_work.set()
        if self._thread.ident and threading.current_thread() is not self._thread:
            self._thread.join()

    def fail_the_rest(self) -> None:
        """Finish the messages that the close has cut short."""
        self._poll()
