"""Programs: calls that are bound and checked once, and then run as one."""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from .. import errors
from ..arrays import gpu
from ..arrays.device import CUDA
from ..backends.gpu_driver import GpuDriver
from ..backends.worker import Worker
from ..buffers import views
from ..buffers.buffer import Buffer
from ..fused import on_gpu, recording
from ..fused.recording import RECORDERS, Recorded, Recorder
from ..jit.functions import compiled
from ..jit.intrinsics import address_of
from ..jit.structs import PyObject
from ..kernels.cuda import alarms, streams
from ..kernels.cuda.graphs import Graph
from ..kernels.cuda.streams import Route
from ..numerics.ops import BoundReducer, Reducer, signature
from ..numerics.user_functions import UserFunction
from ..p2p.blocking import MessageStep
from ..pyobjects import pointer_guard
from ..pyobjects.arena import owner_of
from ..pyobjects.describe import stream_of
from ..pyobjects.work import StepList, function_of, listed, relink
from ..system import gil
from ..transport import steps
from ..transport.steps import Step
from . import pairing, scheduling
from .background import Handle
from .bind import composite
from .call import Call
from .dispatcher import Dispatcher, PythonCall

T = TypeVar("T")


@compiled
def _run_alone(first: Step) -> None:
    gil.without_gil(address_of(steps.run), 0, first.address)


class _ThreadHandle(Handle[None]):
    """For a program with no communicator."""

    def __init__(self, future: Future[None]) -> None:
        self._future, self._pid = future, os.getpid()

    def _timeout(self) -> None:
        return None

    def done(self) -> bool:
        if not (is_done := self._future.done()) and os.getpid() != self._pid:
            raise errors.Error("the program runs in the parent of this forked process")
        return is_done

    _can_return = done

    def wait(self) -> None:
        self.done()
        return self._future.result()


def _owners_of_streams(buffers: Sequence[Buffer]) -> dict[int, list[Any]]:
    """CuPy and PyTorch each have one current stream. Any other array may have its own."""
    found: dict[int, dict[Hashable, Any]] = {}
    for buffer in buffers:
        if views.device_of(buffer)[0] == CUDA:
            x = buffer.given.value
            owner = "torch" if buffer.is_tensor else "cupy" if gpu.is_cupy(x) else id(x)
            found.setdefault(buffer.device_index, {}).setdefault(owner, x)
    return {device: list(arrays.values()) for device, arrays in found.items()}


def _watcher(function: UserFunction[Any], with_contents: bool) -> Callable[[], None]:
    """Give what raises once the function captures other values than it does now."""
    then = function.state(with_contents)

    def check() -> None:
        if function.state(with_contents) != then:
            raise ValueError(
                f"what {function.function.__name__} captures has changed since the program was recorded; "
                "record it again, or pass the value that changes as an array operand"
            )

    return check


