"""How a world comes together once each rank has its place: links, shared memory, and the back end."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from numbacoll_tracker.protocol import plain

from .. import errors
from ..backends.routing import Options
from ..calls.dispatcher import Dispatcher
from ..collectives import catalogue
from ..collectives.check import Disagreement
from ..collectives.engine import Engine
from ..collectives.planner import Planner
from ..control.agreement import Decision
from ..control.channel import Channel, reason_for
from ..control.node import Node
from ..p2p.messenger import Messenger
from ..system.resources import is_shortage
from ..tracing.recorder import TracedJob
from ..transport.fabric import Fabric
from ..transport.shm import cross_memory
from . import measuring


class InheritedSettings(NamedTuple):
    """What a rank brings from the world that it was in. A newcomer brings neither."""

    first_local_rank: int | None = None
    cross_memory: bool | None = None  # what a world's ranks may do to each other, some of them may too
    fabric: Fabric | None = None  # for a split, which shares it

    @classmethod
    def of(cls, parent: Dispatcher) -> "InheritedSettings":
        return cls(parent.router.first_local_rank, parent.engine.cross_memory)


def channel_for(node: Node, key: int, decision: Decision, parent: Channel, label: str) -> Channel:
    """Make the channel of the next world. `key` is this rank's in the decision."""
    decision.place(node, key)
    return Channel(node, parent.timeout, parent.job, label)


def renumbered(
    error: errors.RankError, channel: Channel, parent: Channel, ranks: Sequence[int]
) -> errors.RankError:
    """Reword an error of a world that is forming, as the caller knows its ranks.

    `ranks` are their old numbers.
    """
    names = {
        channel.node.name(rank): parent.node.name(ranks[rank])
        if ranks[rank] < parent.size
        else f"a newcomer ({member})"
        for rank, member in channel.node.members.items()
        if str(member) in str(error)
    }
    text = re.sub("|".join(map(re.escape, names)), lambda match: names.get(match[0], ""), str(error))
    return type(error)(text, [ranks[rank] for rank in error.ranks if ranks[rank] < parent.size])


def _first_local_rank(held: list[int | None], index: int) -> int:
    """Give a rank's local rank for choosing a GPU. `held` has those of this host's ranks.

    Newcomers take the free ones, and so the idle GPUs.
    """
    free = (number for number in range(len(held)) if number not in held)
    return [next(free) if number is None else number for number in held][index]


def form(
    channel: Channel,
    options: Options,
    inherited: InheritedSettings,
    *,
    complete: bool,
    is_mixed: bool = False,
) -> Dispatcher:
    """Form a communicator over a channel, which the caller closes if this raises.

    If `complete`, the node knows every member. In a world that `is_mixed`, only some may have inherited
    settings.
    """
    try:
        return _form(channel, options, inherited, complete, is_mixed)
    except OSError as error:
        if not is_shortage(error):
            raise
        channel.give_up(error)  # as when some code could not be read from the cache
        raise channel.own_failure(reason_for(error)).error() from error


def _compare_settings(dispatcher: Dispatcher, overrides: catalogue.Overrides) -> None:
    """Meet the other ranks, and refuse a world whose ranks would choose different algorithms."""
    try:
        dispatcher.agree(f"joining {overrides}")
    except Disagreement:
        settings = dispatcher.share("joining", ",".join(map("=".join, overrides)))
        other = next(rank for rank, setting in enumerate(settings) if setting != settings[0])
        raise errors.RendezvousError(
            f"{dispatcher.channel.names([0, other])} differ in {catalogue.VARIABLE}: "
            + plain(f"{settings[0]!r} and {settings[other]!r}")
        ) from None


def _form(
    channel: Channel, options: Options, inherited: InheritedSettings, complete: bool, is_mixed: bool
) -> Dispatcher:
    probes, is_world = is_mixed or inherited.cross_memory is None, not inherited.fabric
    channel.status.entered = -1 - is_world - is_mixed  # the collectives below
    try:
        engine, fabric = Engine.new(), inherited.fabric or Fabric(channel, options.backend != "tcp")
        fabric.prepare(channel)
        connections = Messenger(channel, engine, fabric)
    finally:  # a rank that has failed links up too, so that the others hear why
        await_links = channel.connect(complete)
    if not complete:
        await_links()
    # Between hosts, the links and the check's sockets open while this rank loads its code.
    if not (is_world and measuring.dial_ahead(channel.node, fabric)):
        await_links()
    connections.connect()
    planner = Planner(engine, connections, options.algorithms)
    machines, held = connections.machines, inherited.first_local_rank
    dispatcher = Dispatcher(engine, connections, options, machines.index if held is None else held)
    if isinstance(channel.job, TracedJob):
        dispatcher.trace_into(channel.job.tracks_for(channel))
    if is_world and engine.local_size > 1:
        cross_memory.offer(engine)
    channel.status.entered += 1
    _compare_settings(dispatcher, options.algorithms)
    if is_world:
        await_links()
        if probes and engine.local_size > 1:
            cross_memory.probe(engine)
        channel.status.entered += 1
        if engine.host_count > 1:
            measuring.measure(dispatcher, fabric)
            planner.choose()
        elif probes:
            dispatcher.agree("joining")
    if engine.host_count > 1 and not channel.rank and fabric.shares_memory:
        planner.tell_of_a_better_order()
    if is_mixed:
        channel.status.entered += 1
        everyone = dispatcher.share("joining", held)
        dispatcher.router.first_local_rank = _first_local_rank(
            [everyone[rank] for rank in machines.local], machines.index
        )
    # Only now, since a rank that left before the others had linked up would keep them waiting.
    if options.backend == "shm" and len(connections.topology.hosts) > 1:
        remote = connections.topology.hosts[1][0]
        raise errors.RendezvousError(
            f"backend 'shm' needs one host, but {channel.names([0, remote])} share no memory"
        )
    if engine.local_size > 1:
        engine.cross_memory = cross_memory.works(engine) if probes else bool(inherited.cross_memory)
    try:
        dispatcher.router.start()
    except BaseException:
        dispatcher.router.close()
        raise
    return dispatcher
