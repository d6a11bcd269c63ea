"""Makes "numbacoll" a back end of `torch.distributed`. Every `import torch` runs it, so it loads nothing."""

import os
from typing import Any

_NAME = "NUMBACOLL"


class _Plugins(dict[str, Any]):
    """PyTorch's table of plug-ins, in which ours is found but not listed.

    Once any is listed, PyTorch 2.13 leaves a "cpu:gloo" group without its default back end.
    """

    ours: Any

    def __contains__(self, name: object) -> bool:
        return name == _NAME or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name != _NAME:
            raise KeyError(name)
        return self.ours


def _names() -> list[str]:
    """List the back ends that we answer for."""
    others = set(os.environ.get("NUMBACOLL_AS", "").lower().replace(",", " ").split())
    if unknown := others - {"gloo", "mpi4py"}:
        raise ValueError(f"NUMBACOLL_AS may name gloo and mpi4py, but not {unknown.pop()!r}")
    return [_NAME.lower(), *others & {"gloo"}]


def _create(settings: Any, options: Any) -> Any:
    from numbacoll.pytorch.creation import create

    return create(settings, options, _names())


def _take_gloos_place(config: Any) -> None:
    """PyTorch 2.13 makes Gloo by itself, so change the name in what it has parsed."""
    parse = config.__init__

    def parse_with_ours(self: Any, backend: str) -> None:
        parse(self, backend)
        if (names := self.device_backend_map).get("cpu") == "gloo":
            others = {device: name for device, name in names.items() if name != "gloo"}
            self.device_backend_map = {"cpu": _NAME.lower(), **others}

    config.__init__ = parse_with_ours


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or _NAME in dist.Backend._plugins:
        return
    dist.Backend.register_backend(_NAME.lower(), _create, extended_api=True, devices=["cpu"])
    if hasattr(dist.Backend, "_ensure_backend_registered"):  # from 2.14, Gloo is a plug-in too
        for name in _names():  # DDP's C++ would cast a back end of Gloo's type to Gloo's class
            dist.Backend._plugins[name.upper()] = dist.Backend._plugins[_NAME]
            dist.Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.CUSTOM
        return
    plugins = dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    plugins.ours = plugins.pop(_NAME)
    if "gloo" in _names():
        _take_gloos_place(dist.distributed_c10d.BackendConfig)
