"""The GPU kernels give the CPU engine's bits."""

import numpy as np
import pytest

import layouts
import model
import numbacoll as nc
import reference
from gpu_arrays import down, up
from numbacoll.kernels.cuda import plans
from numbacoll.numerics import dtypes
from reference import add3


@pytest.mark.slow
def test_paddle_broadcast(on_gpu):
    def work(comm):
        for name in ("float32", "float16", "bfloat16"):
            for shapes in reference.BROADCASTS:
                reference.paddle_broadcast(up, down, reference.directly, shapes, name)

    on_gpu(work)


@pytest.mark.slow
def test_cinn_and_poplibs(on_gpu):
    def work(comm):
        for run in (reference.directly, reference.from_a_program):
            reference.poplibs_scaled_add(up, down, run)
            for name in reference.CINN_DTYPES:
                reference.cinn_floor_divide(up, down, run, name)

    on_gpu(work)


@pytest.mark.slow
def test_heads_tails_and_strides_leave_their_neighbours_alone(on_gpu):
    def work(comm):
        for x_name, y_name in [
            ("bfloat16", "bfloat16"),
            ("float32", "float16"),
            ("int8", "int8"),
            ("float64", "float32"),
        ]:
            x, y = model.values(0, 4200, x_name), model.values(1, 4200, y_name)
            views = [
                (np.s_[i : i + n], np.s_[j : j + n])
                for i in (0, 1, 7)
                for j in (i, 2)
                for n in (0, 1, 5, 17, 4099)
            ]
            for first, second in [
                *views,
                (np.s_[::-1], np.s_[::-1]),
                (np.s_[1::2], np.s_[:2100]),
                (np.s_[3:], np.s_[5:6]),
            ]:
                expected, device, other = x.copy(), up(x), up(y)
                for b in (3, 2):
                    nc.scaled_add(expected[first], y[second], a=2, b=b)
                    nc.scaled_add(device[first], other[second], a=2, b=b)
                model.assert_same(down(device), expected, f"{x_name} {first} {second}")

        grid, column = model.values(2, (6, 5, 32), "complex64"), model.values(3, (5, 1), "float32")
        for pick in (lambda g: g[::-2], lambda g: g[:, :, 1:], lambda g: g[:, :, 8:24]):
            for number in (1j, 2.5, 3.5):
                model.assert_same(
                    down(add3(pick(up(grid)), up(column), number)), add3(pick(grid), column, number)
                )
        line, device = np.arange(1000.0), up(np.arange(1000.0))
        for x in (up(line), device):  # the second overlaps its output, in the layout of the first
            add3(x[:-2], 1, 1, out=device[2:])
            add3(line[:-2], 1, 1, out=line[2:])
        model.assert_same(down(device), line)

    on_gpu(work)


@pytest.mark.slow
@pytest.mark.parametrize("names", layouts.DTYPES, ids="-".join)
def test_any_layouts_have_the_cpus_bits_and_leave_their_neighbours_alone(on_gpu, names):
    def work(comm):
        for seed in range(25):
            (x, y), views = layouts.operands(seed, names)
            rounding = {"rounding": "stochastic", "seed": seed} if names[0] == "float16" else {}
            on_device = up(x), up(y)
            for arrays in ((x, y), on_device):
                nc.scaled_add(*(view(array) for view, array in zip(views, arrays)), a=3, b=2, **rounding)
            model.assert_same(down(on_device[0]), x, f"seed {seed}")

    on_gpu(work)


@pytest.mark.slow
def test_floor_division_and_rounding_have_the_cpus_bits(on_gpu):
    def work(comm):
        rng = np.random.default_rng(0)
        for name in dtypes.NAMES[1:-2]:
            dtype = model.dtype_of(name)
            x, y = (rng.integers(0, 256, 50_000 * dtype.itemsize, np.uint8).view(dtype) for _ in "xy")
            y[:100] = 0
            model.assert_same(down(nc.floor_divide(up(x), up(y))), nc.floor_divide(x, y), name)
        for name in ("float16", "bfloat16"):
            x, y = (
                np.arange(1 << 16, dtype="u2").view(model.dtype_of(name)).reshape(256, 256),
                model.values(1, 256, "float32"),
            )
            for options in ({}, {"rounding": "stochastic", "seed": 2**40 + 3}):
                expected = nc.decay_add(x.copy().T, y, a=0.3, b=1e-3, **options)
                if options:
                    options["seed"] = up([options["seed"]])
                model.assert_same(
                    down(nc.decay_add(up(x).T, up(y), a=0.3, b=up(np.float32([1e-3])), **options)), expected
                )

    on_gpu(work)


