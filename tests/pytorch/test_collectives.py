"""Every collective of `torch.distributed` gives what one process computes, blocking or not."""

import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

SIZES = (1, 7, 3000, 200_003)  # with the check, on the board, and in several chunks
HALVES_AND_MORE = (torch.bfloat16, torch.float32, torch.float16, torch.int32)
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def given(rank, length, dtype=torch.float32, salt=0):
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    return torch.randint(-5, 6, (length,), generator=generator).to(dtype)


def total(size, *args, **options):
    return sum(given(rank, *args, **options) for rank in range(size))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def both_ways():
    """For each size, a function that makes a call blocking, and one that starts it and waits."""
    ways = [lambda f, *a, **k: f(*a, **k), lambda f, *a, **k: f(*a, async_op=True, **k).wait()]
    return itertools.product(SIZES, ways)


def reductions(rank, size):
    for length, make in both_ways():
        for op, fold in FOLDS.items():
            make(dist.all_reduce, x := given(rank, length, torch.int32), op)
            same(x, functools.reduce(fold, [given(r, length, torch.int32) for r in range(size)]))
        make(dist.all_reduce, x := given(rank, length), ReduceOp.AVG)
        same(x, total(size, length) / size)
        make(dist.all_reduce, x := given(rank, length), dist._make_nccl_premul_sum(0.5))
        same(x, total(size, length) / 2)
        make(dist.all_reduce, x := given(rank, length, torch.complex64))
        same(x, total(size, length, torch.complex64))
        make(dist.all_reduce, x := given(rank, 2 * length).view(2, -1).T)
        same(x, total(size, 2 * length).view(2, -1).T)
        make(dist.reduce, x := given(rank, length), size - 1)
        same(x, total(size, length) if rank == size - 1 else given(rank, length))
    dist.all_reduce(x := torch.tensor(rank == 0))
    assert x.item() is True
    dist.all_reduce(x := torch.ones([1] * rank, requires_grad=True))
    assert x.item() == size


def halves_are_rounded_once(rank, size):
    for dtype, step in ((torch.bfloat16, 2**-8), (torch.float16, 2**-11)):
        values = [1.0, *[step] * (size - 1)]
        for op, factor in ((ReduceOp.SUM, 1), (dist._make_nccl_premul_sum(3.0), 3)):
            dist.all_reduce(x := torch.full((5000,), values[rank], dtype=dtype), op)
            same(x, torch.full((5000,), factor * math.fsum(values)).to(dtype))


def integer_averages_are_truncated(rank, size):
    for length, make in both_ways():
        expected = total(size, size * length, torch.int64).div(size, rounding_mode="trunc")
        make(dist.all_reduce, x := given(rank, size * length, torch.int64), ReduceOp.AVG)
        same(x, expected)
        make(dist.reduce_scatter_single, x[:length], given(rank, size * length, torch.int64), ReduceOp.AVG)
        same(x[:length], expected.chunk(size)[rank])
        make(dist.reduce, x := given(rank, size * length, torch.int64), 1, ReduceOp.AVG)
        same(x, expected if rank == 1 else given(rank, size * length, torch.int64))


def sparse_sums_have_the_bits_of_dense_ones(rank, size):
    for seed, (_, make) in enumerate(list(both_ways()) * 3):
        generator, dtype = torch.Generator().manual_seed(seed * size + rank), HALVES_AND_MORE[seed % 4]
        share = 0 if seed % 5 == 0 or (seed + rank) % 3 == 0 else 0.5  # some ranks have no rows, or all
        rows = torch.rand(9, 1, generator=generator) < share
        dense = (100 * torch.randn(9, 4, generator=generator) * rows).to(dtype)
        x, op = dense.to_sparse(1 + seed % 2), ReduceOp.AVG if seed % 4 < 2 else ReduceOp.SUM
        make(dist.all_reduce, x, op)
        dist.all_reduce(dense, op)
        same(x.to_dense(), dense)
    repeated = torch.sparse_coo_tensor([[1, 1, rank]], [1.0, 2.0, 4.0], (3,), check_invariants=True)
    dist.all_reduce(repeated)
    assert repeated.is_coalesced() and repeated.to_dense().tolist() == [4, 3 * size + 4, 4 * (size == 3)]


def reduce_scatters(rank, size):
    for length, make in both_ways():
        x, out, expected = given(rank, size * length), torch.empty(length), total(size, size * length)
        make(dist.reduce_scatter_single, out, x, ReduceOp.AVG)
        same(out, expected.chunk(size)[rank] / size)
        make(dist.reduce_scatter, out, list(x.chunk(size)))
        same(out, expected.chunk(size)[rank])
        make(dist.reduce_scatter_single, own := x.chunk(size)[rank], x)
        same(own, expected.chunk(size)[rank])
        parts = [given(rank, length * r, salt=r) for r in range(size)]
        make(dist.reduce_scatter, out := torch.empty(length * rank), parts)
        same(out, total(size, length * rank, salt=rank))


def moves(rank, size):
    for length, make in both_ways():
        everyone = [given(r, length) for r in range(size)]
        make(dist.broadcast, x := given(rank, length), 1)
        same(x, everyone[1])
        make(dist.all_gather, parts := [torch.empty(length) for _ in everyone], everyone[rank])
        same(parts, everyone)
        make(dist.all_gather_single, stacked := torch.empty(size, length), everyone[rank])
        same(stacked, torch.stack(everyone))
        for row in (rank, size - 1 - rank):  # FSDP's input is its own row; any other must work too
            (flat := torch.zeros(size * length)).chunk(size)[row].copy_(everyone[rank])
            make(dist.all_gather_single, flat, flat.chunk(size)[row])
            same(flat, torch.cat(everyone))
        parts = [torch.empty(length) for _ in everyone] if rank == 1 else None
        make(dist.gather, everyone[rank], parts, 1)
        same(parts, everyone if rank == 1 else None)
        make(dist.scatter, x := torch.empty(length), everyone if rank == 1 else None, 1)
        same(x, everyone[rank])
        make(
            dist.all_gather,
            parts := [torch.empty(length * r) for r in range(size)],
            given(rank, length * rank),
        )
        same(parts, [given(r, length * r) for r in range(size)])
        make(dist.barrier)


