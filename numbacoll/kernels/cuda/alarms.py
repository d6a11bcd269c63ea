"""`Alarm`: a word of the host's memory, in which a kernel reports that a user's function has raised."""

import ctypes
import functools
import os
from collections.abc import Callable, Container
from typing import Any

from ...arrays import gpu

_PORTABLE_AND_MAPPED = 3  # for cudaHostAlloc; with unified addresses, the GPU then takes the same pointer

_names: list[str] = []  # a function's number is 1 more than its index
_of_devices: dict[int, "Alarm"] = {}
_spare: list[int] = []  # the addresses of closed ones

# A child has neither that memory nor the GPU.
os.register_at_fork(after_in_child=_of_devices.clear)
os.register_at_fork(after_in_child=_spare.clear)


@functools.cache
def number_of(function: Callable[..., Any]) -> int:
    _names.append(name := function.__name__)
    return _names.index(name) + 1


class Alarm:
    """The host reads it without waiting for the GPU. Its memory is never freed, since that would wait."""

    def __init__(self, device: int) -> None:
        try:
            self.address = _spare.pop()
        except IndexError:
            with gpu.selected(device):
                self.address = gpu.cuda().runtime.hostAlloc(8, _PORTABLE_AND_MAPPED)
        self.device, self.word = device, ctypes.c_int64.from_address(self.address)
        self.word.value, self.is_armed = 0, False  # it is armed once a kernel has been given it

    def check(self) -> None:
        """Raise a `RuntimeError` if it has gone off, and set it back."""
        if number := self.word.value:
            self.word.value = 0
            raise RuntimeError(
                f"the function {_names[number - 1]} raised an exception in an earlier call on "
                f"cuda:{self.device}, such as for an index or an integer that is out of bounds; the elements "
                "for which it did are undefined"
            )

    def close(self) -> None:
        """Let another one have its memory, once no kernel that has it can still run."""
        _spare.append(self.address)


def of_device(device: int) -> Alarm:
    """Give the one that all elementwise calls on that GPU share."""
    return _of_devices.get(device) or _of_devices.setdefault(device, Alarm(device))


def check_all() -> None:
    for alarm in list(_of_devices.values()):
        alarm.check()


def finish_all(but_for: Container[int]) -> None:
    """Wait for each GPU that has been given a user's function, but for those, and check all."""
    for alarm in list(_of_devices.values()):
        if alarm.is_armed and alarm.device not in but_for:
            with gpu.selected(alarm.device):
                gpu.cuda().runtime.deviceSynchronize()
    check_all()
