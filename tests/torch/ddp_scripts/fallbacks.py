"""fallbacks.py BACKEND INIT_METHOD OUTPUT_DIRECTORY: trains models that need PyTorch's reducer.

Each scenario wraps its model, yields the wrapper, and trains. All wrap before any trains.
RANK.json gets each one's final parameters and whether it used PyTorch's reducer.
"""

import copy
import json
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

BACKEND, INIT_METHOD, OUTPUT_DIRECTORY = sys.argv[1:]
if BACKEND == "reknit":
    from reknit import DistributedDataParallel
RANK = int(os.environ["RANK"])


def create_model(seed=RANK):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


def compute_loss(model, step):
    generator = torch.Generator().manual_seed(10 * step + RANK)
    return model(torch.randn(6, 4, generator=generator)).square().mean()


def train(model, optimizer=None, steps=range(4)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()


def train_with_options(configure=None, **options):
    wrapper = DistributedDataParallel(create_model(), **options)
    if configure:
        configure(wrapper)
    yield wrapper
    train(wrapper)


def average_and_halve(_state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda result: result.value()[0] / 4)


def register_custom_hook(wrapper):
    wrapper.register_comm_hook(None, average_and_halve)


def register_power_sgd(wrapper):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def register_buffer_hook_and_fp16_hook(wrapper):
    def zero_buffers(_state, buffers):
        buffers["1.running_mean"].data.zero_()

    wrapper._register_buffer_comm_hook(None, zero_buffers)
    wrapper.register_comm_hook(None, default_hooks.fp16_compress_hook)


def train_with_subgroup():
    own_group, _ = dist.new_subgroups(1)
    yield from train_with_options(process_group=own_group)


def train_with_whole_group():
    yield from train_with_options(process_group=dist.new_group())


def train_with_device_mesh():
    yield from train_with_options(device_mesh=init_device_mesh("cpu", (2,)))


def wrap_with_optimizer_in_backward():
    """PyTorch needs an accelerator to train it."""
    model = create_model()
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    yield DistributedDataParallel(model)


def train_with_zero():
    wrapper = DistributedDataParallel(create_model())
    optimizer = ZeroRedundancyOptimizer(wrapper.parameters(), torch.optim.Adam, lr=0.1)
    yield wrapper
    train(wrapper, optimizer)
    optimizer.consolidate_state_dict()


def train_with_manual_reduction():
    """As Lightning's manual optimization does."""
    yield (wrapper := DistributedDataParallel(create_model()))
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        with wrapper.no_sync():
            loss = compute_loss(wrapper, step)
        wrapper.reducer._rebuild_buckets()
        wrapper.reducer.prepare_for_backward([])
        loss.backward()
        optimizer.step()


def register_hook_after_training():
    yield (wrapper := DistributedDataParallel(create_model(), gradient_as_bucket_view=True))
    train(wrapper)
    register_custom_hook(wrapper)
    train(wrapper)


def register_hook_while_frozen():
    wrapper = DistributedDataParallel(create_model(), static_graph=True)
    wrapper.module[0].requires_grad_(False)
    register_custom_hook(wrapper)
    wrapper.requires_grad_(True)
    yield wrapper
    train(wrapper)


def train_with_join():
    yield (wrapper := DistributedDataParallel(create_model()))
    with wrapper.join():
        train(wrapper, steps=range(2 + RANK))


def wrap_after_training():
    yield None
    train(wrapper := DistributedDataParallel(create_model()))
    return wrapper


def train_copy():
    yield (wrapper := DistributedDataParallel(create_model()))
    train(wrapper := copy.deepcopy(wrapper))
    return wrapper


def train_subclass():
    class Scaled(DistributedDataParallel):
        def __init__(self, module, scale):
            super().__init__(module, find_unused_parameters=True)
            self.scale = scale

        def forward(self, batch):
            return super().forward(batch) * self.scale

    yield (wrapper := Scaled(create_model(), 3))
    assert isinstance(wrapper, nn.parallel.distributed.DistributedDataParallel)
    train(wrapper)


def train_with_fsdp():
    yield None
    train(model := fully_shard(create_model(0), mesh=init_device_mesh("cpu", (2,))))
    return model


def load_pickle():
    """The reference run loads what the run under the launcher has written."""
    yield (wrapper := DistributedDataParallel(create_model(), static_graph=True))
    file = Path(OUTPUT_DIRECTORY).parent / f"model-{RANK}.pickle"
    if not file.exists():
        file.write_bytes(pickle.dumps(wrapper))
    train(wrapper := pickle.loads(file.read_bytes()))
    assert BACKEND == "reknit" or type(wrapper) is DistributedDataParallel
    return wrapper


SCENARIOS = {
    "plain": train_with_options,
    "whole_group": train_with_whole_group,
    "subclass": train_subclass,
    "zero": train_with_zero,
    "manual_reduction": train_with_manual_reduction,
    "custom_hook": partial(train_with_options, register_custom_hook),
    "power_sgd": partial(train_with_options, register_power_sgd),
    "two_hooks": partial(train_with_options, register_buffer_hook_and_fp16_hook),
    "timers": partial(train_with_options, lambda w: w._set_ddp_runtime_logging_sample_rate(1)),
    "reducer": partial(train_with_options, lambda w: w.reducer._get_local_used_map()),
    "no_initial_sync": partial(train_with_options, init_sync=False),
    "subgroup": train_with_subgroup,
    "device_mesh": train_with_device_mesh,
    "optimizer_in_backward": wrap_with_optimizer_in_backward,
    "late_hook": register_hook_after_training,
    "hook_while_frozen": register_hook_while_frozen,
    "join": train_with_join,
    "late_wrapper": wrap_after_training,
    "copy": train_copy,
    "pickle": load_pickle,
    "fsdp": train_with_fsdp,
}


def finish_scenario(scenario, wrapper):
    try:
        next(scenario)
    except StopIteration as stop:
        wrapper = stop.value or wrapper
    tensors = [getattr(t, "full_tensor", t.detach)() for t in wrapper.state_dict().values()]
    return {
        "parameters": [t.tolist() for t in tensors[:4] + tensors[7:]],
        "has_pytorch_reducer": type(getattr(wrapper, "reducer", None)) is dist.Reducer,
    }


dist.init_process_group(BACKEND, INIT_METHOD, rank=RANK, world_size=2)
started = {name: (scenario := start(), next(scenario)) for name, start in SCENARIOS.items()}
results = {name: finish_scenario(*arguments) for name, arguments in started.items()}
Path(OUTPUT_DIRECTORY, f"{RANK}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