def all_to_alls(rank, size):
    for length, make in both_ways():
        make(dist.all_to_all_single, out := torch.empty(size * length), given(rank, size * length))
        same(out, torch.cat([given(r, size * length).chunk(size)[rank] for r in range(size)]))
        sent = [given(rank, length * ((rank + 2 * r) % 3), salt=r) for r in range(size)]
        expected = [given(r, length * ((r + 2 * rank) % 3), salt=rank) for r in range(size)]
        make(dist.all_to_all, parts := list(map(torch.empty_like, expected)), sent)
        same(parts, expected)
        out = torch.empty(sum(map(len, expected)))
        make(dist.all_to_all_single, out, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
        same(out, torch.cat(expected))


def coalesced(rank, size):
    xs = [given(rank, length) for length in SIZES]
    rows = [[torch.empty(length) for length in SIZES] for _ in range(size)]
    with pytest.warns(FutureWarning):
        dist.all_gather_coalesced(rows, xs)
        dist.all_reduce_coalesced(xs, async_op=True).wait()
    same(rows, [[given(r, length) for length in SIZES] for r in range(size)])
    same(xs, [total(size, length) for length in SIZES])
    wholes = [torch.empty(size * length) for length in SIZES]
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, length in zip(wholes, SIZES):
            dist.all_gather_single(whole, given(rank, length))
    manager.wait()
    same(wholes, [torch.cat([given(r, length) for r in range(size)]) for length in SIZES])
    with dist._coalescing_manager():
        for x, whole in zip(xs, wholes):
            dist.reduce_scatter_single(x, whole)
    same(xs, [size * given(rank, length) for length in SIZES])


def objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": range(rank)})
    assert everyone == [{"rank": range(r)} for r in range(size)]
    dist.broadcast_object_list(things := [rank, "x" * 50_000 * rank], 1)
    assert things == [1, "x" * 50_000]
    dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
    assert gathered == (None if rank else list(range(size)))
    dist.scatter_object_list(mine := [None], [str(r) for r in range(size)])
    assert mine == [str(rank)]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(things := [{rank}], 1 - rank)
        assert things == [{0}]


def groups(rank, size):
    group = dist.new_group([0, size - 1], group_desc="ends")
    if rank in (0, size - 1):
        assert (dist.get_backend(group), group.group_desc) == ("numbacoll", "ends")
        assert group._get_backend(torch.device("cpu")).name() == "numbacoll"
        dist.broadcast(x := torch.tensor([rank]), size - 1, group)
        assert x == size - 1
        dist.destroy_process_group(group)
    dist.all_reduce(x := torch.ones(1), group=dist.new_subgroups(1)[0])
    assert x == 1


def short_forms(rank, size):
    group = dist.group.WORLD
    assert group.allreduce(torch.tensor([rank]), ReduceOp.MAX).get_future().wait()[0] == size - 1
    assert group.allreduce([torch.ones(1)]).result()[0] == size
    assert group.broadcast(torch.tensor([rank]), 1).result()[0] == 1
    assert group.barrier().wait()


def functional(rank, size):
    from torch.distributed import _functional_collectives as fc

    group, x = dist.group.WORLD, given(rank, 2 * size)
    same(fc.all_reduce(x, "sum", group).wait(), total(size, 2 * size))
    same(fc.reduce_scatter_single(x, "sum", 0, group).wait(), total(size, 2 * size).chunk(size)[rank])
    same(fc.broadcast(x, 1, group).wait(), given(1, 2 * size))
    dist.all_reduce(pending := fc.all_gather_single(x, 0, group))
    same(pending.wait(), size * torch.cat([given(r, 2 * size) for r in range(size)]))
    swapped = fc.all_to_all_single(x, None, None, group).wait()
    same(swapped, torch.cat([given(r, 2 * size).chunk(size)[rank] for r in range(size)]))


CHECKS = [
    *(reductions, halves_are_rounded_once, reduce_scatters, moves, all_to_alls),
    *(integer_averages_are_truncated, sparse_sums_have_the_bits_of_dense_ones),
    *(coalesced, objects, groups, short_forms, functional),
]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_every_collective_gives_what_one_process_computes(in_a_group, size):
    assert len(in_a_group(size, *CHECKS)) == size


@pytest.mark.slow
def test_so_it_does_between_hosts_that_meet_through_a_tcp_store(make_hosts, start_ranks):
    hosts = make_hosts(2)

    def work(comm, address):
        dist.init_process_group("numbacoll", f"tcp://{address}:29400", rank=comm.rank, world_size=3)
        for check in CHECKS:
            check(comm.rank, 3)
        from numbacoll.pytorch.core import bases

        host_count = bases[0].comm._dispatcher.engine.host_count
        dist.destroy_process_group()
        return host_count

    _, env = hosts.tracker()
    ranks = start_ranks(work, 3, hosts.address(0), env=env, prefixes=[hosts.prefix(h) for h in (0, 1, 1)])
    assert ranks.results() == [2, 2, 2]
