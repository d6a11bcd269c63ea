"""`ContextOwner`: sets a communicator's entry point up, and makes the calls for which compiled code needs
Python.
"""

import ctypes
from typing import Any

import numpy as np

from ... import errors
from ...arrays import dtype_text
from ...arrays.device import CPU, DeviceArray, as_numpy
from ...buffers.buffer import OPAQUE, ElementType, element_named, element_of
from ...jit import builds
from ...jit.structs import Array, PyObject, Words
from ...kernels.cpu.reductions import Op, record_of
from ...numerics import ops
from ...pyobjects.numbers import Number
from ..bind.addressing import ANY
from ..call import REQUEST, Operation
from ..dispatcher import Dispatcher
from ..handles import WAIT_ALL
from ..operations import TABLE
from . import abi, entry, handles
from .abi import Arguments, Operand
from .state import BUFFER_BYTES, MAX_SLOTS, Context, PostedMessage

_MAX_ELEMENTS = 1024
_OPERATIONS = [TABLE[name].address if name in TABLE else WAIT_ALL for name in abi.METHODS]


def _dtype_of(operand: Operand) -> np.dtype[Any]:
    return dtype_text.decode(ctypes.string_at(operand.text).decode())


def _view_of(operand: Operand) -> np.ndarray:
    shape, strides = (tuple(words.first(operand.ndim)) for words in (operand.shape, operand.strides))
    is_writeable = operand.form != abi.READ_ONLY
    return as_numpy(
        DeviceArray(None, operand.data, shape, strides, _dtype_of(operand), (CPU, 0), is_writeable)
    )


def _value_of(operand: Operand) -> Any:
    if operand.form == abi.ABSENT:
        return None
    view = _view_of(operand)
    return view.item() if operand.form == abi.NUMBER else view[()] if operand.form == abi.SCALAR else view


def _word_as_given(word: int) -> Any:
    return {abi.NOBODY: None, abi.ANY: ANY}.get(word, word)


class ContextOwner:
    def __init__(self, communicator: object, dispatcher: Dispatcher) -> None:
        """Make the context. It only borrows the `communicator`, which the caller holds."""
        if builds.IS_INTERPRETED:
            raise errors.Error(
                "compiled code cannot call the interpreted engine; use NUMBACOLL_BUILD=checked"
            )
        self._dispatcher = dispatcher
        self.reducer: ops.BoundReducer | None = None  # that of the present call, which this keeps alive
        self.context = mine = Context.new()
        mine.enter, mine.transact = entry.enter.load(), entry.transact.load()
        mine.rank, mine.world_size = dispatcher.channel.rank, dispatcher.channel.size
        mine.communicator, mine.owner, mine.comm_state = (
            id(communicator),
            PyObject(id(self)),
            dispatcher.comm_state,
        )
        self._tables = [
            np.array(table, np.int64)
            for table in (
                _OPERATIONS,
                list(map(abi.op_word, ops.TABLE)),
                [record_of(name).address for name in ops.TABLE],
                [0] * _MAX_ELEMENTS,
            )
        ]
        operations, op_words, records, elements = (table.ctypes.data for table in self._tables)
        mine.operations, mine.op_words, mine.ops = (
            Array[Operation](operations),
            Words(op_words),
            Array[Op](records),
        )
        mine.elements, mine.element_count = Array[ElementType](elements), OPAQUE
        for name in ("bool", "int64", "float64"):
            mine.elements[element_named(name).index] = element_named(name)
        mine.scratch_bytes = 8 * BUFFER_BYTES + 2 * Number.BYTES * mine.world_size
        mine.scratch = dispatcher.connections.reserve(mine.scratch_bytes)
        mine.slots = Array[PostedMessage](dispatcher.connections.reserve(8 * MAX_SLOTS))
        dispatcher.channel.before_goodbye.callback(self._close)

    def _close(self) -> None:
        if self.context.slot_count and (lost := handles.clear(self.context)):
            self._dispatcher.request_table.note_loss(
                f"messages of compiled code unfinished or mismatched: {lost}"
            )

    def learn_element(self, operand: Operand) -> ElementType:
        mine, element = self.context, element_of(_dtype_of(operand))
        if element.index != OPAQUE:
            mine.elements[element.index] = element
        elif mine.element_count < _MAX_ELEMENTS:
            mine.elements[mine.element_count] = element
            mine.element_count += 1
        return element

    def give(self, given: Arguments, value: Any) -> None:
        """Store as the call's result a number that Python has worked out, or a list of every rank's."""
        place = _view_of(given.out if isinstance(value, list) else given.result)
        converted = np.asarray(value)
        if not np.can_cast(converted.dtype, place.dtype):
            raise (OverflowError if converted.dtype.kind in "uO" else TypeError)(
                f"the result, {value!r}, does not fit the {place.dtype} that this compiled code has for it"
            )
        place[...] = converted

    def call(self, given: Arguments) -> None:
        """Make the call in Python, just as the communicator's method would."""
        x, out, exclusive = _value_of(given.x), _value_of(given.out), bool(given.tag)
        rank, src, tag = map(_word_as_given, (given.rank, given.src, given.tag))
        op = (
            Op(given.reducer).given.value
            if given.reducer
            else given.op.to_bytes(8, "little").rstrip(b"\0").decode()
        )
        values = {
            "x": x,
            "out": out,
            "op": op,
            "root": rank,
            "dst": rank,
            "src": src,
            "tag": tag,
            "exclusive": exclusive,
        }
        address, parameters = TABLE[abi.METHODS[given.method]]
        arguments = [values[name] for name in parameters.parameters]
        # Compiled code posts every message that can be posted, so Python is only asked to raise.
        is_posted = Operation(address).scope == REQUEST
        result = (
            self._dispatcher.post(address, *arguments, None)
            if is_posted
            else self._dispatcher.call(address, *arguments)
        )
        if given.x.form >= abi.SCALAR and out is None and result is not None:
            self.give(given, result)
