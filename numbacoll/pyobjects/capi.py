"""CPython's C API, as compiled code calls it. All of it needs the GIL, apart from taking it.

A result is a new reference, which the caller must drop or hand on, unless it says that it is borrowed.
"""

import ctypes

from ..jit.functions import constant, external, inline
from ..jit.intrinsics import on_stack, unwind
from ..jit.structs import Array, Int32, PyObject, Struct, Words

Objects = Array[PyObject]
Int32s = Array[Int32]

NULL = PyObject(0)
NONE, TRUE, FALSE = (constant(str(value), value) for value in (None, True, False))
BOOL, INT, FLOAT, COMPLEX, STR, BYTES, TUPLE, LIST, DICT = (
    constant(kind.__name__, kind) for kind in (bool, int, float, complex, str, bytes, tuple, list, dict)
)


IS_FREE_THREADED = int(object.__basicsize__ == 32)


class ObjectHeader(Struct):
    """What every object begins with."""

    if IS_FREE_THREADED:
        thread: int
        local_references: int
    references: int
    type: PyObject


if ObjectHeader(id(ObjectHeader)).type.address != id(type(ObjectHeader)):
    raise ImportError("numbacoll does not know how this build of Python lays out its objects")


@inline
def type_of(thing: PyObject) -> PyObject:
    return ObjectHeader(thing.address).type


@external("Py_IncRef")
def incref(thing: PyObject) -> None: ...


@external("Py_DecRef")
def decref(thing: PyObject) -> None:
    """Release a reference, which may be null."""


@inline
def new_reference(thing: PyObject) -> PyObject:
    incref(thing)
    return thing


# Threads and exceptions


@external("PyErr_Occurred")
def exception_is_set() -> PyObject: ...


@external("PyErr_ExceptionMatches")
def exception_matches(kind: PyObject) -> Int32: ...


@external("PyErr_Clear")
def clear_exception() -> None: ...


@external("PyErr_Fetch")
def _fetch_exception(kind: int, value: int, traceback: int) -> None: ...


@external("PyErr_NormalizeException")
def _normalize_exception(kind: int, value: int, traceback: int) -> None: ...


@external("PyException_SetTraceback")
def _set_traceback(error: PyObject, traceback: PyObject) -> Int32: ...


@external("PyErr_SetObject")
def _set_exception(kind: PyObject, error: PyObject) -> None: ...


@inline
def take_exception() -> PyObject:
    """Take the exception that is set.

    Until it is taken, no Python code may run, so nothing may be loaded either.
    """
    parts = on_stack(Objects, 3)
    _fetch_exception(parts.address, parts.address + 8, parts.address + 16)
    _normalize_exception(parts.address, parts.address + 8, parts.address + 16)
    if parts[2]:
        _set_traceback(parts[1], parts[2])
    decref(parts[0])
    decref(parts[2])
    return parts[1]


@inline
def set_exception(error: PyObject) -> None:
    """Set an exception, and take its reference over."""
    _set_exception(type_of(error), error)
    decref(error)


@inline
def throw(error: PyObject) -> None:
    set_exception(error)
    unwind()


# Any object


@external("PyType_IsSubtype")
def is_subtype(kind: PyObject, parent: PyObject) -> Int32: ...


@external("PyObject_GetAttr", failure=0)
def get_attribute(thing: PyObject, name: PyObject) -> PyObject: ...


@external("PyObject_SetAttr", failure=-1)
def set_attribute(thing: PyObject, name: PyObject, value: PyObject) -> Int32: ...


@external("PyType_GenericAlloc")
def allocate_object(kind: PyObject, items: int) -> PyObject:
    """Allocate an object of a type, or give null if that raises."""


@external("PyWeakref_NewRef", failure=0)
def weak_reference(thing: PyObject, callback: PyObject) -> PyObject: ...


@external("PyObject_HasAttr")
def has_attribute(thing: PyObject, name: PyObject) -> Int32: ...


@external("PyObject_CheckBuffer")
def has_buffer(thing: PyObject) -> Int32: ...


