"""`History` keeps one rank's copy of the state that last counted, and of the one that may count next.

A version is made by a step, or by aligning the ranks of a new world. It counts once a collective has shown
that every rank has it. Survivors may have seen that or not, so they are at most one version apart, and those
that are behind still have the next as their pending one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..state import libraries, outline, rows
from ..state.libraries import Device, Spec
from ..state.origins import Origins
from ..state.outline import Export, Fitting
from ..state.snapshot import Capture, Snapshot, Spares, refill
from ..state.values import NotPlain
from .transfers import Part, copy_of

NEWCOMER, START = -1, 0  # the numbers of what a worker starts with


class StateVersion(NamedTuple):
    number: int
    world: str  # its identity
    rank: int  # in that world
    size: int
    step: int
    is_finished: bool
    shared: Snapshot  # with a placeholder for each local or sharded entry, which keeps the order of the keys
    local: Snapshot
    parts: dict[int, Part]  # by rank: this one's rows, and the copies that it keeps for others
    given_rows: Sequence[Any]  # the arrays that the state had


class Guard:
    """While it is entered, the handler of SIGTERM would find its work half done, and waits for the exit."""

    def __init__(self) -> None:
        self._is_entered = False
        self._deferred: Callable[[], None] | None = None

    def defers(self, action: Callable[[], None]) -> bool:
        self._deferred = action if self._is_entered else None
        return self._is_entered

    def __enter__(self) -> None:
        self._is_entered = True

    def __exit__(self, kind: object, *_: object) -> None:
        self._is_entered = False
        if (action := self._deferred) and not kind:
            action()


def _fitted(given: Export, origins: Origins, now: Snapshot, device: Device) -> Snapshot:
    fitting = Fitting(given, origins.own(now), device)
    origins.adopt(fitting.stand_ins)
    return fitting.snapshot


class History:
    def __init__(self, state: dict[Any, Any], local: Sequence[Any], sharded: Sequence[Any]) -> None:
        self.state, self.local, self.sharded = state, local, sharded
        try:
            shared, own = (Capture(entries, None) for entries in self._entries())
        except NotPlain as refusal:
            raise TypeError(str(refusal)) from None
        self.first_digest = shared.digest()
        own.digest(is_compared=False)
        shared.fill()
        own.fill()
        self._origins, self._local_origins = Origins(shared), Origins(own)
        given = [state[name] for name in sharded]
        self.counted = StateVersion(NEWCOMER, "", 0, 1, 0, False, shared, own, {}, given)
        self.pending: StateVersion | None = None
        self.ranks: dict[str, int] = {}  # by world: which of its checkpoints' local entries are this rank's
        self.is_lent: Callable[[object], bool] = lambda copies: False  # to a checkpoint's writer
        self._shared_spares, self._local_spares = Spares(), Spares()
        self.spare: list[Part] = [[]]  # an earlier version's parts, whose memory is free; its own comes first
        self._lent_part: Part = []
        self.counted.parts[0] = self.copy_rows()
        self.is_copying = False  # so `counted` is half overwritten, and the state is the pending version
        self.guard = Guard()
        self._commits = 0
        self.description = self.describe(shared)

    def _entries(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Give the shared entries, and the local ones."""
        shared, local = dict(self.state.items()), {}
        for name in (*self.local, *self.sharded):
            if name not in shared:
                raise ValueError(f"the state has no entry {name!r}, which is named as local or sharded")
        for name in self.local:
            local[name], shared[name] = shared[name], None
        for name in self.sharded:
            shared[name] = rows.text_of(name, shared[name])
        return shared, local

    def describe_rows(self, shared: Snapshot) -> dict[str, str]:
        """Say by path what the rows of each sharded entry are."""
        specs = zip(self.sharded, self.row_specs(shared, [0] * len(self.sharded)))
        return {
            f"state[{name!r}]": f"rows of {spec._replace(is_on_gpu=False)}".replace("[0", "[*", 1)
            for name, spec in specs
        }

    def describe(self, shared: Snapshot) -> dict[str, str]:
        return outline.description(shared) | self.describe_rows(shared)

    # A step's version

    def capture(self, reuses: bool = True) -> tuple[Capture, Snapshot]:
        """Check the state that a step has left. If it `reuses` the copies, `commit` may overwrite them."""

        def captured(entries: dict[Any, Any], origins: Origins, last: Snapshot, spares: Spares) -> Capture:
            free = {} if not reuses else spares.exchange(last) if self.is_lent(last) else None
            return Capture(entries, origins.known, last, free)

        shared_entries, local_entries = self._entries()
        try:
            shared = captured(shared_entries, self._origins, self.counted.shared, self._shared_spares)
            if not local_entries:
                return shared, self.counted.local
            local = captured(local_entries, self._local_origins, self.counted.local, self._local_spares)
            local.digest(is_compared=False)
            return shared, local
        except NotPlain as refusal:
            raise TypeError(str(refusal)) from None

    def copy_rows(self) -> Part:
        arrays = [(libraries.library_of(self.state[name]), self.state[name]) for name in self.sharded]
        return copy_of([library.to_host(x) for library, x in arrays if library], self.spare[0])

    def _free_parts(self, old: StateVersion) -> list[Part]:
        own = old.parts[old.rank]
        if self.is_lent(old.parts):  # so the writer has finished with the part before
            own, self._lent_part = self._lent_part, own
        return [own, *(part for rank, part in old.parts.items() if rank != old.rank)]

    def commit(self, is_finished: bool) -> None:
        """Let the pending version count."""
        with self.guard:
            self.is_copying = True
            if pending := self.pending:
                pending.shared.fill()
                pending.local.fill()
                if pending.parts is not self.counted.parts:
                    self.spare = self._free_parts(self.counted)
                self.counted = pending._replace(is_finished=True) if is_finished else pending
                self.ranks[pending.world] = pending.rank
            self.pending, self.is_copying, self._commits = None, False, self._commits + 1
        if self._commits.bit_count() == 1:
            self._origins.forget_absent(self.counted.shared)
            self._local_origins.forget_absent(self.counted.local)

    def with_own_copies(self, pending: StateVersion) -> StateVersion:
        """Give the pending version with copies of its local entries, and leave the counted one whole."""
        if pending.step == self.counted.step or not isinstance(pending.local, Capture):
            return pending
        (local := self.capture(reuses=False)[1]).fill()
        return pending._replace(local=local)

    # Other processes' versions

    def export(self, shared: Snapshot) -> Export:
        return outline.export(shared, self._origins)

    def export_local(self, local: Snapshot) -> Export:
        return outline.export(local, self._local_origins)

    def fit(self, given: Export, device: Device) -> Snapshot:
        return _fitted(given, self._origins, self.counted.shared, device)

    def fit_local(self, given: Export, device: Device) -> Snapshot:
        return _fitted(given, self._local_origins, self.counted.local, device)

    def row_specs(self, shared: Snapshot, counts: Sequence[int]) -> list[Spec]:
        return [
            rows.spec_from(shared.root.children[name], count) for name, count in zip(self.sharded, counts)
        ]

    def new_rows(self, shared: Snapshot, part: Part, device: Device) -> list[Any]:
        """Make the arrays that the state is to have for a part."""
        specs = self.row_specs(shared, list(map(len, part)))
        return [libraries.from_host(x.copy(), spec, device) for x, spec in zip(part, specs)]

    # Going back

    def restore(self, version: StateVersion, device: Device) -> None:
        entries = dict(version.shared.restore(is_rollback=True)) | version.local.restore(is_rollback=True)
        part = version.parts[version.rank]
        for name, given, own, spec in zip(
            self.sharded, version.given_rows, part, self.row_specs(version.shared, list(map(len, part)))
        ):
            entries[name] = libraries.BY_NAME[spec.library].assign(
                given, libraries.from_host(own, spec, device)
            )
        refill(self.state, entries)

    def install_shared(self, shared: Snapshot) -> None:
        """Give the state another rank's rounding."""
        others = {name: self.state[name] for name in (*self.local, *self.sharded)}
        refill(self.state, dict(shared.restore(is_rollback=False)) | others)
