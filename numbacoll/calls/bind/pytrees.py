"""Binds allreduce, reduce and broadcast of a number or a pytree.

Small arrays are joined, and travel as one.
"""

from typing import NoReturn

from ...arrays import trees
from ...buffers.buffer import NO_BUFFER, Buffer, Buffers, ElementType, signature_of
from ...buffers.overlap import coincide, overlap
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject, Struct
from ...kernels.cpu.reductions import reduction_of
from ...numerics import dtypes, ops
from ...pyobjects import capi as py
from ...pyobjects import immutable, kinds, numbers, pytrees, serialization
from ...pyobjects.arena import adopt, allocate, element_at, join, raw_bytes
from ...pyobjects.describe import OUT, X, describe, require_one_device, writeable
from ...pyobjects.numbers import Number, Numbers
from ...pyobjects.pytrees import Leaf, PyTree, Ranked, Ranking
from ...pyobjects.results import result_for, scalar_in, temporary_like
from ..call import STARTED, Call, sign
from . import python_numbers, shared_outputs
from .steps import add_broadcast, add_reduce, private_copy, receives

_FLOAT64, _COMPLEX128 = dtypes.NAMES.index("float64"), dtypes.NAMES.index("complex128")
SMALL_BYTES = 32 << 10  # up to here, two more copies cost less than a step of its own


class _Leaves(Struct):
    """A call's leaves, in the order that all ranks share."""

    ranking: Ranking
    count: int
    results: PyTree  # `out`, or else `x`
    number_count: int
    mine: Buffer  # this rank's Python numbers
    everyone: Numbers
    texts: PyObject  # in a broadcast: a list of the root's text and None leaves
    encoded: Buffer  # and that as bytes


@compiled
def _leaves_of(call: Call, x: PyObject) -> _Leaves:
    leaves = _Leaves(allocate(call.arena, _Leaves.BYTES))
    call.pytree = leaves.results = pytrees.flatten(call.arena, x, X)
    leaves.ranking, leaves.count = pytrees.by_path(call.arena, call.pytree), call.pytree.count
    call.argument = leaves.address
    return leaves


@callback
def _structures_differ() -> NoReturn:
    raise ValueError("out must have the same structure as x")


@compiled
def _pair_with(call: Call, leaves: _Leaves, out: PyObject) -> None:
    leaves.results = pytrees.flatten(call.arena, out, OUT)
    ranking = pytrees.by_path(call.arena, leaves.results)
    if leaves.results.count != leaves.count:
        _structures_differ()
    for i in range(leaves.count):
        if ranking[i].key != leaves.ranking[i].key:
            _structures_differ()
        leaves.ranking[i].leaf.partner = ranking[i].leaf


@inline
def _take_array(call: Call, leaf: Leaf) -> Buffer:
    source = leaf.source = describe(call.arena, leaf.given, X, call.pytree.tree, only_moves=not call.op)
    call.first_buffer = call.first_buffer if call.first_buffer else source
    require_one_device(call.first_buffer, source)
    call.has_scalars |= source.is_scalar
    return source


@inline
def _target_in_place(call: Call, leaf: Leaf) -> Buffer:
    """Give the leaf's own memory; or for one that has none to write, where its result is made."""
    leaf.source.origin = leaf.source
    if not leaf.source.is_immutable:
        return leaf.source if leaf.source.is_scalar else writeable(leaf.source)
    leaf.maker, call.has_scalars = adopt(call.arena, immutable.maker_for(leaf.source)), True
    return temporary_like(call.arena, leaf.source)


@inline
def _is_text_or_none(call: Call, leaf: Leaf) -> bool:
    """Tell whether a leaf is text or None within a pytree. Alone, such a value is a mistake."""
    return bool(call.pytree.tree) and kinds.kind_of(leaf.given).is_text_or_none


@inline
def _take_number(call: Call, leaves: _Leaves, leaf: Leaf) -> None:
    leaf.is_number, call.has_scalars = True, True
    leaves.number_count += 1


@callback
def _check_op(call: Call, leaf: Leaf, element: ElementType) -> None:
    try:
        ops.check(call.op.given.value, element.dtype.value)
    except TypeError as error:
        if call.pytree.tree:
            error.args = (f"{trees.path_of(leaf.given.value, call.pytree.tree.value, 'x')}: {error}",)
        raise


@inline
def _require_op(call: Call, leaf: Leaf, element: ElementType) -> None:
    if not call.op.reductions[element.index]:
        _check_op(call, leaf, element)
        reduction_of(call.op, element)


@inline
def _store(call: Call, leaves: _Leaves, leaf: Leaf, number: Number) -> None:
    if leaves.texts and _is_text_or_none(call, leaf):
        number.kind = numbers.TEXT_OR_NONE
        is_none = leaf.given == py.NONE
        py.append(leaves.texts, py.NONE if is_none else adopt(call.arena, py.as_plain_string(leaf.given)))
        return
    numbers.store(number, leaf.given, X, call.pytree.tree)
    if call.op and number.kind >= numbers.FLOAT:
        index = _FLOAT64 if number.kind == numbers.FLOAT else _COMPLEX128
        if not call.op.reductions[index]:
            _require_op(call, leaf, element_at(index))


