"""`Comm` and its kinds: their groups and topologies, and the making of one from another."""

import itertools
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ..calls.bind import composite
from ..p2p.protocol import MAX_TAG
from . import constants, plans
from .bind_messages import RECV_OBJECT
from .collectives import CollectiveCalls, forms
from .constants import (
    CART,
    COMM_TYPE_SHARED,
    CONGRUENT,
    DIST_GRAPH,
    ERR_ARG,
    ERR_COMM,
    ERR_DIMS,
    ERR_GROUP,
    ERR_RANK,
    GRAPH,
    IDENT,
    PROC_NULL,
    UNDEFINED,
    UNEQUAL,
    UNWEIGHTED,
    WEIGHTS_EMPTY,
)
from .contexts import CommContext, runtime
from .datatypes import integers
from .exceptions import MPIError, leave_out
from .groups import Group, compare, members_of
from .handles import referent
from .info import INFO_NULL, Errhandler, Info
from .messages import MEETING, PointToPoint, own_tag
from .requests import COLLECTIVE, Pending, Request
from .topologies import Grid, Neighborhood, WholeGraph


def _share(context: CommContext, name: str, value: Any) -> list[Any]:
    """Gather plain data from all of the engine's ranks. `MPI.pickle` has no part in it."""
    return context.dispatcher.collectively(name, lambda call: call.share(name, value))


def _tell(comm: PointToPoint, numbers: Any, dest: int, tag: int) -> None:
    PointToPoint.Bsend(comm, np.array(numbers, np.int64), dest, own_tag(MEETING, tag))


def _hear(comm: PointToPoint, source: int, tag: int) -> list[list[int]]:
    """Receive the pairs of numbers that `_tell` has sent."""
    data = comm._call(RECV_OBJECT, None, source, own_tag(MEETING, tag), comm._peers, None)
    return np.frombuffer(data, np.int64).reshape(-1, 2).tolist()


