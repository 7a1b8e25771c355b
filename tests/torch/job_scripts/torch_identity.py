"""Fails if importing reknit, or running a Job, replaces a function or class of PyTorch."""

import sys
import types

import torch
import torch._dynamo  # PyTorch's own optimizers import it, and it patches torch.manual_seed
from torch import nn


def list_callables():
    """Returns every function and class of PyTorch's modules, and every attribute of the classes."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "torch" and isinstance(module, types.ModuleType):
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(value, types.ModuleType):
                    found[module_name, name] = value
                if isinstance(value, type) and value.__module__ == module_name:
                    methods = vars(value).items()
                    found |= {(module_name, name, k): v for k, v in methods if callable(v)}
    return found


def assert_unchanged():
    actual = list_callables()
    assert [name for name, value in expected.items() if actual.get(name) is not value] == []


assert "reknit" not in sys.modules
torch.optim.SGD(nn.Linear(1, 1).parameters())  # which wraps its class's `step`
expected = list_callables()
assert ("torch.distributed", "init_process_group") in expected
assert ("torch.nn.parallel.distributed", "DistributedDataParallel", "__init__") in expected

import reknit  # noqa: E402

assert_unchanged()
reknit.init()
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
job = reknit.Job(model=model, optimizer=optimizer)
dataset = torch.utils.data.TensorDataset(torch.ones(8, 1))
for step in job.steps(dataset, 4, 2, epochs=1, num_workers=1):
    for (inputs,) in step:
        model(inputs).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
job.once("compare", assert_unchanged)
assert_unchanged()