@compiled
def _sign_and_store(call: Call, leaves: _Leaves) -> None:
    """Add each leaf to the call's signature, and store the numbers.

    A lone array has path 0, and signs as it does outside a pytree.
    """
    leaves.mine, k = python_numbers.room_for(call.arena, leaves.number_count), 0
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        if leaf.source:
            sign(call, leaf.path ^ signature_of(leaf.source))
        elif leaf.is_number:
            sign(call, leaf.path ^ python_numbers.SIGNATURE)
            _store(call, leaves, leaf, Numbers(leaves.mine.data)[k])
            k += 1
        else:
            sign(call, pytrees.hash_key(call.arena, leaf.path, leaf.given))


@inline
def _buffer_of(leaf: Leaf) -> Buffer:
    return leaf.source if leaf.source else leaf.target


@inline
def _note_danger(reader: Leaf, writer: Leaf) -> None:
    if reader.source and writer.target and overlap(reader.source, writer.target):
        reader.is_endangered |= reader.partner != writer or not coincide(reader.source, writer.target)


@compiled
def _find_dangers(call: Call, leaves: _Leaves) -> None:
    """Mark each source that any target but its own, element for element, would overwrite."""
    by_address, count = Ranking(allocate(call.arena, 2 * leaves.count * Ranked.BYTES)), 0
    for i in range(2 * leaves.count):
        leaf = leaves.ranking[i >> 1].leaf
        if leaf.source and not (i & 1 and leaf.partner == leaf):
            leaf = leaf.partner if i & 1 else leaf
            if _buffer_of(leaf):
                by_address[count].key, by_address[count].leaf = _buffer_of(leaf).low, leaf
                count += 1
    pytrees.sort(by_address, count)
    for i in range(count):
        first, j = by_address[i].leaf, i + 1
        while j < count and by_address[j].key < _buffer_of(first).high:
            _note_danger(first, by_address[j].leaf)
            _note_danger(by_address[j].leaf, first)
            j += 1


@inline
def _protect_sources(call: Call, leaves: _Leaves) -> None:
    """Copy those that are in danger. In place, outputs share memory only if there are some."""
    _find_dangers(call, leaves)
    may_share = leaves.results != call.pytree
    for i in range(leaves.count):
        may_share |= leaves.ranking[i].leaf.is_endangered
    if may_share:
        shared_outputs.sign_sharing(call, leaves.ranking, True)
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        if leaf.is_endangered:
            leaf.source = private_copy(call, leaf.source)


@inline
def _target_of(leaf: Leaf) -> Buffer:
    return leaf.target if leaf.target else leaf.partner.target


@compiled
def _add_reductions(call: Call, leaves: _Leaves) -> None:
    """Add one step for the small arrays of each dtype, and then one for each large array."""
    small_dtypes = 0
    for i in range(leaves.count):
        source = leaves.ranking[i].leaf.source
        small_dtypes |= 1 << source.element.index if source and source.size <= SMALL_BYTES else 0
    index = 0
    while small_dtypes >> index:
        if small_dtypes >> index & 1:
            sources, count = Buffers(allocate(call.arena, 16 * leaves.count)), 0
            targets = Buffers(sources.address + 8 * leaves.count)
            for i in range(leaves.count):
                leaf = leaves.ranking[i].leaf
                if leaf.source and leaf.source.size <= SMALL_BYTES and leaf.source.element.index == index:
                    sources[count], targets[count] = leaf.source, _target_of(leaf)
                    count += 1
            target = join(call.arena, targets, count) if receives(call) else NO_BUFFER
            add_reduce(call, join(call.arena, sources, count), target)
        index += 1
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        if leaf.source and leaf.source.size > SMALL_BYTES:
            add_reduce(call, leaf.source, _target_of(leaf))


@compiled
def _take_for_reduction(call: Call, leaves: _Leaves, leaf: Leaf) -> None:
    into, source = py.NONE if leaf.partner == leaf else leaf.partner.given, _take_array(call, leaf)
    _require_op(call, leaf, source.element)
    if into == py.NONE or (source.is_scalar and kinds.kind_of(into).is_numpy_scalar):
        leaf.target = _target_in_place(call, leaf) if receives(call) else NO_BUFFER
        call.has_scalars |= leaf.partner != leaf  # so the pytree of results is not simply `out`
        leaf.partner.result = leaf.given
    else:
        leaf.partner.target = result_for(
            call.arena, source, into, source.ndim, source.shape, leaves.results.tree
        )
        leaf.partner.target.origin = source


