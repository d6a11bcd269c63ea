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


def of_job(size: int, local_size: int, node: int, nodes: int, host: str, port: int) -> dict[str, str]:
    """Give the variables that all ranks of a host share. The user's own choice of a store stands.

    The role tells these variables from torchrun's.
    """
    numbers = {"WORLD_SIZE": size, "ROLE_WORLD_SIZE": size, "LOCAL_WORLD_SIZE": local_size}
    numbers |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": nodes}
    store = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
    own = {"ROLE_NAME": "numbacoll", "TORCHELASTIC_USE_AGENT_STORE": "False"}
    own |= {name: os.environ.get(name, value) for name, value in store.items()}
    return own | {name: str(number) for name, number in numbers.items()}


def of_attempt(job: str, restarts: int, max_restarts: int) -> dict[str, str]:
    counts = {"TORCHELASTIC_RESTART_COUNT": str(restarts), "TORCHELASTIC_MAX_RESTARTS": str(max_restarts)}
    return counts | {"TORCHELASTIC_RUN_ID": job}


def of_rank(rank: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
