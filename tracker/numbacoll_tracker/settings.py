"""What a user chooses about the connections between hosts."""

import numbers
import os
from typing import Any, NamedTuple

SILENCE_SECONDS = 10.0
LEAST_SILENCE, MOST_SILENCE = 2, 86_400
_WORDS = (
    {"": None}
    | dict.fromkeys(("1", "true", "yes", "on"), True)
    | dict.fromkeys(("0", "false", "no", "off"), False)
)


class NetworkSettings(NamedTuple):
    encrypt: bool | None = None  # with None, only between hosts
    silence: float = SILENCE_SECONDS  # after which a silent host or path has failed

    @classmethod
    def of(cls, encrypt: Any = None, silence: Any = None) -> "NetworkSettings":
        """Check these arguments, and take those that are None from the environment."""
        return cls(_encrypt(encrypt), _silence(silence))

    def encrypts(self, is_between_hosts: bool) -> bool:
        return is_between_hosts if self.encrypt is None else self.encrypt


def _encrypt(given: Any) -> bool | None:
    if given is not None:
        if not isinstance(given, bool):
            raise TypeError(f"encrypt must be True, False or None, not {given!r:.80}")
        return given
    if (word := os.environ.get("NUMBACOLL_ENCRYPT", "").strip().lower()) not in _WORDS:
        raise ValueError(f"NUMBACOLL_ENCRYPT must be 1, 0 or empty, not {word!r:.80}")
    return _WORDS[word]


def _silence(given: Any) -> float:
    name = "NUMBACOLL_SILENCE" if given is None else "silence"
    if not isinstance(given, numbers.Real | None):
        raise TypeError(f"silence must be a number of seconds, not {given!r:.80}")
    value: Any = os.environ.get(name) or SILENCE_SECONDS if given is None else given
    try:
        if LEAST_SILENCE <= (seconds := float(value)) <= MOST_SILENCE:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{name} must be from {LEAST_SILENCE} to {MOST_SILENCE} seconds, not {value!r:.80}")