def test_a_program_is_a_graph_that_reads_its_scales_on_the_device(on_gpu):
    def work(comm):
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            x, y, rate = up(np.zeros(1000, "f4")), up(np.ones(1000, "f2")), up(np.float32([0]))
            with nc.record() as program:
                nc.scaled_add(x, y, b=rate)
            for value in (1, 10, 100):
                rate.set(np.float32([value]))
                program.run()
            program.start().wait()
            assert (down(x) == 211).all() and getattr(cupy.cuda.runtime, "graph_launches", 3) == 3

    on_gpu(work)


def test_work_goes_on_the_current_stream_and_does_not_wait_for_it(double, run_ranks):
    def work(comm):
        import threading

        import cupy

        x, gate = up(np.ones(100, "f4")), threading.Event()
        down(x)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.runtime.enqueue(stream.ptr, gate.wait)
            nc.scaled_add(x, x), nc.scaled_add(x, x)
        assert (down(x) == 1).all()
        gate.set()
        stream.synchronize()
        assert (down(x) == 4).all()

    run_ranks(work, 1)


@pytest.mark.slow
def test_indices_are_64_bit_only_where_needed(on_gpu):
    def work(comm):
        import cupy

        big = cupy.empty((3, 2**30 + 16), np.uint8)
        add3(up(np.uint8([[1], [2], [3]])), up(np.ones(40, np.uint8)), 1, out=big[:, -40:])
        add3(big[:1, -40:], 1, 1, out=big[:1, -40:])
        assert down(big[:, -1]).tolist() == [5, 4, 5]
        return [variant.wide for variant in getattr(cupy.cuda.driver, "launched", [])]

    assert on_gpu(work) in ([[True, False]], [[]])


@pytest.mark.parametrize("bits", [32, 64])
def test_multiplying_divides_exactly(bits):
    rng, top = np.random.default_rng(bits), 2 ** (bits - 1)
    for length in [1, 2, 3, 7, 448, 2**16, top - 1, *rng.integers(1, top, 100).tolist()]:
        multiplier, shift = plans.divisor(length, bits)
        for n in [
            0,
            length - 1,
            length,
            top - 1,
            (top - 1) // length * length - 1,
            *rng.integers(0, top, 100).tolist(),
        ]:
            assert multiplier < 2**bits and ((n * multiplier >> bits) + n) >> shift == n // length


def test_host_and_device_operands_do_not_mix(on_gpu):
    def work(comm):
        x = up(np.ones(3))
        with pytest.raises(ValueError, match="x is on cuda:0 and y is on the host"):
            nc.scaled_add(x, np.ones(3))
        with pytest.raises(ValueError, match="b is on the host"):
            nc.scaled_add(x, x, b=np.ones(1))
        with pytest.raises(ValueError, match="out is on the host"):
            comm.allreduce(x, out=np.ones(3))
        assert (down(x) == 1).all()

    on_gpu(work)


def test_a_masked_array_is_refused(on_gpu):
    class Masked:
        def __init__(self, array, mask):
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"mask": mask}

    def work(comm):
        x, mask = up(np.ones(3)), up(np.ones(3, bool))
        for call in (lambda x: nc.scaled_add(x, 1), comm.allreduce):
            with pytest.raises(TypeError, match="x is a masked GPU array; fill its masked elements"):
                call(Masked(x, mask))
            call(Masked(x, None))
        return down(x).tolist()

    assert on_gpu(work) == [[2] * 3]


@pytest.mark.gpu
def test_numba_arrays_and_cuda_tensors(gpus, run_ranks):
    def work(comm):
        import torch

        from numbacoll.kernels.cuda.compiler import _numba_cuda

        array = _numba_cuda().to_device(np.ones(9, np.float32))
        assert nc.scaled_add(array, array, b=2).copy_to_host()[8] == 3
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.ones(3, 999, dtype=torch.bfloat16, device="cuda")
            assert (add3(tensor.T, 1, tensor.T) == 3).all() and (comm.allgather(tensor) == 1).all()

    run_ranks(work, 1)
