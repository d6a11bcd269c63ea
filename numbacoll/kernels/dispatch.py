"""Sends a job to the device that its arrays are on."""

from collections.abc import Callable

from ..arrays.device import DeviceArray
from .cuda import launch
from .jobs import Job


def bind(job: Job) -> Callable[[], None]:
    """Compile and plan now; the result runs the job on the operands' contents at that time."""
    return launch.bind(job) if isinstance(job.out, DeviceArray) else job.on_cpu()
