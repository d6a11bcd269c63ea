"""Seeded random patterns of messages, in which each receive must get what it gets from Open MPI."""

import pytest

from ranks import mpirun

PROGRAM = """
import random
from mpi4py import MPI

mpi = MPI.COMM_WORLD


def pattern(seed, size):
    '''Each rank's sends and receives, in order. Wildcards only leave choices that the order settles.'''
    rng, actions = random.Random(seed), [[] for _ in range(size)]
    for number in range(rng.randint(1, 40)):
        src, dst, tag = rng.randrange(size), rng.randrange(size), rng.randrange(3)
        length = rng.choice([1, 2, 130, 6000, 9000, 70_000])
        actions[src].append(("send", dst, tag + 10 * src, number, length))
    receives = [[] for _ in range(size)]
    for src in range(size):
        for dst in range(size):
            waiting, chosen = [a[2] for a in actions[src] if a[1] == dst], []
            while waiting:
                how = rng.choice(["named", "named", "any tag", "any source"])
                tag = waiting[0] if how == "any tag" else rng.choice(waiting)
                waiting.remove(tag)
                wanted = None if how == "any source" else src, None if how == "any tag" else tag
                chosen.append(("receive", *wanted))
            receives[dst].append(chosen)
    for rank in range(size):
        lines, actions[rank] = [line for line in (actions[rank], *receives[rank]) if line], []
        while lines:
            actions[rank].append((line := rng.choice(lines)).pop(0))
            lines = [line for line in lines if line]
    return actions


def play(actions, isend, irecv, pause):
    handles = []
    for kind, peer, tag, *message in actions:
        if kind == "send":
            handles.append(isend(message[0] + np.arange(message[1]) / 1e6, peer, tag))
        else:
            handles.append(irecv(peer, tag))
        pause(handles)
    return handles


def ours(comm, actions, rng):
    def irecv(src, tag):
        return comm.irecv(None, nc.ANY if src is None else src, tag=nc.ANY if tag is None else tag)

    def pause(handles):
        rng.choice([int, int, handles[0].done, lambda: comm.probe(wait=False), lambda: time.sleep(0.001)])()

    handles = play(actions, lambda x, dst, tag: comm.isend(x, dst, tag=tag), irecv, pause)
    return [x for x in nc.wait_all(handles) if x is not None]


def theirs(actions):
    def irecv(src, tag):
        room = np.empty(70_000)
        wanted = MPI.ANY_SOURCE if src is None else src, MPI.ANY_TAG if tag is None else tag
        return mpi.Irecv(room, *wanted), room

    results = []
    for request, room in play(actions, lambda x, dst, tag: (mpi.Isend(x, dst, tag), None), irecv, len):
        request.Wait(status := MPI.Status())
        results += [] if room is None else [room[: status.Get_count(MPI.DOUBLE)]]
    return results


with nc.init(backend=sys.argv[1]) as comm:
    received = 0
    for seed in range(60):
        actions = pattern(seed, comm.world_size)[comm.rank]
        got = ours(comm, actions, random.Random(seed + comm.rank))
        comm.barrier()
        expected = theirs(actions)
        mpi.Barrier()
        assert len(got) == len(expected) and all(map(np.array_equal, got, expected)), seed
        received += len(got)
    assert received > 300
    os.write(1, b"equal\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_each_receive_gets_what_it_gets_from_open_mpi(script, backend):
    result = mpirun(3, script(PROGRAM), backend)
    assert (result.returncode, result.stdout) == (0, "equal\n" * 3), result.stderr