@external("PyObject_Size")
def length_of(thing: PyObject) -> int: ...


@external("PyObject_GetItem", failure=0)
def get_item(container: PyObject, key: PyObject) -> PyObject: ...


@external("PySequence_GetSlice", failure=0)
def get_slice(sequence: PyObject, start: int, stop: int) -> PyObject: ...


@external("PyObject_Vectorcall", failure=0)
def call_object(function: PyObject, args: Objects, count: int, keywords: PyObject = NULL) -> PyObject: ...


@external("PyObject_VectorcallMethod")
def try_method(name: PyObject, args: Objects, count: int, keywords: PyObject = NULL) -> PyObject:
    """Call a method of the first of the arguments, or give null if that raises."""


@inline
def call_with(function: PyObject, first: PyObject, second: PyObject = NULL) -> PyObject:
    args = on_stack(Objects, 2)
    args[0], args[1] = first, second
    return call_object(function, args, 2 if second else 1)


@inline
def try_call_method(thing: PyObject, name: PyObject) -> PyObject:
    """Call a method without arguments, or give null if that raises."""
    args = on_stack(Objects, 1)
    args[0] = thing
    return try_method(name, args, 1)


@inline
def call_method(thing: PyObject, name: PyObject) -> PyObject:
    answer = try_call_method(thing, name)
    if not answer:
        unwind()
    return answer


@inline
def method_word(thing: PyObject, name: PyObject) -> int:
    """Give the integer or bool that a method without arguments gives."""
    answer = call_method(thing, name)
    word = as_word(answer)
    decref(answer)
    return word


# Numbers


@external("PyLong_FromLongLong", failure=0)
def new_int(value: int) -> PyObject: ...


@external("PyLong_FromUnsignedLongLong", failure=0)
def new_unsigned(value: int) -> PyObject: ...


@external("PyLong_AsUnsignedLongLongMask")
def as_word(integer: PyObject) -> int:
    """Give the low 64 bits of an integer."""


@external("PyLong_AsLongLongAndOverflow")
def as_checked_word(integer: PyObject, overflow: Int32s) -> int:
    """Give an integer as a word. `overflow[0]` becomes 0 if it fits, and otherwise its sign."""


@inline
def as_natural(thing: PyObject) -> int:
    """Give an exact `int` that fits a word, or -1 for anything else."""
    return as_checked_word(thing, on_stack(Int32s, 1)) if type_of(thing) == INT else -1


@external("PyLong_AsUnsignedLongLong")
def as_unsigned(integer: PyObject) -> int:
    """Give an integer as an unsigned word, or set an exception if it does not fit."""


@external("PyFloat_FromDouble", failure=0)
def new_float(value: float) -> PyObject: ...


@external("PyFloat_AsDouble")
def as_float(number: PyObject) -> float:
    """Give a number as a float, or set an exception if it has no such value."""


@external("PyComplex_FromDoubles", failure=0)
def new_complex(real: float, imaginary: float) -> PyObject: ...


@external("PyComplex_RealAsDouble")
def real_part(number: PyObject) -> float: ...


@external("PyComplex_ImagAsDouble")
def imaginary_part(number: PyObject) -> float: ...


# Text and bytes


@external("PyUnicode_AsUTF8AndSize")
def as_utf8(string: PyObject, size: Words) -> int:
    """Give the address of a text's UTF-8; or 0, with an exception set, if it holds a lone surrogate."""


@external("PyUnicode_FromObject", failure=0)
def as_plain_string(string: PyObject) -> PyObject: ...


@external("PyBytes_FromStringAndSize", failure=0)
def new_bytes(start: int, size: int) -> PyObject: ...


@external("PyBytes_AsString")
def bytes_start(data: PyObject) -> int: ...


@external("PyBytes_Size")
def bytes_size(data: PyObject) -> int: ...


@external("PyByteArray_FromStringAndSize", failure=0)
def new_bytearray(start: int, size: int) -> PyObject: ...


