"""`python -m numbacoll_tracker`."""

from .cli import main

main()
