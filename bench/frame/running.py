"""Runs contenders: in turns, for a bounded time, and so that no process outlives its turn."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TEST_BUILD", "build")
REKNIT = BUILD / "bin" / "reknit"
TIMEOUT_S = 300
GRACE_S = 2
SHOWN_CHARACTERS = 4000
# glibc keeps freed memory, in huge pages. Otherwise it maps large buffers afresh in every step.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x100000000"
    ":glibc.malloc.hugetlb=1"
}


class Failure(Exception):
    """A contender failed, or gave a wrong result. It ends its suite, and the others go on."""


def alternate(contenders, rounds):
    """Calls each function of a dict in turn, so that a busy moment falls on all alike.

    Returns the list of each one's results, under the same key.
    """
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return samples


@contextlib.contextmanager
def scratch(parent=None):
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        yield Path(folder)


def settle(rank, ranks):
    """For a rank of Gloo, whose threads spin for a lock whose holder they have just preempted.
    With no such preemption, and cores of its own, it is up to four times as fast."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank % len(cores) :: ranks])


def end(processes):
    """SIGTERM comes first, because launchers then remove their shared memory."""
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)
        _, processes = psutil.wait_procs(processes, GRACE_S)


class Program:
    """Starts a command. Leaving its `with` block ends it and all that it has started."""

    def __init__(self, command, environment=None, pass_fds=()):
        self.command = [str(word) for word in command]
        variables = {name: str(value) for name, value in (environment or {}).items()}
        with contextlib.ExitStack() as files:
            self.stdout, self.stderr = (
                files.enter_context(tempfile.TemporaryFile("a+", errors="replace")) for _ in "12"
            )
            self.process = subprocess.Popen(
                self.command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=self.stdout,
                stderr=self.stderr,
                pass_fds=pass_fds,
                start_new_session=True,
            )
            self.files = files.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.files:
            if self.process.poll() is None:
                leader = psutil.Process(self.process.pid)
                end([leader, *leader.children(recursive=True)])
                self.process.wait()

    def failure(self, what):
        said = (read(self.stdout) + read(self.stderr))[-SHOWN_CHARACTERS:]
        return Failure(f"{shlex.join(self.command)} {what}\n{said}")

    def finish(self, timeout_s=TIMEOUT_S, statuses=(0,)):
        """Waits for one of `statuses`, and returns the standard output."""
        try:
            status = self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise self.failure("ran out of time") from None
        if status not in statuses:
            raise self.failure(f"ended with status {status}")
        return read(self.stdout)


def read(file):
    file.seek(0)
    return file.read()


def run_together(launches, timeout_s=TIMEOUT_S, statuses=(0,)):
    """Runs pairs of a command and its added environment, and returns their standard outputs."""
    deadline = time.monotonic() + timeout_s
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(Program(*launch)) for launch in launches]
        return [program.finish(deadline - time.monotonic(), statuses) for program in programs]


def run(command, environment=None, timeout_s=TIMEOUT_S):
    return run_together([(command, environment)], timeout_s)[0]
