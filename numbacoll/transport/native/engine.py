"""The interpreter: a whole collective is one call of `run`."""

from ...kernels.cpu import frames
from ...kernels.cpu.copies import copy_ahead
from ...kernels.cpu.machine import atomic_load, atomic_store, call, peek, poke, stack_words
from ...kernels.cpu.objects import DATA, TYPE, new_int, release_gil, take_gil
from ...numerics.elements import inlined
from . import words as w
from .waiting import await_epoch, now, ring


@inlined
def offset_of(context: int, operand: int) -> int:
    return peek(operand + w.OFFSET) + peek(context + w.ITERATION) * peek(operand + w.STRIDE)


@inlined
def address_of(context: int, operand: int) -> int:
    return peek(peek(operand + w.REGISTER)) + offset_of(context, operand)


@inlined
def _sync(context: int) -> int:
    """Publish this rank's slot, wait for the host's other ranks, and compare signatures.

    The boards then swap. A rank writes a board again only after the next sync, which every other
    rank enters only once it has finished reading that board. Repeating a paused sync is harmless.
    """
    epoch, board, signature = peek(context + w.EPOCH) + 1, peek(context + w.NEXT), peek(context + w.SIGNATURE)
    mine = board + peek(context + w.LOCAL_RANK) * w.SLOT_STRIDE
    poke(mine + w.SLOT_SIGNATURE, signature)
    atomic_store(mine + w.SLOT_EPOCH, epoch)  # releases the signature and the payload
    last = True
    for peer in range(peek(context + w.LOCAL_SIZE)):
        slot = board + peer * w.SLOT_STRIDE
        if atomic_load(slot + w.SLOT_EPOCH) < epoch:  # acquires them
            last = False
            if not await_epoch(context, slot + w.SLOT_EPOCH, epoch):
                poke(context + w.AWAITED, peer)
                return w.PAUSED_IN_SYNC
        signature *= peek(slot + w.SLOT_SIGNATURE) == signature
    if last:  # the stores have one order, and whoever made the last of them saw all the others
        ring(peek(context + w.SEGMENT))
    poke(context + w.SIGNATURE, signature)
    poke(context + w.EPOCH, epoch)
    poke(context + w.NEXT, peek(context + w.LAST))
    poke(context + w.LAST, board)
    return w.DONE


def run(array_type: int, args: int, count: int) -> int:
    """`run(schedule, *arrays)`: start or resume a schedule, with the arrays in its registers."""
    plan = peek(peek(args) + DATA)
    context = peek(plan + w.PLAN_CONTEXT)
    step = peek(context + w.RESUME_AT)
    if step == 0:
        if atomic_load(context + w.FAILED):
            return new_int((w.REFUSED,))
        for i in range(count - 1):
            item = peek(args + 8 + 8 * i)
            if peek(item + TYPE) == array_type:
                poke(peek(plan + w.PLAN_REGISTERS) + 8 * i, peek(item + DATA))
        poke(context + w.ENTERED, peek(context + w.ENTERED) + peek(plan + w.PLAN_COUNTS))
        poke(context + w.SIGNATURE, peek(plan + w.PLAN_SIGNATURE))
        step = plan + w.PLAN_STEPS

    thread = release_gil(())
    frame = stack_words()
    status = pause_at = 0
    while status == w.DONE and peek(step + w.KIND) != w.END:
        kind, size, first = peek(step + w.KIND), peek(step + w.SIZE), step + w.ARGUMENTS
        if kind == w.COPY:  # length, target, source, and what to fetch meanwhile or 0
            target, source = address_of(context, first + 8), address_of(context, first + 8 + w.OPERAND_BYTES)
            after = first + 8 + 2 * w.OPERAND_BYTES
            copy_ahead(target, source, peek(first), peek(after) and address_of(context, after))
        elif kind == w.SYNC:
            status = _sync(context)
        elif kind == w.VERDICT:
            status = w.MISMATCH * (peek(context + w.SIGNATURE) == 0)
        elif kind == w.APPLY:  # kernel, length, operand count, operands
            for k in range(peek(first + 16)):
                poke(frame + k * frames.RECORD, address_of(context, first + 24 + k * w.OPERAND_BYTES))
            status = call(peek(first), (frame, 1, peek(first + 8)))
        elif kind == w.EXPECT:  # an address, and the word that should be there
            poke(context + w.SIGNATURE, peek(context + w.SIGNATURE) * (peek(peek(first)) == peek(first + 8)))
        elif kind == w.JUMP:  # the address of a condition, and a distance
            size += peek(first + 8) * (peek(peek(first)) != 0)
        elif kind == w.CALL:  # a step that is compiled apart
            status = call(peek(first), (context, first + 8))
        else:  # LOOP: the number of iterations, and the distance back
            iteration, moment = peek(context + w.ITERATION) + 1, now()
            pause_at = pause_at or moment + w.PAUSE_NANOSECONDS
            if moment > pause_at:  # so that Ctrl-C is heard in a long transfer too
                status = w.PAUSED
            elif iteration < peek(first):
                poke(context + w.ITERATION, iteration)
                size = -peek(first + 8)
            else:
                poke(context + w.ITERATION, 0)
        step += size * (status == w.DONE)
    poke(context + w.RESUME_AT, step * (status <= w.PAUSED_IN_SYNC))
    take_gil((thread,))
    return new_int((status,))
