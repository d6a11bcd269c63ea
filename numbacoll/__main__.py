"""`python -m numbacoll`."""

from .cli import main

main(prog_name="numbacoll")
