"""kill_once.py MARKER_FILE STEP SCRIPT [ARGUMENT]...: runs SCRIPT, unedited.

Rank 0 gets SIGKILL after optimizer step STEP, unless MARKER_FILE shows that it already has.
"""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

marker_file, kill_step = Path(sys.argv[1]), int(sys.argv[2])
steps = itertools.count(1)


def kill_at_step(*_):
    if next(steps) == kill_step and os.environ["RANK"] == "0" and not marker_file.exists():
        marker_file.touch()
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(kill_at_step)
del sys.argv[:3]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
