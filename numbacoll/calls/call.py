"""`Call`: the one object that a method's arguments bind to, and what a communicator's calls share."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ..buffers.buffer import Buffer, Buffers
from ..collectives.engine import Engine
from ..jit import linker
from ..jit.functions import Function, callback, compiled, inline, text
from ..jit.intrinsics import mix
from ..jit.structs import Atomic, Inline, PyObject, Struct
from ..kernels.cpu.reductions import Op
from ..numerics import ops
from ..pyobjects import capi as py
from ..pyobjects.kinds import op_of
from ..pyobjects.pytrees import PyTree, Ranking
from ..pyobjects.work import StepList
from ..tracing.events import Track
from ..transport.shm.layout import EventCount
from ..transport.state import Waiter

# What an operation is to the other ranks. None of them waits for one that only posts or awaits a REQUEST.
COLLECTIVE, MESSAGE, REQUEST, LOCAL = range(4)

# How far a call has come, which decides what an exception does.
IN_STEP = 0  # nothing: the call has not begun, or the other ranks have seen all of it
BINDING = 1  # the others are waiting for it, and must hear why it will not come
OPEN = 2  # they cannot be told, so the communicator fails

# Who runs a call.
BLOCKING, STARTED, POSTED, RECORDED, INNER = range(5)

ROOT, PICKLE = text("root"), text("pickle")
OUTSIDE = "; call it outside the record() block"


class Operation(Struct):
    """A row of the table of operations, or one of numbacoll's own, as compiled code sees it."""

    name: PyObject  # interned
    signature: int
    scope: int
    kind: int  # of its step, for a binder that serves several
    bind: Function[["Call"], None]
    not_recordable: PyObject  # the rest of the error's sentence, or None

    # The places of its parameters, from 1, for `argument`; 0 for those that it lacks
    x: int  # also for `parts`, `obj` and `objs`
    y: int
    a: int
    b: int
    op: int
    root: int
    exclusive: int
    out: int
    dst: int
    src: int
    tag: int
    pickle: int
    wait: int
    compress: int


class CallQueue(Struct):
    """Started calls. Whichever thread claims `runner` runs the first."""

    lock: Inline[Atomic]  # for `first` and `last`
    first: "Call"
    last: "Call"
    started: Inline[Atomic]
    finished: Inline[Atomic]
    awaited: int  # a thread is waiting until that many have finished
    after_programs: int  # once that many have finished, no program is left
    runner: Inline[Atomic]
    work: Inline[EventCount]  # the background thread sleeps here
    done: Inline[EventCount]  # and threads that wait for it, here
    closing: Inline[Atomic]
    has_thread: bool
    leaves_core: bool  # that thread sleeps as soon as it waits, unless another is waiting for its call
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
    visitors: Inline[Atomic]  # the threads that are inside calls on requests, which take no lock
    unusable: bool
    has_backend: bool  # another library takes the host's arrays too
    has_unreported: bool  # a started call failed, and nobody has been told
    queue: Inline[CallQueue]

    # While there is a trace: the addresses of what `tracing` has for each entry point
    trace_python: int
    trace_queue: int
    trace_njit: int
    track: Track  # for the users' threads
    background_track: Track  # for the queue's runner

    # Messages that have been posted, and not waited for
    request_table: PyObject
    handle_type: PyObject
    allocating_handle_type: PyObject
    sent: PyObject  # the one handle of all sends that have finished at once; it has no call
    posted: "Call"  # the newest; each holds a reference to its own arena
    posted_lock: Inline[Atomic]
    posted_receives: int
    posted_bytes: int  # that they keep alive
    review_at: int  # past that many, look for those whose handles are gone


class Call(StepList):
    comm_state: CommState
    engine: Engine
    operation: Operation
    waiter: Waiter  # the engine, or else its own
    own_waiter: Inline[Waiter]
    mode: int
    is_on_heap: bool  # so it outlasts its entry point
    stage: int
    args: py.Objects
    uncounted: bool  # it is a collective that `entered` does not include yet

    # Its binder fills these in.
    signature: int
    keeps_gil: bool  # see `keeping_gil`
    has_check: bool  # its steps run as a collective
    resume: int  # the address of `resume(call)`, which binds its second phase, if it has one
    finish: int  # the address of `finish(call)`, if the result is not known until the steps have run
    result: PyObject  # borrowed
    argument: int  # for those two
    op: Op
    root: int
    scans: bool
    ranks: int  # its result is of that many, from the first
    first_buffer: Buffer
    takes_own_links: bool  # even if another library would take its arrays
    pytree: PyTree
    has_scalars: bool  # or anything else whose result is a new object
    pickles: bool
    is_raw: bool  # its objects are bytes that the caller has encoded
    codec: PyObject  # its `compress`, if any
    is_for_pytorch: bool  # as with PyTorch's own back ends, it leaves the graph as it is
    ranking: Ranking  # of the pytree's leaves
    signed_buffers: Buffers  # one for each of those, if the check has how they share memory
    sharing: int  # a hash of that, until the ranks have found out that it is harmless
    text: PyObject  # if the fields above do not say what it is

    # For a started call, or a posted message
    next: "Call"
    number: int
    previous: "Call"
    weight: int  # the bytes that it keeps alive
    has_callbacks: bool  # for the runner to call; the queue's lock guards this and the next
    is_over: bool  # the runner takes no more of them
    timeout: float  # in place of the communicator's, unless it is 0
    is_listed: bool  # among the posted
    is_taken: bool  # its caller has had the result
    handle: PyObject  # a weak reference; of messages, only for a send that had to wait
    error: PyObject
    staged: PyObject  # for a message of a GPU array: its `Staged`, which `finish` takes to the array


def operation(
    name: str,
    binder: compiled[[Call], None],
    scope: int = COLLECTIVE,
    not_recordable: str | None = None,
    parameters: Sequence[str] = (),
    kind: int = 0,
) -> int:
    """Make an `Operation`, and give its address, which an entry point takes as its first argument."""
    linker.keep_for_ever(record := Operation.new())
    record.name, record.not_recordable = (
        PyObject(linker.keep_for_ever(x)) for x in (sys.intern(name), not_recordable)
    )
    record.signature, record.scope, record.kind, record.bind = (
        ops.signature(name),
        scope,
        kind,
        binder.pointer,
    )
    for place, parameter in enumerate(parameters, 1):
        setattr(record, "x" if parameter in ("parts", "obj", "objs") else parameter, place)
    return record.address


@inline
def argument(call: Call, place: int) -> PyObject:
    """Give the argument at one of the operation's places, or None if it has no such parameter."""
    return call.args[place - 1] if place else py.NONE


@inline
def is_foreign(call: Call, buffer: Buffer) -> bool:
    """Tell whether that array is one that another library takes."""
    return bool(buffer) and (call.comm_state.has_backend or buffer.device != 0)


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
    rank = py.as_natural(value)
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
