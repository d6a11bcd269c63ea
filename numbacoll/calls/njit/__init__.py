"""The entry point for users' Numba functions.

Their code fills in the structs of `abi`, and calls `context.enter`.
"""


def register() -> None:
    """Tell Numba of our types.

    Every program that uses Numba runs this entry point, so it does not load the engine.
    """
    from . import aliases, methods  # noqa: F401
