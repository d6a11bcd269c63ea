"""The door's own structs, which users' code never reads."""

from ...arrays.arena import GUARD_BYTES
from ...arrays.buffers import MAX_DIMENSIONS, Buffer, Element
from ...jit.structs import Array, Inline, PyObject, Struct, Words
from ...kernels.cpu.reductions import Op
from ...transport.mail.state import Request
from ..call import Method, Shared
from .abi import Entrance

MAX_SLOTS = 1 << 16
BUFFER_BYTES = (
    Buffer.BYTES + 16 * MAX_DIMENSIONS + 32 + 4 * GUARD_BYTES
)  # with its layout, and a scalar's value


class Slot(Struct):
    """A message that compiled code has posted. Room for its buffer follows."""

    request: Inline[Request]
    index: int
    number: int  # the handle's, which says that index; 0 while the slot is free
    next_free: "Slot"
    owner: int  # of its array


class Door(Entrance):
    owner: PyObject  # its `Doorkeeper`
    shared: Shared
    transact: int  # its address, so that `enter` has nothing to load, and cannot raise
    methods: Array[Method]
    op_words: Words
    ops: Array[Op]
    elements: Array[Element]  # the numeric ones by their index, and then those that have been met
    element_count: int
    scratch: int  # a call's arena, which is large enough never to need Python
    scratch_bytes: int
    last_look: int  # for signals

    slots: Array[Slot]
    slot_count: int
    free_slot: Slot
    handles: int  # given out so far
    release: int
