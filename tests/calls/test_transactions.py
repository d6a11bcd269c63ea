"""A call gives the right result or an error, wherever an exception lands and whatever the ranks do next."""

import contextlib
import gc
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import numbacoll as nc
from ranks import command

PACKAGE = str(Path(nc.__file__).parent)


class Alarm(Exception):
    pass


# Each makes a call on `x`, which is filled with `step`, and says whether the result is right.


def _object(comm, x, step):
    sent = {"step": step, "pad": "x" * 100_000, "array": x[:3].copy()}
    return comm.broadcast_object(sent)["step"] == step


def _nest(comm, x, step):
    result = comm.allreduce({"x": x, "count": step, (1, 2): np.float32(step)})
    return (x == 3 * step).all() and result["count"] == result[1, 2] == 3 * step


def _vector_move(comm, x, step):
    return all((part == step).all() for part in comm.allgatherv(x[: 1 + 9000 * comm.rank]))


def _started(comm, x, step):
    return (comm.iallreduce(x).wait() == 3 * step).all()


def _ring(comm, x, step):
    return (comm.sendrecv(x, (comm.rank + 1) % 3, np.zeros_like(x), (comm.rank - 1) % 3) == step).all()


def _posted(comm, x, step):
    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    got, _ = nc.wait_all([comm.irecv(None, before), comm.isend(x, after)])
    comm.send_object(step, after, tag=1)
    return (got == step).all() and comm.recv_object(nc.ANY, tag=1) == step


def _program(comm, x, step):
    with comm.record() as program:
        comm.allreduce(x)
        nc.scaled_add(x, x)
        comm.allreduce(x)
    program.run()
    return (x == 18 * step).all()


def _shared(comm, x, step):
    (shared := comm.empty(x.shape, x.dtype))[:] = step
    return (comm.allreduce(shared) == 3 * step).all()


def _split(comm, x, step):
    with comm.split(0) as part:
        return part.allreduce(step) == 3 * step


def _mismatch(comm, x, step):
    with pytest.raises(nc.MismatchError):
        comm.allreduce(x[comm.rank :])
    return (x == step).all()


def _refusal(comm, x, step):
    with pytest.raises((nc.MismatchError, ValueError)):
        comm.allreduce(x, "sum" if comm.rank != 1 else "mean")
    return (x == step).all()


CALLS = [
    _object,
    _nest,
    _vector_move,
    _started,
    _ring,
    _posted,
    _program,
    _shared,
    _split,
    _mismatch,
    _refusal,
]


def _go_on_after_an_alarm(comm, call, steps, prepare):
    """Gives the steps that were wrong. The alarmed rank makes a barrier, as if on its way to a checkpoint."""
    wrong, x = [], np.empty(20_000)
    try:
        for step in range(1, steps):
            x[:] = step
            with prepare(step):
                wrong += [] if call(comm, x, step) else [step]
    except Alarm:
        with contextlib.suppress(nc.Error):
            if call not in (_ring, _posted):  # a collective and a message would wait for each other
                comm.barrier()
    except nc.MismatchError:
        wrong += [] if (x == step).all() else [step]
    except nc.Error as error:
        assert not isinstance(error, nc.CollectiveTimeoutError)
    comm.abort("the trial is over")
    comm.close()
    return wrong


class _AtLine:
    """Raises at the n-th line of Python that the package runs on this thread."""

    def __init__(self, line):
        self.line, self.count = line, 0

    def _trace(self, frame, event, argument):
        # An exception in `__enter__` is as one before the caller's `with`, which then closes nothing.
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__enter__":
            return None
        self.count += event == "line"
        if self.count == self.line:
            raise Alarm
        return self._trace

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # some lines are in finalizers
@pytest.mark.parametrize("layout", ["aaa", "abb"])
@pytest.mark.parametrize("call", CALLS)
def test_an_exception_at_any_line_gives_no_wrong_result_and_no_hang(on_hosts, layout, call):
    def work(world):
        call(world, np.zeros(20_000), 0)
        with _AtLine(-1) as lines:
            call(world, np.zeros(20_000), 0)
        count = world.broadcast(lines.count, root=1)
        for line in random.Random(0).sample(range(1, count + 1), min(count, 12)):
            trap = _AtLine(line if world.rank == 1 else -1)

            def prepare(step, trap=trap):
                return trap if step == 2 else contextlib.nullcontext()

            assert _go_on_after_an_alarm(world.split(0), call, 4, prepare) == [], f"line {line}"

    on_hosts(layout, work)


