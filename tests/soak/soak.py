"""Puts one job on three hosts through seeded random kills and freezes of every role.

It passes if the job ends with the digest of an undisturbed run, has committed every step once, and
has leaked nothing. Two workers and one reducer are frozen but never killed, so that the state is
never lost and there are long lives to measure. Up to three faults overlap in a round, and the next
begins once all workers are back.
"""

import argparse
import collections
import contextlib
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import harness
from harness import ENDLESS
from lab import Lab

HOSTS, WORKERS_PER_HOST = 3, 2
LEASE_S = 0.4
JOB = ENDLESS | {
    "hosts": HOSTS,
    "workers.count": WORKERS_PER_HOST,
    "membership.lease": f"{LEASE_S}s",
    "checkpoint.every": 200,
    # Chance alone may kill several workers in one share.
    "workers.crash_limit": 1000,
}

SURVIVORS = ("worker-0-0", "worker-2-0", "host-2")
# Every role should be seen to live through many faults, so these are spared for the last part.
LATE_SURVIVORS = ("membership", "buffers")
LATE_PART = 0.3

MOST_GROWTH_KIB, MOST_MORE_DESCRIPTORS = 1024, 4


def usage(pid):
    """Resident memory in KiB that is not a file's, and open descriptors."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    memory = sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssShmem"))
    return memory, len(os.listdir(f"/proc/{pid}/fd"))


def send(pid, number):
    """The supervisor may have replaced a frozen service meanwhile."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


class Soak:
    def __init__(self, job, seed):
        self.job, self.random = job, random.Random(seed)
        self.faults = collections.Counter()
        self.samples = collections.defaultdict(list)

    def strike(self, name, pid, spared):
        """Returns how long the process is to stay frozen, or None if it was killed."""
        role = name.split("-")[0].replace("host", "reducer")
        # A service that is frozen for a lease is killed by its supervisor.
        outlasts_lease = self.random.random() < 0.5 and (role == "worker" or name not in spared)
        if name not in spared and self.random.random() < 0.6:
            self.faults[role, "kill"] += 1
            send(pid, SIGKILL)
            return None
        self.faults[role, "long freeze" if outlasts_lease else "short freeze"] += 1
        send(pid, SIGSTOP)
        return LEASE_S * self.random.uniform(*((0.8, 1.5) if outlasts_lease else (0, 0.3)))

    def play_round(self, most_faults, spared):
        pids = self.job.processes()
        count = min(self.random.choice([1, 1, 2, 3]), most_faults)
        thaws = []
        for _ in range(count):
            # Workers outnumber the services, which would otherwise seldom be struck.
            weights = [1 if name.startswith("worker") else 2 for name in pids]
            (name,) = self.random.choices(list(pids), weights)
            pid = pids.pop(name)
            time.sleep(self.random.uniform(0, 0.01))
            frozen_s = self.strike(name, pid, spared)
            if frozen_s is not None:
                thaws.append((time.monotonic() + frozen_s, pid))
        for moment, pid in sorted(thaws):
            time.sleep(max(0, moment - time.monotonic()))
            send(pid, SIGCONT)

    def settle(self):
        """Commits that were under way may follow a kill, so it takes a few to show recovery."""
        for _ in range(3):
            self.job.wait_for_workers(HOSTS * WORKERS_PER_HOST)
        for name, pid in (self.job.processes() | {"supervisor": self.job.process.pid}).items():
            with contextlib.suppress(OSError, KeyError):
                self.samples[name, pid].append((self.faults.total(), *usage(pid)))

    def play(self, faults):
        self.settle()
        while (done := self.faults.total()) < faults:
            late = done >= faults * (1 - LATE_PART)
            self.play_round(faults - done, SURVIVORS + LATE_SURVIVORS * late)
            self.settle()
            if self.faults.total() // 100 > done // 100:
                print(f"{self.faults.total()} faults, step {self.job.last('commit')['step']}")

    def longest_life(self, name):
        lives = (samples for (owner, _), samples in self.samples.items() if owner == name)
        return max(lives, key=len)


def report_growth(soak):
    """Compares the second quarter of each long life with its last. True if all are flat."""
    print(f"{'process':<12}{'faults seen':>12}{'memory (KiB)':>20}{'descriptors':>14}")
    flat = True
    for name in ("supervisor", *LATE_SURVIVORS, *SURVIVORS):
        faults, *series = zip(*soak.longest_life(name), strict=True)
        quarter = max(len(faults) // 4, 1)
        (memory, later_memory), (files, later_files) = (
            (
                statistics.median_low(s[: 2 * quarter][-quarter:]),
                statistics.median_low(s[-quarter:]),
            )
            for s in series
        )
        grew = (
            later_memory - memory > MOST_GROWTH_KIB or later_files - files > MOST_MORE_DESCRIPTORS
        )
        flat &= not grew
        print(
            f"{name:<12}{faults[-1] - faults[0]:>12}{f'{memory} -> {later_memory}':>20}"
            f"{f'{files} -> {later_files}':>14}{'  GREW' * grew}"
        )
    return flat


def report_faults(soak, steps, seconds):
    job = soak.job
    print(f"{soak.faults.total()} faults in {seconds:.0f} s, over {steps} steps")
    for (role, kind), count in sorted(soak.faults.items()):
        print(f"{count:>6} {role} {kind}")
    recoveries = sorted(event["recovery_ms"] for event in job.events("recovered"))
    print(
        f"{len(job.events('swap'))} swaps and {len(recoveries)} recoveries. From noticing a fault "
        f"to a commit: median {recoveries[len(recoveries) // 2]} ms, most {recoveries[-1]} ms"
    )


def run(lab, faults, seed):
    job = lab.probe(JOB)
    soak = Soak(job, seed)
    started = time.monotonic()
    soak.play(faults)
    steps = job.stop()
    report_faults(soak, steps, time.monotonic() - started)
    flat = report_growth(soak)

    assert not lab.violations(), lab.violations()
    job.assert_no_crash()
    job.assert_each_step_once(steps)
    harness.DEADLINE_S += time.monotonic() - started
    reference = lab.reference(job.settings | {"steps": steps}, job.command)
    job.assert_same_state(reference)
    print(f"Every step was committed once. Digest {reference.summary['digest']}, as undisturbed.")
    assert flat, "a long-lived process has grown"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="how many (default: 1000)")
    parser.add_argument("--seed", type=int, default=1, help="decides the faults (default: 1)")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    folder = tempfile.mkdtemp(prefix="reknit-soak-")
    print(f"Seed {arguments.seed}. If it fails, its files stay in {folder}")
    with Lab(folder) as lab:
        run(lab, arguments.faults, arguments.seed)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
