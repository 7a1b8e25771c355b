"""One worker of the failover suite. It trains for ever, and notes the time of each update.

The first to find the file FOLDER/doom takes it, and kills itself between forward and backward.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from frame.running import settle

FOLDER, WAY = Path(sys.argv[1]), sys.argv[2]
RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DOOM, ENDLESS = FOLDER / "doom", 10**9
EVENTS = os.open(FOLDER / "events", os.O_WRONLY | os.O_APPEND)


def note(event, step, batches=0):
    os.write(EVENTS, f"{event} {step} {batches} {time.monotonic()}\n".encode())


def build():
    torch.manual_seed(0)
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*layers)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def learn(model, step, last_act=lambda: None):
    loss = model(torch.randn(64, 784)).square().mean()
    with contextlib.suppress(FileNotFoundError):
        DOOM.unlink()
        last_act()
        note("kill", step)
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()


def with_job():
    import reknit

    reknit.init()
    model, optimizer = build()
    job = reknit.Job(model=model, optimizer=optimizer)
    for step in job.steps(lambda _step, _share: None, shares=WORKERS, steps=ENDLESS):
        for _ in step:
            learn(model, step.number)
        optimizer.step()
        note("update", step.number, WORKERS)


def with_loop():
    import reknit

    dist.init_process_group("reknit")
    model, optimizer = build()
    wrapped = reknit.DistributedDataParallel(model)
    for step in reknit.Loop(optimizer=optimizer).iterations(ENDLESS):
        optimizer.zero_grad()
        learn(wrapped, step)
        optimizer.step()
        note("update", step, dist.get_world_size())


def with_torchrun():
    """At its best: the only checkpoint is written just before the kill, and no step is redone."""
    settle(RANK, WORKERS)
    # The launcher's store outlives a restart, and still holds the dead ranks' addresses.
    store = f"file://{FOLDER}/store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", store, rank=RANK, world_size=WORKERS)
    (model, optimizer), first, checkpoint = build(), 0, FOLDER / "checkpoint"
    if checkpoint.exists():
        first, *states = torch.load(checkpoint)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def save():
        torch.save([step, model.state_dict(), optimizer.state_dict()], checkpoint)

    for step in itertools.count(first):
        optimizer.zero_grad()
        learn(wrapped, step, save)
        optimizer.step()
        note("update", step, WORKERS)


def torchft_manager(parts, store, lighthouse, heartbeat_ms, timeout_ms):
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def load(states):
        for name, part in parts.items():
            part.load_state_dict(states[name])

    group = torchft.ProcessGroupGloo(timedelta(milliseconds=int(timeout_ms)))
    return torchft.Manager(
        group,
        load,
        lambda: {name: part.state_dict() for name, part in parts.items()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{RANK}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=int(heartbeat_ms)),
        checkpoint_transport=PGTransport(group, timedelta(seconds=1), torch.device("cpu")),
        init_sync=False,
    )


def with_torchft(*options):
    settle(RANK, WORKERS)
    model, optimizer = build()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft_manager({"model": model, "optimizer": optimizer}, store, *options)
    # One flat gradient, since its DistributedDataParallel fails an assertion when a peer dies.
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    # All begin together, as they do under the others.
    (FOLDER / f"ready-{RANK}").touch()
    while len(list(FOLDER.glob("ready-*"))) < WORKERS:
        time.sleep(0.001)
    while True:
        manager.start_quorum()
        flat.zero_()
        learn(model, manager.current_step() + 1)
        manager.allreduce(flat).wait()
        if manager.should_commit():
            optimizer.step()
            note("update", manager.current_step(), manager.num_participants())


globals()[f"with_{WAY}"](*sys.argv[3:])
