"""quantized.py job|wrapper: quantization-aware training with fused and unfused observers.

With one share, or one rank, it is compared bit for bit with plain PyTorch.
"""

import copy
import sys

import cues
import reknit
import torch
from torch import nn
from torch.ao import quantization


def create_network(qconfig_version):
    layers = [nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 18)]
    network = nn.Sequential(quantization.QuantStub(), *layers, nn.Unflatten(1, (2, 3, 3)))
    network.qconfig = quantization.get_default_qat_qconfig("x86", qconfig_version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(network, ["1", "2", "3"]))


def load_batch(step_number, share):
    generator = torch.Generator().manual_seed(step_number * 10 + share)
    return torch.randn(5, 2, 3, 3, generator=generator)


def compute_loss(network, batch):
    return (network(batch) - batch).square().mean()


def set_observers(network, step_number):
    """The unfused observers of the last network start in step 3. All stop after step 10."""
    if step_number in (0, 2):
        for module in network[2].modules():
            if isinstance(module, quantization.FakeQuantize):
                module.enable_observer(step_number == 2)
                module.enable_fake_quant(step_number == 2)
    if step_number == 10:
        network.apply(quantization.disable_observer)


def update_network(network, its_optimizer, step_number):
    its_optimizer.step()
    its_optimizer.zero_grad()
    set_observers(network, step_number)


reknit.init()
model = nn.Sequential(create_network(1), create_network(0), create_network(0))
set_observers(model, 0)
reference = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
share_count = cues.CUES.get("shares", 4)
cues.announce()
if sys.argv[1] == "job":
    job = reknit.Job(model, optimizer=optimizer)
    job.once("forward", lambda: compute_loss(model, load_batch(0, 0)).item())
    for step in job.steps(load_batch, shares=share_count, steps=12):
        for batch in step:
            compute_loss(model, batch).backward()
            cues.in_share(step)
        update_network(model, optimizer, step.number)
        cues.in_update(step)
else:
    torch.distributed.init_process_group("reknit")
    parallel_model = reknit.DistributedDataParallel(model)
    for number in range(1, 13):
        compute_loss(parallel_model, load_batch(number, 0)).backward()
        update_network(model, optimizer, number)

if share_count == 1:
    reference_optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for number in range(1, 13):
        compute_loss(reference, load_batch(number, 0)).backward()
        update_network(reference, reference_optimizer, number)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    cues.note("compared", True)
