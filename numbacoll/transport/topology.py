"""Which ranks share a host, and so its memory."""

from collections.abc import Sequence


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
