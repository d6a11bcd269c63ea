"""Whether a block goes through the ring in two copies, or is lent for the receiver to read in one.

A sender with nothing else to do makes its copy for free. For one that also receives, it depends on how many
pages the kernel must pin: for 1 MiB each way, the ring took 52 us, and a loan 35 us from huge pages but
110 us from small ones. On Ice Lake, lines cross between cores so slowly that even the latter pays: 150 us
against the ring's 225.
"""

from ...jit import linker
from ...jit.functions import inline
from ...jit.system import is_in_a_huge_page
from ..state import Transfer, Transport

IDLES, COPIES, RECEIVES = range(3)  # what else a sender does meanwhile

_LEAST_BYTES = 512 << 10
_LEAST_IN_A_SWAP = 48 << 10  # on Ice Lake, swapping messages of 64 KiB took a fifth less time than by ring
_ALWAYS_BYTES = 32 << 20  # from here, a loan was level between near cores, and quicker between distant ones
_RING_IS_SLOW = int(linker.target()[0] == "icelake-server")


@inline
def is_possible(transport: Transport, transfer: Transfer) -> bool:
    """Both ends know this, so the receiver knows to expect a frame."""
    return transport.cross_memory and bool(transfer.queue.ring) and transfer.left >= _LEAST_BYTES


@inline
def pays(transport: Transport, start: int, length: int, meanwhile: int) -> bool:
    if length >= _ALWAYS_BYTES or (_RING_IS_SLOW and meanwhile != IDLES):
        return True
    return meanwhile == RECEIVES and is_in_a_huge_page(transport.page_map, start + length // 2)


@inline
def pays_for_a_short_one(transport: Transport, transfer: Transfer, length: int, meanwhile: int) -> bool:
    """For a message, which always has a frame to say so."""
    is_swap = _RING_IS_SLOW != 0 and meanwhile == RECEIVES and length >= _LEAST_IN_A_SWAP
    return is_swap and transport.cross_memory and bool(transfer.queue.ring)
