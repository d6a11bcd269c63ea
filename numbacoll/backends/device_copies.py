"""Copies within a device, which are kernel launches and not the engine's own steps."""

from ..algorithms import steps
from ..algorithms.steps import Work
from ..arrays import views
from ..jit.functions import callback
from ..kernels import dispatch, jobs


@callback
def launch_copies(work: Work) -> None:
    for step in steps.listed(work.first):
        if step.kind == steps.COPY and step.target.device:
            job = jobs.copy(views.array_of(step.target), views.array_of(step.source))
            steps.hand_to_python(work, step, dispatch.bind(job))
