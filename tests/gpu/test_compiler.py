"""Every kernel family through the real compiler, with no GPU."""

import re

import numpy as np
import pytest

import model
import numbacoll as nc
import reference
from numbacoll.arrays.device import DeviceArray
from numbacoll.kernels import jobs
from numbacoll.kernels.cuda import compiler, launch, packing, plans
from numbacoll.numerics import dtypes, ops

pytestmark = pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
FLOATS = ["float32", "float16", "bfloat16"]


class _Captured(Exception):
    pass


def _capture(job):
    raise _Captured(job)


@pytest.fixture
def compiled(capability, monkeypatch):
    """The PTX of the kernel that a call would launch. It must assemble with no spills."""

    def compile_call(call, registers=64):
        monkeypatch.setattr(launch, "Launch", _capture)
        with pytest.raises(_Captured) as caught:
            call()
        variant, words = plans.plan(*caught.value.args)
        text = compiler.ptx(variant, capability)
        cubin, report = compiler.assemble(text, capability)
        assert cubin.startswith(b"\x7fELF") and plans.ENTRY.encode() in cubin
        assert len(re.findall(rf"\.param \.[ub]64 {plans.ENTRY}_param", text)) == len(words)
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
        assert int(re.search(r"[Uu]sed (\d+) registers", report)[1]) <= registers, report
        return text

    return compile_call


def array(name, shape=(1 << 20,), slot=[0], strides=None, skip=0):  # noqa: B006
    slot[0] += 1 << 40
    return DeviceArray(None, slot[0] + skip, shape, strides, model.dtype_of(name), ("cuda", 0))


def assert_vectorised(text, loads):
    assert len(re.findall(r"ld\.global\.(?:nc\.)?v4\.[usbf]32", text)) >= loads and re.search(
        r"st\.global\.v4\.[usbf]32", text
    )
    assert not re.search(r"\b(div|rem)\.[us]", text)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOATS)
def test_scaled_adds_use_128_bits_and_no_float64(compiled, name):
    x, y = array(name), array(name)
    calls = [
        lambda: nc.scaled_add(x, y, a=0.9, b=0.1),
        lambda: nc.decay_add(x, array("float32"), a=array("float32", (1,)), b=2),
    ]
    if name != "float32":
        calls.append(lambda: nc.scaled_subtract(x, y, b=0.1, rounding="stochastic", seed=1))
    for call in calls:
        text = compiled(call)
        assert_vectorised(text, 2)
        assert ".f64" not in text and "fma.rn.f32" in text


@pytest.mark.parametrize("name", FLOATS)
def test_broadcasts_use_128_bits_and_no_division(compiled, name):
    for shapes, loads in zip(reference.BROADCASTS, (2, 3)):
        text = compiled(lambda: reference.add3(*(array(name, s) for s in shapes), out=array(name, shapes[0])))  # noqa: B023
        assert_vectorised(text, loads)
        assert ".f64" not in text


def test_a_users_arithmetic_is_neither_fused_nor_widened(compiled):
    text = compiled(
        lambda: nc.elementwise(lambda a, b: a * 0.7 + 3 * b)(
            array("float32"), np.float32(2), out=array("float32")
        )
    )
    assert ".f64" not in text and "fma." not in text and "mul.rn.f32" in text


@pytest.mark.parametrize("name", ["int16", "int32", "uint32", "int64", "float16", "float32", "float64"])
def test_floor_divide(compiled, name):
    text = compiled(lambda: nc.floor_divide(array(name), array(name), out=array(name)))
    assert "div.approx" not in text and "div.full" not in text and re.search(r"st\.global\.v[24]", text)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("bool", "sum"),
        ("int16", "prod"),
        ("uint64", "bxor"),
        ("bfloat16", "min"),
        ("float16", "avg"),
        ("complex128", "prod"),
        ("complex64", "avg"),
    ],
)
def test_combining_kernels(compiled, name, op):
    dtype, divide = model.dtype_of(name), op == "avg"
    leaves = [array(dtypes.widened(dtype).name), *(array(name) for _ in range(2 if dtype.kind == "c" else 7))]
    tree = ((0, 1), 2) if dtype.kind == "c" else (((0, 1), (2, 3)), ((4, 5), (6, 7)))
    formula = ops.fold(op, dtype, tree, [x.dtype for x in leaves], dtype, divide)
    job = jobs.KernelJob(formula, array(name), [*leaves, *[np.float32(8)] * divide])
    assert_vectorised(compiled(lambda: launch.Launch(job), registers=128), len(leaves))


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (50257,)},
        {"shape": (2048, 1)},
        {"shape": (2048, 50257), "skip": 2},
        {"shape": (2048, 50256), "strides": (2, 4096)},
    ],
    ids=["row", "column", "misaligned", "transposed"],
)
def test_an_awkward_input_leaves_the_output_its_128_bits(compiled, layout):
    x = array("bfloat16", (2048, max(50256, layout["shape"][-1])) if "strides" in layout else (2048, 50257))
    assert_vectorised(compiled(lambda: nc.scaled_add(x, array("bfloat16", **layout))), 1)


@pytest.mark.parametrize("inward", [True, False])
def test_packing_keeps_its_table_off_the_stack(capability, inward):
    text = compiler.ptx(packing.Packing(packing.MOST_ARRAYS, inward), capability)
    report = compiler.assemble(text, capability)[1]
    assert_vectorised(text, 1)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
    assert int(re.search(r"[Uu]sed (\d+) registers", report)[1]) <= 64, report


def test_an_nvvm_that_is_newer_than_nvjitlink_is_named_with_the_remedy(capability):
    text = re.sub(r"\.version \S+", ".version 99.9", compiler.ptx(packing.Packing(16, True), capability))
    with pytest.raises(nc.Error, match=r'NVVM \d+\.\d+.* newer than nvJitLink.*pip install "nvidia-nvvm=='):
        compiler.assemble(text, capability)


def test_strided_copies_with_64_bit_indices(compiled):
    source = array("complex64", (70_000, 70_000), strides=(8, 560_000))
    assert "mul.hi.u64" in compiled(
        lambda: launch.Launch(jobs.copy(array("complex64", source.shape), source))
    )