@compiled
def bind_reduction(call: Call, x: PyObject, out: PyObject) -> None:
    leaves = _leaves_of(call, x)
    if out != py.NONE:
        _pair_with(call, leaves, out)
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        into = leaf.partner.given
        if kinds.kind_of(leaf.given).is_number and (
            leaf.partner == leaf or into == py.NONE or kinds.kind_of(into).is_number
        ):
            _take_number(call, leaves, leaf)
        elif _is_text_or_none(call, leaf):
            leaf.partner.result = leaf.given
            call.has_scalars |= into != leaf.given
        else:
            _take_for_reduction(call, leaves, leaf)
    _sign_and_store(call, leaves)
    if call.first_buffer:
        if receives(call):
            _protect_sources(call, leaves)
        else:
            shared_outputs.sign_sharing(call, leaves.ranking, False)
        _add_reductions(call, leaves)
    if leaves.number_count:
        leaves.everyone = python_numbers.add_allgather(call, leaves.mine)
    if receives(call):
        call.result = x if out == py.NONE else out
        call.finish = address_of(_put_scalars_back) if call.has_scalars else 0
        if call.mode == STARTED and leaves.results.tree:
            pytrees.remember(call.arena, leaves.results)
            call.finish = address_of(_finish_as_given)


@compiled
def bind_broadcast(call: Call, x: PyObject) -> None:
    leaves, count = _leaves_of(call, x), 0
    small = Buffers(allocate(call.arena, 8 * leaves.count))
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        if kinds.kind_of(leaf.given).is_number:
            _take_number(call, leaves, leaf)
        elif _is_text_or_none(call, leaf):
            _take_number(call, leaves, leaf)
            leaves.texts = leaves.texts if leaves.texts else adopt(call.arena, py.new_list(0))
        else:
            array = _take_array(call, leaf)
            array = leaf.target = array if call.engine.rank == call.root else _target_in_place(call, leaf)
            call.has_scalars |= leaf.source.is_immutable
            if array.size > SMALL_BYTES:
                add_broadcast(call, array)
            else:
                small[count], count = array, count + 1
    _sign_and_store(call, leaves)
    if call.first_buffer:
        shared_outputs.sign_sharing(call, leaves.ranking, call.engine.rank != call.root)
    if count:
        add_broadcast(call, join(call.arena, small, count))
    if leaves.number_count:
        add_broadcast(call, leaves.mine).internal = True
        call.resume = address_of(_broadcast_texts) if call.pytree.tree else 0
    if leaves.texts and call.engine.rank == call.root:
        leaves.encoded = serialization.encode(call.arena, leaves.texts)
        _first_text(leaves).whole = leaves.encoded.size
    changes = call.has_scalars and (call.engine.rank != call.root or not call.pytree.tree)
    call.result, call.finish = x, address_of(_put_scalars_back) if changes else 0
    if call.mode == STARTED and leaves.results.tree and call.engine.rank != call.root:
        pytrees.remember(call.arena, leaves.results)
        call.finish = address_of(_finish_as_given)


@inline
def _first_text(leaves: _Leaves) -> Number:
    """Give the first leaf that is text, which holds the size of them all; or null if there is none."""
    for k in range(leaves.number_count):
        if Numbers(leaves.mine.data)[k].kind == numbers.TEXT_OR_NONE:
            return Numbers(leaves.mine.data)[k]
    return Number(0)


@compiled
def _broadcast_texts(call: Call) -> None:
    """Add the step that broadcasts the texts, once the root's numbers have come."""
    leaves, call.first_buffer = _Leaves(call.argument), NO_BUFFER  # so that no back end gets this step
    first = _first_text(leaves)
    if first:
        if not leaves.encoded:
            leaves.encoded = raw_bytes(call.arena, allocate(call.arena, first.whole), first.whole)
        add_broadcast(call, leaves.encoded)


@compiled
def _finish_as_given(call: Call) -> None:
    results = _Leaves(call.argument).results
    pytrees.restore(call.arena, results)
    call.result = results.tree
    if call.has_scalars:
        _put_scalars_back(call)


@compiled
def _put_scalars_back(call: Call) -> None:
    leaves, arena, k, text_count = _Leaves(call.argument), call.arena, 0, 0
    texts = (
        serialization.decode(arena, leaves.encoded.data, leaves.encoded.size) if leaves.encoded else py.NULL
    )
    for i in range(leaves.count):
        leaf = leaves.ranking[i].leaf
        if leaf.is_number:
            number, k = Numbers(leaves.mine.data)[k], k + 1
            if number.kind == numbers.TEXT_OR_NONE:
                leaf.result = py.list_item(texts, text_count)
                text_count += 1
                continue
            if call.op:
                value = python_numbers.combine(call, leaves.everyone[k - 1], leaves.number_count)
            else:
                value = adopt(arena, numbers.load(number))
            leaf.partner.result = python_numbers.like(arena, leaf.given, value)
        elif leaf.maker:
            leaf.partner.result = adopt(arena, py.call_with(leaf.maker, leaf.target.given))
        elif leaf.target and leaf.target.is_scalar:
            leaf.partner.result = scalar_in(arena, leaf.target)
    call.result = pytrees.rebuild(arena, leaves.results, not call.op)
