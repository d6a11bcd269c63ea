"""Ranks' output on one screen: whole lines with their rank, and progress bars as they are drawn."""

from collections.abc import Callable

_LONGEST_LINE = 1 << 20

Write = Callable[[bool, bytes], None]  # whether it is for stderr, and the bytes


class Screen:
    def __init__(self, write: Write) -> None:
        self._write = write
        self._pending: dict[tuple[int, bool], bytes] = {}
        self._bar: tuple[int, bool] | None = None  # whose unfinished line the cursor is on
        self._bar_length = 0

    def feed(self, rank: int, is_error: bool, data: bytes) -> None:
        """Take a rank's output. No data means the end of that stream."""
        source = rank, is_error
        *lines, rest = (self._pending.pop(source, b"") + data).split(b"\n")
        if rest and (not data or len(rest) > _LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        for line in lines:
            self._show(source, line, is_whole=True)
        if b"\r" in rest:  # each carriage return starts the line again
            rest = rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :]
            self._show(source, rest, is_whole=False)
        self._pending[source] = rest

    def _show(self, source: tuple[int, bool], line: bytes, is_whole: bool) -> None:
        text = b"[%d] %s" % (source[0], line.rstrip(b"\r").rpartition(b"\r")[2])
        if self._bar and (self._bar == source or (not is_whole and self._bar[1] == source[1])):
            text = b"\r" + text.ljust(self._bar_length)
        elif self._bar:
            self._write(self._bar[1], b"\n")
        self._bar, self._bar_length = None if is_whole else source, len(text.strip(b"\r "))
        self._write(source[1], text + b"\n" if is_whole else text)
