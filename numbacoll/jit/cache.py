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

from numbacoll_tracker.release import __version__

from . import builds, sources

# The modules whose every line may change all machine code, and those that may change a kernel's.
_COMPILER = tuple(
    f"jit.{name}" for name in ("compiler", "declarations", "intrinsics", "linker", "numba_types", "structs")
)
_KERNELS = (
    "numerics",
    "kernels.cuda",
    *(
        f"kernels.cpu.{name}"
        for name in ("access", "catalogue", "frames", "loops", "quantization", "wire_formats")
    ),
)
# Numba's settings that do not change the code.
_IDLE_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING", "NUMBA_CACHE", "NUMBA_CUDA", "NUMBA_DISABLE_JIT")
_STALE_SECONDS = 14 * 86_400
_NOTICE_SECONDS = 2.0
_LOCK_SECONDS = 10.0  # whoever holds an entry for longer may be stopped, so compile it too


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBACOLL_CACHE_DIR") or Path(home, "numbacoll"))


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _hash_of(modules: tuple[str, ...]) -> str:
    texts = [
        s.text
        for name, s in sorted(sources.BY_MODULE.items())
        if name.removeprefix("numbacoll.").startswith(modules)
    ]
    return hashlib.sha256(b"".join(texts)).hexdigest()


@functools.cache
def of_kernels() -> str:
    """Give what a kernel's key must hold beside its formula."""
    return _hash_of(_KERNELS)


@functools.cache
def _generation() -> str:
    hashed = hashlib.sha256(f"{sys.version} {__version__} {builds.NAME} {_hash_of(_COMPILER)}".encode())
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
    """Give this generation's folder, and mark it as in use.

    The first to use a generation removes the stale ones.
    """
    folder = root / _generation()
    with contextlib.suppress(OSError):
        os.utime(folder) if folder.exists() else _prune(root)
    return folder


def _prune(root: Path) -> None:
    """Remove stale generations, but only what has the cache's own names, since the user may keep other things
    there.
    """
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


def _for_others_to_read(path: str, flags: int) -> int:
    """Open a file that only this user may write, and others read if the umask allows."""
    return os.open(path, flags, 0o644)


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        with open(
            draft := path.with_suffix(f".{os.urandom(8).hex()}"), "xb", opener=_for_others_to_read
        ) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(draft, path)


def _make(folder: Path) -> None:
    for one in (folder.parent, folder):
        one.mkdir(0o755, parents=True, exist_ok=True)


def why_unwritable() -> str | None:
    """Say why the cache cannot be filled, if that is so."""
    try:
        _make(folder := _folder(directory()))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"the cache {directory()} cannot be written ({error.strerror}); set NUMBACOLL_CACHE_DIR"
    return None


def summary() -> str:
    entries = [path for path in _folder(directory()).glob("*") if not path.suffix]
    return (
        f"{directory()}, {len(entries)} functions in {sum(path.stat().st_size for path in entries) >> 10} KiB"
    )


class _Notice:
    """Explains a slow first call on standard error, once."""

    seconds, is_given = 0.0, False

    @classmethod
    def count(cls, seconds: float) -> None:
        cls.seconds += seconds
        if cls.seconds >= _NOTICE_SECONDS and not cls.is_given:
            cls.is_given, problem = True, why_unwritable()
            advice = (
                f"every run will, since {problem}" if problem else "`numbacoll compile` does so in advance"
            )
            print(f"numbacoll: compiling on first use; {advice}", file=sys.stderr, flush=True)


def keep_quiet() -> None:
    _Notice.is_given = True


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Lock an entry, so that of many ranks that start cold at once, one compiles and the others wait."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that cannot be written is no cache
            _make(path.parent)
            lock = stack.enter_context(open(path.with_suffix(".lock"), "w", opener=_for_others_to_read))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Give the code stored under `key`, which must name the target too. It is built now if there is none."""
    path = _folder(directory()) / digest(key)
    if (code := _read(path)) is None:
        began = time.monotonic()
        with _turn(path):
            if (code := _read(path)) is None:
                code = build()
                _write(path, code)
        _Notice.count(time.monotonic() - began)
    return code
