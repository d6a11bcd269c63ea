"""The door for users' Numba functions. Their code fills in the structs of `abi`, and calls `context.enter`."""


def register() -> None:
    """Numba's entry point. Every program that uses Numba runs it, so it does not load the engine."""
    from . import aliases, methods  # noqa: F401
