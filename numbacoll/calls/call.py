"""`Call`: the one object that a method's arguments bind to, and what a communicator's calls share."""

import operator
import sys
from typing import Any, NoReturn

from ..buffers.buffer import Buffer, Buffers
from ..collectives.engine import Engine
from ..jit import linker
from ..jit.functions import callback, compiled, inline, text
from ..jit.intrinsics import mix, on_stack
from ..jit.structs import Atomic, Inline, PyObject, Struct
from ..kernels.cpu.reductions import Op
from ..numerics import ops
from ..pyobjects import capi as py
from ..pyobjects.kinds import op_of
from ..pyobjects.pytrees import PyTree, Ranking
from ..pyobjects.work import StepList
from ..tracing.events import Lane
from ..transport.shm.layout import EventCount

# What a method is to the other ranks. None of them is waiting for a call that only looks after the MAIL.
COLLECTIVE, MESSAGE, REQUEST, LOCAL = range(4)

# How far a call has come, which decides what an exception does.
IN_STEP = 0  # nothing: the call has not begun, or the other ranks have seen all of it
BINDING = 1  # the others are waiting for it, and must hear why it will not come
OPEN = 2  # they cannot be told, so the communicator fails

# Who runs a call.
BLOCKING, STARTED, POSTED, RECORDED, INNER = range(5)

ROOT, PICKLE = text("root"), text("pickle")
OUTSIDE = "; call it outside the record() block"


class Method(Struct):
    name: PyObject  # interned
    signature: int
    scope: int
    binder: PyObject  # the compiled `bind(call)`
    bind: int  # and its address, once it has been loaded
    not_recordable: PyObject  # the rest of the error's sentence, or None


class StartedCalls(Struct):
    """Started calls. Whichever thread claims `runner` runs the first."""

    lock: Inline[Atomic]  # for `first` and `last`
    first: "Call"
    last: "Call"
    started: Inline[Atomic]
    finished: Inline[Atomic]
    awaited: int  # a thread is waiting until that many have finished
    runner: Inline[Atomic]
    work: Inline[EventCount]  # the background thread sleeps here
    done: Inline[EventCount]  # and threads that wait for it, here
    closing: Inline[Atomic]
    has_thread: bool
    owners: PyObject  # a list that keeps the calls alive
    dropped: int  # how many have been taken off its front


class CommState(Struct):
    """What the calls of one communicator share."""

    owner: PyObject  # its `Dispatcher`
    router: PyObject
    drivers: PyObject  # the router's
    unjoined: PyObject  # and its list of that name
    engine: Engine
    lock: Inline[Atomic]  # a thread is inside a call
    unusable: bool
    has_backend: bool  # another library takes the host's arrays too
    has_unreported: bool  # a started call failed, and nobody has been told
    queue: Inline[StartedCalls]

    # While there is a trace: the addresses of what `tracing` has for each door
    trace_python: int
    trace_queue: int
    trace_njit: int
    lane: Lane  # for the holder
    background_lane: Lane  # for the queue's runner

    # Messages that have been posted, and not waited for
    request_table: PyObject
    handle_type: PyObject
    sent: PyObject  # the one handle of all sends that have finished at once; it has no call
    posted: "Call"  # the newest; each holds a reference to its own arena
    posted_receives: int
    posted_bytes: int  # that they keep alive
    review_at: int  # past that many, look for those whose handles are gone


class Call(StepList):
    comm_state: CommState
    engine: Engine
    method: Method
    mode: int
    is_on_heap: bool  # beyond its door's return
    stage: int
    args: py.Objects
    uncounted: bool  # it is a collective that `entered` does not include yet

    # Its binder fills these in.
    signature: int
    keeps_gil: bool  # see `keeping_gil`
    has_check: bool  # its steps run as a collective
    resume: int  # for an uneven call: the address of `resume(call)`, which binds the second steps
    finish: int  # the address of `finish(call)`, if the result is not known until the steps have run
    result: PyObject  # borrowed
    argument: int  # for those two
    op: Op
    root: int
    scans: bool
    ranks: int  # its result is of that many, from the first
    first_buffer: Buffer  # its first array
    pytree: PyTree
    has_scalars: bool  # or anything else whose result is a new object
    pickles: bool
    is_for_pytorch: bool  # as with PyTorch's own back ends, it leaves the graph as it is
    ranking: Ranking  # of the nest's leaves
    signed_buffers: Buffers  # one for each of those, if the signature has how they share memory
    trusts_sharing: bool  # the ranks have found out that theirs is harmless
    text: PyObject  # if the fields above do not say what it is

    # For a started call, or a posted message
    next: "Call"
    number: int
    previous: "Call"
    weight: int  # the bytes that it keeps alive
    is_listed: bool  # among the posted
    handle: PyObject  # a weak reference; of messages, only for a send that had to wait
    error: PyObject
    staged: PyObject  # for a message of a GPU array: its `Staged`, which `finish` takes to the array


def method(
    name: str, binder: compiled[[Call], None], scope: int = COLLECTIVE, not_recordable: str | None = None
) -> int:
    """What a door takes as its first argument."""
    record = Method.new()
    record.name, record.binder, record.not_recordable = (
        PyObject(linker.keep_for_ever(thing)) for thing in (sys.intern(name), binder, not_recordable)
    )
    record.signature, record.scope = ops.signature(name), scope
    linker.keep_for_ever(record)
    return record.address


@callback
def checked_peer(value: Any, label: Any, size: int) -> int:
    try:
        rank = operator.index(value)
    except TypeError:
        raise TypeError(f"{label} must be an integer, not {type(value).__name__}") from None
    if not 0 <= rank < size:
        raise ValueError(f"{label}={rank} is out of range; the ranks are 0 to {size - 1}")
    return rank


@inline
def peer(call: Call, value: PyObject, label: PyObject) -> int:
    rank = py.as_checked_word(value, on_stack(py.Int32s, 1)) if py.type_of(value) == py.INT else -1
    return rank if 0 <= rank < call.engine.size else checked_peer(value, label, call.engine.size)


@callback
def _not_a_bool(given: Any, label: Any) -> NoReturn:
    raise TypeError(f"{label} must be True or False, not {given!r}")


@inline
def flag(given: PyObject, label: PyObject) -> bool:
    if given != py.TRUE and given != py.FALSE:
        _not_a_bool(given, label)
    return given == py.TRUE


@inline
def sign(call: Call, word: int) -> None:
    """Add something that all ranks must agree on."""
    call.signature = mix(call.signature, word) | 1  # never 0, which agrees with none


@inline
def take_root(call: Call, root: PyObject) -> None:
    call.root = peer(call, root, ROOT)
    sign(call, call.root)


@inline
def take_op(call: Call, op: PyObject) -> None:
    call.op = op_of(call.arena, op)
    sign(call, call.op.signature)
