"""Reads a checkpoint's state: a rank's rows of it, or all of it in a plain process."""

import importlib.util
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numbacoll_tracker.protocol import plain

from ..errors import CheckpointError
from ..state import libraries, rows
from ..state.outline import Export, Fitting
from . import files
from .directory import checkpoints_in
from .files import CheckpointReader

_MODULES = {"Torch": "torch", "Jax": "jax"}


def read_rows(
    reader: CheckpointReader, entry: int, counts: Sequence[int], start: int, target: np.ndarray
) -> None:
    """Fill the target with a sharded entry's rows from `start` on. `counts` has those of each part."""
    for rank, (first, count) in enumerate(zip(itertools.accumulate(counts, initial=0), counts)):
        low, high = max(start, first), min(start + len(target), first + count)
        if low < high:
            reader.read_rows(rank, entry, low - first, target[low - start : high - start])


def _installed(library: str) -> str:
    return library if library in _MODULES and importlib.util.find_spec(_MODULES[library]) else "NumPy"


def _entries(export: Export) -> dict[Any, Any]:
    for entry in export.outline["arrays"]:
        entry["library"] = _installed(entry["library"])
    return Fitting(export, None, None).snapshot.restore(False)


def _load(reader: CheckpointReader) -> dict[Any, Any]:
    state = _entries(reader.export(files.SHARED))
    if reader.parts:
        state |= _entries(reader.export(files.part_name(0)))
    for entry, (name, counts) in enumerate(zip(reader.index["program"]["sharded"], zip(*reader.counts()))):
        spec = rows.spec_from(state[name], sum(counts))
        read_rows(reader, entry, counts, 0, whole := np.empty(spec.shape, spec.dtype))
        state[name] = libraries.from_host(whole, spec._replace(library=_installed(spec.library)), None)
    return state


def load_checkpoint(directory: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read the latest checkpoint that `elastic` has written, with no job. That one may still be running.

    Args:
        directory: What `elastic` was given as its `checkpoint`.

    Returns:
        The state, on the host. Sharded entries are whole, and local ones are rank 0's. An object with
        `state_dict` is given as that.

    Raises:
        CheckpointError: If there is none, or it is damaged, cut short or of a later format.

    Example:
        model.load_state_dict(nc.load_checkpoint("checkpoints")["model"])
    """
    path = Path(directory).expanduser()
    while True:
        try:
            found = checkpoints_in(path)
        except OSError as error:
            raise CheckpointError(
                f"there is no checkpoint in {plain(str(path))}: {error.strerror}"
            ) from error
        if not found:
            raise CheckpointError(f"there is no checkpoint in {plain(str(path))}")
        try:
            return _load(CheckpointReader(found[-1]))
        except CheckpointError:
            if found[-1].exists():  # otherwise its job has just replaced it
                raise
