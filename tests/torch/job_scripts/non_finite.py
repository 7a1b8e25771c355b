"""A model with legitimate infinities, whose GradScaler skips steps 3 and 4.

With the cue `nan_step`, that step's update leaves a NaN in `linear.weight`.
"""

import math

import cues
import reknit
import torch
from torch import nn
from torch.utils.data import TensorDataset


class MaskedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 5)
        self.register_buffer("buffer_mask", torch.tensor([0, 0, -math.inf, 0, 0]))
        self.frozen_mask = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.trained_mask = nn.Parameter(torch.tensor([0, 0, 0, 0, -math.inf]))

    def forward(self, inputs):
        return self.linear(inputs) + self.buffer_mask + self.frozen_mask + self.trained_mask


reknit.init(seed=3)
device = reknit.device()
inputs = torch.randn(64, 6)
dataset = TensorDataset(inputs, (inputs[:, 0] > 0).long())
model = MaskedModel().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler(device.type, 1024.0)
job = reknit.Job(model=model, optimizer=optimizer, scaler=scaler)

for step in job.steps(dataset, batch_size=16, shares=2, steps=12):
    for features, labels in step:
        loss = nn.functional.cross_entropy(model(features.to(device)), labels.to(device))
        scaler.scale(loss * (math.inf if step.number in (3, 4) else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    with torch.no_grad():
        if step.number == 2:
            model.frozen_mask[3] = -math.inf
        if step.number == cues.CUES.get("nan_step"):
            model.linear.weight[-1, -1] = math.nan

assert scaler.get_scale() == 256
