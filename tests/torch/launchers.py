"""Runs a script that does not import reknit, under `reknit launch` and under torchrun."""

import os
import subprocess

from harness import DEADLINE_S
from lab import COMMON

# Executes `reknit launch --config ...` in place of the harness's `reknit run ...`.
AS_LAUNCH = ["sh", "-c", 'command=$1; shift 2; exec "$command" launch --config "$@"', "sh"]


def start_launch(lab, python_exec, rank_count, *command, max_restarts=0, environment=None):
    """`command` is a script and its arguments. Returns the harness's Job."""
    return lab.start(
        COMMON,
        list(map(str, command)),
        wrapper=AS_LAUNCH,
        flags=[f"--nproc-per-node={rank_count}", f"--max-restarts={max_restarts}"],
        environment={"PYTHON_EXEC": python_exec} | (environment or {}),
    )


def run_torchrun(python, rank_count, *command):
    torchrun = [*python, "-u", "-c", "from torch.distributed.run import main; main()"]
    flags = [f"--nproc-per-node={rank_count}", "--monitor-interval=0.01", "--no-python"]
    flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *flags, *python, *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert result.returncode == 0, result.stderr
    return result
