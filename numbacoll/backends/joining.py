"""`Libraries`: a back end's communicators: the whole world's, and those of pairs of ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import errors
from ..arrays.device import CUDA
from ..collectives.check import Disagreement
from .host_staged import HostStaged, Links
from .interface import Backend, GpuIsShared, Setup

_PAIR_BYTES = 1024


class Peers(Links, Protocol):
    """Our own connections to the other ranks, over which a back end sets itself up."""

    def share(self, text: str, value: Any) -> list[Any]: ...

    def describe_call(self) -> str: ...

    def hosts(self) -> Sequence[int]: ...

    def started_count(self) -> int: ...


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
        """Prepare to make a back end's communicators. `watched(job, text)` runs a job that may block."""
        self._peers, self._name, self._kind, self._device, self._watched = peers, name, kind, device, watched
        self.world: Backend | None = None
        self.has_host_staged = False  # some of them are `HostStaged`s
        self._pairs: dict[int, Backend] = {}
        self._sets: dict[tuple[int, ...], _Pairs] = {}

    def all(self) -> list[Backend]:
        return [*self._pairs.values(), *([self.world] if self.world else [])]

    def _make(self, ranks: Sequence[int], allgather: Callable[[bytes], list[bytes]]) -> Backend:
        channel = self._peers.channel
        address = channel.node.remote(channel.rank).hosts[0] if channel.node.endpoint else "127.0.0.1"
        setup = Setup(ranks.index(channel.rank), len(ranks), self._device, address, allgather)
        hosts = {channel.node.members[rank].machine for rank in ranks}
        if channel.node.server.settings.encrypt and len(hosts) > 1:
            if self._kind.device_kind != CUDA:
                raise errors.UnanimousError(
                    f"backend {self._name!r} cannot encrypt; with encrypt=True, use backend='auto'"
                )
            self.has_host_staged = True
            return HostStaged(setup, self._peers, ranks)
        try:
            return self._kind(setup)
        except GpuIsShared as found:
            both, bus = channel.names([ranks[place] for place in found.args[0]]), found.args[1]
        channel.job.warn_once(
            "shared GPU",
            f"{both} share the GPU at {bus}, so GPU arrays go by way of the host, and not by NCCL",
        )
        self.has_host_staged = True
        return HostStaged(setup, self._peers, ranks)

    def is_staged(self, peers: Sequence[int] | None) -> bool:
        """Tell whether data for any of these peers, or for the world, is known to go by way of the host."""
        if self.world or peers is None:
            return isinstance(self.world, HostStaged)
        return any(isinstance(self._pairs.get(peer), HostStaged) for peer in peers)

    def join_world(self) -> Backend:
        """Make the back end's communicator of all ranks. It is collective."""

        def allgather(blob: bytes) -> list[bytes]:
            try:
                return self._peers.share(f"starting {self._name}", bytes(blob))
            except Disagreement:
                raise RuntimeError("the ranks set it up differently") from None

        self.world = self._make(range(self._peers.channel.size), allgather)
        self._watched(self.world.connect, f"joining {self._name}")
        return self.world

    def _pair(self, peer: int) -> Backend:
        is_second = self._peers.channel.rank > peer

        def allgather(blob: bytes) -> list[bytes]:
            mine = np.frombuffer(len(blob).to_bytes(2, "little") + blob.ljust(_PAIR_BYTES), np.uint8)
            theirs = np.empty_like(mine)
            self._peers.swap(mine, peer, theirs, peer)
            blobs = [blob, theirs[2:].tobytes()[: int.from_bytes(theirs[:2].tobytes(), "little")]]
            return blobs[::-1] if is_second else blobs

        if peer not in self._pairs:
            try:
                self._pairs[peer] = self._make(sorted([self._peers.channel.rank, peer]), allgather)
            except errors.UnanimousError as error:  # only of these two, and a third may be waiting
                raise errors.Error(*error.args) from None
            self._watched(self._pairs[peer].connect, f"joining {self._name}")
        return self._pairs[peer]

    def join_pairs(self, peers: tuple[int, ...]) -> object:
        """Make a communicator with each of these peers.

        A message before any collective cannot wait for the whole world, so its two ends join alone. The peers
        are sorted. So every rank takes its pairs in one global order, and none wait in a circle.
        """
        if peers not in self._sets:
            self._sets[peers] = _Pairs(self._kind, {peer: self._pair(peer) for peer in peers})
        return self._sets[peers]

    def forget(self) -> None:
        self.world, self._pairs, self._sets = None, {}, {}
