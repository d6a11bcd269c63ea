"""`Graph`: GPU work that is captured once, and launched in one call."""

import weakref
from collections.abc import Callable, Sequence

from ...arrays import gpu
from . import streams


def _capture(device: int, steps: Sequence[Callable[[], object]]) -> int:
    runtime = gpu.cuda().runtime
    side = runtime.streamCreateWithFlags(runtime.streamNonBlocking)  # the default one cannot capture
    route = streams.Route(device, [side])
    route.is_ours = True
    try:
        runtime.streamBeginCapture(side, runtime.streamCaptureModeRelaxed)
        graph = 0
        try:
            try:
                with streams.playing([route]):
                    for step in steps:
                        step()
            finally:
                graph = runtime.streamEndCapture(side)
            return runtime.graphInstantiate(graph)
        finally:
            if graph:  # NCCL cannot end a communicator while any graph has it
                runtime.graphDestroy(graph)
    finally:
        runtime.streamDestroy(side)


def _destroy(device: int, executable: int) -> None:
    with gpu.selected(device):
        gpu.cuda().runtime.graphExecDestroy(executable)


class Graph:
    def __init__(self, device: int, steps: Sequence[Callable[[], object]]) -> None:
        self.device, self._steps = device, steps  # they own the temporary arrays
        with gpu.selected(device):
            self._executable = _capture(device, steps)
        self.release = weakref.finalize(self, _destroy, device, self._executable)
        self.release.atexit = False

    def launch(self, stream: int) -> None:
        """Launch the graph. Its device must be selected."""
        gpu.cuda().runtime.graphLaunch(self._executable, stream)
