"""beside_ddp.py FILE DEVICE STEPS SHARES [RANK]: one training, by reknit.Job or as a rank of DDP.

It saves the first step's gradients and the last state.
"""

import sys

import reknit
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

SHARE = 8
file, device, steps, shares, *rank = *sys.argv[1:3], *map(int, sys.argv[3:])
torch.backends.cudnn.deterministic = True
if not rank:
    reknit.init()
torch.manual_seed(5)
images, labels = (
    torch.randn(steps * shares * SHARE, 1, 6, 6, device=device),
    torch.randint(3, (steps * shares * SHARE,), device=device),
)
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
saved = {}


def update():
    for name, parameter in model.named_parameters():
        saved.setdefault(f"gradient of {name}", parameter.grad.clone())
    optimizer.step()
    optimizer.zero_grad()


if rank:
    dist.init_process_group("gloo", f"file://{file}.store", rank=rank[0], world_size=shares)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for x, y in list(zip(images.split(SHARE), labels.split(SHARE), strict=True))[rank[0] :: shares]:
        nn.functional.cross_entropy(wrapped(x), y).backward()
        update()
    if rank == [0]:
        save_file(saved | model.state_dict(), file)
    dist.barrier()
    dist.destroy_process_group()
else:
    job = reknit.Job(model=model, optimizer=optimizer)
    data = torch.utils.data.TensorDataset(images, labels)
    for step in job.steps(data, shares * SHARE, shares, epochs=1, shuffle=False):
        for x, y in step:
            nn.functional.cross_entropy(model(x), y).backward()
        update()
    job.once("save", lambda: save_file(saved | model.state_dict(), file))
