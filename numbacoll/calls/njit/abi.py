"""What passes between a user's compiled code and the entry point.

It holds no address, so Numba can cache it.
"""

from ...jit.structs import Inline, Struct, Words, layout_of

METHODS = (
    *("barrier", "allreduce", "reduce", "scan", "broadcast", "allgather", "gather", "alltoall"),
    *("reduce_scatter", "send", "recv", "sendrecv", "isend", "irecv", "wait"),
)
BROADCAST, ISEND, IRECV, WAIT = map(METHODS.index, ("broadcast", "isend", "irecv", "wait"))

# What an operand is to Python: None, an array, a NumPy scalar, or a Python number.
ABSENT, ARRAY, READ_ONLY, SCALAR, NUMBER = range(5)

ANY, NOBODY = -(2**62), -(2**62) + 1  # as a peer, the latter is None

DONE, RAISED, NO_THREAD = range(3)  # what the entry point gives
IN_PRANGE = "a communicator cannot be called in a prange, which would swallow its errors; call it outside"
ERRORS: dict[int, BaseException] = {}  # by thread: what it has raised, until that reaches Python


class Operand(Struct):
    form: int
    signature: int  # its `ElementType`'s
    text: int  # and that as `dtype_text` gives it, with a final 0
    data: int
    ndim: int
    shape: Words
    strides: Words
    owner: int  # Numba's `MemInfo`, or 0


class Runtime(Struct):
    """Numba's table of C functions for memory."""

    allocate: int
    allocate_external: int
    manage_memory: int
    acquire: int
    release: int


class Arguments(Struct):
    method: int
    op: int  # `op_word` of its name
    reducer: int  # or else the address of its `Op`
    rank: int  # the root, or `dst`; for a wait, the handle
    src: int
    tag: int  # or `exclusive`
    x: Inline[Operand]
    out: Inline[Operand]
    result: Inline[Operand]  # where a scalar goes, or a handle
    runtime: Runtime


class CommHandle(Struct):
    """What compiled code has of a communicator."""

    enter: int  # the address of `enter(comm_handle, arguments)`
    rank: int
    world_size: int
    communicator: int  # the Python object


def op_word(name: str) -> int:
    """Pack the first seven letters of an op's name into a word."""
    word = 0
    for i in range(min(len(name), 7)):
        word |= (ord(name[i]) & 127) << 8 * i
    return word


def layouts() -> str:
    """Give a text that changes whenever users' cached code would no longer fit the structs."""
    offsets = [
        {name: at for name, (at, _) in layout_of(s).fields.items()} for s in (Operand, Arguments, CommHandle)
    ]
    return repr((METHODS, offsets))
