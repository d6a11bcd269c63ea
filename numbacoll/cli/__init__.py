"""The `numbacoll` command."""

import importlib

import click

from .. import __version__

_COMMANDS = ["bench", "compile", "doctor", "report", "run", "status"]


class _Commands(click.Group):
    """Only the command that is used is imported, so `run` starts its ranks without loading the engine."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Collectives and fused elementwise math for NumPy and CuPy arrays."""
