"""Trains one of bench/gpu/workloads.py with reknit.Job: train_workload.py NAME."""

import sys

import reknit
from workloads import WORKLOADS

reknit.init(seed=7)
workload = WORKLOADS[sys.argv[1]]()
job = reknit.Job(model=workload.model, optimizer=workload.optimizer)
for step in job.steps(lambda _step, _share: workload.create_batch(2), shares=4):
    for batch in step:
        workload.compute_loss(workload.model, batch).backward()
    workload.optimizer.step()
