"""Programs: calls that are recorded and checked once, and then replayed."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack

from . import errors
from .arrays import intake, layout
from .arrays.device import CUDA, DeviceArray
from .backends.worker import Worker
from .calls.messages import Message
from .calls.request import Request
from .dispatch import Dispatcher, Handle
from .execution import Prepared
from .fused import recording
from .fused.recording import RECORDERS, Recorder, Step
from .kernels.cuda import streams


def _dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier ones that it must follow. Nothing passes a message or a barrier."""
    uses: dict[int, tuple[Any, list[tuple[int, bool]]]] = {}
    for i, step in enumerate(steps):
        for written, arrays in ((False, step.reads), (True, step.writes)):
            for array in arrays:
                uses.setdefault(id(array), (array, []))[1].append((i, written))
    arrays, users = [array for array, _ in uses.values()], [steps_of for _, steps_of in uses.values()]
    earlier: list[set[int]] = [set() for _ in steps]
    for a, b in [(k, k) for k in range(len(arrays))] + layout.overlapping_pairs(arrays):
        for i, i_writes in users[a]:
            for j, j_writes in users[b]:
                if i != j and (i_writes or j_writes):
                    earlier[max(i, j)].add(min(i, j))
    fence = 0
    for i, step in enumerate(steps):
        if isinstance(step.work, Message) or not (step.reads or step.writes):
            earlier[i].update(range(fence, i))
            fence = i
        elif fence < i and (
            isinstance(steps[fence].work, Message) or not (steps[fence].reads or steps[fence].writes)
        ):
            earlier[i].add(fence)
    return earlier


def _levels(steps: Sequence[Step], earlier: Sequence[set[int]], floors: Sequence[int]) -> list[int]:
    """A level runs its collectives together, then its other steps in order. `floors` bound the former."""
    levels: list[int] = []
    floor = iter(floors)
    for step, before in zip(steps, earlier):
        if isinstance(step.work, Request):
            levels.append(max([next(floor), *(levels[i] + 1 for i in before)]))
        else:
            levels.append(max((levels[i] for i in before), default=0))
    return levels


class Program:
    """What `record()` gives. It can be run once its `with` block has ended."""

    def __init__(self, dispatcher: Dispatcher | None) -> None:
        self._dispatcher = dispatcher
        self._steps: list[Step] = []
        self._actions: list[Callable[[], object]] | None = None
        self._graph: streams.Graph | None = None
        self._gpu: DeviceArray | None = None  # set if all the work is on one GPU

    def _compile(self) -> None:
        steps, dispatcher = self._steps, self._dispatcher
        arrays = [array for step in steps for array in (*step.reads, *step.writes)]
        devices = set(map(intake.device_of, arrays))
        if len(devices) == 1 and devices.pop()[0] == CUDA and isinstance(arrays[0], DeviceArray):
            self._gpu = arrays[0]
        if dispatcher is None:
            self._actions = self._captured = [step.work.run for step in steps]
            return

        executor = dispatcher.executor
        requests = [step.work for step in steps if isinstance(step.work, Request)]
        listing = "record " + "; ".join(f"[{i}] {request.text}" for i, request in enumerate(requests))
        executor.agree(listing)
        # Arrays may overlap differently on each rank, so ranks raise their levels until they have the same.
        earlier, floors = _dependencies(steps), [0] * len(requests)
        while True:
            levels = _levels(steps, earlier, floors)
            mine = [level for level, step in zip(levels, steps) if isinstance(step.work, Request)]
            everyone = [
                msgpack.unpackb(blob) for blob in executor.share("record", msgpack.packb(mine), False)
            ]
            floors = [max(column) for column in zip(*everyone)]
            if all(theirs == floors for theirs in everyone):
                break

        digest = hashlib.sha256(f"{listing} {floors}".encode()).hexdigest()[:12]
        self._text = f"program {digest} of {len(requests)} collectives"
        actions = executor.checked("record", lambda: self._prepare(dispatcher, levels, floors))
        executor.agree(self._text)
        self._actions = actions

    def _prepare(
        self, dispatcher: Dispatcher, levels: Sequence[int], shared: Sequence[int]
    ) -> list[Callable[[], object]]:
        executor = dispatcher.executor
        grouped: dict[int, list[Any]] = {0: []}
        for level, step in zip(levels, self._steps):
            grouped.setdefault(level, []).append(step.work)

        def checked(run: Callable[[], bool]) -> Callable[[], object]:
            return lambda: run() or executor.disagree(self._text)

        self._check = checked(Prepared(executor, Request(self._text), "0").run)
        self._captured = []
        actions: list[Callable[[], object]] = []
        for level, works in sorted(grouped.items()):
            requests = [work for work in works if isinstance(work, Request)]
            if requests or level == 0:  # the first is the check, before anything is written
                together = Request(self._text, unique=True)
                together.copies = [task for request in requests for task in request.copies]
                together.tasks = [task for request in requests for task in request.tasks]
                parts = [
                    Prepared(executor, part, str(level), level == 0 and not i)
                    for i, part in enumerate(together.by_device())
                ]
                actions += [checked(part.run) for part in parts]
                self._captured += [part.work for part in parts if part.work]
            for work in works:
                if isinstance(work, Message):
                    actions.append(lambda work=work: executor.message(work))  # type: ignore[misc]
                    if self._gpu:
                        self._captured.append(executor.router.unchecked_message(work, dispatcher.world.rank))
                elif not isinstance(work, Request):
                    actions.append(work.run)
                    self._captured.append(work.run)
        return actions

    def _play(self) -> None:
        assert self._actions is not None
        if self._graph:
            if self._dispatcher is None:
                return self._graph.launch()
            self._check()
            return self._dispatcher.executor.router.launch(self._graph)
        for action in self._actions:
            action()
        # The first run has paired the messages and let NCCL connect, which it cannot do under capture.
        if self._gpu:
            self._graph = streams.Graph(self._gpu, self._captured)
            if self._dispatcher:
                self._dispatcher.executor.router.hold(self._graph)

    def _ready(self) -> None:
        if self._actions is None:
            raise errors.Error("the program's recording has not ended, or it failed")
        if RECORDERS and recording.current():
            raise TypeError("a program's run cannot be recorded")

    def run(self) -> None:
        """Make the recorded calls, on the arrays' present contents."""
        self._ready()
        if self._dispatcher is None:
            return self._play()
        self._dispatcher.in_turn(self._play)

    def start(self) -> Handle:
        """`run()` in the background."""
        self._ready()
        job = streams.carried(
            [a for step in self._steps for a in step.reads] if not self._gpu else [self._gpu], self._play
        )
        if self._dispatcher:
            return self._dispatcher.start("program", lambda: job)
        worker = Worker("numbacoll-program")
        handle = Handle(None, worker.submit(job))
        worker.close(0)
        return handle


@contextlib.contextmanager
def recorded(dispatcher: Dispatcher | None) -> Iterator[Program]:
    if recording.current():
        raise TypeError("record() cannot be recorded; this thread is recording already")
    program = Program(dispatcher)
    RECORDERS[threading.get_ident()] = Recorder(dispatcher, program._steps)
    try:
        try:
            yield program
        finally:
            del RECORDERS[threading.get_ident()]
    except Exception as error:
        if dispatcher:
            with contextlib.suppress(errors.Error), dispatcher.turn():
                dispatcher.executor.refuse("record", error)
        raise
    with dispatcher.turn() if dispatcher else contextlib.nullcontext():
        program._compile()


def record() -> contextlib.AbstractContextManager[Program]:
    """Record this thread's elementwise calls into a program, instead of running them."""
    return recorded(None)