def test_a_signal_handlers_exception_at_any_moment_gives_no_wrong_result(run_ranks):
    def ring(*_):
        raise Alarm

    def work(world):
        signal.signal(signal.SIGALRM, ring)
        moments = random.Random(0)

        def prepare(step):
            if step == 2 and world.rank == 1:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0005, 0.004))
            return contextlib.nullcontext()

        for call in [_object, _nest, _vector_move, _started, _ring, _program] * 5:
            assert _go_on_after_an_alarm(world.split(0), call, 10**9, prepare) == [], call

    run_ranks(work, 3)


@pytest.mark.parametrize("then", ["synchronize", "barrier", "close"])
def test_the_error_of_a_dropped_handle_is_raised_once(run_ranks, then):
    def work(comm):
        comm.iallreduce(np.ones(4 + comm.rank))
        gc.collect()
        with pytest.raises(nc.MismatchError, match=r"float64\[5\]") as caught:
            getattr(comm, then)()
        assert "not waited for" in caught.value.__notes__[0]
        getattr(comm, then)()

    run_ranks(work, 2, threads=True)


def test_a_handle_that_is_kept_raises_its_own_error(run_ranks):
    def work(comm):
        wrong, right = comm.iallreduce(np.ones(4 + comm.rank)), comm.iallreduce(np.ones(4))
        assert comm.allreduce(1) == 2 and (right.wait() == 2).all()
        with pytest.raises(nc.MismatchError):
            wrong.wait()
        comm.synchronize()

    run_ranks(work, 2, threads=True)


def test_an_error_that_nothing_raised_makes_the_exit_status_1(script):
    result = command("run", "-n", 2, script("comm = nc.init(); comm.iallreduce(np.ones(1 + comm.rank))"))
    assert result.returncode == 1 and "MismatchError" in result.stderr and "not waited for" in result.stderr


@pytest.mark.parametrize("layout", ["aaa", "abc"])
@pytest.mark.parametrize("count", [4, 1_000_000])
@pytest.mark.parametrize("late", [0, 1, 2])
def test_a_sendrecv_that_raises_has_not_written(on_hosts, layout, count, late):
    def work(comm):
        x, out = np.ones(count + (comm.rank == 1)), np.zeros(count)
        time.sleep(0.05 * (comm.rank == late))
        with pytest.raises(nc.MismatchError) if comm.rank else contextlib.nullcontext():
            comm.sendrecv(x, (comm.rank + 1) % 3, out, (comm.rank - 1) % 3)
        comm.barrier()
        return out.min(), out.max()

    assert on_hosts(layout, work) == [(1, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize("count", [4, 1_000_000])
def test_a_sendrecv_lets_its_sender_go_on_before_its_receiver_comes(run_ranks, count):
    def work(comm):
        x, out = np.full(count, comm.rank + 1.0), np.zeros(count)
        if comm.rank == 0:
            comm.send(x, 1), comm.send(x, 2)
        elif comm.rank == 1:
            comm.sendrecv(x, 2, out, 0)
        else:
            comm.recv(out, 0), comm.recv(out, 1)
        return out.min(), out.max()

    assert run_ranks(work, 3, threads=True) == [(0, 0), (1, 1), (2, 2)]


def test_programs_whose_messages_do_not_meet_fail_when_recorded(run_ranks):
    def work(comm):
        x, out, w = np.ones(4 + (comm.rank == 1)), np.zeros(4), np.ones(4)
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        with pytest.raises(nc.MismatchError, match=r"sends float64\[5\]"), comm.record():
            comm.allreduce(w), comm.sendrecv(x, after, out, before), comm.allreduce(w)
        with pytest.raises(nc.MismatchError, match="no such message"), comm.record():
            comm.sendrecv(w, 1 if comm.rank == 0 else None, out, None), comm.allreduce(w)
        assert (w == 1).all() and not out.any()
        return comm.allreduce(1)

    assert run_ranks(work, 3, threads=True) == [3] * 3
