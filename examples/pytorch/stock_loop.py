"""stock.py with a reknit.Loop, so that a dead rank is replaced and a run directory resumes.

reknit run examples/pytorch/stock.yaml -- python examples/pytorch/stock_loop.py [FILE TO SAVE TO]
reknit drill examples/pytorch/stock-drill.yaml -- python examples/pytorch/stock_loop.py
"""

import sys

import reknit
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

EPOCHS = 4

dist.init_process_group("reknit")

points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(points, (points.norm(dim=1) > 1).long())

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
model = reknit.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
loop = reknit.Loop(optimizer=optimizer, scheduler=scheduler)

for epoch in loop.epochs(EPOCHS):
    for x, y in loop.batches(dataset, batch_size=16):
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
