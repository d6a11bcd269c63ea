"""Which ranks share a host, and so its memory."""

from collections.abc import Mapping, Sequence

from numbacoll_tracker.membership import Member


class Topology:
    def __init__(self, rank: int, labels: Sequence[object]) -> None:
        """Group the ranks into hosts, by equal labels."""
        groups: dict[object, list[int]] = {}
        for member, label in enumerate(labels):
            groups.setdefault(label, []).append(member)
        self.rank, self.size = rank, len(labels)
        self.hosts = list(groups.values())
        self.host_of, self.index_of = [0] * self.size, [0] * self.size
        for host, members in enumerate(self.hosts):
            for index, member in enumerate(members):
                self.host_of[member], self.index_of[member] = host, index
        self.host, self.index = self.host_of[rank], self.index_of[rank]
        self.local = self.hosts[self.host]

    @classmethod
    def of(cls, rank: int, members: Mapping[int, Member], shares_memory: bool) -> "Topology":
        """Group a world's ranks by machine. If they are to share no memory, each counts as a host."""
        ranks = range(len(members))
        return cls(rank, [members[other].machine for other in ranks] if shares_memory else ranks)
