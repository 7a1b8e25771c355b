"""mistakes.py NAME: a script that does one thing which cannot be made right."""

import contextlib
import copy
import itertools
import sys

import cues
import numpy
import reknit
import torch
from small import compute, data, loss_of, model, new_job, optimizer, steps, train, update
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


def train_with(job=None, *, head=None, share=None, after=None, at=1):
    """Calls these at their places in one step."""
    for step in steps(job or new_job()):
        is_due = step.number == at
        is_due and head and head(step)
        for batch in step:
            loss_of(batch).backward()
            is_due and share and share(step)
        update(step)
        is_due and after and after(step)


def nudge(*_):
    with torch.no_grad():
        model[0].weight += 1


def nudge_data(*_):
    model[0].weight.data.add_(1)


def sync_batch_norm():
    model[1] = nn.SyncBatchNorm(8)
    train(new_job())


def iterable_dataset():
    train(new_job(), type("Stream", (IterableDataset,), {"__iter__": lambda _: iter(data)})())


def generator_as_data():
    train(new_job(), (sample for sample in data))


def data_loader():
    train(new_job(), DataLoader(data))


def stream_behind_function(num_workers=0):
    stream = iter(DataLoader(data, 4))
    train(new_job(), lambda step, share: next(stream), num_workers=num_workers)


def stream_in_loader_processes():
    stream_behind_function(num_workers=2)


def optimizer_not_given():
    train(reknit.Job(model=model))


def scheduler_not_given():
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train_with(after=lambda _: scheduler.step())


def scaler_not_given():
    scaler = torch.amp.GradScaler("cpu")
    train_with(share=lambda _: scaler.scale(torch.ones(())))


def average_not_given():
    average = copy.deepcopy(model)
    train_with(after=lambda _: average[0].weight.data.lerp_(model[0].weight, 0.5))


def generator_not_given():
    noise = numpy.random.default_rng(0)
    train_with(share=lambda _: noise.random())


def tensor_not_given():
    optimizer.add_param_group({"params": [torch.ones(3, requires_grad=True)]})
    train(new_job())


def parameter_replaced():
    train_with(after=lambda _: setattr(model[0], "bias", nn.Parameter(torch.zeros(8))), at=3)


def layer_added():
    train_with(after=lambda _: model.append(nn.Linear(2, 2)), at=3)


def type_changed():
    train_with(after=lambda _: model.double(), at=3)


def unfrozen_alias():
    model.extend(nn.Linear(2, 2).requires_grad_(False) for _ in range(2))
    model[5].weight.data = model[4].weight.data
    train_with(after=lambda _: model.requires_grad_(True))


def buffer_grown(length=100):
    model.register_buffer("table", torch.zeros(2))
    train_with(share=lambda _: model.table.resize_(length))


def buffer_shrunk():
    buffer_grown(length=1)


def collective_in_share():
    torch.distributed.init_process_group("reknit")
    train_with(share=lambda _: torch.distributed.all_reduce(torch.ones(1)))


def second_backward_fails():
    def run_failing_backward(_step):
        hidden = model[:3](data[:4][0])
        hidden.register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            model[3](hidden).sum().backward()

    train_with(share=run_failing_backward)


def graph_in_update():
    weight = model[0].weight
    for step in steps(new_job()):
        for batch in step:
            loss_of(batch).backward(create_graph=True)
        torch.autograd.grad(weight.grad, weight, torch.ones_like(weight))


def lazy_module():
    model.append(nn.LazyLinear(2))
    train(new_job())


def step_in_share():
    train_with(share=lambda _: optimizer.step())


def break_in_share():
    for step in steps(new_job()):
        for _ in step:
            break


def backward_in_update():
    train_with(after=lambda _: loss_of(data[:4]).backward())


def parameter_in_share():
    train_with(share=nudge, at=3)


def data_in_share():
    train_with(share=nudge_data)


def data_assigned_in_share():
    train_with(share=lambda _: setattr(model[0].weight, "data", model[0].weight.data / 2), at=3)


def parameter_in_head():
    train_with(head=nudge, at=3)


def forward_in_head():
    train_with(head=lambda _: loss_of(data[:4]), at=3)


def state_tensor_in_head():
    job = new_job()
    job.state["counts"] = torch.zeros(2)
    train_with(job, head=lambda _: job.state["counts"].add_(1))


def optimizer_reset_in_head():
    train_with(head=lambda _: optimizer.state.clear(), at=3)


def scheduler_in_share():
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train_with(new_job(scheduler=scheduler), share=lambda _: scheduler.step())


def state_in_share():
    job = new_job()
    train_with(job, share=lambda step: job.state.update(share=step.share))


def weight_after_backward():
    train_with(share=lambda step: setattr(step, "weight", 2))


def needs_pickle():
    job = new_job()
    job.state["folder"] = cues.FOLDER
    train(job)


def parameter_in_once():
    job = new_job()
    train_with(job, after=lambda _: job.once("nudge", nudge_data))


def parameter_in_once_before_evaluate():
    job = new_job()
    train(job)
    job.once("export", nudge)
    job.evaluate(data, loss_of)


def state_in_once():
    job = new_job()
    train_with(job, after=lambda _: job.once("note", lambda: job.state.update(best=1)))


def evaluate_in_share():
    job = new_job()
    train_with(job, share=lambda _: job.evaluate(data, loss_of))


def evaluate_in_once():
    job = new_job()
    job.once("test", lambda: job.evaluate(data, loss_of))


def second_loop():
    job = new_job()
    train(job, steps=1)
    train(job)


def second_pass():
    loop = steps(new_job(), steps=1)
    for step in itertools.chain(loop, loop):
        compute(step)
        update(step)


def load_that_casts():
    class Rounded:
        value = 0.1

        def state_dict(self):
            return {"value": torch.tensor(self.value, dtype=torch.float64)}

        def load_state_dict(self, state):
            self.value = state["value"].float().item()

    train(new_job(rounded=Rounded()))


def accumulation_across_steps():
    for step in steps(new_job()):
        compute(step)
        if step.number % 2 == 0:
            update(step)


def late_average_not_given():
    average = copy.deepcopy(model)
    train_with(after=lambda _: average.load_state_dict(model.state_dict()), at=3)


def late_accumulation():
    for step in steps(new_job()):
        compute(step)
        if step.number == 3:
            model[0].bias.grad[0] = torch.nan  # an update that is skipped for this is accepted
        elif step.number != 5:
            update(step)


# ---- These only earn a warning


def counter_in_module():
    model[0].calls = 0
    model[0].register_forward_hook(lambda layer, *_: setattr(layer, "calls", layer.calls + 1))
    train(new_job())


def counter_in_script():
    global_step = 0
    for step in steps(new_job()):
        compute(step)
        update(step)
        global_step += 1  # noqa: SIM113


def skipped_update():
    for step in steps(new_job()):
        optimizer.zero_grad()
        compute(step)
        if step.number != 5:
            optimizer.step()


globals()[sys.argv[1]]()
