"""The user's folder `~/.numbacoll`, which only they can read, and which a cluster's hosts often share."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import RendezvousError

SECRET = "~/.numbacoll/secret"


def _path(name: str) -> Path:
    return Path(SECRET).expanduser().with_name(name)


@contextlib.contextmanager
def _draft(text: str) -> Iterator[str]:
    (folder := _path("draft").parent).mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
        print(text, file=draft, flush=True)
        os.fsync(draft.fileno())
        yield draft.name


def secret() -> str:
    """Give the user's secret, and make it on first use. Of ranks that do so at once, one wins."""
    try:
        if not (path := _path("secret")).exists():
            with _draft(secrets.token_hex(32)) as draft, contextlib.suppress(FileExistsError):
                os.link(draft, path)
        text, about = path.read_text("utf-8-sig").strip(), path.stat()
    except (OSError, RuntimeError, UnicodeError) as error:
        raise RendezvousError(
            f"cannot keep a secret in {SECRET}: {error}; set NUMBACOLL_TOKEN on all hosts"
        ) from error
    if about.st_mode & 0o077 or not text:
        problem = "can be read or written by other users" if text else "is empty"
        raise RendezvousError(f"{SECRET} {problem}; delete it, and a new one is made")
    return text


@contextlib.contextmanager
def noting(name: str, text: str) -> Iterator[None]:
    """Keep a note for the other hosts until the block ends, if the folder can be written."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError, RuntimeError), _draft(text) as draft:
            _path(name).unlink(missing_ok=True)
            os.link(draft, _path(name))
            cleanup.callback(_path(name).unlink, missing_ok=True)
        yield


def note(name: str) -> str:
    """Give another host's note, or none. Listing the folder makes NFS look again."""
    with contextlib.suppress(OSError, RuntimeError):
        if name in os.listdir(_path(name).parent):
            return _path(name).read_text()
    return ""
