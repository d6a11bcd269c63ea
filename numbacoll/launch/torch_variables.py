"""The variables that `torch.distributed` reads, as `numbacoll run` sets them."""

import os
import socket


def reserve_port() -> socket.socket:
    """Reserve a port for the store of PyTorch's rank 0, which may listen there.

    While this is open, nothing else gets it.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("", 0))
    return reserved


def of_job(size: int, local_size: int, host: str, port: int) -> dict[str, str]:
    """Give the variables that all ranks of a job share. The user's own choice of a store stands.

    The role tells these variables from torchrun's.
    """
    store = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
    sizes = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(local_size), "ROLE_NAME": "numbacoll"}
    return sizes | {name: os.environ.get(name, value) for name, value in store.items()}


def of_rank(rank: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
