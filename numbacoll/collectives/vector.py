"""The calls whose sizes no rank knows alone, in two steps: the sizes go with the check, and then the data.

Between the two, the caller makes room. Data that is small enough goes with the check as well.
"""

from ..buffers.buffer import NO_BUFFER, Buffer
from ..buffers.copies import read, wants_non_temporal, write
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes, on_stack
from ..jit.structs import Array, Inline, Struct, Words
from ..transport import transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import outbox
from ..transport.steps import BROADCAST, EVERY_RANK, Step, long_copy
from .check import can_piggyback, posted, publish
from .engine import Engine, run_chosen

NOTE_WORDS = 72  # at most


class Block(Struct):
    """Rows of a buffer that go to a rank, or come from one."""

    rows: int
    buffer: Buffer
    offset: int
    posted: int  # for one that came with the check: where its sender's data begins
    rows_before: int  # and how far into that it lies


Blocks = Array[Inline[Block]]


class Exchange(Struct):
    sender: int  # the only one, or EVERY_RANK
    receiver: int  # likewise
    same: bool  # every receiver gets the same block of a sender
    sends: Blocks  # by receiver, or that one block
    receives: Blocks  # by sender
    row_bytes: int  # a rank that only receives may fill this in after the first step
    carries: bool  # False if another library will move the data
    note: Words  # what the only sender tells all ranks, and after the first step, what they were told
    note_words: int
    is_piggybacked: bool


class _Head(Struct):
    """A sender posts this, its note, its blocks' rows if they fit, and their data if that does."""

    note_words: int
    has_data: bool


@inline
def includes(ranks: int, rank: int) -> bool:
    return ranks == EVERY_RANK or ranks == rank


@inline
def block_for(exchange: Exchange, rank: int) -> Block:
    return exchange.sends[0 if exchange.same else rank]


@compiled
def _post(engine: Engine, exchange: Exchange, posters: int, listed: int) -> int:
    head_bytes, rows = _Head.BYTES + 8 * (exchange.note_words + listed), 0
    for i in range(listed):
        rows += exchange.sends[i].rows
    length = head_bytes + rows * exchange.row_bytes
    is_for_all = exchange.same and posters > 1  # so the check sends no more than the call would
    is_cheap = can_piggyback(engine, posters, length) and (is_for_all or length <= engine.spare_bytes)
    exchange.is_piggybacked = listed > 0 and exchange.carries and is_cheap
    length = length if exchange.is_piggybacked else head_bytes
    head = _Head(outbox(engine, length))
    head.note_words, head.has_data = exchange.note_words, exchange.is_piggybacked
    copy_bytes(head.address + _Head.BYTES, exchange.note.address, 8 * exchange.note_words)
    data = head.address + head_bytes
    table = Words(data - 8 * listed)
    for i in range(listed):
        block = exchange.sends[i]
        table[i] = block.rows
        if exchange.is_piggybacked:
            read(block.buffer, block.offset, data, block.rows * exchange.row_bytes)
            data += block.rows * exchange.row_bytes
    return length


@compiled
def announce(engine: Engine, step: Step) -> None:
    """Fill in the `rows` of each block that this rank will receive. This is the first step."""
    exchange, me = Exchange(step.argument), engine.rank
    posters, listed = engine.size if exchange.sender == EVERY_RANK else 1, 1 if exchange.same else engine.size
    if not can_piggyback(engine, posters, _Head.BYTES + 8 * (listed + (NOTE_WORDS if posters == 1 else 0))):
        listed = 0  # the world is so large that each rank is told only what concerns it
    posts = includes(exchange.sender, me) and (listed or posters == 1)
    publish(engine, _post(engine, exchange, posters, listed) if posts else 0)

    for rank in range(engine.size if listed or posters == 1 else 0):
        if includes(exchange.sender, rank):
            head, block = _Head(posted(engine, rank)), exchange.receives[rank]
            exchange.note, exchange.note_words = Words(head.address + _Head.BYTES), head.note_words
            table = Words(exchange.note.address + 8 * head.note_words)
            if listed:
                block.rows = table[0 if exchange.same else me]
                block.posted = table.address + 8 * listed if head.has_data else 0
                for i in range(me if head.has_data and not exchange.same else 0):
                    block.rows_before += table[i]
    if not listed:
        _swap_rows(engine, exchange)


@compiled
def _swap_rows(engine: Engine, exchange: Exchange) -> None:
    """Send each peer its block's count of rows, which is the block's first word."""
    batch, me = on_stack(Batch), engine.rank
    for rank in range(engine.size):
        sends = includes(exchange.sender, me) and includes(exchange.receiver, rank)
        if sends and rank == me:
            exchange.receives[me].rows = block_for(exchange, me).rows
        elif sends:
            transfers.send(engine, batch, rank, NO_BUFFER, block_for(exchange, rank).address, 8)
        if rank != me and includes(exchange.sender, rank) and includes(exchange.receiver, me):
            transfers.receive(engine, batch, rank, NO_BUFFER, exchange.receives[rank].address, 8)
    wait(engine, batch)


@compiled
def move(engine: Engine, step: Step) -> None:
    """Move the blocks, once those to be received have their buffers. This is the second step."""
    exchange, me, batch = Exchange(step.argument), engine.rank, on_stack(Batch)
    row, root = exchange.row_bytes, exchange.sender
    if exchange.same and root != EVERY_RANK and not exchange.receives[root].posted:
        whole = on_stack(Step)
        whole.kind, whole.root = BROADCAST, root
        whole.source = exchange.sends[0].buffer if me == root else NO_BUFFER
        whole.target = NO_BUFFER if me == root else exchange.receives[root].buffer
        run_chosen(engine, whole)
        return

    sends, receives = includes(root, me), includes(exchange.receiver, me)
    for distance in range(1, engine.size):
        after, before = (me + distance) % engine.size, (me - distance) % engine.size
        if sends and not exchange.is_piggybacked and includes(exchange.receiver, after):
            block = block_for(exchange, after)
            transfers.send(engine, batch, after, block.buffer, block.offset, block.rows * row)
        block = exchange.receives[before]
        if receives and block.buffer and block.posted:
            write(block.buffer, block.offset, block.posted + block.rows_before * row, block.rows * row)
        elif receives and block.buffer:
            non_temporal = wants_non_temporal(block.buffer)
            transfers.receive(
                engine, batch, before, block.buffer, block.offset, block.rows * row, non_temporal
            )
    kept = exchange.receives[me]
    if sends and kept.buffer:
        own = block_for(exchange, me)
        non_temporal = wants_non_temporal(kept.buffer)
        long_copy(engine, kept.buffer, kept.offset, own.buffer, own.offset, own.rows * row, non_temporal)
    wait(engine, batch)
