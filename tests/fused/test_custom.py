"""`@elementwise`."""

import math
import tracemalloc

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.numerics import dtypes
from reference import add3

RATE = 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_shapes_strides_and_dtypes_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    names = [
        ["float32"] * 3,
        ["int8", "uint16", "int32"],
        ["float16", "bfloat16", "float32"],
        ["float64", "complex128", "int16"],
    ][seed]
    for step in range(25):
        shape = tuple(rng.choice([0, 1, 2, 3, 17], rng.integers(5), p=[0.03, 0.17, 0.2, 0.3, 0.3]))
        shapes = [shape] + [
            tuple(n if rng.random() < 0.7 else 1 for n in shape[rng.integers(len(shape) + 1) :]) for _ in "bc"
        ]
        operands = [
            model.scattered(model.values([step, i], s, names[i]), [seed, step, i])
            for i, s in enumerate(shapes)
        ]
        result = dtypes.promote(x.dtype for x in operands)
        expected = np.asarray(sum((x.astype(result) for x in operands[1:]), operands[0].astype(result)))
        for _ in range(2):
            model.assert_same(add3(*operands), expected, f"step {step}")
        out = model.scattered(np.zeros_like(expected), step)
        assert add3(*operands, out=out) is out
        model.assert_same(out, expected, f"step {step}")


def test_one_to_eight_operands_in_any_number_of_dimensions():
    eight = nc.elementwise(lambda a, b, c, d, e, f, g, h: a + b + c + d + e + f + g + h)
    operands = [np.arange(2).reshape((2,) + (1,) * (5 * i)) for i in range(8)]
    assert eight(*operands).shape[::5] == (2,) * 8 and eight(*operands).sum() == 1024
    with pytest.raises(TypeError, match="1 to 8"):
        nc.elementwise(lambda a, b, c, d, e, f, g, h, i: a)
    with pytest.raises(TypeError, match="takes 3 operands, not 2"):
        add3(1, 2)
    assert add3(1, 2, 3.5) == 6.5 and add3.__name__ == "add3"


