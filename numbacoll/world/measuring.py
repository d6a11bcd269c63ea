"""How a world of several hosts opens its check's sockets, and agrees on what they tell of the network."""

import numpy as np

from ..calls.dispatcher import Dispatcher
from ..collectives.levels import Hierarchy, hierarchy_of
from ..control.node import Node
from ..transport import geography
from ..transport.fabric import Fabric
from ..transport.geography import HostReport
from ..transport.topology import Topology

_MEGABIT, _MICROSECOND = 125_000, 1e-6


def _unmeasured(topology: Topology) -> Hierarchy:
    """Give the levels of the check until the world knows its sites."""
    return hierarchy_of(tuple(map(tuple, topology.hosts)), (0,) * len(topology.hosts))


def _servers(hierarchy: Hierarchy, rank: int) -> list[int]:
    return [
        peer for level in range(1, hierarchy.depth) for peer in hierarchy.servers(rank, level) if peer != rank
    ]


def dial_ahead(node: Node, fabric: Fabric) -> bool:
    """Begin to open the sockets of all of the check's rounds at once, and tell whether there are any."""
    topology = Topology.of(node.rank, node.members, fabric.shares_memory)
    if len(topology.hosts) > 1 and not topology.index:
        fabric.connector.open_ahead(_servers(_unmeasured(topology), node.rank))
    return len(topology.hosts) > 1


def measure(dispatcher: Dispatcher, fabric: Fabric) -> None:
    """Give the fabric its geography. It is collective, and comes after a check."""
    topology, connector = dispatcher.connections.topology, fabric.connector
    hierarchy = _unmeasured(topology)
    peers = [] if topology.index else _servers(hierarchy, topology.rank)
    mine = np.zeros(2 + sum(level.units - 1 for level in hierarchy.levels), np.int32)
    mine[:2] = geography.own_site_name(), connector.rate(peers) // _MEGABIT
    mine[2 : 2 + len(peers)] = [connector.round_trip(peer) / _MICROSECOND for peer in peers]
    everyone, reports = dispatcher.on_host("allgather", mine, None), []
    for first, *_ in topology.hosts:
        name, rate, *trips = everyone[first].tolist()
        hosts = (topology.host_of[peer] for peer in _servers(hierarchy, first))
        reports.append(HostReport(name, rate * _MEGABIT, {h: t * _MICROSECOND for h, t in zip(hosts, trips)}))
    fabric.geography = geography.agreed(reports, topology.host_of)
