"""The hot path: recognise a call that has been made before, and run its schedule, with no Python in between."""

from ...kernels.cpu.machine import call, external, peek, poke, poke_float, stack_words
from ...kernels.cpu.objects import DATA, TYPE, as_float, as_word, int_type, mix, new_int, none
from . import words as w

_item, _tuple_size, _size = external("PyTuple_GetItem"), external("PyTuple_Size"), external("PyObject_Size")
_lookup, _call_object, _new_tuple = (
    external("PyDict_GetItem"),
    external("PyObject_CallObject"),
    external("PyTuple_New"),
)
_new_list, _set_item, _list_item = (
    external("PyList_New"),
    external("PyList_SetItem"),
    external("PyList_GetItem"),
)
_fill = external("PyTuple_SetItem")
_keep, _drop = external("Py_IncRef"), external("Py_DecRef")
_thread = external("PyThread_get_thread_ident")


def claim(array_type: int, args: int, count: int) -> int:
    """`claim(context)`: take the communicator for this thread unless one has it. The GIL makes that one step."""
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

    schedule, specs = _item((entry, w.ENTRY_SCHEDULE)), _item((entry, w.ENTRY_FRESH))
    registers, made = peek(peek(schedule + DATA) + w.PLAN_REGISTERS), _tuple_size((specs,))
    fresh = _new_list((made,)) if made else 0
    for i in range(given + made):
        if i < given:
            item = peek(arguments + 8 * i)
        else:
            item = fresh and _call_object((_item((state, w.STATE_EMPTY)), _item((specs, i - given))))
            if item == 0:  # out of memory; the exception is set
                _drop((fresh,))
                _drop((entry,))
                return 0
            _set_item((fresh, i - given, item))
        if peek(item + TYPE) == array_type:
            poke(registers + 8 * i, peek(item + DATA))
        elif item != none():  # a number, which goes in a word past the registers
            poke(registers + 8 * i, registers + 8 * (given + made + i))
            poke_float(peek(registers + 8 * i), as_float((item,)))

    which = as_word((_item((entry, w.ENTRY_RESULT)),))
    if which < 0:
        result = fresh if which == w.RESULT_LIST else none()
    else:
        result = peek(arguments + 8 * which) if which < given else _list_item((fresh, which - given))
    _keep((result,))
    _drop((fresh,))  # what it holds is the result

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