class Comm(CollectiveCalls):
    def Get_size(self) -> int:
        return len(self._valid().local)

    def Get_rank(self) -> int:
        return self._valid().rank

    def Get_group(self) -> Group:
        return Group._having(self._valid().members)

    def Is_inter(self) -> bool:
        return self._valid().is_inter

    def Is_intra(self) -> bool:
        return not self._valid().is_inter

    def Get_topology(self) -> int:
        return topology.kind if (topology := self._valid().topology) else UNDEFINED

    def Get_info(self) -> Info:
        return Info.Create(self._valid().hints)

    def Set_info(self, info: Info) -> None:
        self._valid().hints.update(info.items())

    size, rank, group, info = (
        property(Get_size),
        property(Get_rank),
        property(Get_group),
        property(Get_info, Set_info),
    )
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    is_topo = property(lambda self: self.Get_topology() != UNDEFINED)

    def Compare(self, comm: "Comm") -> int:
        own, other = self._valid(), referent(comm, Comm)
        if own is other or own.is_inter != other.is_inter:
            return IDENT if own is other else UNEQUAL
        sides = compare(own.members, other.members), compare(own.remote_members, other.remote_members)
        return max(CONGRUENT, *sides)

    def Get_attr(self, keyval: int) -> Any:
        self._valid()
        size = len(runtime.world().local)
        values = {"TAG_UB": MAX_TAG, "HOST": PROC_NULL, "IO": constants.ANY_SOURCE, "WTIME_IS_GLOBAL": 0}
        values |= {"APPNUM": 0, "LASTUSEDCODE": constants.ERR_LASTCODE, "UNIVERSE_SIZE": size}
        known = {getattr(constants, name): value for name, value in values.items()}
        return known[keyval] if keyval in known else super().Get_attr(keyval)

    # Errors

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of(self._valid().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._valid().errhandler = referent(errhandler, Errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._valid().reworded(MPIError(errorcode), True)

    def Abort(self, errorcode: int = 0) -> NoReturn:
        runtime.abort(errorcode, f"it has called Abort({errorcode})")

    # New communicators

    def _complete(self, made: CommContext, attributes: dict[int, Any], info: Info | None) -> CommContext:
        made.topology, made.attributes = self._state.topology, attributes
        made.hints = dict(self._state.hints if info is None else info.items())
        return made

    def Dup(self, info: Info | None = None) -> Self:
        attributes = self._copied_attributes()
        return self._of(self._complete(self._state.split(0, 0), attributes, info))

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        """Start a `Dup`. The new communicator is null until the request has finished."""
        context, attributes, made, own = self._valid(), self._copied_attributes(), self._of(None), Comm(self)
        info = info and info.Dup()

        def run(dispatcher: Any) -> None:
            comm = context.form(lambda n: list(zip(context.world_ranks, dispatcher.share("Idup", n))), "Idup")
            made._refer_to(own._complete(context.child(comm, context.first_group), attributes, info))

        handle = context.dispatcher.start(composite.PYTHON_COLLECTIVE, *plans.note("Idup()"), run)
        return made, Request._of(Pending(context, handle, COLLECTIVE))

    def Clone(self) -> Self:
        return Comm.Dup(self)  # type: ignore[return-value]

    Dup_with_info, Idup_with_info = Dup, Idup

    def _part(self, color: int | None, key: int) -> "Comm":
        """Split it. A part has no topology, so it is of the plainest class."""
        context = self._valid()
        kind = Intercomm if context.is_inter else Intracomm
        return (kind if isinstance(self, Topocomm) or not isinstance(self, kind) else type(self))._of(
            context.split(color, key)
        )

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        color, key = self._checked("Split", integers, (color, key))
        return self._part(None if color == UNDEFINED else color, key)

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> "Comm":
        if split_type not in (COMM_TYPE_SHARED, UNDEFINED):
            self._call(
                *composite.refusal("Split_type", MPIError(ERR_ARG, f"there is no split type {split_type}"))
            )
        host = self._valid().dispatcher.hosts()[self._state.comm.rank]
        return self._part(None if split_type == UNDEFINED else host, key)

    def _place_in(self, group: Group) -> int | None:
        """Give this rank's in a group, which must be within its own."""
        members, own = members_of(group), runtime.world().rank
        if not set(members) <= set(self._valid().members):
            raise MPIError(ERR_GROUP, "the group has processes that the communicator lacks")
        return members.index(own) if own in members else None

    def Create(self, group: Group) -> "Comm":
        context, place = self._valid(), self._checked("Create", self._place_in, group)
        return self._part(
            None if place is None else 0 if context.is_inter else members_of(group)[0], place or 0
        )

    def _release(self) -> None:
        super()._release()
        for comm in self._state.private:
            comm.free()
        runtime.free(self._state)

    def Disconnect(self) -> None:
        Comm.Barrier(self)
        Comm.Free(self)

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """Give a null one, since no process is spawned."""
        return Intercomm()


class Intracomm(Comm):
    def _refer_to(self, state: CommContext | None) -> None:
        if state and state.is_inter:
            raise TypeError("expected an intracommunicator")
        super()._refer_to(state)

    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        """Make a group's communicator. Only its own members take part."""
        if (place := self._place_in(group)) is None:
            return Intracomm()
        context, members = self._state, members_of(group)
        first, *others = map(context.members.index, members)

        def meet(own: int) -> list[list[int]]:
            if place:
                _tell(self, [members[place], own], first, tag)
                return _hear(self, first, tag)
            found = [[members[0], own], *(_hear(self, rank, tag)[0] for rank in others)]
            for rank in others:
                _tell(self, found, rank, tag)
            return found

        return Intracomm._of(context.child(context.form(meet, "Create_group")))

    def Create_intercomm(
        self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        context, sides = self._valid(), list[list[list[int]]]()
        leader = self._checked("Create_intercomm", plans.Rooted.of, context, local_leader).peer

        def meet(own: int) -> list[list[int]]:
            local, remote = (
                list(map(list, zip(context.members, _share(context, "Create_intercomm()", own)))),
                None,
            )
            if context.rank == leader:
                _tell(peer_comm, local, remote_leader, tag)
                remote = _hear(peer_comm, remote_leader, tag)
            sides.extend(sorted([local, _share(context, "Create_intercomm()", remote)[leader]]))
            if {rank for rank, _ in sides[0]} & {rank for rank, _ in sides[1]}:
                raise MPIError(ERR_COMM, "the two groups have a process in common")
            return sides[0] + sides[1]

        return Intercomm._of(context.child(context.form(meet, "Create_intercomm"), len(sides[0])))

    # Topologies. Ranks keep their order, as MPI allows.

    def _first(self, text: str, count: int) -> CommContext | None:
        """Make the context of the first ranks, once all have agreed on the text."""
        context = self._valid()
        context.dispatcher.collectively(text, lambda call: call.agree(text))
        if not 0 < count <= len(context.local):
            raise MPIError(ERR_DIMS, f"{text} does not fit a communicator of {len(context.local)} ranks")
        return context.split(0 if context.rank < count else None, 0)

    def Create_cart(self, dims: Sequence[int], periods: Any = None, reorder: bool = False) -> "Cartcomm":
        lengths = self._checked("Create_cart", integers, dims)
        wraps = [int(bool(x)) for x in periods] if np.iterable(periods) else int(bool(periods))
        wraps = self._checked("Create_cart", integers, wraps, len(lengths))
        count = math.prod(lengths) * all(length > 0 for length in lengths)
        if made := self._first(f"Create_cart({lengths}, {wraps})", count):
            made.topology = Grid(lengths, wraps, made.rank)
        return Cartcomm._of(made)

    def Create_graph(self, index: Sequence[int], edges: Sequence[int], reorder: bool = False) -> "Graphcomm":
        index, edges = _index_of(index, edges), integers(edges)
        if made := self._first(f"Create_graph({index}, {edges})", len(index)):
            made.topology = WholeGraph(index, self._ranks(edges), made.rank)
        return Graphcomm._of(made)

    def _ranks(self, given: Sequence[int] | None) -> list[int]:
        ranks = integers(() if given is None else given)
        if wrong := [rank for rank in ranks if not 0 <= rank < self.size and rank != PROC_NULL]:
            raise MPIError(ERR_RANK, f"a communicator of {self.size} has no rank {wrong[0]}")
        return ranks

    def _with_neighbors(self, *neighborhood: Any) -> "Distgraphcomm":
        (made := self._valid().split(0, 0)).topology = Neighborhood(*neighborhood)
        return Distgraphcomm._of(made)

    def Create_dist_graph_adjacent(
        self,
        sources: Sequence[int],
        destinations: Sequence[int],
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        sides = self._ranks(sources), self._ranks(destinations)
        weights = tuple(map(_weights, (sourceweights, destweights), map(len, sides)))
        return self._with_neighbors(*sides, None if None in weights else weights)

    def Create_dist_graph(
        self,
        sources: Sequence[int],
        degrees: Sequence[int],
        destinations: Sequence[int],
        weights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        starts = [
            rank for rank, n in zip(self._ranks(sources), integers(degrees), strict=True) for _ in range(n)
        ]
        given = _weights(weights, len(starts))
        own = list(zip(starts, self._ranks(destinations), given or [1] * len(starts), strict=True))
        edges = list(itertools.chain(*_share(self._valid(), "Create_dist_graph()", own)))
        inward, outward = ([edge for edge in edges if edge[end] == self.rank] for end in (1, 0))
        weights = None if given is None else ([edge[2] for edge in inward], [edge[2] for edge in outward])
        return self._with_neighbors([edge[0] for edge in inward], [edge[1] for edge in outward], weights)

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        return self.rank if self.rank < math.prod(dims) else UNDEFINED

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        return self.rank if self.rank < len(_index_of(index, edges)) else UNDEFINED


def _index_of(index: Sequence[int], edges: Sequence[int]) -> list[int]:
    """Give where each node's edges end. mpi4py also takes that with a 0 ahead."""
    ends = integers(index)
    return ends[1:] if ends[:1] == [0] and ends[-1] == len(edges) else ends


def _weights(given: Any, count: int) -> list[int] | None:
    if given is None or (isinstance(given, int) and given == UNWEIGHTED):
        return None
    return integers([] if isinstance(given, int) and given == WEIGHTS_EMPTY else given, count)


class Topocomm(Intracomm):
    _topologies: tuple[int, ...] = (CART, GRAPH, DIST_GRAPH)

    def _refer_to(self, state: CommContext | None) -> None:
        if state and not (state.topology and state.topology.kind in self._topologies):
            raise TypeError(f"the communicator does not have the topology of a {type(self).__name__}")
        super()._refer_to(state)

    inedges = property(lambda self: self._valid().topology.sources[:])
    outedges = property(lambda self: self._valid().topology.destinations[:])
    indegree, outdegree = property(lambda self: len(self.inedges)), property(lambda self: len(self.outedges))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = forms(
        "Neighbor_allgather", plans.neighbor_allgather
    )
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = forms(
        "Neighbor_allgatherv", plans.neighbor_allgatherv
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = forms(
        "Neighbor_alltoall", plans.neighbor_alltoall
    )
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = forms(
        "Neighbor_alltoallv", plans.neighbor_alltoallv
    )
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = forms(
        "Neighbor_alltoallw", plans.neighbor_alltoallw
    )

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self._among_neighbors("neighbor_allgather", lambda count: [sendobj] * count)

    def neighbor_alltoall(self, sendobj: Sequence[Any]) -> list[Any]:
        return self._among_neighbors(
            "neighbor_alltoall", lambda count: [None] * count if sendobj is None else sendobj
        )


class Cartcomm(Topocomm):
    _topologies = (CART,)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        grid = self._valid().topology
        return grid.dims[:], grid.periods[:], grid.coords[:]

    def Get_dim(self) -> int:
        return len(self._valid().topology.dims)

    topo, dim, ndim = property(Get_topo), property(Get_dim), property(Get_dim)
    dims, periods, coords = (property(lambda self, i=i: self.Get_topo()[i]) for i in range(3))  # type: ignore[misc]

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._valid().topology.rank_at(coords)) == PROC_NULL:
            raise MPIError(ERR_ARG, f"{list(coords)} lies outside a grid of {self.dims}")
        return rank

    def Get_coords(self, rank: int) -> list[int]:
        return self._valid().topology.coords_of(operator.index(rank))

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        grid = self._valid().topology
        return grid.shifted(direction, -disp), grid.shifted(direction, disp)

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        grid = self._valid().topology
        kept = self._checked("Sub", integers, [int(bool(x)) for x in remain_dims], len(grid.dims))
        made = self._state.split(
            grid.rank_at([0 if keeps else at for at, keeps in zip(grid.coords, kept)]), 0
        )
        dims, periods = (list(itertools.compress(own, kept)) for own in (grid.dims, grid.periods))
        made.topology = Grid(dims, periods, made.rank)
        return Cartcomm._of(made)


class Graphcomm(Topocomm):
    _topologies = (GRAPH,)

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return self._valid().topology.index[:], self._state.topology.edges[:]

    def Get_dims(self) -> tuple[int, ...]:
        return tuple(map(len, self.Get_topo()))

    def Get_neighbors(self, rank: int) -> list[int]:
        return self._valid().topology.neighbors_of(rank)

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    topo, dims, neighbors, nneighbors = (
        property(Get_topo),
        property(Get_dims),
        Topocomm.inedges,
        Topocomm.indegree,
    )
    index, edges = property(lambda self: self.topo[0]), property(lambda self: self.topo[1])
    nnodes, nedges = property(lambda self: self.dims[0]), property(lambda self: self.dims[1])


class Distgraphcomm(Topocomm):
    _topologies = (DIST_GRAPH,)

    def Get_dist_neighbors(self) -> tuple[Any, ...]:
        return *self.inoutedges, self._state.topology.weights

    def Get_dist_neighbors_count(self) -> tuple[Any, ...]:
        return *self.degrees, self._state.topology.weights is not None


class Intercomm(Comm):
    def _refer_to(self, state: CommContext | None) -> None:
        if state and not state.is_inter:
            raise TypeError("expected an intercommunicator")
        super()._refer_to(state)

    def Get_remote_size(self) -> int:
        return len(self._valid().remote)

    def Get_remote_group(self) -> Group:
        return Group._having(self._valid().remote_members)

    remote_size, remote_group = property(Get_remote_size), property(Get_remote_group)

    def Merge(self, high: bool = False) -> Intracomm:
        return Intracomm._of(self._valid().merge(bool(high)))


# What `mpi4py.util.pkl5` asks of a communicator


def lock_of(comm: Comm, key: Any = None) -> Any:
    return comm._valid().locks.setdefault(key, threading.Lock())


def private_of(comm: Comm) -> tuple[Any, ...]:
    """Give a duplicate for a library's own messages, and a tag. Two groups get more."""
    context = comm._valid()
    if not context.private:
        context.private = ((Intercomm if context.is_inter else Intracomm)._of(context.split(0, 0)),)
        if context.is_inter:
            context.private += (Intracomm._of(context.child(context.comm.split(context.local.start))),)
    return (
        (context.private[0], 0, context.private[1], not context.local.start)
        if context.is_inter
        else (context.private[0], 0)
    )


leave_out(Comm, "error handlers of a program's own", "Create_errhandler")
leave_out(Comm, "calls that go on after a failure; see nc.elastic", "Revoke Is_revoked Get_failed Ack_failed")
leave_out(Comm, "calls that go on after a failure; see nc.elastic", "Agree Iagree Shrink Ishrink")
leave_out(Comm, "way to add processes", "Join")
leave_out(Intracomm, "way to add processes", "Spawn Spawn_multiple Accept Connect")
leave_out(Intracomm, "sessions", "Create_from_group")
leave_out(Intercomm, "sessions", "Create_from_groups")
Comm._predefine("COMM_NULL")
COMM_WORLD, COMM_SELF = Intracomm._predefine("COMM_WORLD"), Intracomm._predefine("COMM_SELF")
