"""Which stream a call's work goes on, and its order with the streams of the call's other arrays."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Self

from ...arrays import gpu
from ...arrays.gpu import LEGACY, PER_THREAD
from ...buffers.buffer import Buffer
from ...jit.functions import inline
from ...jit.structs import PyObject
from ...pyobjects import capi as py
from ...pyobjects.arena import Arena, adopt
from .order import Ticket

NOT_READY = 600  # cudaErrorNotReady

Handles = Sequence[int] | None  # the `stream` of some buffers, the main one's first; None if all have 0


@inline
def note(arena: Arena, handles: PyObject, main: Buffer, buffer: Buffer) -> PyObject:
    """Add a buffer to `Handles`, which start as None."""
    if handles == py.NONE and (main.stream or buffer.stream):
        handles = adopt(arena, py.new_list(0))
        py.append(handles, adopt(arena, py.new_int(main.stream)))
    if buffer.device and buffer.stream != main.stream:
        py.append(handles, adopt(arena, py.new_int(buffer.stream)))
    return handles


def new_event() -> int:
    runtime = gpu.cuda().runtime
    return runtime.eventCreateWithFlags(runtime.eventDisableTiming)


def mark(stream: int) -> int:
    """Give a new event, which happens once the stream's work so far is done."""
    gpu.cuda().runtime.eventRecord(event := new_event(), stream)
    return event


def failure_of(status: int) -> RuntimeError:
    return RuntimeError(f"the GPU's work failed with CUDA error {status}")


def has_happened(event: int) -> bool:
    if (status := gpu.cuda().runtime.eventQuery(event)) and status != NOT_READY:
        raise failure_of(status)
    return not status


def _order(first: int, then: int) -> None:
    runtime, event = gpu.cuda().runtime, mark(first)
    runtime.streamWaitEvent(then, event)
    runtime.eventDestroy(event)  # CUDA keeps it until the wait is over


class Route:
    """The stream of one call. Its work follows that of the `others` so far, and precedes the rest.

    It is made on the caller's thread, where the streams are current.
    """

    __slots__ = ("device", "earlier", "is_ours", "others", "owner", "stream")

    def __init__(self, device: int, handles: Handles) -> None:
        self.owner = cupys = gpu.cuda().get_current_stream(device)  # its handle dies with it
        self.device, self.stream, self.is_ours = device, cupys.ptr, False  # ours is one that we are capturing
        self.others: Sequence[int] = ()
        self.earlier: Sequence[Ticket] = ()  # other communicators' calls, which must be launched first
        if handles:
            given = (handle or cupys.ptr for handle in handles)
            self.stream, *self.others = dict.fromkeys(0 if handle == LEGACY else handle for handle in given)

    def on(self, stream: int, others: Sequence[int] = ()) -> Self:
        route = copy.copy(self)
        route.stream, route.others = stream, others
        return route

    def with_pool(self) -> Self:
        """Also order it with CuPy's current stream, so that its work may use memory from that one's pool."""
        return self.on(self.stream, [*self.others, gpu.cuda().get_current_stream(self.device).ptr])

    def for_any_thread(self) -> Self:
        """Elsewhere, the per-thread handle means another stream. The legacy one is in order with both."""
        stream, *others = (0 if handle == PER_THREAD else handle for handle in (self.stream, *self.others))
        return self.on(stream, others)

    def refuse_capture(self) -> None:
        before = gpu.select(self.device)
        try:
            for stream in (self.stream, *self.others):
                if stream and gpu.cuda().runtime.streamIsCapturing(stream):
                    raise ValueError(
                        "the stream is being captured into a CUDA graph, whose launches could not be "
                        "checked; end the capture, and use record() to make a graph of these calls"
                    )
        finally:
            gpu.restore(before)

    def enter(self) -> int | None:
        """Select the device, and order its stream after the others, before enqueueing.

        The result is for `leave`.
        """
        before = gpu.select(self.device)
        for other in self.others:
            _order(other, self.stream)
        return before

    def leave(self, before: int | None) -> None:
        for other in self.others:
            _order(self.stream, other)
        if before is not None:
            gpu.restore(before)


class _Playing(threading.local):
    def __init__(self) -> None:
        self.routes: dict[int, Route] = {}


playing_now = _Playing()


def route_for(device: int, handles: Handles) -> Route:
    """Within a program, the handles are stale, and the program's own route stands."""
    return playing_now.routes.get(device) or Route(device, handles)


@contextlib.contextmanager
def playing(routes: Sequence[Route]) -> Iterator[None]:
    """Send the steps of a program, within this context, on the route of their device."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, playing_now, "routes", playing_now.routes)
        for route in routes:
            stack.callback(route.leave, route.enter())
        playing_now.routes = {route.device: route.on(route.stream) for route in routes}
        yield
