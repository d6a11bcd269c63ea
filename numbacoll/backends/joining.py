"""`Libraries`: a back end's communicators: the whole world's, and those of pairs of ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import errors
from ..algorithms.call_check import Disagreement
from ..control.channel import Channel
from .interface import Backend, Setup

_PAIR_BYTES = 1024


class Peers(Protocol):
    """Our own connections to the other ranks, over which a back end sets itself up."""

    channel: Channel

    def share(self, text: str, value: Any) -> list[Any]: ...

    def swap(self, peer: int, mine: Any, theirs: Any) -> None: ...

    def describe_call(self) -> str: ...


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


class Libraries:
    def __init__(
        self, peers: Peers, name: str, kind: type[Backend], device: int, watched: Callable[[Any, str], None]
    ) -> None:
        """`watched(job, text)` runs a job that may block."""
        self._peers, self._name, self._kind, self._device, self._watched = peers, name, kind, device, watched
        self.world: Backend | None = None
        self._pairs: dict[int, Backend] = {}
        self._sets: dict[tuple[int, ...], _Pairs] = {}

    def all(self) -> list[Backend]:
        return [*self._pairs.values(), *([self.world] if self.world else [])]

    def _make(self, rank: int, size: int, allgather: Callable[[bytes], list[bytes]]) -> Backend:
        node = self._peers.channel.node
        address = node.address(node.rank)[0] if node.endpoint else "127.0.0.1"
        return self._kind(Setup(rank, size, self._device, address, allgather))

    def join_world(self) -> Backend:
        """Collective."""

        def allgather(blob: bytes) -> list[bytes]:
            try:
                return self._peers.share(f"starting {self._name}", bytes(blob))
            except Disagreement:
                raise RuntimeError("the ranks set it up differently") from None

        self.world = self._make(self._peers.channel.rank, self._peers.channel.size, allgather)
        self._watched(self.world.connect, f"joining {self._name}")
        return self.world

    def _pair(self, peer: int) -> Backend:
        is_second = self._peers.channel.rank > peer

        def allgather(blob: bytes) -> list[bytes]:
            mine = np.frombuffer(len(blob).to_bytes(2, "little") + blob.ljust(_PAIR_BYTES), np.uint8)
            theirs = np.empty_like(mine)
            self._peers.swap(peer, mine, theirs)
            blobs = [blob, theirs[2:].tobytes()[: int.from_bytes(theirs[:2].tobytes(), "little")]]
            return blobs[::-1] if is_second else blobs

        if peer not in self._pairs:
            try:
                self._pairs[peer] = self._make(int(is_second), 2, allgather)
            except errors.UnanimousError as error:  # only of these two, and a third may be waiting
                raise errors.Error(*error.args) from None
            self._watched(self._pairs[peer].connect, f"joining {self._name}")
        return self._pairs[peer]

    def join_pairs(self, peers: tuple[int, ...]) -> object:
        """A message before any collective cannot wait for the whole world, so its two ends join alone.

        The peers are sorted. So every rank takes its pairs in one global order, and none wait in a circle.
        """
        if peers not in self._sets:
            self._sets[peers] = _Pairs(self._kind, {peer: self._pair(peer) for peer in peers})
        return self._sets[peers]

    def forget(self) -> None:
        self.world, self._pairs, self._sets = None, {}, {}
