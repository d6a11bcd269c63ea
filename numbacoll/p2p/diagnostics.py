"""`Diagnostics`: Python's side of a communicator's messages. It puts them into words, for errors and for stalls."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from ..arrays import dtype_text, intake
from ..arrays.device import DeviceArray, kind_of
from ..buffers import views
from ..buffers.buffer import OPAQUE
from ..control.stall_diagnosis import Counts, Needs
from ..jit.structs import Array
from ..numerics import dtypes
from ..numerics.dtypes import DType
from ..transport.link import TIMED
from ..transport.state import Transport
from . import peers, state
from .receiver import HEADER
from .state import (
    ANY_SOURCE,
    ANY_TAG,
    OBJECT,
    PICKLED,
    RECEIVES,
    REFUSED,
    Header,
    Matcher,
    PeerState,
    Request,
)

UNEXPECTED_BYTES = 8 << 20  # for all peers together
_LEAST_ALLOWANCE = 128 << 10


class Envelope(NamedTuple):
    """What `probe` finds. An object has neither shape nor dtype."""

    src: int
    tag: int
    shape: tuple[int, ...] | None
    dtype: DType | None


def _text_in(header: Header) -> str:
    return ctypes.string_at(state.shape_and_text(header)[1], header.text_bytes).decode(errors="replace")


def dtype_in(header: Header) -> DType:
    is_opaque = header.element == OPAQUE
    return dtype_text.decode(_text_in(header)) if is_opaque else dtypes.named(dtypes.NAMES[header.element])


def envelope_of(src: int, header: Header) -> Envelope:
    if header.element == state.NO_ELEMENT:
        return Envelope(src, header.tag, None, None)
    return Envelope(src, header.tag, state.shape_and_text(header)[0], dtype_in(header))


def _request_for(flags: int, array: str, peer: int, tag: int) -> str:
    what = f"an object{' (pickle=True)' * bool(flags & PICKLED)}" if flags & OBJECT else array
    who = "any rank" if peer == ANY_SOURCE else f"rank {peer}"
    text = f"receives {what} from {who}" if flags & RECEIVES else f"sends {what} to {who}"
    return text + (" with any tag" if tag == ANY_TAG else f" with tag {tag}" * (tag > 0))


def text_of(request: Request) -> str:
    if request.flags & REFUSED:
        return ctypes.string_at(request.text, request.text_bytes).decode(errors="replace")
    has_array = request.buffer and not request.flags & OBJECT
    array = views.text_of(request.buffer) if has_array else "a NumPy array"
    return _request_for(request.flags, array, request.peer, request.tag)


class Diagnostics:
    def __init__(self, transport: Transport, reserve: Callable[[int], int]) -> None:
        self._transport, size = transport, transport.size
        self.matcher = matcher = Matcher.new()
        transport.matcher, matcher.transport = matcher.address, transport
        matcher.allowance = max(_LEAST_ALLOWANCE, UNEXPECTED_BYTES // max(1, size - 1))
        matcher.by_rank, matcher.peer_states = (
            Array[PeerState](reserve(8 * size)),
            Array[PeerState](reserve(8 * size)),
        )
        self._mismatches: dict[int, tuple[int, str]] = {}  # by a request's address: its peer, and that half

    def note_mismatch(self, request: Request, header: Header) -> None:
        _, _, shape, dtype = envelope_of(0, header)
        array = "a NumPy array"
        if shape is not None and dtype is not None:
            array = intake.describe(DeviceArray(None, 0, shape, None, dtype, (kind_of(header.device), 0)))
        description = _request_for(header.flags, array, self._transport.rank, header.tag)
        self._mismatches[request.address] = (
            request.peer_state.peer,
            _text_in(header) if header.flags & REFUSED else description,
        )

    def notes_on(self, *requests: Request) -> dict[int, str]:
        """Of a call that did not match: what this rank, and each peer that it did not match, was doing."""
        notes = {self._transport.rank: [text_of(request) for request in requests]}
        for request in requests:
            if request.match == state.MISMATCHED:
                peer, text = self._mismatches.pop(request.address)
                notes.setdefault(peer, []).append(text)
        return {rank: " and ".join(texts) for rank, texts in notes.items()}

    # For a call that has stalled. Only the thread that runs the engine may ask.

    def awaited(self) -> list[Request]:
        requests = self.matcher.awaited.first(self.matcher.awaited_count)
        return [request for request in requests if request and not request.done.value]

    def text(self) -> str:
        awaited = self.awaited()
        if self.matcher.probe:
            return f"a probe for what it {_request_for(RECEIVES, 'next', awaited[0].peer, awaited[0].tag)}"
        requests = (" or " if self.matcher.awaits_any else " and ").join(map(text_of, awaited[:4]))
        return f"a call that {requests}{' or more' * (len(awaited) > 4)}"

    def needs(self) -> Needs | None:
        """None unless it waits for messages."""
        peers = [
            request.peer_state.peer if request.peer_state else request.peer for request in self.awaited()
        ]
        groups = [peers] if self.matcher.awaits_any and peers else [[peer] for peer in peers]
        everyone = list(range(self._transport.size))
        return [everyone if ANY_SOURCE in group else sorted(set(group)) for group in groups] or None

    def cut_off(self) -> int | None:
        """A peer whose socket has ended, and without which the call cannot."""
        awaited = self.awaited()
        lost = [
            peer_state.peer
            for request in awaited
            if (
                peer_state := request.peer_state
                or (request.peer != ANY_SOURCE and self.matcher.by_rank[request.peer])
            )
            and (peer_state.inflow.has_ended or (peer_state.outflow.has_ended and bool(peer_state.writing)))
        ]
        return lost[0] if lost and (not self.matcher.awaits_any or len(lost) == len(awaited)) else None

    def counts(self) -> Counts:
        def is_at_rest(peer_state: PeerState) -> bool:
            return not peer_state.writing and not peer_state.records.first and peer_state.stage == HEADER

        states = self.matcher.peer_states.first(self.matcher.peer_count)
        return [[b.peer, b.sent, b.heard] if is_at_rest(b) else [b.peer, -1, -2] for b in states]

    # The end

    def has_active_peers(self) -> bool:
        transport = self._transport
        return bool(transport.message_sockets.value or transport.rank_header.active_peers.value)

    def has_single_copy_pending(self) -> bool:
        states = self.matcher.peer_states.first(self.matcher.peer_count)
        return any(
            peer_state.writing and peer_state.written.header.source_address & ~TIMED for peer_state in states
        )

    def clear(self) -> int:
        """Give the count of messages that came and were never received."""
        return peers.clear(self.matcher) if self.matcher.peer_count else 0
