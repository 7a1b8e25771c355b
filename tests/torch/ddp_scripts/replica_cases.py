"""Small scripts with fixed ranks. OPTIONS["case"] names the function to run, on two ranks."""

import copy
import os
import random
import signal
import time
from types import SimpleNamespace

import reknit
import torch
import torch.distributed as dist
from steering import FOLDER, OPTIONS, note
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, Sampler

dist.init_process_group("reknit")
RANK = dist.get_rank()
note("started", RANK)
INPUT = torch.tensor([RANK + 1.0])


def create_model(is_wrapped=True):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    wrapper = reknit.DistributedDataParallel(model) if is_wrapped else model
    return model, wrapper, torch.optim.SGD(model.parameters(), lr=1.0)


def take_step(forward, optimizer):
    forward(INPUT).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def die_once(is_due):
    marker = FOLDER / "killed"
    if OPTIONS.get("kills") and is_due and RANK == 1 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


# ---- Replicas that differ


def bypass_wrapper(first_index):
    model, wrapper, optimizer = create_model()
    for index in range(6):
        take_step(wrapper if index < first_index else model, optimizer)


def bypass_wrapper_always():
    bypass_wrapper(0)


def bypass_wrapper_later():
    bypass_wrapper(3)


def wrap_no_model():
    _, model, optimizer = create_model(is_wrapped=False)
    take_step(model, optimizer)


def replace_parameter():
    model, wrapper, optimizer = create_model()
    take_step(wrapper, optimizer)
    model.weight = nn.Parameter(model.weight.detach().clone())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(3):
        take_step(wrapper, optimizer)


def change_last_learning_rate():
    _, wrapper, optimizer = create_model()
    take_step(wrapper, optimizer)
    optimizer.param_groups[0]["lr"] = 1.0 + RANK
    take_step(wrapper, optimizer)


def diverge_during_training():
    _, wrapper, optimizer = create_model()
    optimizer.param_groups[0]["lr"] = 1.0 + RANK
    while True:
        take_step(wrapper, optimizer)


def omit_average_from_loop():
    model, wrapper, optimizer = create_model()
    average = AveragedModel(model)
    for _ in reknit.Loop(optimizer=optimizer).iterations(4):
        take_step(wrapper, optimizer)
        average.update_parameters(model)


def iterate_own_loader():
    _, wrapper, optimizer = create_model()
    batches = iter(DataLoader(torch.arange(20.0).view(20, 1)))
    for index in reknit.Loop(optimizer=optimizer).iterations(10):
        die_once(index == 7)
        wrapper(next(batches)).sum().backward()
        optimizer.step()


def zip_second_loader():
    _, wrapper, optimizer = create_model()
    loop = reknit.Loop(optimizer=optimizer)
    for _ in zip(loop.batches(range(20), 1), DataLoader(range(10)), strict=True):
        die_once(loop.index == 7)
        take_step(wrapper, optimizer)


def average_late_on_rank_1():
    """The change falls between two comparisons of contents, and only the dead rank has seen it."""
    model, wrapper, optimizer = create_model()
    average = AveragedModel(model)
    for index in reknit.Loop(optimizer=optimizer).iterations(14):
        die_once(index == 10)
        take_step(wrapper, optimizer)
        if index == 8 and RANK == 1:
            average.update_parameters(model)
    return average.n_averaged.item()


def average_in_dict():
    model, wrapper, optimizer = create_model()
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for index in reknit.Loop(optimizer=optimizer).iterations(10):
        die_once(index == 7)
        take_step(wrapper, optimizer)
        average["weight"].lerp_(model.weight.detach(), 0.1)


class UnrepeatableSampler(Sampler):
    def __iter__(self):
        return iter([os.getpid() % 10**6] * 8)


def use_unrepeatable_sampler():
    _, wrapper, optimizer = create_model()
    loop = reknit.Loop(optimizer=optimizer)
    for _ in loop.batches(range(10**6), 1, sampler=UnrepeatableSampler()):
        die_once(loop.index == 3)
        take_step(wrapper, optimizer)


# ---- Scripts that are right. Each returns its result.


def perturb_locally():
    """SAM. The sleep lets audits, which go by time, fall on perturbed weights."""
    model, wrapper, optimizer = create_model()
    for _ in range(20):
        with wrapper.no_sync():
            wrapper(INPUT).backward()
        original = model.weight.detach().clone()
        model.weight.data += 0.05 * model.weight.grad
        optimizer.zero_grad()
        wrapper(INPUT).backward()
        model.weight.data.copy_(original)
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)
    return model.weight.item()


