"""A PyTorch model whose gradients are averaged where they lie, with no torch.distributed.

    numbacoll run -n 2 examples/pytorch_gradients.py

The data are those of train_digits.py.
"""

import torch

import numbacoll as nc
from train_digits import IMAGES, LABELS, TEST, batches

images, labels = torch.from_numpy(IMAGES).double(), torch.from_numpy(LABELS)


def train(comm: nc.Communicator | None) -> torch.nn.Module:
    rank, size = (comm.rank, comm.world_size) if comm else (0, 1)
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if comm:
        comm.broadcast(model.state_dict())
    for epoch in range(10):
        for batch in batches(epoch):
            rows = batch[rank::size]
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
            (loss * size / len(batch)).backward()  # weighted, since the shares may differ by a row
            if comm:
                comm.allreduce([parameter.grad for parameter in model.parameters()], "avg")
            optimizer.step()
    return model


with nc.init() as comm:
    together = train(comm)

if comm.rank == 0:
    print(f"test accuracy {(together(images[TEST]).argmax(dim=1) == labels[TEST]).double().mean():.2%}")
    torch.testing.assert_close(together.state_dict(), train(None).state_dict())
    print("matches the single-process result")
