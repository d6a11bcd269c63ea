"""The steps that run an elementwise call on a GPU. A launch is planned once for each layout."""

import functools
from collections.abc import Callable
from typing import Any

from ..arrays.device import CUDA
from ..buffers import views
from ..buffers.buffer import NO_BUFFER, Buffer, Buffers, part_of
from ..collectives.engine import Engine
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, copy_bytes, mix
from ..jit.structs import PyObject, Struct, Words
from ..kernels import jobs
from ..kernels.cuda import alarms, launch, streams
from ..kernels.sweeps import Sweep
from ..pyobjects import capi as py
from ..pyobjects.arena import adopt, allocate
from ..pyobjects.work import StepList, add_step
from ..transport import steps
from ..transport.steps import Step
from .typed import KernelPlan, formula_for

_MAX_LAUNCHES = 512  # that one plan remembers


class _Template(Struct):
    """A launch's words, which serve any operands of the same layout and alignment."""

    words: Words
    word_count: int
    places: Words  # of each operand's pointer, or of the number itself
    shifts: Words  # from its first element to that pointer
    submit: PyObject
    alarm: Words  # of its device


class LaunchStep(Step):
    """Its `argument` is the address of the kernel's parameters."""

    submit: PyObject
    handles: PyObject


def _words(values: list[int]) -> Words:
    words = Words.of_length(len(values))
    for i, value in enumerate(values):
        words[i] = value
    return words


@callback
def _learn_launch(plan: KernelPlan, key: int, sweep: Sweep, operands: Buffers, count: int) -> Any:
    """Make a launch's template, and give its address and what keeps it alive."""
    out, *inputs = operands.first(count)
    if (kind := views.device_of(out)[0]) != CUDA:
        raise TypeError(f"elementwise math runs on the CPU and on CUDA GPUs, not on {kind}")
    formula = formula_for(plan, out.element.dtype.value, views.Label(out))
    given = [views.numpy_of(x)[()] if x.is_scalar else views.layout_of(x) for x in inputs]
    planned = launch.Launch(jobs.KernelJob(formula, views.layout_of(out), given))
    places = [planned.variant.operand(k) for k in range(count)]
    shifts = [int(planned.words[at]) - start for at, start in zip(places, sweep.starts.first(count))]
    template, parts = _Template.new(), (_words(places), _words(shifts), planned.submit)
    template.words, template.word_count = Words(planned.words.ctypes.data), len(planned.words)
    template.places, template.shifts, template.submit = *parts[:2], PyObject(id(parts[2]))
    template.alarm, launches = Words(planned.alarm.address), plan.launches.value
    if len(launches) >= _MAX_LAUNCHES:
        launches.clear()
    entry = launches[key] = template.address, template, parts
    return entry


@inline
def _layout_key(sweep: Sweep, operands: Buffers, count: int) -> int:
    out = operands[0]
    key = mix(mix(out.element.index, out.device), out.device_index)
    for k in range(count):
        key = mix(key, 0 if operands[k].is_scalar else sweep.starts[k] & 15)
    for axis in range(sweep.axis_count):
        key = mix(key, sweep.lengths[axis])
    for i in range(sweep.axis_count * sweep.operand_count):
        key = mix(key, sweep.strides[i])
    return key


@compiled
def _submit(engine: Engine, step: LaunchStep) -> None:
    _call(step.submit, step.argument, step.handles)


@callback
def _call(submit: Any, parameters: int, handles: Any) -> None:
    submit(parameters, handles)


@callback
def _check_alarm(device: int) -> None:
    alarms.of_device(device).check()


def function_of(step: Step) -> Callable[[], None]:
    """Give the function that does that step of a program."""
    return functools.partial(LaunchStep(step.address).submit.value, step.argument, None)


@compiled
def add_launch(
    work: StepList, plan: KernelPlan, sweep: Sweep, operands: Buffers, count: int, tables: Buffer
) -> None:
    arena, key = work.arena, _layout_key(sweep, operands, count)
    number = py.new_int(key)
    entry = py.dict_item(plan.launches, number)
    py.decref(number)
    entry = adopt(
        arena, py.new_reference(entry) if entry else _learn_launch(plan, key, sweep, operands, count)
    )
    template = _Template(py.as_word(py.tuple_item(entry, 0)))
    if template.alarm[0]:
        _check_alarm(operands[0].device_index)
    # The driver reads the words with the GIL released, so each call has its own.
    words, parameters = (
        Words(allocate(arena, 8 * template.word_count)),
        Words(allocate(arena, 8 * template.word_count)),
    )
    for i in range(template.word_count):
        words[i], parameters[i] = template.words[i], words.address + 8 * i
    for k in range(count):
        if operands[k].is_scalar:
            copy_bytes(parameters[template.places[k]], operands[k].data, operands[k].size)
        else:
            words[template.places[k]] = sweep.starts[k] + template.shifts[k]
    step = LaunchStep(
        add_step(work, steps.COMPUTE, address_of(_submit), NO_BUFFER, operands[0], LaunchStep.BYTES).address
    )
    step.argument, step.submit, step.handles = parameters.address, template.submit, py.NONE
    for k in range(count):
        step.handles = streams.note(arena, step.handles, operands[0], operands[k])
    if tables:  # they were copied on CuPy's stream, and go back to its pool
        step.handles = streams.note(arena, step.handles, operands[0], part_of(tables, 0))
