"""An ordinary DistributedDataParallel program. One word picks its back end.

    numbacoll run -n 2 examples/pytorch_ddp.py
    torchrun --nproc-per-node 2 examples/pytorch_ddp.py --backend gloo

The data are those of train_digits.py.
"""

import argparse
import time

import torch
import torch.distributed as dist

from train_digits import IMAGES, LABELS, TEST, batches

images, labels = torch.from_numpy(IMAGES).double(), torch.from_numpy(LABELS)


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10)).double()


def train(model: torch.nn.Module, rank: int, size: int) -> float:
    """It gives the seconds that it took."""
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), time.perf_counter()
    for epoch in range(10):
        for batch in batches(epoch):
            rows = batch[rank::size]
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
            (loss * size / len(batch)).backward()  # weighted, since the shares may differ by a row
            optimizer.step()
    return time.perf_counter() - began


parser = argparse.ArgumentParser()
parser.add_argument("--backend", choices=["numbacoll", "gloo"], default="numbacoll")
dist.init_process_group(parser.parse_args().backend)
rank, together = dist.get_rank(), new_model()
seconds = train(torch.nn.parallel.DistributedDataParallel(together), rank, dist.get_world_size())

if rank == 0:
    accuracy = (together(images[TEST]).argmax(dim=1) == labels[TEST]).double().mean()
    print(f"test accuracy {accuracy:.2%} after {seconds:.2f} s on {dist.get_backend()}")
    train(alone := new_model(), 0, 1)
    torch.testing.assert_close(together.state_dict(), alone.state_dict())
    print("matches the single-process result")
dist.destroy_process_group()
