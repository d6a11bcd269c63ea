"""Started calls, futures and messages, from any thread."""

import datetime
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist

import numbacoll as nc

LARGE = 3 << 20


def calls_keep_their_order(rank, size):
    xs = [torch.ones(10**power) for power in (6, 0, 5, 1)]
    works = [dist.all_reduce(x, async_op=True) for x in xs]
    dist.broadcast(last := torch.tensor([rank]), 1)
    assert last == 1 and all(work.is_completed() and work.is_success() for work in works)
    assert all((x == size).all() for x in xs)


def a_callback_may_make_a_call_and_wait_for_it(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0].sum(), async_op=True).get_future().wait()[0]

    futures = []
    for length in range(1, 60):
        time.sleep(0.001 * (length % size == rank))
        futures.append(dist.all_reduce(torch.ones(length), async_op=True).get_future().then(again))
    assert torch.futures.wait_all(futures) == [length * size * size for length in range(1, 60)]


def a_callbacks_calls_have_their_place_where_it_is_attached(rank, size):
    for seed in range(30):
        shared, own = random.Random(seed), random.Random(seed * size + rank)
        tensors, futures = [torch.full((4,), 10.0**power) for power in range(7)], []
        for x in tensors:
            time.sleep(own.choice([0, 0.003]))
            if not futures or shared.random() < 0.4:
                futures.append(dist.all_reduce(x, async_op=True).get_future())
            elif shared.random() < 0.8:
                futures.append(shared.choice(futures).then(lambda _, x=x: dist.all_reduce(x)))
            else:
                shared.choice(futures).add_done_callback(lambda _, x=x: dist.all_reduce(x))
        dist.barrier()
        assert [x[0].item() for x in tensors] == [size * 10.0**power for power in range(7)], seed


def a_callback_on_a_finished_future_runs_at_once(rank, size):
    (first := dist.all_reduce(torch.ones(1), async_op=True)).wait()
    time.sleep(0.2 * (rank == 1))
    second = dist.all_reduce(torch.ones(1), async_op=True)
    assert first.get_future().then(lambda future: future.value()).done() and second.wait()


def writes_raise_versions_and_leave_the_graph_as_gloo_does(rank, size):
    weight = torch.ones(2, requires_grad=True)
    dist.all_reduce(loss := (weight * 3).sum())
    loss.backward()
    assert weight.grad.tolist() == [3, 3]
    outputs = [torch.ones(2) for _ in range(size)]
    loss = (weight * outputs[-1]).sum()
    dist.all_gather(outputs, torch.zeros(2), async_op=True).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="share memory"):
        dist.all_gather(outputs[:1] * size, torch.zeros(2))


def started_calls_use_no_core_while_they_wait(rank, size):
    dist.barrier()
    time.sleep(0.7 * (rank == 1))
    works = [dist.all_reduce(torch.ones(9), async_op=True)]
    works += [(dist.isend if rank else dist.irecv)(torch.ones(9), 1 - rank)] if rank < 2 else []
    if rank == 0:
        began = time.process_time()
        time.sleep(0.4)
        assert time.process_time() - began < 0.15
    assert all(work.wait() for work in works)


def messages_match_by_tag_and_source(rank, size):
    if rank:
        dist.send(torch.full((2, 3), rank), 0, tag=7)
        dist.send(torch.arange(6).view(2, 3).T, 0)
        return
    for source in range(1, size):
        assert dist.recv(x := torch.empty(2, 3, dtype=torch.int64).T, source) == source
        assert x.equal(torch.arange(6).view(2, 3).T)
    for _ in range(1, size):
        assert dist.recv(x := torch.empty(6, dtype=torch.int64), tag=7) == x[5]


def a_ring_in_one_batch(rank, size):
    for length in (1, LARGE):
        x, out = torch.full((length,), rank), torch.empty(length, dtype=torch.int64)
        ops = [dist.P2POp(dist.isend, x, (rank + 1) % size), dist.P2POp(dist.irecv, out, (rank - 1) % size)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        assert (out == (rank - 1) % size).all()


def a_send_advances_while_its_rank_is_in_a_collective(rank, size):
    work = dist.isend(torch.ones(LARGE), 1) if rank == 0 else None
    if rank == 1:
        dist.recv(x := torch.zeros(LARGE), 0)
        assert x.sum() == LARGE
    dist.barrier()
    assert not work or work.get_future().wait()[0].sum() == LARGE


def one_thread_sends_while_another_waits_to_receive(rank, size):
    if rank > 1:
        return
    answers = [torch.zeros(LARGE), torch.zeros(1)]
    threads = [
        threading.Thread(target=dist.recv, args=(x, 1 - rank, None, tag)) for tag, x in enumerate(answers)
    ]
    for thread in threads:
        thread.start()
    time.sleep(0.7)  # long enough to be taken for a deadlock
    for tag in (1, 0):
        dist.send(torch.ones_like(answers[tag]), 1 - rank, tag=tag)
        threads[tag].join()
    assert all(x.all() for x in answers)


def a_wait_that_gives_up_names_the_rank_and_can_be_repeated(rank, size):
    dist.barrier()
    time.sleep(2.0 * (rank == 1))
    works = [dist.all_reduce(x := torch.ones(1), async_op=True)]
    works += [(dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank)] if rank < 2 else []
    for work in works if rank == 0 else ():
        with pytest.raises(nc.CollectiveTimeoutError, match=r"waits for rank 1 \(") as caught:
            work.wait(datetime.timedelta(seconds=0.25))
        assert caught.value.ranks == [1]
    assert all(work.wait() for work in works) and x == size


def calls_show_in_the_profiler(rank, size):
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    assert "numbacoll:all_reduce" in [event.name for event in profile.function_events]


@pytest.mark.slow
def test_started_calls_and_messages(in_a_group):
    checks = [
        calls_keep_their_order,
        a_callback_may_make_a_call_and_wait_for_it,
        a_callbacks_calls_have_their_place_where_it_is_attached,
        a_callback_on_a_finished_future_runs_at_once,
        writes_raise_versions_and_leave_the_graph_as_gloo_does,
        messages_match_by_tag_and_source,
        a_ring_in_one_batch,
        started_calls_use_no_core_while_they_wait,
        a_send_advances_while_its_rank_is_in_a_collective,
        one_thread_sends_while_another_waits_to_receive,
        a_wait_that_gives_up_names_the_rank_and_can_be_repeated,
        calls_show_in_the_profiler,
    ]
    assert len(in_a_group(3, *checks)) == 3
