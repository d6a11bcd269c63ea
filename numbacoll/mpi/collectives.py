"""A communicator's collectives, on buffers and on objects."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from ..calls.bind import composite
from ..calls.operations import BARRIER
from ..numerics.combining_tree import fold
from . import bind_collectives as bind
from . import plans, reductions
from .bind_collectives import ALLGATHER, ALLREDUCE, ALLTOALL, BCAST, GATHER, REDUCE, SCAN
from .constants import PROC_NULL
from .contexts import CommContext
from .info import Info
from .messages import REDUCING, PointToPoint, own_tag
from .ops import SUM, Op, described
from .pickling import pickle
from .plans import CollectivePlan, Rooted, note
from .reductions import GATHERED_BYTES
from .requests import COLLECTIVE, Pending, Prequest, Request


def _planned(name: str, planner: Any, context: CommContext, args: Any, keywords: Any) -> CollectivePlan:
    try:
        return planner(context, *args, **keywords)
    except Exception as error:
        return CollectivePlan(composite.refusal(name, error))


def forms(name: str, planner: Callable[..., CollectivePlan]) -> tuple[Any, Any, Any]:
    """Make the blocking, the non-blocking and the persistent method of a collective."""

    def blocking(self: PointToPoint, *args: Any, **keywords: Any) -> None:
        call, finish = _planned(name, planner, self._valid(), args, keywords)
        is_declined = self._call(*call) is False
        assert not is_declined
        if finish:
            finish()

    def started(self: PointToPoint, *args: Any, **keywords: Any) -> Request:
        call, finish = _planned(name, planner, context := self._valid(), args, keywords)
        handle = context.dispatcher.start(*call)
        return Request._of(Pending(context, handle, COLLECTIVE, (lambda _: finish()) if finish else None))

    def persistent(self: PointToPoint, *args: Any, info: Any = None, **keywords: Any) -> Prequest:
        own = [_frozen(given) for given in args if not isinstance(given, Info)]
        keywords = {key: _frozen(given) for key, given in keywords.items()}
        return Prequest._made_by(self._valid(), functools.partial(started, _frozen(self), *own, **keywords))

    return blocking, started, persistent


def _frozen(given: Any) -> Any:
    """Copy an argument's lists and handles, which a program may change or free while a request lasts."""
    if type(given) in (list, tuple):
        return type(given)(map(_frozen, given))
    return given._of(given._state) if hasattr(given, "_of") else given


