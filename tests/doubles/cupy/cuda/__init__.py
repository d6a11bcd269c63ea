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
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else runtime.streamCreateWithFlags(runtime.streamNonBlocking)

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)

    def __enter__(self):
        self._before, _current.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _current.stream = self._before


_null = Stream(null=True)


def get_current_stream(device_id=-1):
    return getattr(_current, "stream", _null)
