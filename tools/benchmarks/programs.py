"""Whole steps of programs, computing included, each written as its library's users would write it."""

from typing import Any

import numpy as np

from .patterns import Workload, is_ours, mpi

PARTICLES, KEYS, LAYERS, WIDTH, BATCH = 1000, 10_000, 30, 128, 16


def _total(comm: Any, value: float) -> float:
    """For the checks. Both libraries spell it alike."""
    return comm.allreduce(float(value))


def particle_migration(comm: Any) -> Workload:
    """Ranks own slabs of a periodic line. Particles move, and those that leave go to their new owner."""
    rank, size, rng = comm.rank, 2, np.random.default_rng(comm.rank)
    state = {"particles": np.column_stack([rank + rng.random(PARTICLES), rng.normal(size=(PARTICLES, 5))])}
    weight = _total(comm, state["particles"][:, 2].sum())

    def ours(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(comm.alltoallv(parts))

    def theirs(parts: list[np.ndarray]) -> np.ndarray:
        sent, received = np.array([part.size for part in parts]), np.empty(size, int)
        comm.Alltoall(sent, received)
        arrived = np.empty((received.sum() // 6, 6))
        comm.Alltoallv([np.concatenate(parts), sent], [arrived, received])
        return arrived

    def their_largest(value: float) -> float:
        comm.Allreduce(mpi_module.IN_PLACE, box := np.array(value), mpi_module.MAX)
        return float(box)

    mpi_module = None if is_ours(comm) else mpi()
    exchange, largest = (
        (ours, lambda v: comm.allreduce(v, "max")) if is_ours(comm) else (theirs, their_largest)
    )

    def step() -> None:
        particles = state["particles"]
        time_step = 0.2 / largest(float(np.abs(particles[:, 1]).max()))
        particles[:, 0] = (particles[:, 0] + time_step * particles[:, 1]) % size
        owners = particles[:, 0].astype(int)
        state["particles"] = exchange([particles[owners == other] for other in range(size)])

    def is_right() -> bool:
        step()
        particles = state["particles"]
        count, kept = _total(comm, len(particles)), _total(comm, particles[:, 2].sum())
        return count == size * PARTICLES and np.isclose(kept, weight) and (particles[:, 0] // 1 == rank).all()

    return Workload(step, is_right)


def sample_sort(comm: Any) -> Workload:
    rank, size = comm.rank, 2
    inputs = [[np.random.default_rng([turn, r]).random(KEYS) for r in range(size)] for turn in range(8)]

    def cuts(keys: np.ndarray, samples: np.ndarray) -> np.ndarray:
        return np.searchsorted(keys, np.sort(samples, axis=None)[samples.shape[1] :: samples.shape[1]])

    def ours(keys: np.ndarray) -> np.ndarray:
        samples = comm.allgather(keys[:: KEYS // 32])
        edges = [0, *cuts(keys, samples).tolist(), KEYS]
        return np.concatenate(comm.alltoallv([keys[edges[r] : edges[r + 1]] for r in range(size)]))

    def theirs(keys: np.ndarray) -> np.ndarray:
        mine = keys[:: KEYS // 32].copy()
        comm.Allgather(mine, samples := np.empty((size, mine.size)))
        edges = [0, *cuts(keys, samples).tolist(), KEYS]
        sent, received = np.array([edges[r + 1] - edges[r] for r in range(size)]), np.empty(size, int)
        comm.Alltoall(sent, received)
        comm.Alltoallv([keys, sent], [arrived := np.empty(received.sum()), received])
        return arrived

    exchange = ours if is_ours(comm) else theirs

    def run() -> list[np.ndarray]:
        return [np.sort(exchange(np.sort(everyone[rank]))) for everyone in inputs]

    def is_right() -> bool:
        results = run()
        totals = [_total(comm, len(mine)) for mine in results]
        wanted = (np.sort(np.concatenate(everyone)) for everyone in inputs)
        parts = (keys[-len(mine) :] if rank else keys[: len(mine)] for keys, mine in zip(wanted, results))
        return totals == [size * KEYS] * len(inputs) and all(map(np.array_equal, parts, results))

    return Workload(run, is_right, len(inputs))


def training_step(comm: Any) -> Workload:
    """Forward, backward, the average of 60 gradient tensors, and the optimiser's step."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [part for _ in range(LAYERS) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers)
    parameters = list(model.parameters())
    optimiser = torch.optim.SGD(parameters, lr=0.01, foreach=True)
    x, y = torch.randn(2, BATCH, WIDTH, generator=torch.Generator().manual_seed(comm.rank))

    def theirs(gradients: list[Any]) -> None:
        for gradient in gradients:
            comm.Allreduce(in_place, gradient.numpy())
        torch._foreach_div_(gradients, 2)

    in_place = None if is_ours(comm) else mpi().IN_PLACE
    average = (lambda gradients: comm.allreduce(gradients, "avg")) if is_ours(comm) else theirs

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        average([parameter.grad for parameter in parameters])
        optimiser.step()

    def is_right() -> bool:
        """The ranks have different data, so their weights stay equal only if every gradient was averaged."""
        step()
        mine = sum(float(parameter.detach().double().abs().sum()) for parameter in parameters)
        return _total(comm, mine) == 2 * mine

    return Workload(step, is_right)


PROGRAMS = {
    "A particle-migration step, 1,000 particles a rank": particle_migration,
    "A sample sort, 10,000 keys a rank": sample_sort,
    "A PyTorch training step with 60 gradient tensors": training_step,
}
