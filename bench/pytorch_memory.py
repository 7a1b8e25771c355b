"""PyTorch's memory.

Two ranks, with one share each, train from the start to a final checkpoint of the model and the
optimiser, which under DDP is one `torch.save`. All have their default settings, and run once.
*Saved midway*, reknit also writes a checkpoint while training goes on, from a copy of the state;
`torch.save` stops the training instead, and needs none.

A job's memory is the proportional set size of all its processes, services too, with every page of
its shared memory whether or not it is mapped. It is read over and over, and the highest reading is
the peak.
"""

import contextlib
import os
import re
import statistics
import threading
from pathlib import Path

import psutil

from frame.tables import Row, Table, at_most
from pytorch_ranks import OUR_WAYS, Ranks

MIB = 1 << 20
LAYERS, WIDTH = 24, 2048
USUAL = {"layers": 40, "steps": 200, "samples": 10**6}


def private_bytes(pid):
    """With its part of the libraries, and without shared memory."""
    kib = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
    return 1024 * (int(kib.get("Pss", 0)) - int(kib.get("Pss_Shmem", 0)))


def shared_bytes(pid):
    """By inode."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                status = link.stat()
                yield status.st_ino, 512 * status.st_blocks


def memory_mib(ranks):
    private, shared, processes = 0, {}, []
    for program in ranks.programs:
        with contextlib.suppress(psutil.NoSuchProcess):
            leader = psutil.Process(program.process.pid)
            processes += [leader, *leader.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(OSError):  # it has just ended
            private += private_bytes(process.pid)
            shared.update(shared_bytes(process.pid))
    return (private + sum(shared.values())) / MIB


def peak_mib(way, recipe):
    readings, has_ended = [], threading.Event()

    def watch():
        while not has_ended.wait(0.01):
            readings.append(memory_mib(ranks))

    with Ranks(way, recipe) as ranks:
        watcher = threading.Thread(target=watch)
        watcher.start()
        ranks.callback(watcher.join)
        ranks.callback(has_ended.set)
        ranks.ask("time_steps", 2)
        ranks.finish()
    return max(readings)


def peak_row(layers, optimizer, saves_midway):
    recipe = {"model": ["linear_stack", layers, WIDTH], "optimizer": optimizer}
    recipe["settings"] = ["checkpoint.every=2"] if saves_midway else []
    theirs = peak_mib("ddp", recipe)
    # A Loop puts the optimiser into the checkpoint, and otherwise changes nothing here.
    ours = {OUR_WAYS[way]: peak_mib(way, recipe) for way in ("job", "loop")}
    goal = "Peak memory: at most 1.1 times default DDP's"
    return Row(
        f"{4 * layers * WIDTH**2 // MIB} MiB of parameters, {optimizer}"
        + ", saved midway" * saves_midway,
        {"DDP, MiB": theirs} | {f"{name}, MiB": mib for name, mib in ours.items()},
        targets=[at_most(goal, mib / theirs, 1.1) for mib in ours.values()],
    )


def costs(ranks, steps):
    """The median step, and the memory after it."""
    return max(map(statistics.median, ranks.ask("time_steps", steps))), memory_mib(ranks)


def growth_rows(way):
    def start(layers=USUAL["layers"], samples=USUAL["samples"]):
        return Ranks(way, {"model": ["linear_stack", layers, 8], "samples": samples})

    with start() as ranks:
        usual = costs(ranks, USUAL["steps"])
        ranks.ask("time_steps", 8 * USUAL["steps"])
        grown = {"steps": costs(ranks, USUAL["steps"])}
    with start(layers=10 * USUAL["layers"]) as ranks:
        grown["tensors"] = costs(ranks, USUAL["steps"] // 10)
    with start(samples=10 * USUAL["samples"]) as ranks:
        grown["samples"] = costs(ranks, USUAL["steps"])
    for what, (step_ms, mib) in grown.items():
        cells = {"Usual step, ms": usual[0], "Step, ms": step_ms}
        cells |= {"Usual memory, MiB": usual[1], "Memory, MiB": mib}
        growth = mib / usual[1]
        if what == "steps":
            target = at_most(
                "PyTorch, 10 times the steps: at most 1.01 times the memory", growth, 1.01
            )
        else:
            growth = max(growth, step_ms / usual[0])
            target = at_most("PyTorch, 10 times the size: costs grow at most 10 times", growth, 10)
        yield Row(f"{OUR_WAYS[way]}, 10 times the {what}", cells, targets=[target])


def measure(quick):
    cases = [("Adam", True)] if quick else [("SGD", False), ("Adam", False), ("Adam", True)]
    rows = [peak_row(4 if quick else LAYERS, *case) for case in cases]
    yield Table("Peak memory of a PyTorch job", rows)
    if not quick:
        yield Table(
            "A PyTorch job at ten times the size",
            [row for way in ("job", "loop") for row in growth_rows(way)],
            f"The usual job has {2 * USUAL['layers']} tensors, {USUAL['steps']} steps and "
            f"{USUAL['samples']:,} samples. Memory is read after the last step.",
        )
