import threading

from . import driver, runtime

__all__ = ["Device", "Stream", "driver", "get_current_stream", "runtime"]

_current = threading.local()


class Device:
    def __init__(self, device=None):
        self.id = device

    def use(self):
        runtime.setDevice(self.id)

    def __enter__(self):
        self._before = runtime.getDevice()
        self.use()

    def __exit__(self, *_):
        runtime.setDevice(self._before)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr = 0 if null else 2 if ptds else runtime.streamCreateWithFlags(int(non_blocking))

    def __del__(self, destroy=runtime.streamDestroy):
        if self.ptr > 2:
            destroy(self.ptr)

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)

    def __enter__(self):
        vars(_current).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        _current.stack.pop()


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream(device_id=-1):
    return (getattr(_current, "stack", None) or [Stream.null])[-1]
