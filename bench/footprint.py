"""Start-up and footprint.

How long `reknit run` takes to train and to exit, what its services cost while the workers compute,
and how much memory a reducer needs of its own.
"""

import contextlib
import gzip
import statistics
import time
from functools import partial
from pathlib import Path
from signal import SIGKILL

import yaml

from frame.running import ROOT, alternate, scratch
from frame.tables import Row, Table, at_most
from harness import ENDLESS, Job
from observing import MIB, SCALING_TRAINER, TimedJob, memory_mib, model, peaks

EXAMPLE = ROOT / "config" / "job.yaml"
START_NOTE = """\
Four workers of the built-in trainer. Each loads the whole data set before its first step: with
gzipped files, `perf record` puts three quarters of all processor time in zlib. The exit includes
the evaluation and a checkpoint."""
IDLE_NOTE = """\
In percent of one core, while two workers on each host sleep in a share. All hosts are on this
machine. In a real job the first machine bears the supervisor, membership, the buffers service and
one reducer, and each other a supervisor and a reducer."""
MEMORY_NOTE = """\
The highest readings, every 5 ms, of a job with two workers, through steps, a kill, a join and a
checkpoint. *Private* is anonymous memory, and leaves out the workers' slots, which a reducer maps.
An *image* is a copy of the state in shared memory, held until it is written or delivered. On one
host it is the worker's own copy; a host that receives one has another."""


def time_start(settings):
    with scratch() as folder, TimedJob(folder, settings) as job:
        exit_ms = job.exit_ms()
        return job.first_commit_ms(), exit_ms


def start_table(rounds):
    example = yaml.safe_load(EXAMPLE.read_text()) | {"steps": 5}
    with scratch() as plain:
        for file in Path(example["trainer"]["data"]).glob("*.gz"):
            (plain / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        jobs = {
            "`steps: 50`": {"steps": 50, "workers.count": 4},
            "config/job.yaml, with plain files": example
            | {"trainer": example["trainer"] | {"data": plain}},
            "config/job.yaml, with gzipped files": example,
        }
        samples = alternate({name: partial(time_start, job) for name, job in jobs.items()}, rounds)
    rows = []
    for name, pairs in samples.items():
        starts, exits = map(list, zip(*pairs, strict=True))
        cells = {"To the first commit, ms": starts, "From the last commit to the exit, ms": exits}
        target = at_most("The first commit within 100 ms", statistics.median(starts), 100)
        rows.append(Row(name, cells, targets=[target]))
    return Table("Starting and ending", rows, START_NOTE)


def processor_s(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle_row(hosts, seconds):
    settings = ENDLESS | model() | {"hosts": hosts, "batch.shares": 2 * hosts, "custom.idles": 1}
    with scratch() as folder, Job(folder, settings, SCALING_TRAINER) as job:
        job.wait_for("commit")
        roles = {
            role: job.processes(role).values() for role in ("membership", "buffers", "reducer")
        }
        roles["supervisor"] = [job.process.pid]
        before = {role: sum(map(processor_s, pids)) for role, pids in roles.items()}
        time.sleep(seconds)
        load = {
            role: 100 * (sum(map(processor_s, pids)) - before[role]) / seconds / len(pids)
            for role, pids in roles.items()
        }
    first = sum(load.values())
    cells = {role.capitalize(): percent for role, percent in load.items()}
    cells |= {"The first machine": first, "All": first + (hosts - 1) * load["reducer"]}
    target = at_most("Idle services use under 1% of a core on a machine", first, 1)
    return Row(f"{hosts} host{'s' * (hosts > 1)}", cells, targets=[target])


def images_mib(pid):
    total = 0
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "reknit-image" in line:
                start, end = line.split()[0].split("-")
                total += int(end, 16) - int(start, 16)
    return total / MIB


def reducer_memory(hosts, mib):
    settings = ENDLESS | model(mib) | {"hosts": hosts, "workers.count": 2 // hosts}
    with scratch() as folder, Job(folder, settings, SCALING_TRAINER) as job:
        job.wait_for("plan")
        pids = job.processes("reducer").values()
        gauges = {
            "Private, MiB": lambda: max(memory_mib(pid, "RssAnon") for pid in pids),
            "Images, MiB": lambda: max(map(images_mib, pids)),
        }
        with peaks(gauges) as highest:
            job.wait_for("commit", step=2)
            job.signal(SIGKILL, "worker-0-0")
            job.wait_for("plan", joiners=bool)
            job.wait_for("commit")
            job.stop()
    return highest


def memory_table(sizes):
    rows = []
    for hosts, title in ((1, "One host"), (2, "Two hosts")):
        readings = {mib: reducer_memory(hosts, mib) for mib in sizes}
        rows += [Row(f"{title}, {mib:,} MiB", cells) for mib, cells in readings.items()]
        growth = readings[sizes[-1]]["Private, MiB"] - readings[sizes[0]]["Private, MiB"]
        goal = "A reducer's memory, images aside, grows with the model by at most its 8 MiB budget"
        rows[-1].targets.append(at_most(goal, growth, 8))
    return Table("A reducer's memory, by the size of the model", rows, MEMORY_NOTE)


def measure(quick):
    yield start_table(rounds=2 if quick else 7)
    idle_rows = [idle_row(hosts, seconds=1 if quick else 4) for hosts in (1, 4)]
    yield Table("Idle services", idle_rows, IDLE_NOTE)
    yield memory_table([10, 30] if quick else [10, 100, 1024])
