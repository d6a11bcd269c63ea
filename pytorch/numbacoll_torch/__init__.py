"""Makes "numbacoll" a back end of `torch.distributed`. Every `import torch` runs it, so it loads nothing."""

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


def _create(settings: Any, options: Any) -> Any:
    from numbacoll.pytorch.group import Group

    return Group(settings)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(_NAME.lower(), _create, extended_api=True, devices=["cpu"])
        plugins = dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        plugins.ours = plugins.pop(_NAME)
