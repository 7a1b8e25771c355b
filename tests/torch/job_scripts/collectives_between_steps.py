"""A Job that calls torch.distributed. Worker 0 kills itself after step 3.

With an argument, the others continue to step until its replacement has joined.
"""

import os
import signal
import sys

import pytest
import reknit
import torch
import torch.distributed as dist
from torch.distributed import all_gather_object as gather_objects
from torch.distributed import init_process_group

reknit.init()
init_process_group("reknit")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
job = reknit.Job(model=model, optimizer=optimizer)
final_worker_count = 2 if sys.argv[1:] else 1
for step in job.steps(torch.utils.data.TensorDataset(torch.ones(24, 1)), 4, 2, epochs=10**6):
    for (inputs,) in step:
        model(inputs).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step.number == 3 and os.environ["REKNIT_RUN_WORKER"] == "worker-0-0":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(worker_count := torch.ones(()))
    gather_objects(ranks := [None, None], dist.get_rank())
    assert ranks == list(range(int(worker_count)))
    assert step.number > 3 or worker_count == (1 if step.number == 3 else 2)
    with pytest.raises(reknit.Error, match="no send and recv"):
        dist.isend(worker_count, 1 - dist.get_rank())
    if step.number >= 6 and worker_count == final_worker_count:
        break