def load_best_model_on_rank_0():
    model, wrapper, optimizer = create_model()
    take_step(wrapper, optimizer)
    result = model.weight.item()
    if RANK == 0:
        model.weight.data.fill_(7)
    return result


def exit_without_handlers():
    model, wrapper, optimizer = create_model()
    take_step(wrapper, optimizer)
    note("result", model.weight.item())
    os._exit(0)


def take_two_steps_an_iteration():
    model, wrapper, optimizer = create_model()
    for index in reknit.Loop(optimizer=optimizer).iterations(8):
        wrapper(INPUT).backward()
        optimizer.zero_grad()
        model.weight.data += 100
        die_once(index == 5)
        wrapper(INPUT).backward()
        model.weight.data -= 100
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.item()


def write_before_backward():
    model, wrapper, optimizer = create_model()
    for index in reknit.Loop(optimizer=optimizer).iterations(8):
        model.weight.data -= 1
        dist.barrier()  # so that rank 0 has left the iteration's start
        die_once(index == 5)
        take_step(wrapper, optimizer)
    return model.weight.item()


def copy_teacher_after_wrapping():
    """A replacement is not given rank 0's initial values, so its teacher would be another."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, RANK + 1)
    wrapper, teacher = reknit.DistributedDataParallel(model), copy.deepcopy(model)
    dist.barrier()  # which evicts the result of the broadcast
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for index in reknit.Loop(optimizer=optimizer).iterations(8):
        die_once(index == 5)
        take_step(lambda x: wrapper(x) * teacher.weight.item(), optimizer)
    return model.weight.item()


def shard_momentum(width=2):
    """Each rank updates one matrix and broadcasts it, as distributed Muon does."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, width, bias=False), nn.Linear(width, 2, bias=False))
    wrapper = reknit.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    for index in reknit.Loop(optimizer=optimizer).iterations(8):
        die_once(index == 5)
        optimizer.zero_grad()
        wrapper(torch.randn(4, 2) + RANK).square().mean().backward()
        model[1 - RANK].weight.grad = None
        optimizer.step()
        for owner, layer in enumerate(model):
            dist.broadcast(layer.weight.data, owner)
    return [layer.weight.double().sum().item() for layer in model]


def shard_large_momentum():
    return shard_momentum(70_000)


def keep_side_state():
    """Returns, by name, state that is neither in the model nor in an object's state_dict."""
    torch.manual_seed(0)
    _, wrapper, optimizer = create_model()
    criterion, samples = nn.HuberLoss(), torch.arange(6.0)
    validation = DataLoader(samples, 6, num_workers=1, persistent_workers=True)
    mixup = SimpleNamespace(generators={"beta": random.Random(1)})
    peeked = iter(DataLoader(samples))
    next(peeked)
    loop, constant = reknit.Loop(optimizer=optimizer, criterion=criterion), torch.ones(1)
    total = loop.state["total"] = torch.zeros(1)
    loop.state["scale"] = constant
    for epoch in loop.epochs(2):
        epoch_generator = random.Random(epoch)
        epoch_total = loop.state["epoch_total"] = torch.zeros(1)
        for x in loop.batches(samples, 1):
            die_once(loop.iteration == 5)
            take_step(wrapper, optimizer)
            total += x
            epoch_total += x
            draws = epoch_generator.random(), mixup.generators["beta"].random()
        list(validation)
        criterion.delta *= 0.5
        if epoch == 0:
            criterion.eval()
            loop.state["scale"] = constant * 2
    return {
        "draws": [*draws, torch.rand(1).item()],
        "criterion": [criterion.delta, criterion.training],
        "tensors": [t.item() for t in (total, epoch_total, constant, *loop.state.values())],
    }


class RandomDraws(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(1)


def draw_in_loader_processes():
    _, wrapper, optimizer = create_model()
    torch.manual_seed(0)
    loop, draws = reknit.Loop(optimizer=optimizer), []
    for _ in loop.epochs(2):
        for x in loop.batches(RandomDraws(), batch_size=1, num_workers=1):
            take_step(wrapper, optimizer)
            draws.append(x.item())
    return draws


note("result", globals()[OPTIONS["case"]]())
