"""Asserts, from inside a job, what each share and update may count on."""

import random

import cues
import numpy
import reknit
import torch
from torch import nn

reknit.init()
cues.note("threads", torch.get_num_threads())
assert torch.are_deterministic_algorithms_enabled()


def draw():
    return [torch.rand(()).item(), random.random(), numpy.random.rand()]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, torch.tensor(draw(), dtype=torch.float64)


cues.note("draws", ["model", draw()])
model = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
model.register_buffer("shares", torch.tensor(0))
model.register_buffer("untouched", torch.rand(999))
untouched = model.untouched.clone()
torch.backends.cudnn.benchmark = True
job = reknit.Job(model=model)
arguments = {"batch_size": 10, "shares": 4, "epochs": 2, "num_workers": cues.CUES["num_workers"]}
for step in job.steps(Noisy(), **arguments):
    assert not torch.backends.cudnn.benchmark
    cues.note("draws", [f"head {step.number}", draw()])
    cues.note("steps", [step.number, step.steps, step.epoch, step.ends_epoch])
    for indices, noise in step:
        assert model.weight.grad is None and model.shares == step.number - 1
        cues.note("draws", [f"share {step.number}.{step.share}", draw()])
        cues.note("draws", [f"load {step.number}.{step.share}", noise[0].tolist()])
        cues.note("samples", [step.epoch, step.number, step.share, indices.tolist()])
        model.shares += 1
        model(torch.rand(1, 3, 2, 2)).sum().backward()
    cues.note("draws", [f"update {step.number}", draw()])
    for parameter in model.parameters():
        gradient = parameter.grad
        assert gradient.stride() == parameter.stride() and gradient.data_ptr() % 64 == 0
        is_a_copy = gradient.untyped_storage().resizable()
        assert is_a_copy != hasattr(torch.UntypedStorage, "_swap_data_ptr_")
    assert torch.equal(model.untouched, untouched)
cues.note("draws", ["end", draw()])
