"""Calls as programs make them: with changing sizes, nests, numbers and objects. Each has a twin for mpi4py.

A pattern takes a `Communicator` or mpi4py's, and gives a `Workload`. MPI is given the sizes that we discover.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbacoll as nc

LENGTHS = np.random.default_rng(0).permutation(np.arange(1, 2001)).tolist()  # float32: 4 B to 8 KB
SMALL_OBJECT = {"step": 1200, "loss": 0.125, "name": "run-7", "shape": (64, 3), "done": False}


class Workload(NamedTuple):
    run: Callable[[], Any]
    is_right: Callable[[], bool]  # it runs once more, on known input
    calls: int = 1  # that one run makes


def is_ours(comm: Any) -> bool:
    return isinstance(comm, nc.Communicator)


def mpi() -> Any:
    from mpi4py import MPI

    return MPI


def _each(call: Callable[..., Any], arguments: list[tuple[Any, ...]], right: Callable[..., bool]) -> Workload:
    def run() -> None:
        for given in arguments:
            call(*given)

    return Workload(run, lambda: all([right(call(*given), *given) for given in arguments]), len(arguments))


def _sums(arrays: list[Any], run: Callable[[], Any]) -> Callable[[], bool]:
    def is_right() -> bool:
        for i, x in enumerate(arrays):
            x[...] = i
        run()
        return all((x == 2 * i).all() for i, x in enumerate(arrays))

    return is_right


def _allreduce_each(comm: Any, arrays: list[Any]) -> Callable[[], None]:
    def ours() -> None:
        for x in arrays:
            comm.allreduce(x)

    def theirs() -> None:
        for x in arrays:
            comm.Allreduce(in_place, x)

    in_place = None if is_ours(comm) else mpi().IN_PLACE
    return ours if is_ours(comm) else theirs


def new_lengths(comm: Any) -> Workload:
    memory = np.zeros(max(LENGTHS), np.float32)
    run = _allreduce_each(comm, [memory[:length] for length in LENGTHS])
    checked = [np.zeros(length, np.float32) for length in LENGTHS]
    return Workload(run, _sums(checked, _allreduce_each(comm, checked)), len(LENGTHS))


def _uneven_lengths() -> list[list[int]]:
    """Lists, since to mpi4py a tuple of two is the counts and their displacements."""
    return list(map(list, itertools.pairwise(LENGTHS)))


def _filled(rank: int) -> np.ndarray:
    return np.full(2 * max(LENGTHS), rank + 1, np.float32)


def _is_from(parts: Any, lengths: list[int]) -> bool:
    """One part from each of two ranks, as a list or end to end."""
    return np.array_equal(np.concatenate(parts, axis=None), np.repeat([1, 2], lengths))


def changing_sendrecv(comm: Any) -> Workload:
    x, out, peer = _filled(comm.rank), _filled(-1), 1 - comm.rank
    views = [(x[: pair[comm.rank]], out[: pair[peer]]) for pair in _uneven_lengths()]

    def right(_: Any, x: np.ndarray, out: np.ndarray) -> bool:
        same, out[:] = bool((out == peer + 1).all()), 0
        return same

    if is_ours(comm):
        return _each(lambda x, out: comm.sendrecv(x, peer, out, peer), views, right)
    return _each(lambda x, out: comm.Sendrecv(x, peer, 0, out, peer), views, right)


def changing_allgatherv(comm: Any) -> Workload:
    def theirs(x: np.ndarray, pair: list[int]) -> np.ndarray:
        comm.Allgatherv(x, [out := np.empty(pair[0] + pair[1], np.float32), pair])
        return out

    x = _filled(comm.rank)
    call = (lambda x, pair: comm.allgatherv(x)) if is_ours(comm) else theirs
    return _each(
        call, [(x[: p[comm.rank]], p) for p in _uneven_lengths()], lambda got, x, p: _is_from(got, p)
    )


def changing_gatherv(comm: Any) -> Workload:
    def theirs(x: np.ndarray, pair: list[int]) -> np.ndarray | None:
        if rank:
            return comm.Gatherv(x, None)
        comm.Gatherv(x, [out := np.empty(pair[0] + pair[1], np.float32), pair])
        return out

    x, rank = _filled(comm.rank), comm.rank
    call = (lambda x, pair: comm.gatherv(x)) if is_ours(comm) else theirs
    arguments = [(x[: p[rank]], p) for p in _uneven_lengths()]
    return _each(call, arguments, lambda got, x, p: got is None if rank else _is_from(got, p))


def changing_scatterv(comm: Any) -> Workload:
    def theirs(parts: Any, pair: list[int]) -> np.ndarray:
        comm.Scatterv(
            None if rank else [x[: pair[0] + pair[1]], pair], out := np.empty(pair[rank], np.float32)
        )
        return out

    x, rank = _filled(0), comm.rank
    call = (lambda parts, pair: comm.scatterv(parts)) if is_ours(comm) else theirs
    arguments = [(None if rank else [x[:a], x[a : a + b]], [a, b]) for a, b in _uneven_lengths()]
    return _each(call, arguments, lambda got, _, pair: got.shape == (pair[rank],) and (got == 1).all())


def changing_alltoallv(comm: Any) -> Workload:
    def theirs(parts: Any, sent: list[int], received: list[int]) -> np.ndarray:
        comm.Alltoallv([x, sent], [out := np.empty(received[0] + received[1], np.float32), received])
        return out

    x, rank, arguments = _filled(comm.rank), comm.rank, []
    for a, b in _uneven_lengths():
        table = [[a // 2, b // 2], [b // 3, a // 3]]
        first, second = table[rank]
        arguments.append(
            ([x[:first], x[first : first + second]], table[rank], [table[0][rank], table[1][rank]])
        )
    call = (lambda parts, sent, received: comm.alltoallv(parts)) if is_ours(comm) else theirs
    return _each(call, arguments, lambda got, parts, sent, received: _is_from(got, received))


def dict_of_arrays(comm: Any) -> Workload:
    arrays = {f"layer{i}.bias": np.zeros(16 + 4 * i, np.float32) for i in range(40)}
    run = (lambda: comm.allreduce(arrays)) if is_ours(comm) else _allreduce_each(comm, list(arrays.values()))
    return Workload(run, _sums(list(arrays.values()), run))


def number(comm: Any) -> Workload:
    return Workload(lambda: comm.allreduce(0.25), lambda: comm.allreduce(0.25 + comm.rank) == 1.5)


def _broadcast(comm: Any, value: Any) -> Workload:
    share, given = comm.broadcast_object if is_ours(comm) else comm.bcast, None if comm.rank else value
    return Workload(lambda: share(given), lambda: share(given) == value)


def small_object(comm: Any) -> Workload:
    return _broadcast(comm, SMALL_OBJECT)


def list_of_floats(comm: Any) -> Workload:
    return _broadcast(comm, np.random.default_rng(0).random(20_000).tolist())


def gathered_objects(comm: Any) -> Workload:
    share = comm.allgather_object if is_ours(comm) else comm.allgather
    return Workload(lambda: share(SMALL_OBJECT), lambda: share(SMALL_OBJECT) == [SMALL_OBJECT] * 2)


def started(comm: Any) -> Workload:
    x, in_place = np.zeros(2, np.float32), None if is_ours(comm) else mpi().IN_PLACE
    run = (
        (lambda: comm.iallreduce(x).wait())
        if is_ours(comm)
        else (lambda: comm.Iallreduce(in_place, x).Wait())
    )
    return Workload(run, _sums([x[:1], x[1:]], run))


PATTERNS = {
    "`allreduce` of a new length on every call": new_lengths,
    "`sendrecv`, sizes changing": changing_sendrecv,
    "`allgatherv`, sizes changing": changing_allgatherv,
    "`gatherv`, sizes changing": changing_gatherv,
    "`scatterv`, sizes changing": changing_scatterv,
    "`alltoallv`, sizes changing": changing_alltoallv,
    "A dict of 40 small arrays, against 40 calls": dict_of_arrays,
    "`allreduce` of a Python number": number,
    "`broadcast_object` of a small dict": small_object,
    "`allgather_object` of a small dict": gathered_objects,
    "`broadcast_object` of a list of 20,000 floats": list_of_floats,
    "A small `iallreduce(x).wait()`": started,
}
