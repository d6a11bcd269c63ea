"""The tracker's key-value store, as a `torch.distributed.Store`."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Sequence
from typing import Any

from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import ProtocolError, Refused

from .. import errors

try:
    import torch.distributed
except ImportError as error:
    raise errors.missing_extra("Gloo and the Store adapter need PyTorch", "gloo") from error

_FOR_EVER = 1e9  # seconds


def _bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


_clones: list["Store"] = []  # PyTorch does not keep a Python store alive


@contextlib.contextmanager
def _as_pytorchs() -> Iterator[None]:
    """Raise what PyTorch's stores raise, which its barriers catch in order to try again."""
    try:
        yield
    except Refused as error:
        raise torch.distributed.DistStoreError(str(error)) from None
    except (OSError, ProtocolError) as error:
        raise torch.distributed.DistNetworkError(f"the tracker cannot be reached: {error}") from None


class Store(torch.distributed.Store):
    def __init__(self, client: Client, world: bytes) -> None:
        """Wrap a tracker's client that has joined a `world`, whose ranks all see the same keys."""
        super().__init__()
        self._client, self._world = client, world

    def _do(self, action: str, key: str, **arguments: Any) -> Any:
        with _as_pytorchs():
            return self._client.store(action, key, **arguments)

    def _deadline(self, timeout: datetime.timedelta | None) -> float:
        """Give the end of a wait. As in PyTorch, a timeout of 0 means none."""
        return time.monotonic() + (
            (self.timeout if timeout is None else timeout).total_seconds() or _FOR_EVER
        )

    def _get(self, key: str, deadline: float) -> bytes:
        with _as_pytorchs():
            return self._client.get(key, max(0, deadline - time.monotonic()))

    def set(self, key: str, value: Any) -> None:
        self._do("set", key, value=_bytes(value))

    def get(self, key: str) -> bytes:
        return self._get(key, self._deadline(None))

    def multi_set(self, keys: Sequence[str], values: Sequence[Any]) -> None:
        for key, value in list(zip(keys, values, strict=True)):
            self.set(key, value)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        deadline = self._deadline(None)
        return [self._get(key, deadline) for key in keys]

    def add(self, key: str, amount: int) -> int:
        return self._do("add", key, amount=amount)

    def append(self, key: str, value: Any) -> None:
        self._do("append", key, value=_bytes(value))

    def compare_set(self, key: str, expected: Any, value: Any) -> bytes:
        return self._do("compare_set", key, expected=_bytes(expected), value=_bytes(value))

    def delete_key(self, key: str) -> bool:
        return self._do("delete", key)

    def num_keys(self) -> int:
        return self._do("count", "")

    def list_keys(self) -> list[str]:
        return self._do("list", "")

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._do("has", key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        deadline = self._deadline(timeout)
        for key in keys:
            self._get(key, deadline)

    def queue_push(self, key: str, value: Any) -> None:
        self._do("push", key, value=_bytes(value))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        deadline = self._deadline(None)
        while (value := self._do("pop", key)) is None:
            if not block:
                raise torch.distributed.QueueEmptyError(f"queue {key!r} is empty")
            self._get(key, deadline)
        return value

    def queue_len(self, key: str) -> int:
        return self._do("length", key)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        """Give a store with the same keys and a connection of its own, for another thread to wait in."""
        with _as_pytorchs():
            _clones.append(other := Store(self._client.sharing_the_store(self._world), self._world))
        other.set_timeout(self.timeout)
        return other

    def close(self) -> None:
        """Close its connection, and those of all clones of its job's store in this process."""
        self._client.close()
        for other in [other for other in _clones if other._world == self._world]:
            other._client.close()
            _clones.remove(other)

    # PyTorch's C++ side looks these up under its own names. It passes on neither `list_keys` nor queues.
    deleteKey, getNumKeys = delete_key, num_keys
