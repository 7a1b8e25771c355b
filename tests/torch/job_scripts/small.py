"""The small job that most scripts vary. Importing it builds it."""

import cues
import reknit
import torch
from torch import nn
from torch.utils.data import TensorDataset

SAMPLES = 100

if cues.CUES.get("alone"):
    reknit.init(seed=3, job_file=cues.FOLDER / "job.yaml", directory=cues.FOLDER / "run")
else:
    reknit.init(seed=3)
inputs = torch.randn(SAMPLES, 6)
data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
cues.announce()


def loss_of(batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def steps(job, source=data, **options):
    options = {"batch_size": 22, "shares": 4, "steps": 12} | options
    return job.steps(source, **options)


def compute(step):
    for batch in step:
        loss = loss_of(batch)
        loss.backward()
        step.log(loss=loss)
        cues.in_share(step)


def update(step):
    optimizer.step()
    optimizer.zero_grad()
    cues.in_update(step)


def train(job, source=data, **options):
    for step in steps(job, source, **options):
        compute(step)
        update(step)


def new_job(**objects):
    return reknit.Job(model=model, optimizer=optimizer, **objects)
