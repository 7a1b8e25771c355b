"""A torchrun script that does not import reknit: train_ddp.py WORKLOAD OUTPUT_DIRECTORY [STEP].

Rank 1 is killed in STEP of the first attempt. Each rank writes a hash of its final parameters.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from workloads import WORKLOADS

workload_name, output_directory, *kill_steps = sys.argv[1:]
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# NCCL accepts several ranks on one GPU only if their host ids differ.
os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
torch.use_deterministic_algorithms(True)
torch.cuda.set_device(0)
dist.init_process_group("nccl")
torch.manual_seed(rank)
workload = WORKLOADS[workload_name]()
model = torch.nn.parallel.DistributedDataParallel(workload.model, device_ids=[0])
for step in range(4):
    loss = workload.compute_loss(model, workload.create_batch(2))
    if (rank, attempt) == (1, 0) and str(step) in kill_steps:
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    workload.optimizer.step()
    workload.optimizer.zero_grad()
parameters = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
digest = hashlib.sha256(parameters.cpu().numpy()).hexdigest()
Path(output_directory, f"attempt-{attempt}-rank-{rank}").write_text(digest)
dist.destroy_process_group()
