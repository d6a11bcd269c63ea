"""`Driver`: runs another library's back end so that, like ours, it cannot hang."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import errors
from ..algorithms.call_check import Disagreement
from ..arrays import intake
from ..arrays.device import CUDA, DeviceArray
from ..arrays.intake import Array, Family
from ..control.channel import TICK, Channel
from ..kernels.cuda import streams
from ..numerics.dtypes import BYTE
from .interface import Backend, Setup
from .lowering import SCRATCH_BYTES, Lowering
from .tasks import Task
from .worker import Worker

_CLOSE_SECONDS = 2.0  # for a library to let go after a failure
_PAIR_BYTES = 1024


class Peers(Protocol):
    """Our own connections to the other ranks, over which a back end sets itself up."""

    channel: Channel

    def share(self, text: str, value: Any) -> list[Any]: ...

    def swap(self, peer: int, mine: Any, theirs: Any) -> None: ...


class _Pairs(NamedTuple):
    """Exchanges with each peer over a communicator of those two alone."""

    kind: type[Backend]
    backends: dict[int, Backend]

    def exchange(
        self, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]], stream: int
    ) -> None:
        with self.kind.group():
            for peer, pair in self.backends.items():
                out, into = (
                    [(1 - pair.rank, b) for p, b in transfers if p == peer] for transfers in (sends, receives)
                )
                pair.exchange(out, into, stream)


class Driver:
    def __init__(self, peers: Peers, name: str, kind: type[Backend], device: int, exact: bool) -> None:
        self.name, self.kind, self.device, self.exact = name, kind, device, exact
        self.backend: Backend | None = None
        self._peers, self._channel = peers, peers.channel
        self._pairs: dict[int, Backend] = {}
        self._worker = Worker(f"numbacoll-{name}")
        self._aborter = threading.Thread(target=self._abort, name="numbacoll-abort", daemon=True)
        self._scratch: Array | None = None
        self._timeline = streams.Timeline() if kind.device_kind == CUDA else None
        self._seen: set[Any] = set()
        self.graphs: weakref.WeakSet[streams.Graph] = weakref.WeakSet()
        self._channel.failure_hooks.append(self._aborter.start)

    def _backends(self) -> list[Backend]:
        return [*self._pairs.values(), *([self.backend] if self.backend else [])]

    def _abort(self) -> None:
        for backend in self._backends():
            backend.abort()

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        """A library's error is usually the echo of a rank's failure, which is the better thing to report."""
        try:
            yield
        except errors.Error:
            raise
        except Exception as error:
            raise self._channel.blame(f"{self.name} failed with {type(error).__name__}: {error}") from error

    def _watched(self, job: Callable[[], object], call: str) -> None:
        self._channel.wait(self._worker.submit(job), call)

    # Joining

    def _make(self, rank: int, size: int, allgather: Callable[[bytes], list[bytes]]) -> Backend:
        node = self._channel.node
        address = node.address(node.rank)[0] if node.endpoint else "127.0.0.1"
        return self.kind(Setup(rank, size, self.device, address, allgather))

    def connect(self) -> None:
        """Collective."""

        def allgather(blob: bytes) -> list[bytes]:
            try:
                return self._peers.share(f"starting {self.name}", bytes(blob))
            except Disagreement:
                raise RuntimeError("the ranks set it up differently") from None

        with self._blaming():
            self.backend = self._make(self._channel.rank, self._channel.size, allgather)
            self._watched(self.backend.connect, f"joining {self.name}")

    def _pair(self, peer: int) -> Backend:
        """A message before any collective cannot wait for the whole world, so its two ends join alone."""

        def allgather(blob: bytes) -> list[bytes]:
            mine = np.frombuffer(len(blob).to_bytes(2, "little") + blob.ljust(_PAIR_BYTES), np.uint8)
            theirs = np.empty_like(mine)
            self._peers.swap(peer, mine, theirs)
            blobs = [blob, theirs[2:].tobytes()[: int.from_bytes(theirs[:2].tobytes(), "little")]]
            return blobs if self._channel.rank < peer else blobs[::-1]

        if peer not in self._pairs:
            try:
                self._pairs[peer] = self._make(int(self._channel.rank > peer), 2, allgather)
            except errors.UnanimousError as error:  # only of these two, and a third may be waiting
                raise errors.Error(*error.args) from None
            self._watched(self._pairs[peer].connect, f"joining {self.name}")
        return self._pairs[peer]

    # Work

    def _lowering(self, like: Array) -> Lowering:
        def scratch() -> Array:
            if self._scratch is None:
                self._scratch = intake.view(
                    Family(False, *intake.device_of(like)).maker(BYTE)((SCRATCH_BYTES,)), "scratch"
                )
            return self._scratch

        return Lowering(self.kind, self._channel.rank, self._channel.size, self.exact, scratch)

    def _work(
        self, lowering: Lowering, like: Array, text: str, backend: Callable[[], Any]
    ) -> Callable[[], None]:
        def work() -> None:
            with self._blaming():
                library = backend()
                with self.enqueueing(like, lowering) as stream:

                    def run() -> None:
                        for action in lowering.actions:
                            action(library, stream)

                    # A GPU library blocks the host only to connect, which it does on a call's first use.
                    if self._timeline and (text in self._seen or streams.capturing()):
                        run()
                    else:
                        self._watched(streams.carried([like], run), text)
                        if self._timeline:
                            self._seen = self._seen | {text} if len(self._seen) < 4096 else set()

        return work

    @contextlib.contextmanager
    def enqueueing(self, like: Array, keep: object) -> Iterator[int]:
        if self._timeline is None or not isinstance(like, DeviceArray):
            yield 0
            return
        stream = streams.current(like)
        with streams.using(self.device, stream), self._timeline.extend(stream, keep):
            yield stream

    def prepare(self, text: str, like: Array, tasks: Sequence[Task]) -> Callable[[], None]:
        """Compile and allocate now. The result is for after the check."""
        lowering = self._lowering(like)
        for task in tasks:
            lowering.add(task)

        def backend() -> Backend | None:
            if self.backend is None:
                self.connect()
            return self.backend

        return self._work(lowering, like, text, backend)

    def message(
        self, source: Array | None, dst: int | None, target: Array | None, src: int | None
    ) -> Callable[[], None]:
        halves = [
            (peer, array)
            for peer, array in ((dst, source), (src, target))
            if peer is not None and array is not None
        ]
        lowering = self._lowering(halves[0][1])
        lowering.message(source, dst, target, src)

        def backend() -> Any:
            if self.backend:
                return self.backend
            # Every rank takes its pairs in one global order, so they cannot wait in a circle.
            return _Pairs(self.kind, {peer: self._pair(peer) for peer in sorted(dict(halves))})

        return self._work(lowering, halves[0][1], f"a message {[(p, a.nbytes) for p, a in halves]}", backend)

    def synchronize(self) -> None:
        if self._timeline is None:
            return
        since = checked = time.monotonic()
        with self._channel.waiting(), self._blaming():
            while not self._timeline.done():
                now = time.monotonic()
                if now - checked > TICK:
                    checked = now
                    self._channel.stalled("synchronize()", since, None)
                    for backend in self._backends():
                        backend.check()
                time.sleep(min((now - since) / 8, 0.005))
            self._channel.check()  # an abort also ends the work, with no result

    def close(self) -> None:
        if not self._channel.liveness.failure:
            with contextlib.suppress(errors.Error):
                self.synchronize()
        self._channel.failure_hooks.clear()
        for graph in list(self.graphs):
            graph.release()
        if self._aborter.ident:
            self._aborter.join(_CLOSE_SECONDS)
        for backend in self._backends():
            self._worker.submit(backend.close)
        self._worker.close(_CLOSE_SECONDS)
        self._scratch = self.backend = None
        self._pairs.clear()
