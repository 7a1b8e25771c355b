"""Times a PyTorch step on one GPU, with and without reknit, and prints the tables.

Every contender is one process that runs the same kernels. They take turns on the GPU, and a cell is
the median of all timed steps.
"""

import contextlib
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from frame.page import table_text
from frame.running import REKNIT, Failure, alternate
from frame.tables import Row, Table, at_most, ratio
from pytorch_ranks import Ranks

WORKER = Path(__file__).with_name("steps_worker.py")
# By title: the workload, and the samples in one share.
MODELS = {"GPT-2 small": ("gpt2", 12), "ResNet-50": ("resnet50", 256)}
# By share count: the timed steps in one turn.
STEP_COUNTS = {1: 6, 8: 2}
ROUND_COUNT = 3
MAX_OVERHEAD_PERCENT = 3
PLAIN, DEFAULT_KERNELS = "Plain", "Default kernels"
TORCHRUN, LAUNCH = "DDP, torchrun", "DDP, reknit launch"


class LaunchedScript(Ranks):
    """One rank of an unedited DDP script, under torchrun or `reknit launch`."""

    def __init__(self, launcher, recipe):
        super().__init__("ddp", recipe, {"PYTHON_EXEC": sys.executable}, WORKER)
        self.launcher = launcher

    def list_launches(self, directory, command):
        self.run_directory = directory / "run"
        launcher = {
            "torchrun": [sys.executable, "-m", "torch.distributed.run"],
            "reknit": [REKNIT, "launch", "--dir", self.run_directory],
        }[self.launcher]
        return [([*launcher, "--standalone", "--nproc-per-node=1", *command[1:]], self.environment)]

    def check_commits(self):
        """`reknit launch` can fall back to PyTorch's reducer, whose time would not be reknit's."""
        if '"event":"commit"' not in (self.run_directory / "history.jsonl").read_text():
            raise Failure("the script under reknit launch has committed no step")


def create_contenders(recipe):
    """Returns by name each process, not yet started, and the way in which it is asked to train."""

    def create_job(path):
        return Ranks("job", recipe | {"settings": [f"gpu.path={path}"]}, worker=WORKER)

    return {
        PLAIN: (Ranks("ddp", recipe, worker=WORKER), "plain"),
        TORCHRUN: (LaunchedScript("torchrun", recipe), "ddp"),
        "Job, shared": (create_job("shared"), "job"),
        "Job, nccl": (create_job("nccl"), "job"),
        LAUNCH: (LaunchedScript("reknit", recipe), "ddp"),
    }


def time_turn(process, step_count, **variant):
    return process.ask("time_steps", step_count, **variant)[0]


def time_contenders(contenders, share_count):
    """Returns each contender's step times in milliseconds."""
    turns = {
        name: partial(time_turn, process, way=way) for name, (process, way) in contenders.items()
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda turn: turn(1), turns.values()))
    if share_count == 1:
        # Alone on the GPU, since cuDNN times its algorithms in the first step.
        turns[DEFAULT_KERNELS] = partial(turns[PLAIN], is_deterministic=False)
    turns = {name: partial(turn, STEP_COUNTS[share_count]) for name, turn in turns.items()}
    rounds = alternate(turns, ROUND_COUNT)
    return {name: [time for turn in rounds[name] for time in turn] for name in rounds}


def compute_overhead_percent(times, baseline_times):
    return 100 * (ratio(times, baseline_times) - 1)


def create_overhead_row(case, times):
    overheads = {
        name: compute_overhead_percent(times[name], times[PLAIN])
        for name in times
        if name not in (PLAIN, DEFAULT_KERNELS)
    }
    goal = f"reknit adds at most {MAX_OVERHEAD_PERCENT}% to a step"
    return Row(
        case,
        {f"{PLAIN}, ms": times[PLAIN]} | {name: f"{v:+.1f}%" for name, v in overheads.items()},
        targets=[
            at_most(goal, overhead, MAX_OVERHEAD_PERCENT)
            for name, overhead in overheads.items()
            if name != TORCHRUN
        ],
    )


def create_kernel_row(case, times):
    overhead = compute_overhead_percent(times[PLAIN], times[DEFAULT_KERNELS])
    cells = {f"{DEFAULT_KERNELS}, ms": times[DEFAULT_KERNELS], "Deterministic, ms": times[PLAIN]}
    return Row(case, cells | {"Added": f"{overhead:+.1f}%"})


def main():
    overhead_rows, kernel_rows = [], []
    for title, (workload, sample_count) in MODELS.items():
        for share_count in STEP_COUNTS:
            recipe = {"workload": workload, "sample_count": sample_count, "ranks": 1}
            contenders = create_contenders(recipe | {"share_count": share_count})
            with contextlib.ExitStack() as stack:
                for process, _ in contenders.values():
                    stack.enter_context(process)
                times = time_contenders(contenders, share_count)
                contenders[LAUNCH][0].check_commits()
            case = f"{title}, {share_count} x {sample_count} samples"
            overhead_rows.append(create_overhead_row(case, times))
            if DEFAULT_KERNELS in times:
                kernel_rows.append(create_kernel_row(case, times))
    for table in (
        Table("Time added to a PyTorch step", overhead_rows),
        Table("Deterministic kernels in plain PyTorch", kernel_rows),
    ):
        print(table_text(dataclasses.asdict(table)), end="\n\n")


if __name__ == "__main__":
    main()
