"""The compile cache: machine code on disk, under a hash of everything that it depends on."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import sources

_SOURCES = (
    *("jit", "numerics", "arrays", "kernels", "control", "transport", "algorithms"),
    *("backends", "fused", "tracing", "calls"),
)
# Numba's settings that do not change the code.
_IDLE_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING", "NUMBA_CACHE", "NUMBA_CUDA", "NUMBA_DISABLE_JIT")
_STALE_SECONDS = 14 * 86_400
_LOCK_SECONDS = 10.0  # whoever holds an entry for longer may be stopped, so compile it too


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBACOLL_CACHE_DIR") or Path(home, "numbacoll"))


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _generation() -> str:
    hashed = hashlib.sha256(sys.version.encode())
    for module, source in sorted(sources.BY_MODULE.items()):
        if module.removeprefix("numbacoll.").startswith(_SOURCES):
            hashed.update(source.text)
    for library in ("numba", "llvmlite"):  # importing Numba to ask would double a warm start
        spec = importlib.util.find_spec(library)
        assert spec and spec.origin
        hashed.update(Path(spec.origin).with_name("_version.py").read_bytes())
    settings = [
        (name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith("NUMBA_") and not name.startswith(_IDLE_SETTINGS)
    ]
    hashed.update(repr(settings).encode())
    with contextlib.suppress(OSError):
        hashed.update(Path(".numba_config.yaml").read_bytes())
    return hashed.hexdigest()[:16]


@functools.cache
def _folder(root: Path) -> Path:
    """This generation's, marked as being in use. The first to use a generation removes the stale ones."""
    folder = root / _generation()
    with contextlib.suppress(OSError):
        os.utime(folder) if folder.exists() else _prune(root)
    return folder


def _prune(root: Path) -> None:
    """Only what has the cache's own names, since the user may keep other things there."""
    for folder in root.glob("[0-9a-f]" * 16):
        if time.time() - folder.stat().st_mtime > _STALE_SECONDS:
            for entry in folder.glob("[0-9a-f]" * 32 + "*"):
                entry.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # the compiler would fail too, and half imported
            raise
        return None
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Of the many ranks that start cold at once, one compiles and the others wait for it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that cannot be written is no cache
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = stack.enter_context(path.with_suffix(".lock").open("w"))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, which must name the target too; built now if there is none."""
    path = _folder(directory()) / digest(key)
    if (code := _read(path)) is None:
        with _turn(path):
            if (code := _read(path)) is None:
                code = build()
                _write(path, code)
    return code
