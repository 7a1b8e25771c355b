"""Runs the scripts in ddp_scripts/ under reknit, and under PyTorch's own Gloo."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import DEADLINE_S, process_stat, wait_until
from lab import COMMON

SCRIPTS = Path(__file__).with_name("ddp_scripts")
SHRINK = {"workers.on_failure": "shrink"}


def start(lab, python, workers, script, *arguments, settings=None, **options):
    command = [*python, SCRIPTS / script, *map(str, arguments)]
    return lab.start(COMMON | {"workers.count": workers} | (settings or {}), command, **options)


def run_under_gloo(command, size=2, environment=None):
    """As torchrun would start them. Returns each rank's exit status and standard error."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
            own |= {"GLOO_SOCKET_IFNAME": "lo"} | (environment or {})
            process = subprocess.Popen(
                list(map(str, command)), env=os.environ | own, stderr=subprocess.PIPE, text=True
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        errors = [process.communicate(timeout=DEADLINE_S)[1] for process in ranks]
        return [(process.returncode, error) for process, error in zip(ranks, errors, strict=True)]


def reports(folder):
    """What the ranks have left in RANK.json, by rank."""
    return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("[0-9].json"))]


class Run:
    """A job whose script imports steering.py. `holds` are (worker's number, place)."""

    def __init__(self, lab, python, workers, script, holds=(), settings=None, **options):
        self.folder = Path(tempfile.mkdtemp(dir=lab.folder))
        for worker, place in holds:
            self.hold(worker, place)
        arguments = [script, self.folder, json.dumps(options)]
        self.job = start(lab, python, workers, *arguments, settings=settings)

    def _file(self, kind, worker, place):
        return self.folder / f"{kind} {name_of(worker)} {place}"

    def hold(self, worker, place):
        self._file("hold", worker, place).touch()

    def wait_at(self, worker, place):
        def look():
            assert self.job.process.poll() is None, self.job.stderr
            return self._file("at", worker, place).exists()

        wait_until(look, f"{name_of(worker)} at {place}")

    def release(self, worker, place):
        self._file("hold", worker, place).unlink()

    def kill_at(self, worker, place, victim=None):
        """Kills the worker that is held there, or another process meanwhile."""
        self.wait_at(worker, place)
        victim = name_of(worker if victim is None else victim)
        [pid] = self.job.signal(signal.SIGKILL, victim)
        wait_until(lambda: not process_stat(pid), f"{victim} to be gone")
        self.release(worker, place)

    def events(self, kind):
        """Each as [worker, life, ...]."""
        file = self.folder / "events"
        events = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        return [[name, life, *rest] for name, life, what, *rest in events if what == kind]


def name_of(process):
    return f"worker-0-{process}" if isinstance(process, int) else process
