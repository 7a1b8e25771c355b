"""A DDP script that resumes from its own checkpoint. Usage: DIRECTORY API [FAULT]...

API is `torch`, `wrapper` or `loop`. A fault is RANK:POINT:ACTION, where POINT is a step's number,
`save` or `exit`. It happens once, unless ACTION is `raise_always`.
"""

import atexit
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_COUNT, CHECKPOINT_INTERVAL = 8, 3
directory, api, faults = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def inject_faults(point):
    for fault in faults:
        marker, action = directory / fault, fault.rpartition(":")[2]
        if not fault.startswith(f"{rank}:{point}:"):
            continue
        if action == "raise_always":
            raise ValueError("bad sample")
        if marker.exists():
            continue
        if action == "wait_for_sigterm":
            signal.signal(signal.SIGTERM, lambda *_: (directory / "continue").touch())
        marker.touch()
        if action.startswith("wait"):
            while not (directory / "continue").exists():
                time.sleep(0.005)
        elif action == "train_forever":
            while True:
                wrapped(torch.zeros(1, 4)).sum().backward()
                time.sleep(0.01)
        else:
            os.kill(os.getpid(), signal.Signals[action])


# Exit handlers run in reverse order, so this one runs after the job has finished.
atexit.register(inject_faults, "exit")
names = ("RANK", "WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RESTART_COUNT")
start = {name: int(os.environ[name]) for name in names}
with open(directory / "starts", "a") as file:
    file.write(json.dumps(start | {"is_warm": "reknit._fork_server" in sys.modules}) + "\n")

if api == "torch":
    dist.init_process_group("gloo")
    wrapper_class = torch.nn.parallel.DistributedDataParallel
else:
    import reknit

    dist.init_process_group("reknit")
    wrapper_class = reknit.DistributedDataParallel
assert (rank, world_size) == (dist.get_rank(), dist.get_world_size())

torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
first_step, checkpoint = 0, directory / "checkpoint"
if api != "loop" and checkpoint.exists():
    first_step, model_state, optimizer_state = torch.load(checkpoint)
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
wrapped = wrapper_class(model)

steps = range(first_step, STEP_COUNT)
for step in reknit.Loop(optimizer=optimizer).iterations(STEP_COUNT) if api == "loop" else steps:
    generator = torch.Generator().manual_seed(100 * step + rank)
    optimizer.zero_grad()
    loss = wrapped(torch.randn(3, 4, generator=generator)).square().mean()
    inject_faults(step)
    loss.backward()
    optimizer.step()
    if api != "loop" and rank == 0 and (step + 1) % CHECKPOINT_INTERVAL == 0:
        torch.save([step + 1, model.state_dict(), optimizer.state_dict()], f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)

inject_faults("save")
if rank == 0:
    (directory / "result").write_text(json.dumps(model.weight.tolist()))
dist.destroy_process_group()
