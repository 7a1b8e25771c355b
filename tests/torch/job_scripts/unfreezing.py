"""Staged fine-tuning: layers are unfrozen into new parameter groups, and one stays frozen.

With the cue `declares_all`, the same layers have gradient slots from the start. With
`shared_memory_limit`, the base layer is unfrozen too, and its slots exceed that many bytes.
"""

import resource
from pathlib import Path

import cues
import reknit
import torch
from torch import nn

WIDTH = 64


def unfreeze_layer(index):
    optimizer.add_param_group({"params": model[index].requires_grad_(True).parameters()})


def get_slot_bytes():
    """The size of this process's host memory for slots and the result."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "reknit-slots" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


reknit.init()
device = torch.device(cues.CUES.get("device", "cpu"))
base = nn.Linear(WIDTH, 64 * WIDTH).requires_grad_(False)
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)), base).to(device)
optimizer = torch.optim.AdamW(model[3].parameters(), 0.01)
model[:3].requires_grad_(cues.CUES.get("declares_all", False))
steps = reknit.Job(model, optimizer=optimizer).steps(torch.randn(88, WIDTH), 22, 4, steps=12)
model[:3].requires_grad_(False)
if limit := cues.CUES.get("shared_memory_limit"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
cues.announce()
for step in steps:
    if step.number == 6:  # in a head, in the step of the kill
        unfreeze_layer(1)
    for batch in step:
        model(batch.to(device)).tanh().square().mean().backward()
        cues.in_share(step)
    optimizer.step()
    optimizer.zero_grad()
    if step.number in (2, 10):  # before a joiner or a resume, and after
        unfreeze_layer(2 if step.number == 2 else 0)
    if step.number == 3 and limit:
        unfreeze_layer(4)
    cues.note("slot_bytes", [step.number, get_slot_bytes()])
    cues.in_update(step)
