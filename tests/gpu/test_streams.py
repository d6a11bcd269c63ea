"""Whose stream work goes on, from which thread and on which device. The double's streams can be held up."""

import contextlib
import gc
import sys
import threading
import time

import numpy as np
import pytest

import numbacoll as nc
from gpu_arrays import down, up

PAUSE = 0.15


def _pause(stream):
    """As a slow kernel would."""
    import cupy

    cupy.cuda.runtime.enqueue(stream.ptr, lambda: time.sleep(PAUSE))


def _write_late(x, value, stream):
    with stream:
        _pause(stream)
        x.set(np.full(x.shape, value, x.dtype))


@pytest.mark.slow
def test_a_rank_makes_a_context_on_its_own_gpu_alone(double, run_ranks):
    def work(comm):
        import cupy

        def on_a_thread_that_has_no_gpu():
            comm.allreduce(x[::2], "max"), comm.allgather(x), comm.iallreduce(x).wait(), nc.scaled_add(x, x)

        cupy.cuda.Device(comm.rank).use()
        x = up(np.ones(8))
        with comm.record() as program:
            comm.allreduce(x)
        for job in (
            on_a_thread_that_has_no_gpu,
            program.run,
            lambda: program.start().wait(),
            comm.synchronize,
        ):
            (thread := threading.Thread(target=job)).start()
            thread.join()
        total = down(x)[0]
        comm.abort("to start the aborting thread too")
        comm.close()
        return total, cupy.cuda.runtime.contexts

    assert run_ranks(work, 2) == [(16, {0}), (16, {1})]


@pytest.mark.slow
def test_a_thread_keeps_its_device(on_double):
    def work(comm):
        import cupy

        with cupy.cuda.Device(3):
            x = up(np.ones(4))
        y = nc.floor_divide(nc.scaled_add(x, x), x)
        assert (cupy.cuda.runtime.getDevice(), y.data.device_id) == (0, 3)

    on_double(work)


def test_the_per_thread_stream_is_the_callers(on_double):
    def work(comm):
        import cupy

        x = up(np.zeros(4, "i4"))
        with comm.record() as program:
            comm.allreduce(x)
        calls = [comm.allreduce, comm.allreduce, lambda x: comm.iallreduce(x).wait()]
        calls += [lambda x: program.start().wait(), lambda x: program.run(), lambda x: program.start().wait()]
        for value, call in enumerate(calls, 1):
            with cupy.cuda.Stream.ptds as stream:
                _write_late(x, value, stream)
                call(x)
                assert down(x).tolist() == [2 * value] * 4

    on_double(work, 2)


def test_a_started_call_keeps_its_stream_alive(on_double):
    def work(comm):
        import cupy

        x = up(np.ones(3))
        with comm.record() as program:
            comm.allreduce(x)
        for start in (lambda: comm.iallreduce(x), program.start):
            time.sleep(PAUSE * comm.rank)
            with cupy.cuda.Stream():
                handle = start()
            gc.collect()
            handle.wait(), comm.synchronize()
        return down(x)[0]

    assert on_double(work, 2) == [4, 4]


class _ByInterface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream.ptr}


class _ByDLPack:
    def __init__(self, array, stream):
        self.array, self.stream, self.__dlpack_device__ = array, stream, array.__dlpack_device__

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


def _as_tensor(array, stream, subclass=False):
    import cuda_torch

    sys.modules["torch"] = cuda_torch
    cuda_torch.use_stream(stream)
    return (type("Special", (cuda_torch.Tensor,), {}) if subclass else cuda_torch.Tensor)(array)


def _as_special_tensor(array, stream):
    return _as_tensor(array, stream, subclass=True)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [_ByInterface, _ByDLPack, _as_tensor, _as_special_tensor])
def test_an_input_that_another_stream_is_writing_is_waited_for(on_double, wrap):
    def work(comm):
        import cupy

        stream, x, out = cupy.cuda.Stream(non_blocking=True), up(np.zeros(4, "i4")), up(np.zeros(4, "i4"))
        given = wrap(x, stream)
        with comm.record() as program:
            nc.floor_divide(given, 1, out=out)
        calls = [lambda: nc.floor_divide(given, 1, out=out), lambda: comm.allreduce(given, out=out)]
        calls += [lambda: comm.iallreduce([out, given], out=[up(np.zeros(4, "i4")), out]).wait()]
        calls += [program.run, lambda: comm.sendrecv(given, 0, out, 0)]
        for call in calls:
            call(), down(out), stream.synchronize()  # compiling would outlast the pause
        for value, call in enumerate(calls, 1):
            _write_late(x, value, stream)
            call()
            assert down(out).tolist() == [value] * 4

    on_double(work)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [_ByInterface, _as_tensor, _as_special_tensor])