class Program:
    """What `record()` gives. It can be run once its `with` block has ended."""

    def __init__(self, dispatcher: Dispatcher | None) -> None:
        self._dispatcher = dispatcher
        self._communicator = dispatcher and dispatcher.communicator()  # which stays open while this is held
        self._calls: list[Recorded] = []
        self._work = StepList.new()
        self._held = owner_of(self._work.arena)
        self._arguments: tuple[Any, ...] | None = (
            None  # of `composite.PROGRAM`, once it has been put together
        )
        self._on_gpus: dict[int, list[Any]] = {}  # by device: an array of each owner of a stream
        self._is_graph = False  # all of its work is on one GPU, on every rank
        self._graph: Graph | None = None
        self._functions: set[UserFunction[Any]] = set()
        self._checks: list[Callable[[], None]] = []  # that what it was recorded with still holds

    def _assemble(self, python_call: PythonCall | None) -> None:
        buffers = [
            buffer for call in self._calls for buffer in (*call.reads, *call.writes) if not buffer.is_scalar
        ]
        self._on_gpus = _owners_of_streams(buffers)
        ops = [
            call.work.op.given.value for call in self._calls if isinstance(call.work, Call) and call.work.op
        ]
        self._functions |= {op.reducer for op in ops if isinstance(op, BoundReducer)}
        watchers = [
            _watcher(function, bool(self._on_gpus) or isinstance(function, Reducer))
            for function in self._functions
        ]
        for_tensors = pointer_guard.checker(buffers, [call.work.arena for call in self._calls])
        self._checks = [*watchers, for_tensors] if for_tensors else watchers
        devices = set(map(views.device_of, buffers))
        self._is_graph, text = len(devices) == len(self._on_gpus) == 1, "program"
        if python_call is None:
            relink(self._work, [step for call in self._calls for step in listed(call.work.first)])
        else:
            text = self._agree_on_steps(python_call)
        self._arguments = self._work.first.address, signature(text), text, (self._held, self._calls)

    def _agree_on_steps(self, python_call: PythonCall) -> str:
        assert self._dispatcher
        schedule = scheduling.Schedule(self._calls)
        listing = "record " + "; ".join(f"[{i}] {text}" for i, text in enumerate(schedule.texts))
        python_call.agree(listing)
        mine = pairing.messages_of(self._calls), schedule.groups, self._is_graph, schedule.sharing
        messages, groups, graphs, sharing = zip(*python_call.share("record", mine))
        if text := schedule.first_unlike_sharing(sharing):
            python_call.agree(text)  # which raises, since it differs
        # Arrays may overlap differently on each rank, so ranks raise their levels until they have the same.
        while not schedule.agree_on_levels(python_call.share("record", schedule.collective_levels)):
            pass
        if error := pairing.mismatch_in(messages, self._dispatcher.channel.node.name):
            python_call.end()
            raise error
        self._is_graph = all(graphs) and pairing.all_meet(
            messages
        )  # a graph's messages are not matched again
        python_call.prepare_again()
        schedule.link(self._work, list(zip(*groups)))
        digest = hashlib.sha256(f"{listing} {schedule.collective_levels}".encode()).hexdigest()[:12]
        python_call.agree(text := f"program {digest} of {len(schedule.texts)} collectives")
        return text

    def _launches(self) -> Iterator[Callable[[], object]]:
        """Yield the functions that do the program's work on the GPU, without the checks."""
        for step in listed(self._work.first):
            if step.kind == steps.PYTHON:
                yield function_of(step)
            elif step.kind == steps.COMPUTE:
                yield on_gpu.function_of(step)
            elif step.kind == steps.MESSAGE and (transfer := MessageStep(step.address).transfer):
                yield transfer.value.run_both

    def _routes(self) -> list[Route]:
        routes = []
        for device, arrays in self._on_gpus.items():
            handles = [0 if gpu.is_cupy(x) else stream_of(PyObject(id(x))) for x in arrays]
            routes.append(route := Route(device, handles))
            route.refuse_capture()
            alarms.of_device(device).check()
        return routes

    def _or_refuse(self, preparation: Callable[[], T]) -> T:
        try:
            return preparation()
        except Exception as error:
            if self._dispatcher:
                _refuse(self._dispatcher, "program", error)
            raise

    def _driver(self) -> GpuDriver | None:
        """Give the communicator's driver, if the program has work on its GPU."""
        driver = self._dispatcher.router.gpu if self._dispatcher else None
        return driver if driver and driver.device in self._on_gpus else None

    def _prepared(self, started: bool) -> Callable[[], None]:
        """Give `_play`, on the streams that are current now."""
        routes, driver = {route.device: route for route in self._or_refuse(self._routes)}, self._driver()
        anywhere = {device: route.for_any_thread() for device, route in routes.items()} if started else routes
        if not driver:
            return functools.partial(self._play, list(anywhere.values()))

        def job_on(route: Route) -> Callable[[], None]:
            return functools.partial(self._play, list((anywhere | {driver.device: route}).values()))

        own = driver.in_order(routes[driver.device])
        return driver.start(own, job_on) if started else job_on(own)

    def _play(self, routes: list[Route]) -> None:
        """Run a program that has work on a GPU, or no communicator."""
        assert self._arguments
        dispatcher, driver, (first, *identity) = self._dispatcher, self._driver(), self._arguments
        with streams.playing(routes):
            if dispatcher:
                dispatcher.inner(composite.PROGRAM, 0 if self._graph else first, *identity)
            elif not self._graph:
                _run_alone(self._work.first)
            if self._graph:
                route = routes[0].on(routes[0].stream)
                driver.launch(self._graph, route) if driver else self._graph.launch(route.stream)
            elif self._is_graph:
                self._capture(routes[0].device, driver)

    def _capture(self, device: int, driver: GpuDriver | None) -> None:
        """Make the graph, now that the first run has paired the messages and let NCCL connect."""
        if self._dispatcher:  # the host cannot wait within a graph, as it must for data that it stages
            has_host_staged = bool(driver and driver.libraries.has_host_staged)
            self._is_graph = not any(self._dispatcher.share("capture", has_host_staged))
        if self._is_graph:
            launches = list(self._launches())
            self._graph = driver.capture(launches) if driver else Graph(device, launches)

    def _ready(self) -> tuple[Any, ...]:
        if self._arguments is None:
            raise errors.Error("the program's recording has not ended, or it failed")
        if RECORDERS and recording.current():
            raise TypeError("a program's run cannot be recorded")
        for check in self._checks:
            self._or_refuse(check)
        return self._arguments

    def run(self) -> None:
        """Make the recorded calls, on the arrays' present contents."""
        arguments = self._ready()
        if self._dispatcher is None:
            self._prepared(started=False)()
        elif self._on_gpus:
            self._dispatcher.call(composite.PYTHON_STEP, arguments[2], self._prepared(started=False))
        else:
            self._dispatcher.call(composite.PROGRAM, *arguments)

    def start(self) -> Handle[None]:
        """Begin `run()` in the background, and give its handle."""
        arguments, job = self._ready(), self._prepared(started=True)
        if self._dispatcher is None:
            worker = Worker("numbacoll-program")
            handle = _ThreadHandle(worker.submit(job))
            worker.close(0)
            return handle
        if not self._on_gpus:
            return self._dispatcher.start(composite.PROGRAM, *arguments)
        try:
            return self._dispatcher.start(composite.PYTHON_STEP, arguments[2], job)
        except BaseException:
            if driver := self._driver():
                driver.started.cancel(self._dispatcher.started_count())
            raise


def _refuse(dispatcher: Dispatcher, name: str, error: Exception) -> None:
    """Tell the other ranks why this one will not come."""

    def raise_again(python_call: PythonCall) -> None:
        raise error

    with contextlib.suppress(type(error), errors.Error):
        dispatcher.collectively(name, raise_again)


@contextlib.contextmanager
def recorded(dispatcher: Dispatcher | None) -> Iterator[Program]:
    if recording.current():
        raise TypeError("record() cannot be recorded; this thread is recording already")
    program = Program(dispatcher)
    try:
        RECORDERS[threading.get_ident()] = Recorder(dispatcher, program._calls, program._functions)
        yield program
        RECORDERS.pop(threading.get_ident(), None)
    except BaseException as error:  # a `finally` could itself be cut short by a signal's exception
        RECORDERS.pop(threading.get_ident(), None)
        if dispatcher and isinstance(error, Exception):  # the others are waiting at the end of their blocks
            _refuse(dispatcher, "record", error)
        raise
    dispatcher.collectively("record", program._assemble) if dispatcher else program._assemble(None)


def record() -> contextlib.AbstractContextManager[Program]:
    """Record this thread's elementwise calls into a program, instead of running them."""
    return recorded(None)
