"""The structs of the entry point for compiled callers, which users' code never reads."""

from ...buffers.buffer import MAX_DIMENSIONS, Buffer, ElementType
from ...jit.structs import Array, Inline, PyObject, Struct, Words
from ...kernels.cpu.reductions import Op
from ...p2p.state import Request
from ...pyobjects.arena import GUARD_BYTES
from ..call import CommState, Operation
from .abi import CommHandle

MAX_SLOTS = 1 << 16
BUFFER_BYTES = (
    Buffer.BYTES + 16 * MAX_DIMENSIONS + 32 + 4 * GUARD_BYTES
)  # with its layout, and a scalar's value


class PostedMessage(Struct):
    """A message that compiled code has posted. Room for its buffer follows."""

    request: Inline[Request]
    index: int
    number: int  # the handle's, which says that index; 0 while the slot is free
    next_free: "PostedMessage"
    owner: int  # of its array


class Context(CommHandle):
    owner: PyObject  # its `ContextOwner`
    comm_state: CommState
    transact: int  # its address, so that `enter` has nothing to load, and cannot raise
    operations: Array[Operation]
    op_words: Words
    ops: Array[Op]
    elements: Array[ElementType]  # the numeric ones by their index, and then those that have been met
    element_count: int
    scratch: int  # a call's arena, which is large enough never to need Python
    scratch_bytes: int
    last_poll: int  # for signals

    slots: Array[PostedMessage]
    slot_count: int
    free_slot: PostedMessage
    handles: int  # given out so far
    release: int
