"""The files of a checkpoint. `docs/checkpoints.md` has their format, which later releases must still read."""

import contextlib
import errno
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from numbacoll_tracker.protocol import plain
from numbacoll_tracker.release import __version__

from ..errors import CheckpointError
from ..pyobjects import serialization
from ..state.libraries import bytes_of
from ..state.outline import Export

FORMAT = 1
MANIFEST, SHARED, FINISHED = "manifest.json", "shared.npz", "finished"
_BLOCK_BYTES = 4 << 20  # of rows in one array, which is read whole since it has one checksum

Label = list[Any]  # the step, and what tells this checkpoint from any other of that step


def part_name(rank: int) -> str:
    return f"rank-{rank}.npz"


@contextlib.contextmanager
def durable(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that has its name only once all of it is on the disk."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Give the dtype that the file has. One that NumPy alone could not read back is stored as raw bytes."""
    is_own = dtype.type.__module__ == "numpy" and not dtype.names
    return dtype if is_own else np.dtype(f"V{dtype.itemsize}")


def _write_archive(path: Path, index: dict[str, Any], arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write what `np.savez` would, but with no copy, and so without holding the GIL for long."""
    encoded = np.frombuffer(serialization.pack(index), np.uint8)
    with durable(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (("index", encoded), *arrays):
            header = {"descr": _stored_dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_2_0(member, header)
                member.write(bytes_of(array).data)


def _numbered(export: Export) -> list[tuple[str, np.ndarray]]:
    return [(f"array-{index}", array) for index, array in enumerate(export.arrays)]


def manifest(label: Label, parts: int) -> bytes:
    fields = {"format": FORMAT, "release": __version__, "step": label[0], "id": label[1], "parts": parts}
    return json.dumps(fields).encode() + b"\n"


def write_shared(folder: Path, label: Label, parts: int, export: Export, program: dict[str, Any]) -> None:
    index = {"label": label, "parts": parts, "program": program, "outline": export.outline}
    _write_archive(folder / SHARED, index, _numbered(export))


def write_part(folder: Path, label: Label, rank: int, local: Export, rows: Sequence[np.ndarray]) -> None:
    lengths = [max(1, _BLOCK_BYTES // max(1, x.itemsize * math.prod(x.shape[1:]))) for x in rows]
    blocks = [
        (f"rows-{entry}-{start // length}", x[start : start + length])
        for entry, (x, length) in enumerate(zip(rows, lengths))
        for start in range(0, len(x), length)
    ]
    index = {"label": label, "rank": rank, "outline": local.outline, "counts": list(map(len, rows))}
    _write_archive(folder / part_name(rank), index | {"block_rows": lengths}, [*_numbered(local), *blocks])


class CheckpointReader:
    """It reads one checkpoint, and raises `CheckpointError` for any part of it that is not as written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._checking(MANIFEST):
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] > FORMAT:
                raise self.refusal(
                    f"has format {fields['format']}, from numbacoll {plain(str(fields.get('release')))}, "
                    f"and this release reads up to format {FORMAT}"
                )
            self.label, self.parts = [fields["step"], fields["id"]], int(fields["parts"])
        with self._archive(SHARED) as (_, self.index):
            if self.index["parts"] != self.parts:
                raise ValueError(f"it is of {self.index['parts']} parts, and the manifest has {self.parts}")
        self.is_finished = (folder / FINISHED).exists()

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint {plain(str(self.folder))} {reason}; it is left as it is")

    @contextlib.contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except FileNotFoundError:
            raise self.refusal(f"is cut short: it lacks {name}") from None
        except Exception as error:  # a zip file's and an array's headers have many ways to be wrong
            is_damage = (
                not isinstance(error, OSError | MemoryError) or getattr(error, "errno", 0) == errno.EINVAL
            )
            problem = "is damaged or cut short" if is_damage else "cannot be read"
            raise self.refusal(
                f"{problem}: {name}: {plain(str(error)[:200]) or type(error).__name__}"
            ) from error

    @contextlib.contextmanager
    def _archive(self, name: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
        with self._checking(name), zipfile.ZipFile(self.folder / name) as archive:
            index = serialization.unpack(_member(archive, "index").data)
            if index["label"] != self.label or name not in (SHARED, part_name(index.get("rank"))):
                raise ValueError("it belongs to another checkpoint, or another rank")
            yield archive, index

    def export(self, name: str) -> Export:
        """Read the shared entries, or a rank's local ones."""
        with self._archive(name) as (archive, index):
            entries = enumerate(index["outline"]["arrays"])
            return Export(index["outline"], [_array(archive, f"array-{i}", entry) for i, entry in entries])

    def counts(self) -> list[list[int]]:
        """Give for each part the rows that it has of each sharded entry."""
        found = []
        for rank in range(self.parts):
            with self._archive(part_name(rank)) as (_, index):
                found.append(index["counts"])
        return found

    def read_rows(self, rank: int, entry: int, start: int, target: np.ndarray) -> None:
        """Fill the target with a part's rows from `start` on, with one block of memory to spare."""
        with self._archive(part_name(rank)) as (archive, index):
            length, end = index["block_rows"][entry], start + len(target)
            for first in range(start - start % length, end, length):
                shape = [min(length, index["counts"][entry] - first), *target.shape[1:]]
                block = _array(
                    archive, f"rows-{entry}-{first // length}", {"shape": shape, "dtype": target.dtype}
                )
                low, high = max(start, first), min(end, first + length)
                target[low - start : high - start] = block[low - first : high - first]


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # the checksum is compared only at the end
            raise ValueError(f"{name} is longer than its header says")
        return array


def _array(archive: zipfile.ZipFile, name: str, entry: Mapping[str, Any]) -> np.ndarray:
    array = _member(archive, name)
    if (list(array.shape), array.dtype) != (entry["shape"], _stored_dtype(entry["dtype"])):
        raise ValueError(f"{name} is not what the index says")
    return array.view(entry["dtype"])