class CollectiveCalls(PointToPoint):
    """The commonest calls first offer their arguments to the engine as they are. It may decline them."""

    _, Ibarrier, Barrier_init = forms("Barrier", plans.barrier)
    _bcast, Ibcast, Bcast_init = forms("Bcast", plans.bcast)
    _gather, Igather, Gather_init = forms("Gather", plans.gather)
    _gatherv, Igatherv, Gatherv_init = forms("Gatherv", plans.gatherv)
    _scatter, Iscatter, Scatter_init = forms("Scatter", plans.scatter)
    _scatterv, Iscatterv, Scatterv_init = forms("Scatterv", plans.scatterv)
    _allgather, Iallgather, Allgather_init = forms("Allgather", plans.allgather)
    _allgatherv, Iallgatherv, Allgatherv_init = forms("Allgatherv", plans.allgatherv)
    _alltoall, Ialltoall, Alltoall_init = forms("Alltoall", plans.alltoall)
    _alltoallv, Ialltoallv, Alltoallv_init = forms("Alltoallv", plans.alltoallv)
    Alltoallw, Ialltoallw, Alltoallw_init = forms("Alltoallw", plans.alltoallw)
    _reduce, Ireduce, Reduce_init = forms("Reduce", reductions.reduce)
    _allreduce, Iallreduce, Allreduce_init = forms("Allreduce", reductions.allreduce)
    _scan, Iscan, Scan_init = forms("Scan", reductions.scan)
    Exscan, Iexscan, Exscan_init = forms("Exscan", reductions.exscan)
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = forms("Reduce_scatter", reductions.reduce_scatter)
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = forms(
        "Reduce_scatter_block", reductions.reduce_scatter_block
    )

    def Barrier(self) -> None:
        self._call(BARRIER)

    barrier = Barrier

    def Bcast(self, buf: Any, root: int = 0) -> None:
        if self._quick(BCAST, buf, None, None, root) is False:
            self._bcast(buf, root)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._quick(GATHER, sendbuf, recvbuf, None, root) is False:
            self._gather(sendbuf, recvbuf, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._quick(ALLGATHER, sendbuf, recvbuf) is False:
            self._allgather(sendbuf, recvbuf)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._quick(ALLTOALL, sendbuf, recvbuf) is False:
            self._alltoall(sendbuf, recvbuf)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._quick(bind.GATHERV, sendbuf, recvbuf, None, root) is False:
            self._gatherv(sendbuf, recvbuf, root)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._quick(bind.SCATTER, sendbuf, recvbuf, None, root) is False:
            self._scatter(sendbuf, recvbuf, root)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._quick(bind.SCATTERV, sendbuf, recvbuf, None, root) is False:
            self._scatterv(sendbuf, recvbuf, root)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._quick(bind.ALLGATHERV, sendbuf, recvbuf) is False:
            self._allgatherv(sendbuf, recvbuf)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._quick(bind.ALLTOALLV, sendbuf, recvbuf) is False:
            self._alltoallv(sendbuf, recvbuf)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        if self._quick(REDUCE, sendbuf, recvbuf, op, root, None) is False:
            self._reduce(sendbuf, recvbuf, op, root)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        if self._quick(ALLREDUCE, sendbuf, recvbuf, op, None, None) is False:
            self._allreduce(sendbuf, recvbuf, op)

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        if self._quick(SCAN, sendbuf, recvbuf, op, None, None) is False:
            self._scan(sendbuf, recvbuf, op)

    # Objects. An empty pickle stands for none.

    def _checked(self, name: str, prepare: Callable[..., Any], *args: Any) -> Any:
        """Prepare a call, and tell the other ranks if that raises."""
        try:
            return prepare(*args)
        except Exception as error:
            self._call(*composite.refusal(name, error))
            raise

    def _pickles(self, name: str, objects: Sequence[Any], count: int) -> list[bytes]:
        def prepare() -> list[bytes]:
            if len(pickles := list(map(pickle.dumps, objects))) != count:
                raise ValueError(f"expected an object for each of {count} ranks, and got {len(pickles)}")
            return pickles

        return self._checked(name, prepare)

    def _swap_pickles(
        self, text: str, sends: dict[int, bytes], senders: Sequence[int], load: Any = None
    ) -> list[Any]:
        """Send pickles to the engine's ranks, and give the objects that the `senders` have sent."""
        sent = [sends.get(rank, b"") for rank in range(self._state.comm.world_size)]
        got = self._call(bind.ALLTOALL_OBJECT, sent, None, note(text))
        return [(load or pickle.loads)(got[rank]) for rank in senders]

    def bcast(self, obj: Any, root: int = 0) -> Any:
        if not (context := self._valid()).is_inter and type(root) is int and root in context.local:
            data = self._checked("bcast", pickle.dumps, obj) if root == context.rank else b""
            return pickle.loads(self._call(bind.BCAST_OBJECT, data, root, None))
        part = self._checked("bcast", Rooted.of, context, root)
        if not context.is_inter:
            return CollectiveCalls.bcast(self, obj, int(root))
        data = self._checked("bcast", pickle.dumps, obj) if part.is_root else b""
        sends = dict.fromkeys(context.remote, data)
        return next(iter(self._swap_pickles("bcast()", sends, [part.peer] * (part.peer is not None))), None)

    def _to_root(self, name: str, obj: Any, root: int) -> Any:
        part = self._checked(name, Rooted.of, context := self._valid(), root)
        sends = {} if part.peer is None else {part.peer: self._checked(name, pickle.dumps, obj)}
        if context.is_inter:
            return self._swap_pickles(f"{name}()", sends, context.remote if part.is_root else []) or None
        got = self._call(bind.GATHER_OBJECT, sends[part.peer], part.peer, None)
        return got and list(map(pickle.loads, got))

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        return self._to_root("gather", sendobj, root)

    def scatter(self, sendobj: Sequence[Any], root: int = 0) -> Any:
        part = self._checked("scatter", Rooted.of, context := self._valid(), root)
        count = len(context.remote)
        pickles = (
            self._pickles("scatter", [None] * count if sendobj is None else sendobj, count)
            if part.is_root
            else []
        )
        if not context.is_inter:
            return pickle.loads(self._call(bind.SCATTER_OBJECT, pickles, part.peer, None))
        sends = dict(zip(context.remote, pickles))
        return next(iter(self._swap_pickles("scatter()", sends, [part.peer] * (part.peer is not None))), None)

    def _all_pickles(self, data: bytes, text: str | None = None) -> list[bytes]:
        remote = self._valid().remote
        return self._call(bind.ALLGATHER_OBJECT, data, None, text and note(text))[remote.start : remote.stop]

    def allgather(self, sendobj: Any) -> list[Any]:
        return list(map(pickle.loads, self._all_pickles(self._checked("allgather", pickle.dumps, sendobj))))

    def alltoall(self, sendobj: Sequence[Any]) -> list[Any]:
        remote = self._valid().remote
        pickles = self._pickles("alltoall", [None] * len(remote) if sendobj is None else sendobj, len(remote))
        return self._swap_pickles("alltoall()", dict(zip(remote, pickles)), remote)

    def _among_neighbors(self, name: str, objects: Callable[[int], Sequence[Any]]) -> list[Any]:
        topology = self._checked(name, plans.topology_of, self._valid())
        count, sends = len(topology.destinations), dict[int, list[bytes]]()
        for rank, data in zip(topology.destinations, self._pickles(name, objects(count), count)):
            sends.setdefault(rank, []).append(data)
        senders, results = sorted(set(topology.sources) - {PROC_NULL}), [None] * len(topology.sources)
        bundles = {rank: msgpack.packb(own) for rank, own in sends.items()}
        got = dict(zip(senders, self._swap_pickles(f"{name}()", bundles, senders, msgpack.unpackb)))
        for rank, place in topology.in_order_of_sending(list(zip(topology.sources, range(len(results))))):
            results[place] = None if rank == PROC_NULL else pickle.loads(got[rank].pop(0))
        return results

    # Reductions of objects, in the fixed tree

    def _reduced(self, name: str, obj: Any, op: Any, root: int | None) -> Any:
        """Reduce within one group, for the root or for all. Large objects go up a tree of messages."""
        rank, size = self._state.rank, len(self._state.local)
        data, tag = self._checked(name, pickle.dumps, obj), own_tag(REDUCING)
        text = described(name, op, root)
        if all(parts := self._all_pickles(data if len(data) * size <= GATHERED_BYTES else b"", text)):
            return fold(op, list(map(pickle.loads, parts))) if root in (None, rank) else None
        value, distance = pickle.loads(data), 1
        while distance < size and not rank & distance:
            if rank + distance < size:
                value = op(value, PointToPoint.recv(self, None, rank + distance, tag))
            distance *= 2
        if rank or root:
            PointToPoint.send(self, value, rank - distance if rank else root, tag)  # type: ignore[arg-type]
        if root is None:
            return CollectiveCalls.bcast(self, value)
        return None if rank != root else PointToPoint.recv(self, None, 0, tag) if root else value

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        if self._valid().is_inter:
            values = self._to_root("reduce", sendobj, root)
            return values and fold(op, values)
        return self._reduced(
            "reduce", sendobj, op, self._checked("reduce", Rooted.of, self._state, root).peer
        )

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        if self._valid().is_inter:
            return fold(op, CollectiveCalls.allgather(self, sendobj))
        return self._reduced("allreduce", sendobj, op, None)

    def _scanned(self, name: str, obj: Any, op: Any, count: int) -> Any:
        plans.require_one_group(self._state, "scans")
        parts = self._all_pickles(self._checked(name, pickle.dumps, obj), described(name, op))[:count]
        return fold(op, list(map(pickle.loads, parts))) if parts else None

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._scanned("scan", sendobj, op, self._valid().rank + 1)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._scanned("exscan", sendobj, op, self._valid().rank)
