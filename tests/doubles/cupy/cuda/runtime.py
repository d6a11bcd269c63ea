import itertools
import os
import queue
import threading
import traceback

eventDisableTiming = 2
streamNonBlocking = 1
streamCaptureModeRelaxed = 2

_thread = threading.local()
_handles = itertools.count(16)
_queues, _captures, _objects = {}, {}, {}
graph_launches = 0


def _serve(jobs):
    while True:
        try:
            jobs.get()()
        except Exception:
            traceback.print_exc()
            os._exit(70)


def enqueue(stream, job, capturable=True):
    if capturable and stream in _captures:
        return _captures[stream].append(job)
    jobs = queue.SimpleQueue()
    if _queues.setdefault(key := stream or ("default", getDevice()), jobs) is jobs:
        threading.Thread(target=_serve, args=(jobs,), daemon=True).start()
    _queues[key].put(job)


def register(thing):
    _objects[handle := next(_handles)] = thing
    return handle


def getDeviceCount():
    return int(os.environ.get("DOUBLE_GPUS", "8"))


def getDevice():
    return getattr(_thread, "device", 0)


def setDevice(device):
    assert 0 <= device < getDeviceCount()
    _thread.device = device


def deviceGetAttribute(attrib, device):
    return {75: 9, 76: 0}[attrib]


def deviceGetPCIBusId(device):
    return f"0000:{device:02}:00.0"


def streamCreateWithFlags(flags):
    return next(_handles)


def streamDestroy(stream):
    assert stream not in _captures


def streamSynchronize(stream):
    enqueue(stream, (reached := threading.Event()).set, capturable=False)
    reached.wait()


def streamWaitEvent(stream, event, flags=0):
    enqueue(stream, _objects[event].wait)


def eventCreateWithFlags(flags):
    return register(threading.Event())


def eventRecord(event, stream):
    assert stream not in _captures
    enqueue(stream, _objects[event].set)


def eventQuery(event):
    return 0 if _objects[event].is_set() else 600


def eventDestroy(event):
    del _objects[event]


def streamBeginCapture(stream, mode=streamCaptureModeRelaxed):
    assert stream, "the default stream cannot capture"
    _captures[stream] = []


def streamEndCapture(stream):
    return register(_captures.pop(stream))


def graphInstantiate(graph):
    return register(list(_objects[graph]))


def graphDestroy(graph):
    del _objects[graph]


def graphExecDestroy(graphExec):
    del _objects[graphExec]


def graphLaunch(graphExec, stream):
    global graph_launches
    graph_launches += 1
    for job in _objects[graphExec]:
        enqueue(stream, job)
