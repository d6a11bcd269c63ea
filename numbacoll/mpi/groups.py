"""`Group`: an ordered set of processes, each known by its rank in `COMM_WORLD`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from .constants import ERR_ARG, ERR_GROUP, ERR_RANK, IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from .contexts import runtime
from .datatypes import integers
from .exceptions import MPIError, leave_out
from .handles import MpiHandle, Referent, referent


class _Members(Referent):
    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = list(ranks)


def members_of(group: Any) -> list[int]:
    return referent(group, Group).ranks


def compare(first: Sequence[int], second: Sequence[int]) -> int:
    return IDENT if first == second else SIMILAR if set(first) == set(second) else UNEQUAL


def _listed(ranges: Iterable[Sequence[int]]) -> list[int]:
    ranks: list[int] = []
    for first, last, stride in ranges:
        if not stride:
            raise MPIError(ERR_ARG, "a range's stride is 0")
        ranks += range(first, last + (1 if stride > 0 else -1), stride)
    return ranks


class Group(MpiHandle):
    _kind, _error_class = "GROUP", ERR_GROUP

    @classmethod
    def _having(cls, ranks: Iterable[int]) -> Self:
        return cls._of(members if (members := _Members(ranks)).ranks else _EMPTY)

    def Get_size(self) -> int:
        return len(members_of(self))

    def Get_rank(self) -> int:
        ranks, own = members_of(self), runtime.world().rank
        return ranks.index(own) if own in ranks else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def _at(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise MPIError(ERR_RANK, f"a group of {self.size} has no rank {rank}")
        return self._state.ranks[rank]

    def _chosen(self, ranks: Sequence[int]) -> list[int]:
        if len(set(chosen := list(map(self._at, integers(ranks))))) < len(chosen):
            raise MPIError(ERR_RANK, f"the ranks {list(ranks)} do not all differ")
        return chosen

    def Translate_ranks(self, ranks: Sequence[int] | None = None, group: "Group | None" = None) -> list[int]:
        theirs = runtime.world().members if group is None else members_of(group)
        places, ranks = {own: i for i, own in enumerate(theirs)}, range(self.size) if ranks is None else ranks
        return [PROC_NULL if r == PROC_NULL else places.get(self._at(r), UNDEFINED) for r in integers(ranks)]

    def Compare(self, group: "Group") -> int:
        return compare(members_of(self), members_of(group))

    def Dup(self) -> Self:
        return self._having(members_of(self))

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._having(dict.fromkeys(members_of(group1) + members_of(group2)))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        return cls._having(filter(set(members_of(group2)).__contains__, members_of(group1)))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        others = set(members_of(group2))
        return cls._having(own for own in members_of(group1) if own not in others)

    def Incl(self, ranks: Sequence[int]) -> Self:
        return self._having(self._chosen(ranks))

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Sequence[Sequence[int]]) -> Self:
        return self.Incl(_listed(ranks))

    def Range_excl(self, ranks: Sequence[Sequence[int]]) -> Self:
        return self.Excl(_listed(ranks))

    def Free(self) -> None:
        self._valid()
        self.free() if self._state is _EMPTY else super().Free()


leave_out(Group, "sessions", "Create_from_session_pset")
_EMPTY = Group._predefine("GROUP_EMPTY", _Members(()))._state
Group._predefine("GROUP_NULL")
