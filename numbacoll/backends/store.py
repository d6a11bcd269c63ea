"""The tracker's key-value store, as a `torch.distributed.Store`."""

import datetime
from collections.abc import Sequence
from typing import Any

from numbacoll_tracker.client import Client

from .. import errors

try:
    import torch.distributed
except ImportError as error:
    raise errors.missing_extra("Gloo and the Store adapter need PyTorch", "gloo") from error


def _bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class Store(torch.distributed.Store):
    def __init__(self, client: Client) -> None:
        """Wrap a tracker's client that has joined a world, whose ranks all see the same keys."""
        super().__init__()
        self._client = client

    def set(self, key: str, value: Any) -> None:
        self._client.store("set", key, value=_bytes(value))

    def get(self, key: str) -> bytes:
        return self._client.get(key, self.timeout.total_seconds())

    def add(self, key: str, amount: int) -> int:
        return self._client.store("add", key, amount=amount)

    def append(self, key: str, value: Any) -> None:
        self._client.store("append", key, value=_bytes(value))

    def compare_set(self, key: str, expected: Any, value: Any) -> bytes:
        return self._client.store("compare_set", key, expected=_bytes(expected), value=_bytes(value))

    def delete_key(self, key: str) -> bool:
        return self._client.store("delete", key)

    def num_keys(self) -> int:
        return self._client.store("count", "")

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._client.store("has", key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self._client.get(key, (timeout or self.timeout).total_seconds())

    # PyTorch's C++ side looks these two up under its own names.
    deleteKey, getNumKeys = delete_key, num_keys
