"""The `numbacoll` command."""

import click

from .. import __version__
from .bench import bench
from .doctor import doctor
from .run import run
from .status import status


@click.group(commands=[run, status, doctor, bench])
@click.version_option(__version__)
def main() -> None:
    """Collectives and fused elementwise math for NumPy and CuPy arrays."""
