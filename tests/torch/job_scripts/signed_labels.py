"""Trains on augmented samples whose labels have the sign in custom.sign."""

import reknit
import torch

reknit.init(seed=1)
SIGN = float(reknit.setting("custom.sign"))


class Samples:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index / 64 + torch.rand(1), torch.tensor([SIGN * index])


model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
job = reknit.Job(model=model, optimizer=optimizer)
for step in job.steps(Samples(), batch_size=8, shares=2):
    for inputs, labels in step:
        (model(inputs) - labels).abs().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
