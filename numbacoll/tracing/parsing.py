"""The events of a trace, in any form that it is kept in: compressed, piped, or saved again as JSON."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from .file import MAX_LINE

_decode = json.JSONDecoder(parse_constant=int).raw_decode  # so that NaN is an error
_AS_OBJECT = re.compile(r'\s*\{.*?"traceEvents"\s*:\s*(?=\[)', re.DOTALL)
_BETWEEN_EVENTS = re.compile(r"[][,\s]+")
_END_OF_AN_EVENT = re.compile(r"\}\s*,\s*\{|\}\s*\]")
_LONGEST_EVENT = 4 * MAX_LINE  # in characters, however it is indented


class CutShort(Exception):
    pass


def _pieces(file: Any) -> Iterator[str]:
    """Yield its text. A compressed file that is cut short gives what it has."""
    data = gzip.open(file) if file.peek(1).startswith(b"\x1f") else file  # noqa: SIM115
    try:
        encoding = json.detect_encoding(data.peek(4)[:4])
        yield from codecs.iterdecode(iter(data.read1, b""), encoding, "replace")
    except EOFError:
        pass
    except zlib.error as error:
        raise OSError(f"it is damaged: {error}") from error


def _filled(text: str, pieces: Iterator[str]) -> str:
    """Add to a text until it holds any event twice over, or the file has ended."""
    while len(text) < 2 * _LONGEST_EVENT and (piece := next(pieces, "")):
        text += piece
    return text


def events_in(binary: Any) -> Iterator[Any]:
    """Yield them one by one, so that the file's size does not matter. Arrays may follow each other.

    It raises `CutShort` if the last array is not closed, and `ValueError` for what is not JSON.
    """
    pieces = _pieces(binary)
    text, is_open = _filled("", pieces), False
    opening = _AS_OBJECT.match(text)
    at = opening.end() if opening else 0
    while True:
        if len(text) - at < _LONGEST_EVENT < len(text):
            text, at = _filled(text[at:], pieces), 0
        if between := _BETWEEN_EVENTS.match(text, at):
            is_open, at = is_open + between[0].count("[") > between[0].count("]"), between.end()
        elif at == len(text) or (opening and not is_open):
            break
        else:
            try:
                event, at = _decode(text, at)
            except ValueError:
                raise (ValueError if _END_OF_AN_EVENT.search(text, at) else CutShort) from None
            yield event
    if is_open:
        raise CutShort
