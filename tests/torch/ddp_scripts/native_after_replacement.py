"""A Loop on three ranks. Rank 0 dies in iteration 2, and in iteration 4 rank 1 sends to the option
`receiver`."""

import os
import signal

import reknit
import torch
import torch.distributed as dist
from steering import LIFE, OPTIONS, note

dist.init_process_group("reknit")
rank = dist.get_rank()
note("started", rank)
model = reknit.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters())
for iteration in reknit.Loop(optimizer=optimizer).iterations(6):
    if (rank, iteration, LIFE) == (0, 2, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    if (rank, iteration) == (1, 4):
        dist.send(torch.tensor([7.0]), OPTIONS["receiver"])
    if (rank, iteration) == (OPTIONS["receiver"], 4):
        dist.recv(value := torch.empty(1), 1)
        note("received", value.item())
