"""`Engine` is all that the algorithms need of one communicator, and it chooses each step's algorithm."""

from ..jit.functions import Function, code_of, compiled, preloaded
from ..jit.intrinsics import call_at
from ..jit.structs import Array, Inline, PyObject, Struct, Words
from ..transport.callbacks import drop_gil
from ..transport.link import Preamble
from ..transport.state import Transport
from ..transport.steps import EVERY_RANK, Step

PARTIAL_BYTES = 16 << 10  # partial results stay in the L1 cache
MAX_DEPTH = 18  # of the combining tree
SCAN_BYTES = 128 << 10  # of a chunk of wide elements
SLOT_CHUNK = 128 << 10  # bytes that go through the slots at a time; two of them stay in a small L2 cache


class Partial(Struct):
    """Elements of one rank, or the partial result of several. Halves are wide once they are combined."""

    start: int
    ranks: int


class Round(Struct):
    """The peers of a host's first rank at one level of the check."""

    servers: Words  # that it hears from
    server_count: int
    clients: Words  # that it tells
    client_count: int


Partials = Array[Inline[Partial]]


class Choice(Struct):
    """An algorithm that a communicator may use for some collective. The first that takes a step runs it."""

    name: PyObject
    most_bytes: int
    accepts: Function[..., bool]  # it takes the engine and the step; null if every step will do
    run: Function[..., None]
    is_brief: bool  # it need not release the GIL
    next: "Choice"


class Engine(Transport):
    # The present call
    signature: int  # 0 agrees with none
    algorithm: PyObject  # the name of the last that it has chosen, or null

    choices: Array[Choice]  # by `place_in_choices`
    piggyback_bytes: int  # that all ranks together may send with the check
    posts: Words  # between hosts: where the last check left each rank's payload
    values: Partials  # room for one of each rank
    shared: Words  # where each rank's source and target lie, if all are in `empty()` memory

    # Between hosts
    planner: PyObject
    spare_bytes: int  # that one rank may send to all with the check, for less than a further trip costs
    rounds: Array[Inline[Round]]
    round_count: int
    heard: Array[Inline[Preamble]]  # in the present round, by server
    told: Array[Inline[Preamble]]
    schedules: int  # the address of the newest
    scratch: int  # for those; it grows as calls need it
    scratch_bytes: int

    # Scratch memory
    partials: int  # PARTIAL_BYTES for each level of the tree
    gathered: int  # SLOT_BYTES, for a strided or joined source
    results: int  # twice that, for what cannot be computed where it belongs
    prefixes: int  # SCAN_BYTES for each level of the tree


def place_in_choices(kind: int, has_root: bool) -> int:
    return 2 * kind + has_root


@preloaded
@compiled
def run_chosen(engine: Engine, step: Step) -> None:
    """Run a collective's step by the first algorithm that takes it, which is the same on every rank."""
    choice = engine.choices[2 * step.kind + (step.root != EVERY_RANK)]
    size = step.source.size if step.source else step.target.size
    while size > choice.most_bytes or (choice.accepts and not call_at(code_of(choice.accepts), engine, step)):
        choice = choice.next
        assert choice
    engine.algorithm = choice.name
    if not choice.is_brief:
        drop_gil(engine)
    call_at(code_of(choice.run), engine, step)
