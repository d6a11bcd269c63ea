"""The step that runs an elementwise kernel on the CPU."""

from ..algorithms.engine import Engine
from ..algorithms.steps import COMPUTE, Step, Work, add_step
from ..arrays import views
from ..arrays.buffers import NO_BUFFER, Buffer
from ..jit import cpython as py
from ..jit.functions import callback, compiled
from ..jit.intrinsics import address_of
from ..kernels import sweeps
from ..kernels.cpu import catalogue, threads
from ..kernels.cpu.frames import BLOCK_BYTES
from ..kernels.sweeps import Sweep
from .typed import Plan, formula_for

# Past the last-level cache, streaming saved 15 to 25%; an output of 14 MiB lost as much.
_STREAM_BYTES = 24 << 20


@callback
def _learn_kernel(plan: Plan, key: int, sweep: Sweep, out: Buffer) -> int:
    formula = formula_for(plan, out.element.dtype.value, views.Label(out))
    kernel = plan.kernels.value[key] = catalogue.kernel(formula, sweeps.letters(sweep))
    return kernel


@compiled
def _compute(engine: Engine, step: Step) -> None:
    threads.run(Sweep(step.argument))


@compiled
def add_sweep(work: Work, plan: Plan, sweep: Sweep, out: Buffer, may_stream: bool) -> None:
    """Streaming is not for an output in place, whose lines are fetched anyway, nor for new pages."""
    row = sweep.lengths[0] * out.element.size
    long_rows = row % BLOCK_BYTES == 0 or row > 32 * BLOCK_BYTES
    if may_stream and out.size >= _STREAM_BYTES and long_rows and sweep.strides[0] == out.element.size:
        sweep.modes |= sweeps.STREAMED
    key = sweep.modes << 8 | out.element.index
    kernel = py.recall_by_number(plan.kernels, key)
    sweep.kernel = kernel if kernel else _learn_kernel(plan, key, sweep, out)
    add_step(work, COMPUTE, address_of(_compute), NO_BUFFER, out).argument = sweep.address
