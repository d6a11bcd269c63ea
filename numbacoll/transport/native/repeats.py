"""The hot path: recognise a call that has been made before and run its schedule, all in compiled code."""

from ...kernels.cpu.machine import call, external, peek, poke, poke_float, stack_words
from ...kernels.cpu.objects import DATA, TYPE, as_float, as_word, int_type, mix, new_int, none
from . import words as w

_new_tuple, _item, _fill = map(external, ("PyTuple_New", "PyTuple_GetItem", "PyTuple_SetItem"))
_new_list, _set_item, _lookup = map(external, ("PyList_New", "PyList_SetItem", "PyDict_GetItem"))
_size, _subscript, _call_object = map(external, ("PyObject_Size", "PyObject_GetItem", "PyObject_CallObject"))
_keep, _drop = external("Py_IncRef"), external("Py_DecRef")
_thread = external("PyThread_get_thread_ident")


def claim(array_type: int, args: int, count: int) -> int:
    """`claim(context)`: take the communicator unless a thread has it. The GIL makes that one step."""
    holder = peek(peek(args) + DATA) + w.HOLDER
    free = peek(holder) == 0
    if free:
        poke(holder, _thread(()))
    return new_int((free,))


def repeat(array_type: int, args: int, count: int) -> int:
    """`repeat(state, call, op, root, *arguments)`; `words` describes the state and its entries.

    It gives the call's result; or the call's key, an int, if Python must make the call; or
    `(status, entry, result)`, with the communicator still held, if Python must see it through.
    """
    state, arguments, given = peek(args), args + 32, count - 4
    context = peek(_item((state, w.STATE_CONTEXT)) + DATA)
    layout = call(peek(context + w.FINGERPRINT), (array_type, arguments, given))
    code = as_word((layout,))
    _drop((layout,))
    for i in range(1, 4):  # an entry keeps these three alive, so an address names them
        item = peek(args + 8 * i)
        code = mix(code, 2 * as_word((item,)) + 1 if peek(item + TYPE) == int_type() else item)
    key = new_int((code,))
    entry = _lookup((_item((state, w.STATE_ENTRIES)), key))
    detour = _size((_item((state, w.STATE_RECORDERS)),)) | _size((_item((state, w.STATE_STARTED)),))
    if entry == 0 or detour or peek(context + w.HOLDER):
        return key
    _drop((key,))
    _keep((entry,))
    poke(context + w.HOLDER, _thread(()))

    schedule, spec = _item((entry, w.ENTRY_SCHEDULE)), _item((entry, w.ENTRY_FRESH))
    registers, total = peek(peek(schedule + DATA) + w.PLAN_REGISTERS), given + (spec != none())
    if spec != none():
        result = _call_object((_item((state, w.STATE_EMPTY)), spec))
    else:
        which = as_word((_item((entry, w.ENTRY_RESULT)),))
        result = none() if which == w.RESULT_NONE else peek(arguments + 8 * which)
        _keep((result,))
    for i in range(total if result else 0):
        item = peek(arguments + 8 * i) if i < given else result
        if peek(item + TYPE) == array_type:
            poke(registers + 8 * i, peek(item + DATA))
        elif item != none():  # a number, which goes in a word past the registers
            poke(registers + 8 * i, registers + 8 * (total + i))
            poke_float(peek(registers + 8 * i), as_float((item,)))
    cuts = _item((entry, w.ENTRY_CUTS))
    if result and _size((cuts,)):
        parts = _new_list((_size((cuts,)),))
        for i in range(_size((cuts,))):
            _set_item((parts, i, _subscript((result, _item((cuts, i))))))
        _drop((result,))
        result = parts
    if result == 0:  # out of memory; the exception is set
        _drop((entry,))
        return 0

    plan = stack_words()
    poke(plan, schedule)
    status = call(peek(context + w.RUN), (array_type, plan, 1))
    if as_word((status,)) != w.DONE:
        unfinished = _new_tuple((3,))
        _fill((unfinished, 0, status))  # these take over our references
        _fill((unfinished, 1, entry))
        _fill((unfinished, 2, result))
        return unfinished
    poke(context + w.HOLDER, 0)
    _drop((status,))
    _drop((entry,))
    return result