@external("PyByteArray_AsString")
def bytearray_start(data: PyObject) -> int: ...


@external("PyByteArray_Size")
def bytearray_size(data: PyObject) -> int: ...


@external("PyMemoryView_FromObject", failure=0)
def memoryview_of(thing: PyObject) -> PyObject: ...


@external("PyMemoryView_FromMemory", failure=0)
def new_memoryview(start: int, size: int, flags: Int32) -> PyObject: ...


@external("strlen")
def text_length(start: int) -> int: ...


@external("PyCapsule_GetName")
def capsule_name(capsule: PyObject) -> int: ...


@external("PyCapsule_GetPointer", failure=0)
def capsule_pointer(capsule: PyObject, name: int) -> int: ...


pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(  # that, for Python
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


# Containers. Items are borrowed, and `fill_` takes the caller's reference over.


@external("PyTuple_New", failure=0)
def new_tuple(size: int) -> PyObject: ...


@external("PySequence_Tuple", failure=0)
def as_tuple(items: PyObject) -> PyObject: ...


@external("PyTuple_Size")
def tuple_size(items: PyObject) -> int: ...


@external("PyTuple_GetItem", failure=0)
def tuple_item(items: PyObject, index: int) -> PyObject: ...


@external("PyTuple_SetItem")
def fill_tuple(items: PyObject, index: int, item: PyObject) -> Int32: ...


@external("PyList_New", failure=0)
def new_list(size: int) -> PyObject: ...


@external("PyList_Size")
def list_size(items: PyObject) -> int: ...


@external("PyList_GetItem", failure=0)
def list_item(items: PyObject, index: int) -> PyObject: ...


@external("PyList_SetItem")
def fill_list(items: PyObject, index: int, item: PyObject) -> Int32: ...


@external("PyList_Append", failure=-1)
def append(items: PyObject, item: PyObject) -> Int32: ...


@external("PyList_Append")
def try_append(items: PyObject, item: PyObject) -> Int32:
    """Append an item, or else set an exception and give -1."""


@external("PyList_SetSlice")
def replace_items(items: PyObject, start: int, stop: int, others: PyObject) -> Int32: ...


@external("PyDict_New", failure=0)
def new_dict() -> PyObject: ...


@external("PyDict_Copy", failure=0)
def copy_dict(table: PyObject) -> PyObject: ...


@external("PyDict_Size")
def dict_size(table: PyObject) -> int: ...


@external("PyDict_GetItem")
def dict_item(table: PyObject, key: PyObject) -> PyObject:
    """Look a key up. It gives null if there is no item, or if the key cannot be hashed."""


@external("PyDict_SetItem")
def set_dict_item(table: PyObject, key: PyObject, item: PyObject) -> Int32: ...


@external("PyDict_Next")
def _next_in_dict(table: PyObject, position: int, key: int, item: int) -> Int32: ...


class DictCursor(Struct):
    position: int
    key: PyObject
    item: PyObject


@inline
def advance_cursor(table: PyObject, cursor: DictCursor) -> bool:
    return _next_in_dict(table, cursor.address, cursor.address + 8, cursor.address + 16) != 0


# Tables that Python fills on first use, and compiled code reads. Their values are addresses.


@external("PyDict_GetItemRef")
def _get_dict_item(table: PyObject, key: PyObject, item: Objects) -> Int32:
    """Look a key up with the function that Python has from 3.13."""


@inline
def recall(table: PyObject, key: PyObject) -> int:
    """Give the integer that a dict has for a key, or 0 if there is none."""
    if IS_FREE_THREADED:  # another thread may replace a borrowed item
        found = on_stack(Objects, 1)
        address = as_word(found[0]) if _get_dict_item(table, key, found) > 0 else 0
        decref(found[0])
        return address
    item = dict_item(table, key)
    return as_word(item) if item else 0


@inline
def recall_by_number(table: PyObject, number: int) -> int:
    key = new_int(number)
    address = recall(table, key)
    decref(key)
    return address
