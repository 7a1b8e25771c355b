"""Ten times the job.

A usual job beside one with ten times its model, its tensors, its steps or its data. Two workers run
a trainer that computes next to nothing; for the data set it is the built-in one, for an epoch. Each
job runs to its end, and then resumes with one worker, is reloaded, takes in a second worker and is
stopped. *Growth* is the larger job's figure over the usual one's. It should be at most 10, and the
target for a time allows a quarter more for noise.
"""

import random
import struct
import time
from functools import partial

from frame.running import BUILD, REKNIT, Program, alternate, scratch
from frame.tables import Row, Table, at_most, ratio
from harness import ENDLESS
from observing import (
    MIB,
    SCALING_TRAINER,
    TimedJob,
    await_exit,
    memory_mib,
    model,
    peaks,
    step_ms,
    until_commit_ms,
)

HISTORY_NOTE = """\
Written through membership's own code with no job, with a checkpoint every 1,000 steps and a fault
every 10,000. [Rotation](run-directory.md#rotation) bounds still longer ones."""


def cost(*command):
    """Milliseconds, and the peak of memory in MiB."""
    began = time.monotonic()
    with (
        Program(command) as program,
        peaks({"memory": partial(memory_mib, program.process.pid, "VmHWM")}) as highest,
    ):
        await_exit(program.process)
        milliseconds = 1e3 * (time.monotonic() - began)
        program.finish()
    return milliseconds, highest["memory"]


def reading_costs(directory):
    return {
        "`reknit status`, ms": cost(REKNIT, "status", directory)[0],
        "`reknit report`, ms": cost(REKNIT, "report", directory)[0],
    }


def first_run(folder, settings, command):
    with TimedJob(folder, settings, command) as job:
        end = job.exit_ms()
    commits = job.events("commit")
    return {
        "To the first commit, ms": job.first_commit_ms(),
        "A step, ms": step_ms(job, workers=2),
        "All steps, ms": 1e3 * (commits[-1]["time"] - commits[0]["time"]),
        "From the last commit to the exit, ms": end,
    } | reading_costs(job.directory)


def peak_memory(job):
    def peak(role):
        return max(memory_mib(pid, "VmHWM") for pid in job.processes(role).values())

    return {
        "A worker, MiB": peak("worker"),
        "The reducer with what it maps, MiB": peak("reducer"),
        "Membership, MiB": peak("membership"),
        "The buffers service, MiB": peak("buffers"),
    }


def second_run(folder, settings, command):
    with TimedJob(folder, settings | ENDLESS | {"epochs": 0, "workers.count": 1}, command) as job:
        figures = {"Resuming, to the first commit, ms": job.first_commit_ms()}
        job.reload({"workers.count": 2}).check_returncode()
        plan = job.wait_for_workers(2)
        swap = job.events("swap", reason="reloaded")[0]
        figures["A swap and its step, ms"] = until_commit_ms(job, swap)
        figures["A join and its step, ms"] = until_commit_ms(job, plan)
        memory = peak_memory(job)
        asked_at = time.time()
        job.stop()
        figures["A checkpoint, ms"] = 1e3 * (job.last("checkpoint")["time"] - asked_at)
    return figures | memory


def life(settings, command=SCALING_TRAINER):
    with scratch() as folder:
        return first_run(folder, settings, command) | second_run(folder, settings, command)


def write_idx(folder, stem, samples):
    chance = random.Random(1)
    with open(folder / f"{stem}-images-idx3-ubyte", "wb") as images:
        images.write(struct.pack(">4I", 0x803, samples, 28, 28))
        images.writelines([chance.randbytes(1000 * 28 * 28)] * (samples // 1000))
    labels = bytes(range(10)) * (samples // 10)
    (folder / f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, samples) + labels)


def by_model(mib):
    return life(model(mib) | {"steps": 5})


def by_tensors(tensors):
    return life(model(layers=tensors // 2) | {"steps": 10})


def by_steps(steps):
    return life(model() | {"steps": steps, "checkpoint.every": 1000})


def by_data(samples):
    with scratch() as data:
        write_idx(data, "train", samples)
        write_idx(data, "t10k", samples // 6)
        settings = {"trainer.data": data, "trainer.hidden": [32], "batch.size": 512, "epochs": 1}
        return life(settings, command=())


def by_history(steps):
    with scratch() as folder:
        figures = {"Writing, ms": cost(BUILD / "bench" / "history", folder, steps)[0]}
        figures["On disk, MiB"] = sum(file.stat().st_size for file in folder.rglob("*")) / MIB
        milliseconds, mib = cost(REKNIT, "report", folder)
    return figures | {"`reknit report`, ms": milliseconds, "`reknit report`, MiB": mib}


def growth_table(title, unit, figures_of, usual, rounds, note=""):
    sizes = {f"{size:,} {unit}": partial(figures_of, size) for size in (usual, 10 * usual)}
    runs = alternate(sizes, rounds)
    rows = []
    for figure in next(iter(runs.values()))[0]:
        cells = {size: [run[figure] for run in runs[size]] for size in sizes}
        growth = 1 / ratio(*cells.values())
        what, most = ("a size", 10) if figure.endswith("MiB") else ("a time", 12.5)
        target = at_most(f"At ten times the job, {what} grows at most {most} times", growth, most)
        rows.append(Row(f"{title}: {figure}", cells | {"Growth": growth}, targets=[target]))
    return Table(title, rows, note)


def measure(quick):
    def table(title, unit, figures_of, usual, note=""):
        usual, rounds = (usual // 10, 1) if quick else (usual, 3)
        return growth_table(title, unit, figures_of, usual, rounds, note)

    yield table("The model", "MiB", by_model, 25)
    yield table("Tensors", "tensors", by_tensors, 10_000)
    yield table("Steps", "steps", by_steps, 1_000)
    yield table("The data set", "samples", by_data, 60_000)
    yield table("A long history", "steps", by_history, 100_000, note=HISTORY_NOTE)
