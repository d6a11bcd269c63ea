"""The step that runs an elementwise kernel on the CPU."""

from ..buffers import views
from ..buffers.buffer import NO_BUFFER, Buffer, Buffers
from ..collectives.engine import Engine
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of
from ..kernels import sweeps, threads, tiles
from ..kernels.cpu import catalogue
from ..kernels.cpu.frames import BLOCK_BYTES
from ..kernels.sweeps import Sweep
from ..pyobjects import capi as py
from ..pyobjects.work import StepList, add_step
from ..transport.steps import COMPUTE, Step
from .typed import KernelPlan, formula_for

# Past the last-level cache, streaming saved 15 to 25%; an output of 14 MiB lost as much.
_STREAM_BYTES = 24 << 20


@callback
def _learn_kernel(plan: KernelPlan, key: int, sweep: Sweep, out: Buffer) -> int:
    formula = formula_for(plan, out.element.dtype.value, views.Label(out))
    kernel = plan.kernels.value[key] = catalogue.kernel(formula, sweeps.letters(sweep))
    return kernel


@compiled
def _compute(engine: Engine, step: Step) -> None:
    threads.run(Sweep(step.argument))


@inline
def _has_long_runs(sweep: Sweep, size: int) -> bool:
    """Tell whether the kernel writes the output in runs that are mostly whole cache lines."""
    row = sweep.lengths[0] * size
    is_dense = sweep.axis_count > 1 and sweep.strides[sweep.operand_count] == row
    if sweep.tiling and sweep.tiling.joins:
        return sweep.strides[0] == size and is_dense
    return sweep.strides[0] == size and row >= (BLOCK_BYTES if is_dense else 32 * BLOCK_BYTES)


@compiled
def add_sweep(
    work: StepList, plan: KernelPlan, sweep: Sweep, operands: Buffers, count: int, may_stream: bool
) -> None:
    """Streaming is not for an output in place, whose lines are fetched anyway, nor for new pages."""
    out = operands[0]
    if sweep.axis_count > 1:
        tiles.arrange(work.arena, sweep, operands, count)
    if may_stream and out.size >= _STREAM_BYTES and _has_long_runs(sweep, out.element.size):
        sweep.modes |= sweeps.STREAMED
    key = sweep.modes << 8 | out.element.index
    kernel = py.recall_by_number(plan.kernels, key)
    sweep.kernel = kernel if kernel else _learn_kernel(plan, key, sweep, out)
    add_step(work, COMPUTE, address_of(_compute), NO_BUFFER, out).argument = sweep.address
