"""A Loop script with every kind of per-rank state, which signals itself at the given points.

`faults` is a list of [rank, point]. Each fires once, in whichever process reaches it first. The
script reads its rank once, and ends by noting a digest of everything that the rank holds.
"""

import contextlib
import hashlib
import os
import random
import signal

import numpy as np
import reknit
import torch
import torch.distributed as dist
from steering import FOLDER, OPTIONS, note, place
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, RandomSampler

EPOCH_COUNT, SAMPLE_COUNT, BATCH_SIZE = OPTIONS.get("epochs", 3), 48, 4
ACCUMULATION = OPTIONS.get("accumulation", 1)
DEVICE = reknit.device() if OPTIONS.get("cuda") else torch.device("cpu")


def reach(point):
    place(point)
    marker = FOLDER / f"fired {RANK} {point}"
    if [RANK, point] in OPTIONS.get("faults", []) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), getattr(signal, OPTIONS.get("signal", "SIGKILL")))


class AugmentedPoints(Dataset):
    def __init__(self):
        self.points = torch.randn(SAMPLE_COUNT, 4, generator=torch.Generator().manual_seed(0))
        self.noise_scale = 0.1

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        if not torch.utils.data.get_worker_info():
            note("loaded", loop.epoch)
        noise = torch.randn(4) + random.random() + np.random.rand()
        return self.points[index] + self.noise_scale * noise


class Counter(nn.Module):
    """Its state is in no tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.temperature = [0], 1.0

    def forward(self, x):
        self.calls[0] += self.training
        return x * self.temperature + 0.001 * self.calls[0]

    def get_extra_state(self):
        return self.calls[0]

    def set_extra_state(self, state):
        self.calls[0] = state


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), Counter())
        self.last = nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.first(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: reach(f"backward {loop.iteration}"))
        return self.last(hidden)


def compute_loss(x):
    x = x.to(DEVICE)
    return (model(x + 0.01 * own_generator.normal()) - x).square().mean()


def train_batch(x):
    iteration = loop.iteration
    is_update = iteration % ACCUMULATION == 0
    if OPTIONS.get("zeroes_first") and (iteration - 1) % ACCUMULATION == 0:
        optimizer.zero_grad()
    reach(f"forward {iteration}")
    scale = torch.tensor(RANK + random.random(), device=DEVICE)
    dist.all_reduce(scale)
    reach(f"all_reduce {iteration}")
    synchronises = is_update or OPTIONS.get("always_synchronises")
    with contextlib.nullcontext() if synchronises else model.no_sync():
        loss = compute_loss(x) * (scale + epoch_offset) / WORLD_SIZE
        loss.backward()
    loop.state["loss_sum"] += loss.item()
    reach(f"commit {iteration}")
    if is_update:
        optimizer.step()
        scheduler.step()
        average.update_parameters(model.module)
        if not OPTIONS.get("zeroes_first"):
            optimizer.zero_grad()
    reach(f"update {iteration}")


@torch.no_grad()
def evaluate():
    model.eval()
    loss = compute_loss(dataset.points[RANK::WORLD_SIZE])
    reach(f"evaluation {loop.epoch}")
    dist.all_reduce(loss)
    loop.state["history"].append([loss.item(), loop.state["loss_sum"]])
    model.module.first[3].temperature *= 0.9
    dataset.noise_scale *= 0.9


def get_batches():
    worker_count = OPTIONS.get("loader_processes", 0)
    if OPTIONS.get("source") == "dataset":
        return loop.batches(dataset, BATCH_SIZE, num_workers=worker_count)
    if OPTIONS.get("source") == "sampler":
        return loop.batches(dataset, BATCH_SIZE, sampler=random_sampler, num_workers=worker_count)
    sampler.set_epoch(loop.epoch)
    return loop.batches(DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=worker_count))


def compute_digest():
    tensors = [*model.parameters(), *model.buffers(), *average.parameters(), *average.buffers()]
    tensors += [t for p in model.parameters() for _, t in sorted(optimizer.state[p].items())]
    tensors += [torch.rand(1), torch.rand(1, device=DEVICE)]
    values = [loop.state, random.random(), np.random.rand(), own_generator.normal()]
    data = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data + repr(values).encode()).hexdigest()


dist.init_process_group("reknit")
RANK, WORLD_SIZE = dist.get_rank(), dist.get_world_size()
note("started", RANK, WORLD_SIZE)
note("pid", os.getpid())
torch.manual_seed(RANK)
random.seed(RANK)
np.random.seed(RANK)
own_generator = np.random.default_rng(RANK)
dataset = AugmentedPoints()
sampler = DistributedSampler(dataset)
random_sampler = RandomSampler(
    dataset, num_samples=16, generator=torch.Generator().manual_seed(RANK)
)
model = reknit.DistributedDataParallel(
    Network().to(DEVICE), broadcast_buffers=OPTIONS.get("broadcast_buffers", True)
)
reach("wrapped")
average = AveragedModel(model.module)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, OPTIONS.get("schedule_steps", 100))
loop = reknit.Loop(optimizer=optimizer, scheduler=scheduler, average=average)
loop.state["history"] = []

for epoch in loop.epochs(EPOCH_COUNT):
    model.train()
    loop.state["loss_sum"] = 0.0
    epoch_offset = torch.rand(()).item()
    with torch.no_grad():
        model.module.last.weight *= 0.9
    reach(f"epoch {epoch}")
    for batch in get_batches():
        train_batch(batch)
    evaluate()

reach("save")
assert (dist.get_rank(), dist.get_world_size()) == (RANK, WORLD_SIZE)
(FOLDER / f"digest {RANK}").write_text(compute_digest())
