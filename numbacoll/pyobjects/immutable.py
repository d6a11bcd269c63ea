"""Other libraries' arrays that may not be written. A call gives its result as a new one."""

import sys
from collections.abc import Callable
from typing import Any

from ..arrays.device import CPU
from ..buffers.buffer import Buffer
from ..buffers.views import device_of
from ..jit.functions import callback
from .describe import raise_not_writeable


def _maker_for(buffer: Buffer) -> Callable[[Any], Any] | None:
    given = buffer.given.value
    if hasattr(given, "__array_namespace__"):
        library = given.__array_namespace__()
        if device_of(buffer)[0] != CPU:
            return library.from_dlpack
        return lambda result: library.asarray(result, device=given.device)
    if isinstance(given, bytes | memoryview):
        return bytes if isinstance(given, bytes) else memoryview
    library, _, _ = type(given).__module__.partition(".")
    maker = {"pyarrow": "array", "tensorflow": "convert_to_tensor"}.get(library)
    return getattr(sys.modules[library], maker) if maker else None


@callback
def maker_for(buffer: Buffer) -> Any:
    """Give the function that turns a NumPy or CuPy array into one of this buffer's kind."""
    return _maker_for(buffer) or raise_not_writeable(buffer)
