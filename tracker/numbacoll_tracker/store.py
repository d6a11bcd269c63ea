"""The small key-value store that each world has on the tracker. No I/O."""

from collections.abc import Callable

from .protocol import Refused

MAX_KEY = 1 << 10
MAX_VALUE = 1 << 20
MAX_TOTAL = 64 << 20
_ENTRY_COST = 128  # what a dict entry costs beside its bytes, so that tiny entries count too


class Store:
    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self._total = 0
        self._waiters: dict[str, set[Callable[[bytes], None]]] = {}

    def _cost(self, key: str, value: bytes | None) -> int:
        return 0 if value is None else len(key) + len(value) + _ENTRY_COST

    def set(self, key: str, value: bytes) -> bytes:
        check_entry(key, value)
        total = self._total + self._cost(key, value) - self._cost(key, self.values.get(key))
        if total > MAX_TOTAL:
            raise Refused(f"the job's store is past its limit of {MAX_TOTAL} bytes")
        self._total = total
        self.values[key] = value
        for waiter in self._waiters.pop(key, ()):
            waiter(value)
        return value

    def add(self, key: str, amount: int) -> int:
        try:
            count = int(self.values.get(key, b"0")) + amount
        except ValueError:
            raise Refused(f"key {key!r} does not hold a number") from None
        if not -(2**63) <= count < 2**63:
            raise Refused(f"key {key!r} would pass 64 bits")
        self.set(key, b"%d" % count)
        return count

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Set the key if it holds `expected` (empty for a missing key); give what it holds then."""
        if self.values.get(key, b"") == expected:
            return self.set(key, value)
        return self.values.get(key, expected)

    def delete(self, key: str) -> bool:
        value = self.values.pop(key, None)
        self._total -= self._cost(key, value)
        return value is not None

    # A queue's key holds its entries, each after its length, and is absent while it is empty.

    def _entries(self, key: str) -> list[bytes]:
        entries, rest = [], memoryview(self.values.get(key, b""))
        while rest:
            if (end := 4 + int.from_bytes(rest[:4])) > len(rest):
                raise Refused(f"key {key!r} does not hold a queue")
            entries.append(bytes(rest[4:end]))
            rest = rest[end:]
        return entries

    def push(self, key: str, value: bytes) -> None:
        self.set(key, self.values.get(key, b"") + len(value).to_bytes(4) + value)

    def pop(self, key: str) -> bytes | None:
        if not (entries := self._entries(key)):
            return None
        self.set(key, self.values[key][4 + len(entries[0]) :]) if entries[1:] else self.delete(key)
        return entries[0]

    def length(self, key: str) -> int:
        return len(self._entries(key))

    def watch(self, key: str, waiter: Callable[[bytes], None]) -> None:
        check_entry(key, b"")
        if key in self.values:
            waiter(self.values[key])
        else:
            self._waiters.setdefault(key, set()).add(waiter)

    def unwatch(self, key: str, waiter: Callable[[bytes], None]) -> None:
        if key in self._waiters:
            self._waiters[key].discard(waiter)
            if not self._waiters[key]:
                del self._waiters[key]


def check_entry(key: str, value: bytes) -> None:
    if len(key) > MAX_KEY:
        raise Refused(f"a key of {len(key)} characters is past the limit of {MAX_KEY}")
    if len(value) > MAX_VALUE:
        raise Refused(f"a value of {len(value)} bytes is past the limit of {MAX_VALUE}")
