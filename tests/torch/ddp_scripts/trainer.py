"""A training script in several of the shapes that people write, for tests to disturb.

Every gradient of `tally` is 2 to the power of the worker's first rank, so its mean shows who
counted. With `joiners`, it trains until that many replacements are in a group of full size, or
there is a file named `enough`.
"""

import contextlib
import hashlib
import itertools
import os
import random
import signal
from datetime import timedelta

import reknit
import torch
import torch.distributed as dist
from steering import FOLDER, LIFE, OPTIONS, note, place
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAMPLES, BATCH = 48, 4
DEVICE = reknit.device() if OPTIONS.get("cuda") else torch.device("cpu")
STYLE, ACCUMULATES = OPTIONS.get("style"), OPTIONS.get("accumulates", 1)
FIRST_RANK, FULL_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.last, self.tally = nn.Linear(8, 4), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        hidden = self.first(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: place(f"backward {turn}"))
        return self.last(hidden)


def pool_buffers(_state, buffers):
    for buffer in buffers.values():
        dist.all_reduce(buffer, dist.ReduceOp.MAX)


def descend(optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def train_pair(x):
    """As DCGAN does: two backward passes for the critic, and one through both models."""
    critic.zero_grad()
    scaler.scale(critic(x).mean()).backward()
    fake = model(torch.randn_like(x))
    descend(critic_optimizer, -critic(fake.detach()).mean())
    place(f"between {turn}")
    model.zero_grad()
    descend(optimizer, critic(fake).mean())


def train(x, is_last_of_step):
    with contextlib.nullcontext() if is_last_of_step else model.no_sync():
        loss = (model(x) - x).square().mean() + model.module.tally * 2**FIRST_RANK
        scaler.scale(loss).backward()
    if is_last_of_step:
        note("tally", turn, model.module.tally.grad.item())
        scaler.step(optimizer)
        model.zero_grad()


def take_turn(x):
    x = x.to(DEVICE)
    place(f"forward {turn}")
    if (FIRST_RANK, turn) == (1, OPTIONS.get("freezes")):
        note("frozen", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
    is_last_of_step = turn % ACCUMULATES == 0
    train_pair(x) if STYLE == "gan" else train(x, is_last_of_step)
    if is_last_of_step:
        scaler.update()
        scheduler.step()
    place(f"all_reduce {turn}")
    count = torch.ones((), device=DEVICE)
    dist.all_reduce(count)
    assert count == dist.get_world_size()


def is_enough():
    dist.all_gather_object(votes := [None] * FULL_SIZE, (LIFE, (FOLDER / "enough").exists()))
    lives, is_told = zip(*votes, strict=True)
    has_joiners = sum(lives) >= OPTIONS.get("joiners", float("inf"))
    return any(is_told) or (has_joiners and len(lives) == FULL_SIZE)


@torch.inference_mode()
def evaluate(name):
    """On one rank, through the wrapper, and leaving it in eval mode."""
    if dist.get_rank() == 0 and not OPTIONS.get("hook"):
        model.eval()
        model(points.to(DEVICE))
        place(name)


def digest():
    optimizers = [optimizer, critic_optimizer] if STYLE == "gan" else [optimizer]
    tensors = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    tensors += [t for each in optimizers for state in each.state.values() for t in state.values()]
    text = repr(
        [scheduler.state_dict(), scaler.state_dict(), optimizer.param_groups[0]["lr"], token]
    )
    parts = sorted(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(parts) + text.encode()).hexdigest()


dist.init_process_group("reknit", timeout=timedelta(seconds=OPTIONS.get("timeout", 600)))
reknit.on_change(lambda rank, size: note("change", rank, size))
note("began", dist.get_rank(), FIRST_RANK, dist.get_world_size())
token = [0 if OPTIONS.get("is_repeatable") else random.random()]
dist.broadcast_object_list(token)
dist.barrier()

points = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(torch.arange(SAMPLES), points)
torch.manual_seed(FIRST_RANK + 100 * LIFE)
model = reknit.DistributedDataParallel(Net().to(DEVICE), [DEVICE] if OPTIONS.get("cuda") else None)
note("wrapped", model.module.last.bias.tolist())
place("wrapped")
if OPTIONS.get("hook"):
    model._register_buffer_comm_hook(None, pool_buffers)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
scaler = torch.amp.GradScaler(
    DEVICE.type, 4.0, 1.01, growth_interval=3, enabled="scales" in OPTIONS
)
critic_optimizer = None
if STYLE == "gan":
    critic = reknit.DistributedDataParallel(nn.Linear(4, 1).to(DEVICE))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 0.01)

loop = None
if STYLE:
    loop = reknit.Loop(o=optimizer, c=critic_optimizer, scheduler=scheduler, scaler=scaler)
epochs = (
    10**6
    if "joiners" in OPTIONS
    else int(reknit.setting("custom.epochs") or OPTIONS.get("epochs", 2))
)
evaluate("first evaluation")

if STYLE == "iterations":
    for number in loop.iterations(epochs):
        turn = number + 1
        if not number:
            note("first", model.module.last.bias.tolist())
        model.train()
        take_turn(torch.randn(BATCH, 4))
        evaluate(f"evaluation {turn}")
        if is_enough():
            break
else:
    sampler, turns = DistributedSampler(dataset), itertools.count(1)
    for epoch in loop.epochs(epochs) if loop else range(epochs):
        sampler.set_epoch(epoch)
        optimizer.param_groups[0]["weight_decay"] += 0.01
        dist.barrier()
        if loop:
            with torch.device("meta"):  # the order must not depend on the default device
                batches = loop.batches(dataset, BATCH, num_workers=OPTIONS.get("loaders", 0))
        else:
            batches = DataLoader(dataset, BATCH, sampler=sampler)
        for samples, x in batches:
            turn = loop.iteration if loop else next(turns)
            note("samples", epoch, turn, samples.tolist())
            model.train()
            take_turn(x)
        evaluate(f"evaluation {epoch}")
        if is_enough():
            break

place("end")
dist.barrier()
note("ended", dist.get_rank(), dist.get_world_size(), digest())
dist.destroy_process_group()
