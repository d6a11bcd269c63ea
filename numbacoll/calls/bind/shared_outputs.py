"""Outputs of one call that share memory. They are refused, unless every rank's inputs make them equal.

The check covers how a pytree's outputs share memory. A rank with no outputs signs how its inputs do.
"""

from collections.abc import Sequence
from typing import NoReturn

from ...buffers import views
from ...buffers.buffer import Buffer, Buffers
from ...jit.functions import callback, compiled
from ...numerics.ops import signature
from ...pyobjects import pytrees, sharing
from ...pyobjects.arena import allocate
from ...pyobjects.pytrees import Ranking
from ...pyobjects.sharing import Pair
from ...transport.steps import EVERY_RANK
from ..call import Call


def _names(call: Call, pair: Pair) -> str:
    """Name the two leaves by their places, since they may be one object."""
    paths = {leaf.address: path for path, leaf in pytrees.named_leaves(call.pytree)}
    return " and ".join(paths[call.ranking[i].leaf.address] for i in pair[:2])


def pairs_of(call: Call) -> list[Pair]:
    return sharing.pairs_in(call.signed_buffers.first(call.pytree.count)) if call.signed_buffers else []


def text_of(call: Call) -> str:
    """Give what a call's description says of its sharing. The hash tells unlike ones apart."""
    if not (pairs := pairs_of(call)):
        return ""
    listing = "; ".join(_names(call, pair) + ", in part" * bool(pair[2]) for pair in pairs[:4])
    is_all = len(pairs) <= 4 and not any(pair[2] for pair in pairs)
    return f", with shared memory in {listing}" + f" ({len(pairs)} in all, {signature(str(pairs)):x})" * (
        not is_all
    )


def is_harmless(call: Call, everyone: Sequence[Sequence[Sequence[int]]]) -> bool:
    """Tell from every rank's pairs whether some share memory, and yet a call with a root is right."""
    pairs, root = [set(map(tuple, own)) for own in everyone], call.root
    if root == EVERY_RANK or not any(pairs):
        return False
    return all(pairs[root] <= own if call.op else own <= pairs[root] for own in pairs)


@callback
def _check_equal_results(call: Call, sources: Buffers, targets: Buffers) -> None:
    """Refuse a reduction whose shared outputs would get different values."""
    inputs, outputs = sources.first(call.pytree.count), targets.first(call.pytree.count)
    shared_inputs = set(sharing.pairs_in(inputs))
    for pair in sharing.pairs_in(outputs):
        first, second = outputs[pair[0]], outputs[pair[1]]
        is_skewed = first.element != second.element or (first.data - second.data) % first.element.size
        if is_skewed or pair not in shared_inputs:
            raise ValueError(
                f"the results for {_names(call, pair)} would differ, but their outputs share memory"
            )


@compiled
def sign_sharing(call: Call, ranking: Ranking, writes: bool) -> None:
    """Add to the check how a pytree's outputs share memory; or if this rank `writes` none, its inputs."""
    count = call.pytree.count
    sources = Buffers(allocate(call.arena, 16 * count))
    targets = Buffers(sources.address + 8 * count)
    for i in range(count):
        leaf = ranking[i].leaf
        sources[i], targets[i] = leaf.source, leaf.target if leaf.target else leaf.partner.target
    hashed, call.ranking = sharing.hash_of(call.arena, targets if writes else sources, count), ranking
    if hashed and writes and call.op:
        _check_equal_results(call, sources, targets)
    if hashed:
        call.signed_buffers, call.sharing = targets if writes else sources, hashed


@callback
def _outputs_overlap(buffer: Buffer) -> NoReturn:
    raise ValueError(
        f"{views.Label(buffer)} tensors share memory, as in [tensor] * n, but would get different values; "
        "give each its own"
    )


@compiled
def refuse_any(call: Call) -> None:
    """Refuse a call of PyTorch's if the tensors that it writes share memory."""
    count, tensor = 0, Buffer(call.arena.tensors)
    while tensor:
        count, tensor = count + 1, Buffer(tensor.next_tensor)
    outputs, count, tensor = Buffers(allocate(call.arena, 8 * count)), 0, Buffer(call.arena.tensors)
    while tensor:
        if tensor.is_written:
            outputs[count], count = tensor, count + 1
        tensor = Buffer(tensor.next_tensor)
    if count > 1 and sharing.hash_of(call.arena, outputs, count):
        _outputs_overlap(outputs[0])
