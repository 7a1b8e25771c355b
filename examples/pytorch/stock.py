"""A torchrun script with two lines changed. It finishes whichever workers die, while one is left.

reknit run examples/pytorch/stock.yaml -- python examples/pytorch/stock.py [FILE TO SAVE TO]
"""

import sys

import reknit
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 4

dist.init_process_group("reknit")

points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(points, (points.norm(dim=1) > 1).long())
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=16, sampler=sampler)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
model = reknit.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    scheduler.step()
    total = loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {total / dist.get_world_size():.3f}")

if dist.get_rank() == 0 and sys.argv[1:]:
    torch.save(model.module.state_dict(), sys.argv[1])
dist.destroy_process_group()
