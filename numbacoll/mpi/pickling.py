"""`MPI.pickle`, which encodes the objects of all methods in lower case."""

import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from .memory import buffer

_THRESHOLD = 256 << 10  # from this size, `dumps_oob` leaves a buffer where it is


class Pickle:
    def __init__(
        self,
        dumps: Callable[..., Any] | None = None,
        loads: Callable[[Any], Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Any = dumps or standard.dumps
        self.loads: Any = loads or standard.loads
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        self._protocol = (
            standard.HIGHEST_PROTOCOL if protocol is None and self._dumps is standard.dumps else protocol
        )

    @property
    def THRESHOLD(self) -> int:
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        data = self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)
        return data if type(data) is bytes else bytes(memoryview(data))

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        """Pickle an object but for its large buffers, which come back beside the pickle, uncopied."""
        large: list[buffer] = []

        def stays_in(own: standard.PickleBuffer) -> bool:
            if is_large := own.raw().nbytes >= self._threshold:
                large.append(buffer(own.raw()))
            return not is_large

        return standard.dumps(obj, standard.HIGHEST_PROTOCOL, buffer_callback=stays_in), large

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return standard.loads(data, buffers=buffers)


pickle = Pickle()
