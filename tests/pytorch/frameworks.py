"""Tiny trainings under other frameworks. It takes a name, a back end, and a folder for the weights."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NAME, BACKEND, FOLDER = sys.argv[1:]
RANK = int(os.environ["RANK"])

torch.manual_seed(0)
DATA = TensorDataset(torch.randn(64, 6), torch.randn(64, 2))
NET = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))


def lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = NET

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log_dict({"loss": loss, "rows": len(batch[0]) + RANK}, sync_dist=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    strategy = DDPStrategy(process_group_backend=BACKEND)
    options = {"logger": False, "enable_progress_bar": False, "default_root_dir": FOLDER}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **options)
    trainer.fit(Model(), DataLoader(DATA, 8))
    return NET.state_dict() | trainer.callback_metrics


def accelerate():
    import accelerate

    accelerator, optimizer = accelerate.Accelerator(cpu=True), torch.optim.Adam(NET.parameters(), 0.01)
    model, optimizer, batches = accelerator.prepare(NET, optimizer, DataLoader(DATA, 8, shuffle=True))
    for x, y in batches:
        optimizer.zero_grad()
        accelerator.backward(loss := nn.functional.mse_loss(model(x), y))
        optimizer.step()
    return NET.state_dict() | {"losses": accelerator.gather(loss.detach())}


def trainer():
    import transformers

    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    arguments = transformers.TrainingArguments(
        FOLDER, per_device_train_batch_size=4, max_steps=6, use_cpu=True, ddp_backend=BACKEND, report_to=[]
    )
    (own := transformers.Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)).train()
    return model.state_dict() | {"loss": own.evaluate()["eval_loss"]}


def torchft():
    """Of three replicas, one dies in its third step."""
    import torchft
    from torchft.coordination import LighthouseServer

    from numbacoll.pytorch import TorchftGroup

    meeting = dist.FileStore(f"{FOLDER}/meeting")
    if RANK == 0:
        lighthouse = LighthouseServer("127.0.0.1:0", 2, join_timeout_ms=20_000, heartbeat_timeout_ms=2000)
        meeting.set("lighthouse", lighthouse.address().rpartition(":")[2])
    kind = TorchftGroup if BACKEND == "numbacoll" else torchft.ProcessGroupGloo
    group, store = kind(datetime.timedelta(seconds=20)), dist.TCPStore("127.0.0.1", 0, is_master=True)
    manager = torchft.Manager(
        *(group, NET.load_state_dict, NET.state_dict, 2),
        **{"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port},
        **{"replica_id": str(RANK), "hostname": "127.0.0.1", "init_sync": False},
        lighthouse_addr=f"http://127.0.0.1:{meeting.get('lighthouse').decode()}",
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(NET.parameters(), 0.1))
    meeting.set(f"ready {RANK}", "")
    meeting.wait([f"ready {rank}" for rank in range(3)])
    time.sleep(0.5)  # for the heartbeats, by which the first quorum waits for all three
    while (step := manager.current_step()) < 6:
        optimizer.zero_grad()
        x, y = DATA[8 * step + RANK : 8 * step + RANK + 4]
        nn.functional.mse_loss(NET(x), y).backward()
        if (RANK, step) == (2, 2):
            manager.wait_quorum()
            os._exit(0)
        for work in [manager.allreduce(parameter.grad) for parameter in NET.parameters()]:
            work.wait()
        optimizer.step()
    print("served by", group.getBackendName())
    manager.shutdown()
    group.shutdown()
    return NET.state_dict()


if __name__ == "__main__":
    results = globals()[NAME]()
    torch.save(results, f"{FOLDER}/{RANK}.pt")
    if dist.is_initialized():
        print("served by", dist.group.WORLD._get_backend(torch.device("cpu")).name())
        dist.destroy_process_group()
