"""The objects that a state may hold: random generators, and whatever has `state_dict`."""

import collections
import contextlib
import random
import sys
from collections.abc import Container
from typing import Any

import numpy as np


class Adapter:
    """It serves any object with `state_dict` and `load_state_dict`."""

    can_make = False  # so a newcomer must start with an object to load the state into

    def get(self, x: Any) -> Any:
        return x.state_dict()

    def put(self, x: Any, state: Any) -> None:
        x.load_state_dict(state)

    def make(self, state: Any) -> Any:
        raise NotImplementedError

    def may_differ(self, x: Any) -> Container[int]:
        """Give the addresses of the object's tensors that need not be the same on all ranks."""
        return ()

    def forget_step(self, x: Any) -> None:
        """Undo what a step that did not count has left outside the object's state."""


class _Module(Adapter):
    def put(self, x: Any, state: Any) -> None:
        state = collections.OrderedDict(state)
        state._metadata = getattr(x.state_dict(), "_metadata", None)  # the layers' versions
        x.load_state_dict(state)

    def may_differ(self, x: Any) -> Container[int]:
        return {buffer.data_ptr() for buffer in x.buffers()}

    def forget_step(self, x: Any) -> None:
        for parameter in x.parameters():
            if parameter.grad is not None and parameter.grad._base is not None:  # a part of a flat buffer
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None


class _BitGenerator(Adapter):
    can_make = True

    def get(self, x: Any) -> Any:
        seed = x.seed_seq  # which `spawn` counts in
        return {"bits": x.state, "seed": seed.state if isinstance(seed, np.random.SeedSequence) else None}

    def put(self, x: Any, state: Any) -> None:
        x.__setstate__((state["bits"], state["seed"] and np.random.SeedSequence(**state["seed"])))

    def make(self, state: Any) -> Any:
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        return kinds[state["bits"]["bit_generator"]]()


class _Generator(_BitGenerator):
    def get(self, x: Any) -> Any:
        return super().get(x.bit_generator)

    def put(self, x: Any, state: Any) -> None:
        super().put(x.bit_generator, state)

    def make(self, state: Any) -> Any:
        return np.random.Generator(super().make(state))


class _RandomState(_BitGenerator):
    def get(self, x: Any) -> Any:
        return {"bits": x.get_state(legacy=False)}

    def put(self, x: Any, state: Any) -> None:
        x.set_state(state["bits"])

    def make(self, state: Any) -> Any:
        return np.random.RandomState(super().make(state))


class _Random(Adapter):
    can_make = True

    def get(self, x: Any) -> Any:
        return x.getstate()

    def put(self, x: Any, state: Any) -> None:
        x.setstate(state)

    def make(self, state: Any) -> Any:
        return random.Random()


class _TorchGenerator(Adapter):
    can_make = True

    def get(self, x: Any) -> Any:
        return {"device": x.device.type, "bits": x.get_state()}

    def put(self, x: Any, state: Any) -> None:
        x.set_state(state["bits"])

    def make(self, state: Any) -> Any:
        import torch

        return torch.Generator(state["device"])


# Checkpoints hold these names.
ADAPTERS = {
    "state_dict": Adapter(),
    "torch.nn.Module": _Module(),
    "torch.Generator": _TorchGenerator(),
    "numpy.random.Generator": _Generator(),
    "numpy.random.BitGenerator": _BitGenerator(),
    "numpy.random.RandomState": _RandomState(),
    "random.Random": _Random(),
}


def adapter_for(x: Any) -> str | None:
    for name in ADAPTERS:
        module, _, kind = name.rpartition(".")
        with contextlib.suppress(KeyError):
            if isinstance(x, getattr(sys.modules[module], kind)):
                return name
    has_both = all(callable(getattr(x, name, None)) for name in ("state_dict", "load_state_dict"))
    return "state_dict" if has_both and not isinstance(x, type) else None
