"""The jobs of one test: small defaults, the probe's steering, and the verdict."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, Job, wait_until

PROBE = BUILD / "tests" / "probe-trainer"
SANITIZED = b"libasan" in PROBE.read_bytes()

# With a lease that never runs out, a job recovers from a death only if it sees the death at once.
COMMON = {"seed": 7, "membership.lease": "10m", "workers.start_timeout": "10m"}
SHORT_LEASE = {"membership.lease": "500ms"}

STEPS = 200
# Uneven shares, and several buckets of several chunks.
PROBE_JOB = COMMON | {
    "steps": STEPS,
    "batch.size": 60,
    "custom.samples": 600,
    "reducer.bucket_size": 256,
    "reducer.chunk_size": 256,
    "buffers": [{"match": "*.mean", "policy": "mean"}],
}
TRAINER_JOB = COMMON | {
    "steps": 40,
    "batch.size": 250,
    "trainer.hidden": [24, 16],
    "reducer.bucket_size": "2KiB",
    "buffers": [{"match": "*.running_*", "policy": "mean"}],
}

# What an undisturbed run is given of a job's settings: those that may change the bits.
DECIDES_BITS = (
    *("seed", "steps", "epochs", "batch.", "buffers", "reducer.compression", "trainer."),
    *("custom.samples", "custom.ballast_bytes", "custom.boost"),
)
# NCCL refuses two ranks on one GPU unless it takes them for different machines.
NCCL_ON_ONE_GPU = {
    "REKNIT_TEST_NCCL_ON_ONE_GPU": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_DEBUG": "WARN",
}


def needs_namespace(wrapper):
    """Skips the test unless this command, which makes one and executes its arguments, works."""
    if subprocess.run([*wrapper, "true"]).returncode != 0:
        pytest.skip("such a namespace cannot be made here")


class Lab(contextlib.ExitStack):
    """On leaving it, every job that it started is ended."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.jobs = []
        self._references = {}

    def start(self, settings, command=(), *, folder=None, **options):
        if PROBE in command:
            settings = settings | {"custom.folder": self.folder}
        folder = folder or tempfile.mkdtemp(prefix=f"job{len(self.jobs)}-", dir=self.folder)
        self.jobs.append(self.enter_context(Job(folder, settings, command, **options)))
        return self.jobs[-1]

    def trainer(self, settings=None, **options):
        return self.start(TRAINER_JOB | (settings or {}), **options)

    def probe(self, settings=None, *, launcher=(), **options):
        return self.start(PROBE_JOB | (settings or {}), [*launcher, PROBE], **options)

    def running_probe(self, settings=None, **options):
        """A job that has committed with all its workers, and cannot end before `release`."""
        self.brake()
        job = self.probe(settings, **options)
        job.wait_for_workers(job.settings.get("hosts", 1) * job.settings.get("workers.count", 2))
        return job

    def brake(self):
        (self.folder / "brake").touch()

    def release(self):
        (self.folder / "brake").unlink(missing_ok=True)

    def resume(self, job, changes=None):
        return self.start(job.settings | (changes or {}), job.command, folder=job.folder)

    def join(self, head, changes=None, **options):
        """Another host for the job."""
        own = {"hosts": 1, "network.secret_file": head.directory / "secret"}
        settings = head.settings | own | (changes or {})
        return self.start(settings, head.command, join=head.address(), **options)

    def victim(self, fault):
        """The name of the worker that one of custom.faults has happened to."""
        marker = self.folder / fault
        return wait_until(lambda: marker.exists() and marker.read_text(), fault)

    def reference(self, settings, command=()):
        """The same job, finished by one worker with nothing in its way."""
        kept = {key: value for key, value in settings.items() if key.startswith(DECIDES_BITS)}
        command = list(command[-1:])  # without its launcher
        key = repr((sorted(kept.items()), command))
        if key not in self._references:
            job = self.start(COMMON | kept | {"workers.count": 1}, command).wait()
            job.assert_undisturbed(workers=1)
            self._references[key] = job
        return self._references[key]

    def violations(self):
        """What the probe has found wrong."""
        file = self.folder / "violations"
        return file.read_text() if file.exists() else ""
