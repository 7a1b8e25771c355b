"""Recovery.

The time from a signal to the first commit of a later generation, with the built-in trainer on its
synthetic task. Each trial waits until every worker takes part, and signals one process at a random
moment. A step is the median of the undisturbed ones, and the allowance is two of them and 20 ms.
Each job must end with the bits of one undisturbed worker.
"""

import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

from frame.page import table_text
from frame.tables import Row, Table, at_most
from harness import ENDLESS, Job
from observing import step_ms, until_commit_ms

SIGNALS = {"kill": SIGKILL, "freeze": SIGSTOP}
ROLES = ["worker", "reducer", "buffers", "membership"]
KILLS = [f"kill {role}" for role in ROLES]
FREEZES = [f"freeze {role}" for role in ROLES]
LARGE = {"trainer.hidden": [2920, 2920]}
NOTE = """\
A sole survivor holds the only copy of the state, so if its peer died in a share it first
[hands over an image](guarantees.md#a-share-that-kills-its-worker). A join lasts from the plan that
names the joiner to its first commit."""


@dataclasses.dataclass
class Case:
    title: str
    settings: dict
    faults: list
    trials: int


CASES = [
    Case("4 workers", {}, KILLS, 30),
    Case("3 hosts of 2 workers", {"hosts": 3, "workers.count": 2}, KILLS, 15),
    Case("4 workers, a lease of 500 ms", {"membership.lease": "500ms"}, FREEZES, 3),
    Case("4 workers, 100 MiB of state", LARGE | {"batch.size": 32}, KILLS[:1], 6),
    Case(
        "2 workers, 100 MiB of state",
        LARGE | {"workers.count": 2, "batch.size": 16, "batch.shares": 2},
        KILLS[:1],
        12,
    ),
]


def outage_ms(job, workers, fault, chance):
    action, role = fault.split()
    generation = job.wait_for_workers(workers)["generation"]
    for _ in range(3):
        job.wait_for("commit")
    name = chance.choice(sorted(job.processes(role)))
    time.sleep(chance.uniform(0, step_ms(job, workers) / 1e3))
    job.signal(SIGNALS[action], name)
    commit = job.wait_for("commit", generation=lambda number: number > generation)
    outage = 1e3 * (commit["time"] - job.signalled_at)
    if fault == "freeze worker":
        job.signal(SIGCONT, name)
    return outage


def row(title, what, step, times):
    cells = {"Step, ms": step, "Median, ms": times, "Worst, ms": max(times)}
    if not what.startswith("kill"):
        return Row(f"{title}: {what}", cells)
    allowance = 2 * step + 20
    goal = "A kill costs at most two steps and 20 ms, in C: the {} over that"
    targets = [
        at_most(goal.format("median"), statistics.median(times) / allowance, 1),
        at_most(goal.format("worst"), max(times) / allowance, 1),
    ]
    return Row(f"{title}: {what}", cells | {"Allowance, ms": allowance}, targets=targets)


def rows_of(case, folder):
    settings = ENDLESS | {"workers.count": 4, "checkpoint.every": 0} | case.settings
    workers = settings["workers.count"] * settings.get("hosts", 1)
    chance = random.Random(1)
    with Job(folder / "faulty", settings) as job:
        times = {
            fault: [outage_ms(job, workers, fault, chance) for _ in range(case.trials)]
            for fault in case.faults
        }
        job.wait_for_workers(workers)
        alone = settings | {"steps": job.stop(), "hosts": 1, "workers.count": 1, "gpu.path": "auto"}
        with Job(folder / "reference", alone) as reference:
            job.assert_same_state(reference.wait())
    committed = {commit["generation"] for commit in job.events("commit")}
    if joins := job.events("plan", joiners=bool, generation=committed.__contains__):
        times["join"] = [until_commit_ms(job, plan) for plan in joins]
    return [row(case.title, what, step_ms(job, workers), times[what]) for what in times]


def table_of(cases):
    rows = []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_of(case, Path(folder))
    return Table("From a fault to the next commit", rows, NOTE)


def measure(quick):
    yield table_of([dataclasses.replace(case, trials=2) for case in CASES[:2]] if quick else CASES)


if __name__ == "__main__":
    # Other cases, from a JSON file, for a machine that has a GPU and none of the peers.
    listed = json.loads(Path(sys.argv[1]).read_text())
    print(table_text(dataclasses.asdict(table_of(Case(**fields) for fields in listed))))
