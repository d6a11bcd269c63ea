"""A call as text. That is made only for a mismatch, for a call that stalls, and for a program's listing."""

from ..algorithms.steps import EVERY_RANK
from ..arrays import nests, views
from ..arrays.nests import Leaf, Nest
from . import shared_outputs
from .call import Call


def _leaf_text(leaf: Leaf) -> str:
    return (
        views.text_of(leaf.source) if leaf.source else "number" if leaf.is_number else repr(leaf.given.value)
    )


def _nest_text(nest: Nest) -> str:
    if not nest.tree:
        return _leaf_text(nest.first)
    named = sorted((path, _leaf_text(leaf)) for path, leaf in nests.named_leaves(nest))
    return f"{{{', '.join(f'{path}: {part}' for path, part in named)}}}"


def text_of(call: Call) -> str:
    return without_sharing(call) + shared_outputs.text_of(call)


def without_sharing(call: Call) -> str:
    if call.text:
        return call.text.value
    name = call.method.name.value
    settings = [str(call.op.given.value)] if call.op else []
    settings += [] if call.root == EVERY_RANK else [f"root={call.root}"]
    settings += ["exclusive=True"] * (call.scans and call.ranks == call.engine.rank)
    settings += ["pickle=True"] * call.pickles
    if call.nest:
        subject = _nest_text(call.nest)
    elif call.subject and call.subject.part_count:
        subject = f"[{', '.join(map(views.text_of, views.parts_of(call.subject)))}]"
    elif call.subject and not name.startswith("scatter"):  # only the root of a scatter has an array
        subject = (views.pattern_of if call.resume else views.text_of)(call.subject)
    elif call.has_scalars:
        subject = "number"
    else:
        return f"{name}({', '.join(settings)})"
    return f"{name}({', '.join(settings)}) {subject}" if settings else f"{name} {subject}"
