import ctypes
import itertools
import os
import queue
import threading
import traceback
import types

import numpy as np

eventDisableTiming = 2
streamNonBlocking = 1
streamCaptureModeRelaxed = 2

contexts = set()  # the devices on which this process has one
graph_launches = 0

_thread = threading.local()
_handles = itertools.count(16)
_lanes, _objects, _allocations = {}, {}, []
_lock = threading.RLock()


class _Graph:
    def __init__(self, jobs=(), users=()):
        self.jobs, self.users = list(jobs), set(users)


class _Lane:
    """A stream. The legacy one is in order with every other of its device, but for the non-blocking ones."""

    def __init__(self, kind):
        self.kind, self.device, self.capture = kind, getDevice(), None
        self._jobs, self._reached = queue.SimpleQueue(), None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            earlier, job, reached = self._jobs.get()
            for other in earlier:
                other.wait()
            try:
                job()
            except Exception:
                traceback.print_exc()
                os._exit(70)
            reached.set()

    def add(self, job):
        with _lock:
            linked = [
                lane for lane in list(_lanes.values()) if {self.kind, lane.kind} == {"legacy", "blocking"}
            ]
            earlier = [lane._reached for lane in linked if lane.device == self.device and lane._reached]
            self._reached = threading.Event()
            self._jobs.put((earlier, job, self._reached))
            return self._reached


def _use_context():
    """As in CUDA, nearly any call makes one on the thread's device."""
    contexts.add(getDevice())
    _thread.has_context = True


def lane_of(stream):
    _use_context()
    if stream > 2:
        if stream not in _lanes or _lanes[stream].device != getDevice():
            raise RuntimeError(
                "cudaErrorInvalidResourceHandle: the stream is destroyed, or on another device"
            )
        return _lanes[stream]
    key = getDevice(), threading.current_thread() if stream == 2 else None
    with _lock:
        if key not in _lanes:
            _lanes[key] = _Lane("blocking" if stream == 2 else "legacy")
        return _lanes[key]


def enqueue(stream, job, users=()):
    """A graph that captures the job holds on to its `users`."""
    lane = lane_of(stream)
    if lane.capture:
        lane.capture.jobs.append(job)
        lane.capture.users.update(users)
    else:
        lane.add(job)


def register(thing):
    _objects[handle := next(_handles)] = thing
    return handle


def is_in_a_graph(user):
    return any(isinstance(thing, _Graph) and user in thing.users for thing in list(_objects.values()))


def allocate(size):
    raw = np.full(size + 256, 0xAB, np.uint8)
    _allocations.append((raw, getDevice()))
    return raw[-raw.ctypes.data % 256 :][:size]


def pointerGetAttributes(ptr):
    (device,) = (device for raw, device in _allocations if 0 <= ptr - raw.ctypes.data < raw.size)
    return types.SimpleNamespace(device=device)


def getDeviceCount():
    if not (count := int(os.environ.get("DOUBLE_GPUS", "8"))):
        raise RuntimeError("cudaErrorInsufficientDriver")
    return count


def getDevice():
    return getattr(_thread, "device", 0)


def setDevice(device):
    assert 0 <= device < getDeviceCount()
    _thread.device = device
    _use_context()


def deviceGetAttribute(attrib, device):
    return {75: 9, 76: 0}[attrib]


def deviceGetPCIBusId(device):
    return f"0000:{device:02}:00.0"


def streamCreateWithFlags(flags):
    _use_context()
    _lanes[handle := next(_handles)] = _Lane("non-blocking" if flags & streamNonBlocking else "blocking")
    return handle


def streamCreateWithPriority(flags, priority):
    return streamCreateWithFlags(flags)


def memcpyAsync(dst, src, size, kind, stream):
    enqueue(stream, lambda: ctypes.memmove(dst, src, size))


def streamDestroy(stream):
    _lanes[object()] = _lanes.pop(stream)  # its work goes on


def _mark(stream):
    assert not lane_of(stream).capture
    return lane_of(stream).add(lambda: None)


def streamSynchronize(stream):
    _mark(stream).wait()


def streamWaitEvent(stream, event, flags=0):
    assert not lane_of(stream).capture
    enqueue(stream, _objects[event].wait)


def eventCreateWithFlags(flags):
    _use_context()
    return register(None)


def eventRecord(event, stream):
    assert event in _objects
    _objects[event] = _mark(stream)


def eventQuery(event):
    _use_context()
    return 0 if _objects[event].is_set() else 600


def eventDestroy(event):
    _use_context()
    del _objects[event]


def streamBeginCapture(stream, mode=streamCaptureModeRelaxed):
    assert stream > 1, "the legacy stream cannot capture"
    lane_of(stream).capture = _Graph()


def streamIsCapturing(stream):
    return lane_of(stream).capture is not None


def streamEndCapture(stream):
    lane = lane_of(stream)
    graph, lane.capture = lane.capture, None
    return register(graph)


def graphInstantiate(graph):
    return register(_Graph(_objects[graph].jobs, _objects[graph].users))


def graphDestroy(graph):
    _use_context()
    del _objects[graph]


def graphExecDestroy(graphExec):
    graphDestroy(graphExec)


def graphLaunch(graphExec, stream):
    global graph_launches
    graph_launches += 1
    for job in _objects[graphExec].jobs:
        enqueue(stream, job)


def hostAlloc(size, flags):
    _use_context()
    return _objects[register(np.full(size, 0xAB, np.uint8))].ctypes.data


def deviceSynchronize():
    _use_context()
    for lane in list(_lanes.values()):
        if lane.device == getDevice() and lane._reached:
            lane._reached.wait()
