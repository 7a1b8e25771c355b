"""Reports how each attempt has started, and then kills itself, except in the last attempt.

Its arguments are a directory, and for each attempt what to do before the import of torch.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

directory, attempts = Path(sys.argv[1]), sys.argv[2:]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
report = {"had_torch": "torch" in sys.modules or "numpy" in sys.modules}
with open(directory / "starts", "a") as file:
    print(attempt, file=file)
# PyTorch reads this once, while it is imported.
os.environ["PYTORCH_JIT"] = "1" if attempts[attempt] == "enable_jit" else "0"

import numpy  # noqa: E402
import reknit  # noqa: E402
import torch  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

report |= {
    "is_warm": "reknit._fork_server" in sys.modules,
    "has_jit": bool(torch.jit._state._enabled),
    "is_patched": DistributedDataParallel is reknit.DistributedDataParallel,
    "random_numbers": [random.random(), numpy.random.rand(), torch.rand(()).item()],
    "process": [os.getpid(), os.getpgrp(), os.getppid()],
    "argv": sys.argv,
}
print(json.dumps(report))
if attempts[attempt] == "wait_for_test":
    while not (directory / "continue").exists():
        time.sleep(0.005)
if attempt + 1 < len(attempts):
    os.kill(os.getpid(), signal.SIGKILL)
