"""From every rank's account of its call to the error that they all raise."""

from collections.abc import Callable, Mapping, Sequence

from numbacoll_tracker.protocol import name_ranks, plain

from ..buffers import views
from ..errors import MismatchError
from ..pyobjects import pytrees
from ..pyobjects.pytrees import Leaf, PyTree
from ..transport.steps import EVERY_RANK
from .bind import shared_outputs
from .call import STARTED, Call

_WIDTH = 200
_MAX_LINES = 20


def _excerpts(texts: Sequence[str]) -> list[str]:
    """Long accounts, such as a big dict's, cut down to where they first differ."""
    differ = next((i for i, column in enumerate(zip(*texts)) if len(set(column)) > 1), min(map(len, texts)))
    excerpts = []
    for text in texts:
        if differ > _WIDTH // 2:
            text = f"{text[:30]} ... {text[differ - 60 :]}"
        excerpts.append(plain(text if len(text) <= 2 * _WIDTH else text[: 2 * _WIDTH] + " ..."))
    return excerpts


def explain(
    number: int, texts: Sequence[str], refused: Sequence[int], name: Callable[[int], str]
) -> MismatchError:
    """Make the error for ranks whose calls differ.

    At fault are the ranks that `refused` their own arguments; else the minority; else all.
    """
    groups: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        groups.setdefault(text, []).append(rank)
    majority = next(
        (ranks for ranks in groups.values() if 2 * len(ranks) > len(texts) and ranks[0] not in refused), []
    )
    faulty = set(range(len(texts))) - set(majority)
    if refused and not majority and len(groups.keys() - {texts[rank] for rank in refused}) <= 1:
        faulty = set(refused)
    lines = []
    for ranks, text in zip(groups.values(), _excerpts(list(groups))):
        named = ranks[0] in faulty and len(ranks) <= 8
        lines.append(f"\n  {', '.join(map(name, ranks)) if named else name_ranks(ranks)}: {text}")
    more = f"\n  and {len(lines) - _MAX_LINES} more" if len(lines) > _MAX_LINES else ""
    return MismatchError(f"ranks disagree on collective #{number}{''.join(lines[:_MAX_LINES])}{more}", faulty)


def of_message(notes: Mapping[int, str], name: Callable[[int], str]) -> MismatchError:
    lines = [f"\n  {name(rank)}: {plain(note)}" for rank, note in sorted(notes.items())]
    return MismatchError("the two ends of a message disagree" + "".join(lines), notes)


def of_sizes(
    number: int,
    call: str,
    sent: Sequence[Sequence[tuple[int, str]]],
    expected: Sequence[Sequence[tuple[int, str]]],
    name: Callable[[int], str],
) -> MismatchError:
    """Make the error for counts that do not match. Each table has a rank's counts and dtypes by peer.

    At fault are the ranks that are in every bad pair; else all.
    """
    pairs = [(a, b) for a, row in enumerate(sent) for b, count in enumerate(row) if count != expected[b][a]]
    lines = []
    for a, b in pairs[:_MAX_LINES]:
        (count, dtype), (wanted, wanted_dtype) = sent[a][b], expected[b][a]
        differ = bool(count and wanted) and dtype != wanted_dtype
        own, other = f" of {dtype}" * differ, f" of {wanted_dtype}" * differ
        lines.append(f"\n  {name(a)} sends {count} elements{own} to {name(b)}, which expects {wanted}{other}")
    faulty = set.intersection(*map(set, pairs)) or set().union(*pairs)
    return MismatchError(f"ranks disagree on collective #{number}, {call}{''.join(lines)}", faulty)


def _leaf_text(leaf: Leaf) -> str:
    return (
        views.text_of(leaf.source) if leaf.source else "number" if leaf.is_number else repr(leaf.given.value)
    )


def _pytree_text(pytree: PyTree) -> str:
    if not pytree.tree:
        return _leaf_text(pytree.first)
    named = sorted((path, _leaf_text(leaf)) for path, leaf in pytrees.named_leaves(pytree))
    return f"{{{', '.join(f'{path}: {part}' for path, part in named)}}}"


def text_of(call: Call) -> str:
    return without_sharing(call) + shared_outputs.text_of(call)


def without_sharing(call: Call) -> str:
    if call.text:
        return call.text.value
    name = (
        "i" * (call.takes_own_links and call.mode == STARTED and not call.codec) + call.operation.name.value
    )
    settings = [str(call.op.given.value)] if call.op else []
    settings += [] if call.root == EVERY_RANK else [f"root={call.root}"]
    settings += ["exclusive=True"] * (call.scans and call.ranks == call.engine.rank)
    settings += ["pickle=True"] * call.pickles
    settings += [f"compress={call.codec.value!r}"] if call.codec else []
    if call.pytree:
        operand = _pytree_text(call.pytree)
    elif call.first_buffer and call.first_buffer.part_count:
        operand = f"[{', '.join(map(views.text_of, views.parts_of(call.first_buffer)))}]"
    elif call.first_buffer and "scatter" not in name[:8]:  # only the root of a scatter has an array
        operand = (views.pattern_of if call.resume else views.text_of)(call.first_buffer)
    elif call.has_scalars:
        operand = "number"
    else:
        return f"{name}({', '.join(settings)})"
    return f"{name}({', '.join(settings)}) {operand}" if settings else f"{name} {operand}"
