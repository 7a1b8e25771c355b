"""launch_groups.py CASE DIRECTORY: ways to form a process group under `reknit launch`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, DIRECTORY = int(os.environ["RANK"]), Path(sys.argv[2])
# PyTorch's reducer can deadlock with Gloo's threads if it frees the destroyed process group.
wrappers = []


def check_training(expected_gradient, has_pytorch_reducer, model=None):
    """Returns the model. A rank's input is its rank, so the gradient is the mean of the ranks."""
    model = model or torch.nn.Linear(1, 1)
    wrappers.append(wrapper := DistributedDataParallel(model))
    wrapper.zero_grad()
    wrapper(torch.tensor([float(dist.get_rank())])).sum().backward()
    assert model.weight.grad == expected_gradient
    assert (type(wrapper.reducer) is dist.Reducer) == has_pytorch_reducer
    assert type(dist.group.WORLD) is dist.ProcessGroup
    dist.destroy_process_group()
    return model


def list_listening_addresses():
    """Returns the local addresses of this process's listening TCP sockets, as /proc shows them."""
    own = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
    lines = [line for table in tables if table.exists() for line in table.read_text().splitlines()]
    rows = [row for row in map(str.split, lines) if f"socket:[{row[9]}]" in own]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A"]


def initialize_repeatedly():
    model = None
    for arguments in (
        {"backend": "gloo"},
        {"backend": "cpu:gloo", "init_method": "env://", "rank": RANK, "world_size": 2},
        {"backend": "gloo", "init_method": f"file://{DIRECTORY}/a?rank={RANK}&world_size=2"},
        {
            "backend": "gloo",
            "store": dist.FileStore(f"{DIRECTORY}/b"),
            "rank": RANK,
            "world_size": 2,
        },
    ):
        dist.init_process_group(**arguments)
        assert set(list_listening_addresses()) == {"0100007F"}  # 127.0.0.1
        model = check_training(0.5, False, model)


def reverse_ranks():
    dist.init_process_group("gloo", rank=1 - RANK, world_size=2)
    assert dist.get_rank() == 1 - RANK
    check_training(0.5, True)


def train_forked_rank(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{DIRECTORY}/store", rank=rank, world_size=3)
    check_training(1, True)


def fork_own_ranks():
    torch.multiprocessing.start_processes(train_forked_rank, nprocs=3, start_method="fork")


globals()[sys.argv[1]]()
(DIRECTORY / f"passed-{RANK}").touch()