def test_an_inputs_own_stream_does_not_overwrite_it_too_early(on_double, wrap):
    def work(comm):
        import cupy

        stream, x, out = cupy.cuda.Stream(non_blocking=True), up(np.ones(4, "i4")), up(np.zeros(4, "i4"))
        down(nc.scaled_add(out, given := wrap(x, stream)))
        _pause(cupy.cuda.Stream.null)
        nc.scaled_add(out, given)
        with stream:
            x.set(np.zeros(4, "i4"))
        assert down(out).tolist() == [2] * 4

    on_double(work)


@pytest.mark.parametrize("wrap", [_as_tensor, _as_special_tensor])
def test_a_tensor_need_not_be_on_the_current_device(on_double, wrap):
    def work(comm):
        import cupy

        with cupy.cuda.Device(2):
            tensor = wrap(x := up(np.ones(4)), cupy.cuda.Stream.null)
        comm.allreduce(nc.scaled_add(tensor, tensor))
        with cupy.cuda.Device(2):
            return down(x).tolist()

    assert on_double(work, device=2) == [[2] * 4]


@pytest.mark.slow
def test_temporary_memory_is_not_used_before_its_last_user_has_finished(on_double):
    def work(comm):
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
        x = up(np.ones(64, "i2"))
        down(comm.allreduce(x[:8], "bor"))
        with comm.split(0) as fresh:
            for size, view in ((1 << 20, x), (64, x[::2]), (64, x[::2])):
                seen, earlier = [], up(np.full(size, 7, "u1"))
                _pause(cupy.cuda.Stream.null)
                cupy.cuda.runtime.enqueue(0, lambda m=earlier._memory, seen=seen: seen.append(set(m[:64])))
                del earlier  # to the pool of CuPy's stream, which is not the call's
                fresh.allreduce(_ByInterface(view, stream), "bor")
                fresh.synchronize(), down(x)
                assert seen == [{7}]

    on_double(work, 2)


def test_arrays_that_the_caller_drops_are_kept_until_the_work_is_done(on_double):
    def work(comm):
        import cupy

        stream, out = cupy.cuda.Stream(non_blocking=True), up(np.zeros(5))
        down(comm.allreduce(up(np.ones(5)), out=out))
        down(x := up(np.full(5, 3.0)))
        with stream:
            _pause(stream)
            comm.allreduce(x, out=out)
        del x
        up(np.zeros(5))
        comm.synchronize()
        return down(out)[0]

    assert on_double(work) == [3]


def test_a_stream_that_is_being_captured_is_refused_and_no_rank_waits(on_gpu):
    def work(comm):
        import cupy

        runtime, x = cupy.cuda.runtime, comm.allreduce(up(np.ones(3)))
        with comm.record() as program:
            comm.allreduce(x)
        comm.synchronize()
        peer = 1 - comm.rank
        for call in (
            lambda: comm.allreduce(x),
            program.run,
            lambda: comm.sendrecv(x[:1], peer, x[1:2], peer),
        ):
            with contextlib.ExitStack() as stack:
                if comm.rank:
                    stream = stack.enter_context(cupy.cuda.Stream(non_blocking=True))
                    runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeRelaxed)
                    stack.callback(runtime.streamEndCapture, stream.ptr)
                with pytest.raises(ValueError if comm.rank else nc.MismatchError, match="is being captured"):
                    call()
        return down(comm.allreduce(x))[0]

    assert on_gpu(work, 2) == [4, 4]


def test_arrays_of_one_exporter_may_be_anywhere(on_double):
    class Exporter:
        def __init__(self, array):
            self.array, self.streams = array, []

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, **options):
            self.streams.append(options.get("stream"))
            return self.array.__dlpack__(**options)

    def work(comm):
        import cupy

        for device in (0, 1, None, 1, 1, None):
            cupy.cuda.Device(device or 0).use()
            x = Exporter(np.ones(3) if device is None else up(np.ones(3)))
            nc.scaled_add(x, 2)
            assert (x.array if device is None else down(x.array)).tolist() == [3] * 3
            assert x.streams[-1] == (None if device is None else 1)

    on_double(work)
