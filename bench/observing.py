"""What the recovery, footprint and scaling suites read from a job's history and processes."""

import contextlib
import os
import re
import select
import statistics
import threading
import time
from itertools import pairwise
from pathlib import Path

from harness import BUILD, DEADLINE_S, Job

MIB = 1 << 20
SCALING_TRAINER = [BUILD / "bench" / "scaling-trainer"]


def model(mib=0, layers=10):
    """Settings for the scaling trainer, with two workers of one share each."""
    return {
        "custom.layers": layers,
        "custom.elements": max(16, mib * MIB // 4 // layers),
        "workers.count": 2,
        "batch.shares": 2,
        "checkpoint.every": 0,
    }


def await_exit(process):
    """At once, where Popen.wait with a timeout would poll."""
    with open(os.pidfd_open(process.pid)) as exited:
        select.select([exited], [], [], DEADLINE_S)


class TimedJob(Job):
    def __init__(self, *arguments, **options):
        self.started_at = time.time()
        super().__init__(*arguments, **options)

    def first_commit_ms(self):
        return 1e3 * (self.wait_for("commit")["time"] - self.started_at)

    def exit_ms(self):
        """Waits for the end, and returns the time since the last commit."""
        await_exit(self.process)
        exited_at = time.time()
        return 1e3 * (exited_at - self.wait().last("commit")["time"])


def step_ms(job, workers):
    """The median of the steps that this many workers did with no swap in between."""
    full = {plan["generation"] for plan in job.events("plan") if len(plan["workers"]) == workers}
    return 1e3 * statistics.median(
        later["time"] - earlier["time"]
        for earlier, later in pairwise(job.events("commit"))
        if earlier["generation"] == later["generation"] and later["generation"] in full
    )


def until_commit_ms(job, event):
    """From a swap or a plan to the first commit of its generation."""
    return 1e3 * (job.events("commit", generation=event["generation"])[0]["time"] - event["time"])


def memory_mib(pid, field):
    """A field of /proc/PID/status. A process that is gone has no memory."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


@contextlib.contextmanager
def peaks(gauges, period_s=0.005):
    """Gives a dict that ends up with the highest reading of each function, under the same key."""
    highest, over = dict.fromkeys(gauges, 0), threading.Event()

    def watch():
        while not over.wait(period_s):
            for name, gauge in gauges.items():
                highest[name] = max(highest[name], gauge())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield highest
    finally:
        over.set()
        watcher.join()
