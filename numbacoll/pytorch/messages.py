"""`Messages`: a group's sends and receives. As with Gloo, any thread may post them, and they advance unasked.

They have a communicator of their own, since a collective may hold the group's for long. One thread at a time
is inside it. One that waits there is interrupted for another to post.
"""

import contextlib
import math
import threading
import time
from typing import Any

import torch

from .. import errors
from ..calls import posting
from ..calls.addressing import ANY
from ..communicator import Communicator
from ..p2p import requests
from .failures import Identity
from .plans import only
from .work import Work

_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 0.002
_REFUSAL_BYTES = 512


class Message(Work):
    handle: Any
    peer: int  # once it has finished, never ANY
    landing: torch.Tensor | None = None  # for a receive that cannot go straight into its tensor

    def _source_rank(self) -> int:
        return self.peer

    source_rank = _source_rank


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """The two ends must agree in dtype and size, but not in shape. It is a copy unless it is contiguous."""
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        what = f"is on {tensor.device}" if not tensor.is_cpu else f"has layout {tensor.layout}"
        raise TypeError(f"the tensor {what}, and the back end numbacoll takes only dense CPU tensors")
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.dim() == 1 else tensor.contiguous().view(-1)


class Messages:
    def __init__(self, comm: Communicator, identity: Identity) -> None:
        self._comm, self._dispatcher, self._identity = comm, comm._dispatcher, identity
        self._request_table = self._dispatcher.request_table
        self._dispatcher.connections.caller_is_waiting = lambda: False  # another thread may yet send
        self._turn = threading.Lock()
        self._unfinished: dict[Message, None] = {}
        self._has_work, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="numbacoll-messages", daemon=True)
        self._thread.start()

    def _take_turn(self) -> None:
        if not self._turn.acquire(blocking=False):
            requests.interrupt(self._dispatcher.engine, 1)
            try:
                self._turn.acquire()
            finally:
                requests.interrupt(self._dispatcher.engine, -1)

    def post(self, tensors: Any, peer: int, tag: int, receives: bool) -> Message:
        message = Message(list(tensors), self._attend)
        message.peer, message.handle = peer, None
        self._take_turn()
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
                self._unfinished[message] = None
            self._turn.release()
            if is_posted and not self._has_work.is_set():
                self._has_work.set()
        if not is_posted:
            message.finish(None)
        return message

    def _refusal(self, error: Exception, peer: int, tag: int, receives: bool) -> Any:
        """It takes the message's place, and tells the peer why. None if the peer or the tag is bad."""
        reason = f"{type(error).__name__}: {error}".encode(errors="replace")[:_REFUSAL_BYTES]
        method = posting.REFUSED_RECEIVE if receives else posting.REFUSED_SEND
        with contextlib.suppress(TypeError, ValueError):
            return self._dispatcher.post(method, reason, peer, tag, self._comm)
        return None

    def _outcome(self, message: Message) -> Exception | None:
        """For the thread whose turn it is, once the handle is done."""
        del self._unfinished[message]
        try:
            message.handle.wait()
            if message.peer is ANY:
                message.peer = self._request_table.peer_of(message.handle._call)
            if message.landing is not None:
                only(message._results).detach().copy_(message.landing)
        except Exception as error:
            return self._identity.translated(error)
        return None

    def _wait_inside(self, message: Message) -> None:
        """It has the turn, and gives it up. It may be interrupted before the message has finished."""
        outcome: list[Exception | None] = []
        try:
            if message in self._unfinished:
                with contextlib.suppress(errors.Error):  # which its handle raises again
                    if self._request_table.attend(posting.WAIT_ANY, (message.handle,)) < 0:
                        return
                outcome.append(self._outcome(message))
        finally:
            self._turn.release()
        if outcome:
            message.finish(*outcome)

    def _poll(self) -> bool:
        """Finish those that are done, and say whether any bytes moved."""
        engine, request_table = self._dispatcher.engine, self._request_table
        if is_inside := self._turn.acquire(blocking=False):
            before = engine.progress
        elif any(request_table.is_over(message.handle._call) for message in list(self._unfinished)):
            self._take_turn()  # the thread inside has advanced them
        else:
            return False
        try:
            done = [message for message in list(self._unfinished) if message.handle.done()]
            moved = is_inside and engine.progress - before > len(self._unfinished)  # each poll counts one
            outcomes = [(message, self._outcome(message)) for message in done]
        finally:
            self._turn.release()
        for message, error in outcomes:
            message.finish(error)
        return moved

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

    def _attend(self, message: Message, seconds: float | None) -> None:
        began = time.monotonic()
        while not message.is_finished:
            if seconds is None and self._turn.acquire(blocking=False):
                self._wait_inside(message)
            elif self._poll():
                continue
            if not message.is_finished:
                if (waited := time.monotonic() - began) > (seconds or math.inf):
                    raise self._late(message.peer, waited)
                message.sleep_until_finished(min(_SHORTEST_SLEEP + waited / 8, _LONGEST_SLEEP))

    def _late(self, peer: int, seconds: float) -> Exception:
        late = [] if peer is ANY else [peer]
        awaited = self._dispatcher.channel.names(late) or "any rank"
        text = f"wait() gave up after {seconds:.3g} s; the message is still posted, and waits for {awaited}"
        return self._identity.translated(errors.CollectiveTimeoutError(text, late))

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._take_turn()
        try:
            self._comm.close()
        finally:
            self._turn.release()
            self._poll()  # so that the unfinished ones fail