@pytest.mark.slow
def test_result_dtypes():
    f16, bf16, i8 = np.ones(2, "f2"), np.ones(2, nc.bfloat16), np.full(2, 100, "i1")
    assert add3(f16, bf16, f16).dtype == np.float32
    assert add3(bf16, 1.5, i8).dtype == nc.bfloat16
    assert add3(f16, np.float64(1), 1).dtype == np.float64
    assert add3(i8, 1, True).dtype == np.int8 and add3(i8, 1.0, 1).dtype == np.float64
    assert add3(f16, 1j, 1).dtype == np.complex64
    assert nc.elementwise(lambda a, b: a > b)(f16, 0).dtype == bool
    model.assert_same(nc.elementwise(lambda a: a / 8)(i8), [12.5, 12.5])
    model.assert_same(nc.elementwise(lambda a: abs(a))(np.complex64([3 + 4j])), np.float32([5]))
    model.assert_same(nc.elementwise(lambda a, b: (a + b) // 2)(i8, i8), i8)
    assert add3(np.float16([60000]), np.float16([60000]), np.float16([-60000]))[0] == 60000
    assert add3(np.ones((3, 2)).T, 1, 1).flags.f_contiguous


def test_literals_take_the_operands_precision():
    offset = 0.3

    @nc.elementwise
    def blend(x, y):
        return (x * 0.7 + 3) / 7 - RATE * y + offset + math.sqrt(abs(x)) + max(x, 0) ** 2

    for name in ("float32", "float64"):
        x, y = model.values(0, 999, name), model.values(1, 999, name)
        model.assert_same(
            blend(x, y), (x * 0.7 + 3) / 7 - RATE * y + offset + np.sqrt(abs(x)) + np.maximum(x, 0) ** 2
        )
        for number in (3, 4, 100_001, 100_003, 0.1, 0.2):
            model.assert_same(add3(x, number, y), x + number + y)


def test_overlap_is_as_if_the_inputs_were_copied():
    for pick in (
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x, x[::-1]),
        lambda x: (x[:1], x),
        lambda x: (x, x),
    ):
        for _ in range(2):
            source, out = pick(np.arange(1.0, 1001))
            expected = np.broadcast_to(source + source + out, out.shape).copy()
            model.assert_same(add3(source, source, out, out=out), expected)
    square = np.arange(900.0).reshape(30, 30)
    model.assert_same(add3(square.T, 0, 0, out=square), np.arange(900.0).reshape(30, 30).T)


def test_only_real_overlap_makes_a_temporary():
    x, y = np.ones(1 << 21, np.float32), np.ones(1 << 20, np.float16)

    def calls():
        add3(x[::2], x[1::2], y, out=x[::2])
        nc.scaled_add(y, x[::-2], b=0.5)

    calls()
    tracemalloc.start()
    calls()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and x[0] == 5.5


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_large_output_that_goes_past_the_cache_is_whole(monkeypatch, name):
    monkeypatch.setenv("NUMBACOLL_NUM_THREADS", "3")
    x, row = np.resize(model.values(0, 9973, name), (1501, 9001)), model.values(1, 9001, name)
    expected = add3(x, row, 1)
    for start in (0, 1):
        room = np.zeros(x.size + 2, x.dtype)
        model.assert_same(add3(x, row, 1, out=room[start : start + x.size].reshape(x.shape)), expected)
        assert room[-1] == 0 and (start == 0 or room[0] == 0)


@pytest.mark.slow
def test_more_than_two_billion_elements():
    out = np.empty((2**16 + 1, 2**15), np.uint8)
    add3(np.arange(2**16 + 1).astype("u1")[:, None], np.uint8(1), np.ones(2**15, "u1"), out=out)
    assert out[-1, -1] == 2 and (out[-3] == 0).all()
    assert nc.scaled_add(out.reshape(-1), 5)[-1] == 7 and out[-2, 0] == 6


def test_torch_tensors_are_used_without_a_copy():
    import torch

    x = torch.ones(4, 6, dtype=torch.bfloat16)
    nc.scaled_add(x[:, ::2], np.ones(3, np.float32), b=torch.tensor(2.0))
    assert x[0].tolist() == [3, 1] * 3
    result = add3(x.T, np.float16(1), 1)
    assert result.dtype == torch.float32 and result[:2, 0].tolist() == [5, 3]
    with pytest.raises(ValueError, match="broadcast view"):
        nc.scaled_add(torch.ones(1).expand(3), 1)
    with pytest.raises(TypeError, match="float8"):
        add3(x.to(torch.float8_e4m3fn), 1, 1)


def test_bad_input_names_the_operand_and_leaves_out_alone():
    x, out = np.ones(3), np.zeros(3)
    frozen = np.broadcast_to(0.0, 3)
    for call, kind, text in [
        (lambda: add3(x, np.ones(4), 1, out=out), ValueError, r"a has shape \(3,\), b has shape \(4,\)"),
        (lambda: add3(x, x, np.ones((2, 3)), out=out), ValueError, r"out has shape \(3,\)"),
        (
            lambda: add3(x, x, 1j, out=out),
            TypeError,
            "out is float64, which cannot hold a result of complex128",
        ),
        (lambda: add3(x, x, x, out=out.view(int)), TypeError, "out is int64"),
        (lambda: add3(x, x, x, out=[0, 0, 0]), TypeError, "out must be an array"),
        (lambda: add3(x, x, x, out=frozen), ValueError, "out is read-only"),
        (lambda: add3(x, "1", x, out=out), TypeError, "b must be an array or a number"),
        (lambda: add3(x, x, x.astype(">f8"), out=out), TypeError, "c has the big-endian"),
        (lambda: add3(x.astype(int), 2**70, 1), ValueError, "b=.* out of range"),
        (lambda: nc.elementwise(lambda a: (a, a))(x, out=out), TypeError, "must return one number"),
    ]:
        with pytest.raises(kind, match=text):
            call()
        assert not out.any()


def test_a_function_that_cannot_compile_gives_its_line():
    @nc.elementwise
    def broken(x):
        y = x + 1
        return y.upper()

    out = np.zeros(3)
    with pytest.raises(
        TypeError, match=f"test_custom.py, line {broken.__wrapped__.__code__.co_firstlineno + 3}: .*upper"
    ) as caught:
        broken(np.ones(3), out=out)
    assert len(str(caught.value)) < 300 and not out.any()


def test_an_exception_in_the_function_is_not_swallowed():
    @nc.elementwise
    def picky(x):
        if x < 0:
            raise ValueError("negative")
        return x

    assert picky(np.ones(2)).all()
    with pytest.raises(RuntimeError, match=r"raised an exception \(ValueError: negative\)"):
        picky(-np.ones(2))
