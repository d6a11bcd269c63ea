"""Runs a function on ranks of many simulated hosts, to test the algorithms and count their costs."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..backends.routing import Options
from ..calls.dispatcher import Dispatcher
from ..collectives import catalogue
from ..collectives.engine import Engine
from ..collectives.planner import Planner
from ..communicator import Communicator
from ..control.channel import Channel
from ..control.job import Job
from ..control.node import Node
from ..p2p.messenger import Messenger
from ..transport.geography import Geography
from ..transport.simulated import SimulatedNetwork
from ..world.membership import Membership


def _communicator(node: Node, network: SimulatedNetwork, options: Options) -> Communicator:
    engine, channel = Engine.new(), Channel(node, None, Job("simulation"))
    channel.is_replaced = True  # so it says no goodbye
    connections = Messenger(channel, engine, network)
    connections.connect()
    Planner(engine, connections, options.algorithms)
    return Communicator(
        Membership(Dispatcher(engine, connections, options, connections.machines.index), options)
    )


def simulate(
    function: Callable[[Communicator], Any],
    hosts: Sequence[Hashable],
    *,
    latency: float = 50e-6,
    rate: float = 1.25e9,
    sites: Sequence[int] = (),
    site_latency: float = 20e-3,
    site_rate: float = 1.25e8,
    algorithms: str = "",
) -> tuple[list[Any], SimulatedNetwork]:
    """Call `function(comm)` on a rank for each entry of `hosts`, and give the results and the network.

    Any `sites` has a number for each rank too. Latencies are in seconds, and rates in bytes a second.
    The ranks have no control plane, so they cannot split, fail, or make started calls.
    """
    geography = Geography(tuple(sites), latency, site_latency, rate, overhead=0)
    network, size, root = SimulatedNetwork(hosts, geography, site_rate), len(hosts), Node(None)
    options = Options("auto", None, None, catalogue.overrides_in({catalogue.VARIABLE: algorithms}))
    root.server.members = {rank: root.member._replace(machine=str(host)) for rank, host in enumerate(hosts)}
    results, errors = list[Any]([None] * size), list[BaseException]()

    def run(comm: Communicator) -> None:
        network.enter(comm.rank)
        try:
            results[comm.rank] = function(comm)
        except BaseException as error:
            errors.append(error)
        finally:
            network.leave(comm.rank)

    comms = []
    for rank in range(size):
        (node := Node(None, root)).place_among(rank, range(size), [0] * size, b"simulation")
        comms.append(_communicator(node, network, options))
    threads = [threading.Thread(target=run, args=(comm,), daemon=True) for comm in comms]
    for thread in threads:
        thread.start()
    network.start()
    for thread in threads:
        thread.join()
    for comm in comms:
        comm.close()
    root.close()
    if errors:
        raise errors[0]
    return results, network
