"""Halves have the defined value by default on another library, over any split into hosts."""

import numpy as np
import pytest

import numbacoll as nc
import reference
from numbacoll.backends import combining


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aa", "aaa", "aabb", "abbbbaa", "aaaaaaaabbb", "abcdefghijk"])
def test_on_gloo_in_chunks_and_levels(on_hosts, monkeypatch, hosts):
    monkeypatch.setattr(combining, "HOST_CHUNK_BYTES", 8192)
    monkeypatch.setattr(combining, "SMALL_BYTES", 512)
    on_hosts(hosts, reference.reductions_of_halves, np.asarray, np.asarray, "float16", backend="gloo")


def test_exact_false_leaves_them_to_gloo(run_ranks):
    def work(comm):
        return set(comm.allreduce(np.full(3000, 256 if comm.rank == 1 else 1, nc.bfloat16)).tolist())

    assert run_ranks(work, 3, threads=True, backend="gloo") == [{258}] * 3
    assert 256 in run_ranks(work, 3, threads=True, backend="gloo", exact=False)[0]


def test_posted_messages_meet_gloos_blocking_ones(run_ranks):
    def work(comm):
        x, out = np.full(100_000, comm.rank + 1.0), np.zeros(100_000)
        if comm.rank:
            return comm.sendrecv(x, 0, out, 0)[-1]
        return nc.wait_all([comm.irecv(None, 1), comm.isend(x, 1)])[0][-1]

    assert run_ranks(work, 2, threads=True, backend="gloo") == [2, 1]
