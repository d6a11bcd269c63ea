"""Programs: calls that are bound and checked once, and then run as one."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .. import errors
from ..algorithms import steps
from ..algorithms.messages import MessageStep
from ..algorithms.steps import Step, Work
from ..arrays import views
from ..arrays.arena import lasting
from ..arrays.device import CUDA, DeviceArray
from ..backends.worker import Worker
from ..fused import on_gpu, recording
from ..fused.recording import RECORDERS, Recorded, Recorder
from ..jit import cpython as py
from ..jit.functions import compiled
from ..jit.intrinsics import address_of
from ..kernels.cuda import streams
from ..numerics.ops import signature
from . import composite, pairing, scheduling
from .background import Handle
from .dispatcher import Dispatcher, Turn


@compiled
def _run_alone(first: Step) -> None:
    py.without_gil(address_of(steps.run), 0, first.address)


class _ThreadHandle(Handle[None]):
    """For a program with no communicator."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        return self._future.result()


class Program:
    """What `record()` gives. It can be run once its `with` block has ended."""

    def __init__(self, dispatcher: Dispatcher | None) -> None:
        self._dispatcher = dispatcher
        self._calls: list[Recorded] = []
        self._work = Work.new()
        self._held = lasting(self._work.arena)
        self._arguments: tuple[Any, ...] | None = (
            None  # of `composite.PROGRAM`, once it has been put together
        )
        self._on_gpu: DeviceArray | None = None  # one of its arrays, if any is on a GPU
        self._is_graph = False  # all of its work is on that GPU, on every rank
        self._graph: streams.Graph | None = None

    def _assemble(self, turn: Turn | None) -> None:
        buffers = [buffer for call in self._calls for buffer in (*call.reads, *call.writes)]
        devices = {views.device_of(buffer): buffer for buffer in buffers[::-1]}
        on_gpus = [views.array_of(buffer) for (kind, _), buffer in devices.items() if kind == CUDA]
        self._on_gpu = next((array for array in on_gpus if isinstance(array, DeviceArray)), None)
        self._is_graph, text = len(devices) == len(on_gpus) == 1, "program"
        if turn is None:
            steps.relink(self._work, [step for call in self._calls for step in steps.listed(call.work.first)])
        else:
            text = self._agree_on_steps(turn)
        self._arguments = self._work.first.address, signature(text), text, (self._held, self._calls)

    def _agree_on_steps(self, turn: Turn) -> str:
        assert self._dispatcher
        schedule = scheduling.Schedule(self._calls)
        listing = "record " + "; ".join(f"[{i}] {text}" for i, text in enumerate(schedule.texts))
        turn.agree(listing)
        everyone = turn.share("record", (pairing.messages_of(self._calls), schedule.groups, self._is_graph))
        messages, groups, graphs = zip(*everyone)
        self._is_graph = all(graphs)
        # Arrays may overlap differently on each rank, so ranks raise their levels until they have the same.
        while not schedule.settle(turn.share("record", schedule.collective_levels)):
            pass
        if error := pairing.mismatch_in(messages, self._dispatcher.channel.node.name):
            turn.end()
            raise error
        turn.prepare_again()
        schedule.link(self._work, list(zip(*groups)))
        digest = hashlib.sha256(f"{listing} {schedule.collective_levels}".encode()).hexdigest()[:12]
        turn.agree(text := f"program {digest} of {len(schedule.texts)} collectives")
        return text

    def _launches(self) -> Iterator[Callable[[], object]]:
        """Its work on the GPU, without the checks."""
        for step in steps.listed(self._work.first):
            if step.kind == steps.PYTHON:
                yield steps.function_of(step)
            elif step.kind == steps.COMPUTE:
                yield on_gpu.function_of(step)
            elif step.kind == steps.MESSAGE and (carrier := MessageStep(step.address).carrier):
                yield carrier.value.carry_both

    def _play(self) -> None:
        """For a program that has work on a GPU, or no communicator."""
        assert self._arguments
        dispatcher = self._dispatcher
        if self._graph and dispatcher:
            dispatcher.inner(composite.PROGRAM, 0, *self._arguments[1:])
            return dispatcher.router.launch(self._graph)
        if self._graph:
            return self._graph.launch()
        dispatcher.inner(composite.PROGRAM, *self._arguments) if dispatcher else _run_alone(self._work.first)
        # The first run has paired the messages and let NCCL connect, which it cannot do under capture.
        if self._is_graph and self._on_gpu:
            self._graph = streams.Graph(self._on_gpu, list(self._launches()))
            if dispatcher:
                dispatcher.router.hold(self._graph)
        return None

    def _ready(self) -> tuple[Any, ...]:
        if self._arguments is None:
            raise errors.Error("the program's recording has not ended, or it failed")
        if RECORDERS and recording.current():
            raise TypeError("a program's run cannot be recorded")
        return self._arguments

    def run(self) -> None:
        """Make the recorded calls, on the arrays' present contents."""
        arguments = self._ready()
        if self._dispatcher is None:
            self._play()
        elif self._on_gpu:
            self._dispatcher.call(composite.PYTHON_STEP, arguments[2], self._play)
        else:
            self._dispatcher.call(composite.PROGRAM, *arguments)

    def start(self) -> Handle[None]:
        """`run()` in the background."""
        arguments, job = self._ready(), streams.carried([self._on_gpu], self._play)
        if self._dispatcher is None:
            worker = Worker("numbacoll-program")
            handle = _ThreadHandle(worker.submit(job))
            worker.close(0)
            return handle
        if self._on_gpu:
            return self._dispatcher.start(composite.PYTHON_STEP, arguments[2], job)
        return self._dispatcher.start(composite.PROGRAM, *arguments)


def _raise_again(error: BaseException, turn: Turn) -> None:
    raise error


@contextlib.contextmanager
def recorded(dispatcher: Dispatcher | None) -> Iterator[Program]:
    if recording.current():
        raise TypeError("record() cannot be recorded; this thread is recording already")
    program = Program(dispatcher)
    try:
        try:
            RECORDERS[threading.get_ident()] = Recorder(dispatcher, program._calls)
            yield program
        finally:
            RECORDERS.pop(threading.get_ident(), None)
    except Exception as error:
        if dispatcher:  # the other ranks are waiting at the end of their blocks
            with contextlib.suppress(type(error), errors.Error):
                dispatcher.collectively("record", functools.partial(_raise_again, error))
        raise
    dispatcher.collectively("record", program._assemble) if dispatcher else program._assemble(None)


def record() -> contextlib.AbstractContextManager[Program]:
    """Record this thread's elementwise calls into a program, instead of running them."""
    return recorded(None)
