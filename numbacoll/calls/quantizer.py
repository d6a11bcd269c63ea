"""`Quantizer`: what a user passes as `compress`. It keeps the residuals of one array or nest."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..jit.structs import Words, round_up
from ..kernels.cpu.wire_formats import BITS, BLOCK, wire_format
from ..numerics import dtypes
from ..numerics.dtypes import DType


class ArrayForm(NamedTuple):
    path: str
    dtype: DType
    shape: tuple[int, ...]


Grouping = Sequence[Sequence[ArrayForm]]  # a call's arrays, by the step that takes them


def _difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Describe the first path at which two tables of descriptions differ."""
    path = next((path for path in {**ours, **theirs} if ours.get(path) != theirs.get(path)), None)
    return path and f"{path} was {ours.get(path, 'absent')}, and is now {theirs.get(path, 'absent')}"


def _described(grouping: Grouping) -> dict[str, str]:
    return {form.path: f"{form.dtype}{list(form.shape)}" for forms in grouping for form in forms}


def _shapes(residuals: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {path: f"of shape {residual.shape}" for path, residual in residuals.items()}


class Quantizer:
    """Compresses a sum or an average of floats between hosts, to 8 or 4 bits for each element.

    It serves one array or nest. What rounding drops in one call is added to the next, so errors do not pile
    up over many steps. All ranks get the same bits, which are not the defined value.

    Args:
        bits: 8 or 4, the same on every rank.

    Example:
        codec = nc.Quantizer(bits=4)
        for step in range(steps):
            comm.allreduce(gradient, "avg", compress=codec)
    """

    def __init__(self, bits: int = 8) -> None:
        try:
            self._bits = operator.index(bits)
        except TypeError:
            raise TypeError(f"bits must be an integer, not {type(bits).__name__}") from None
        if self._bits not in BITS:
            raise ValueError(f"bits must be 8 or 4, not {bits}")
        self._residuals: dict[str, np.ndarray] = {}  # by path; once it has a grouping, views of that's memory
        self._grouping: Grouping = []
        self._is_settled = False  # it takes no other arrays
        # For the binder: by a call's signature, each step's wire format and residual, with what keeps those.
        self._tables: dict[int, tuple[Words, list[np.ndarray]]] = {}

    @property
    def bits(self) -> int:
        return self._bits

    def __repr__(self) -> str:
        return f"Quantizer(bits={self._bits})"

    def state_dict(self) -> dict[str, Any]:
        """Give the bits, and a copy of what this rank has yet to add to each array, by the array's path."""
        return {"bits": self._bits, "residuals": {path: own.copy() for path, own in self._residuals.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` has given.

        Raises:
            ValueError: If it is not such a state, or is for other bits or other arrays. Nothing changes then.
        """
        if not isinstance(state, Mapping) or not isinstance(state.get("residuals"), Mapping):
            raise ValueError("the state must be what a Quantizer's state_dict() has given")
        if state.get("bits") != self._bits:
            raise ValueError(f"the state is of a Quantizer with bits={state.get('bits')!r}, not {self._bits}")
        given = {str(path): np.asarray(own).copy() for path, own in state["residuals"].items()}
        for path, own in given.items():
            if own.dtype.kind != "f" or not np.isfinite(own).all():
                raise ValueError(f"the state's residual of {path} must have finite floats")
        difference = _difference(_shapes(self._residuals), _shapes(given))
        if given and difference and self._is_settled:
            raise ValueError(f"the state is for other arrays than this Quantizer serves: {difference}")
        if self._grouping and not (given and difference):  # in place, for programs that have recorded it
            for path, own in self._residuals.items():
                own[...] = given.get(path, 0)
        else:
            self._residuals, self._grouping, self._tables = given, [], {}
        self._is_settled = bool(given)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantizer.__init__(self, state["bits"])
        self.load_state_dict(state)

    def _table_for(self, signature: int, grouping: Grouping) -> tuple[Words, list[np.ndarray]]:
        """Take on a call's arrays, or raise if it serves others."""
        forms = [form for group in grouping for form in group]
        if self._grouping:
            difference = _difference(_described(self._grouping), _described(grouping))
        else:
            difference = _difference(_shapes(self._residuals), {f.path: f"of shape {f.shape}" for f in forms})
        if difference and self._is_settled:
            raise ValueError(f"a Quantizer serves one array or nest, so make another for this: {difference}")
        if difference or not self._grouping:
            self._tables = {signature: self._allocate(grouping, {} if difference else self._residuals)}
        return self._tables.setdefault(signature, next(iter(self._tables.values())))

    def _allocate(self, grouping: Grouping, old: Mapping[str, np.ndarray]) -> tuple[Words, list[np.ndarray]]:
        words, memory, residuals = list[int](), [], {}
        for forms in grouping:
            dtype, sizes = dtypes.widened(forms[0].dtype), [math.prod(form.shape) for form in forms]
            memory.append(flat := np.zeros(round_up(sum(sizes), BLOCK), dtype))
            words += wire_format(self._bits, dtype).address, flat.ctypes.data
            for form, part in zip(forms, np.split(flat, np.cumsum(sizes))):
                residuals[form.path] = part.reshape(form.shape)
                if form.path in old:
                    residuals[form.path][...] = old[form.path]
        self._residuals, self._grouping = residuals, grouping
        return Words.of(words), memory

    def _forget_if_unused(self) -> None:
        """Let the next call have other arrays, after one that the ranks have disagreed on."""
        self._is_settled = any(own.any() for own in self._residuals.values())
