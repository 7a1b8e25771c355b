"""Runs the scripts of job_scripts/, and gives them their cues."""

import json
import re
import signal
import tempfile
from pathlib import Path

import pytest

from harness import wait_until
from lab import COMMON

SCRIPTS = Path(__file__).with_name("job_scripts")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Membership waits a lease for a worker that may still hold them.
PATIENCE_FOR_LOST_STEPS = {"membership.lease": "1s"}


class Scripts:
    def __init__(self, lab, python):
        self.lab, self.python = lab, python

    def start(self, script, workers, settings=None, *, folder=None, python=None, **cues):
        """`script` is a file's name and its arguments. See job_scripts/cues.py."""
        folder = folder or Path(tempfile.mkdtemp(dir=self.lab.folder))
        name, *arguments = script.split() if isinstance(script, str) else script
        cues = {"folder": str(folder), "workers": workers} | cues
        return self.lab.start(
            COMMON | {"workers.count": workers} | (settings or {}),
            [*(python or self.python), SCRIPTS / name, *arguments],
            folder=folder,
            environment={"CUES": json.dumps(cues)},
        )

    def finish(self, *arguments, **options):
        job = self.start(*arguments, **options).wait()
        job.assert_no_crash()
        return job

    def start_disturbed(self, script, workers, settings=None, **options):
        """A worker dies in step 6, and the job waits for its replacement."""
        return self.start(script, workers, settings, kill=6, lives={6: workers + 1}, **options)

    def disturbed(self, *arguments, **options):
        job = self.start_disturbed(*arguments, **options).wait()
        job.assert_no_crash()
        assert job.events("transferred", after_step=lambda step: 6 <= step < 12)
        assert not job.events("resume")
        return job

    def resumed(self, script, before, after, settings=None, *, at=8, **options):
        """Everything dies a step after a checkpoint, and other workers go on from that."""
        settings = {"checkpoint.every": at} | (settings or {})
        job = self.start(script, before, settings, hold=at + 2, **options)
        job.wait_for("checkpoint", step=at)
        wait_until(lambda: job.events("commit", step=at + 1), "a step to lose")
        job.process.kill()
        job.wait(-signal.SIGKILL)
        settings |= PATIENCE_FOR_LOST_STEPS
        job = self.finish(script, after, settings, folder=job.folder, **options)
        assert job.events("resume", step=at)
        return job

    def refusal(self, script):
        """The line with which its worker fails."""
        job = self.start(script, 1, {"workers.restart": False})
        line = re.compile(r"reknit: worker-0-0 failed .*\n")
        return wait_until(lambda: line.search(job.stdout + job.stderr), "the worker to fail")[0]


def notes(job, kind):
    """What the workers have passed to cues.note."""
    file = job.folder / f"{kind}.notes"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
