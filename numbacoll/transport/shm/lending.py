"""Whether a block goes through the ring in two copies, or is lent for the receiver to read in one.

A sender with nothing else to do makes its copy for free. For one that also receives, it depends on how many
pages the kernel must pin: for 1 MiB each way, the ring took 52 us, and a loan 35 us from huge pages but
110 us from small ones. On Xeons, lines cross between cores so slowly that even the latter pays: 150 us
against the ring's 225 on Ice Lake, and 235 against 350 on Skylake.
"""

from ...jit import linker
from ...jit.functions import inline
from ...jit.system import is_in_a_huge_page
from ..state import Transfer, Transport

IDLES, COPIES, RECEIVES = range(3)  # what else a sender does meanwhile

_LEAST_BYTES = 48 << 10  # on Ice Lake, swapping messages of 64 KiB took a fifth less time than by ring
_LEAST_FROM_HUGE_PAGES = 512 << 10
_ALWAYS_BYTES = 32 << 20  # from here, a loan was level between near cores, and quicker between distant ones
# Skylake and Cascade Lake are steppings of one model.
_RING_IS_SLOW = int(linker.target()[0] in ("skylake-avx512", "cascadelake", "icelake-server"))


@inline
def is_possible(transport: Transport, transfer: Transfer, length: int) -> bool:
    """Both ends know this, whatever CPU each compiles for, so the receiver knows to expect a frame."""
    return length >= _LEAST_BYTES and transport.cross_memory and bool(transfer.queue.ring)


@inline
def pays(transport: Transport, start: int, length: int, meanwhile: int) -> bool:
    if length >= _ALWAYS_BYTES or (_RING_IS_SLOW and meanwhile != IDLES):
        return True
    if meanwhile != RECEIVES or length < _LEAST_FROM_HUGE_PAGES:
        return False
    return is_in_a_huge_page(transport.page_map, start + length // 2)
