"""A run that fails saves the state that its workers hold, and a job can resume from that."""

import contextlib
import re
from pathlib import Path
from signal import SIGKILL

import pytest

from harness import wait_until
from lab import SHORT_LEASE
from storage_faults import StorageFaults

NO_CHECKPOINTS = {"checkpoint.every": 0}
FALLBACK_NOTICE = re.compile(r"Saved step (\d+) in (\S+)\. Still writing")


@pytest.fixture
def storage(lab):
    faults = StorageFaults(lab.folder / "storage-faults")
    faults.environment["TMPDIR"] = str(lab.folder)
    return faults


def get_saved_checkpoint(job):
    """Returns the step and the run directory that the run's last line names."""
    step, directory = re.search(r"saved step (\d+) in (\S+) \(resume", job.stderr).groups()
    return int(step), Path(directory)


def resume_to_end(lab, finish, settings, directory, step):
    """Checks that a new job goes on from `step` to the bits of an undisturbed run."""
    job_directory = lab.folder / f"resumed-{len(lab.jobs)}"
    job_directory.mkdir()
    directory.rename(job_directory / "run")
    job = lab.probe(settings, folder=job_directory)
    assert job.wait_for("plan")["after_step"] == step
    finish(job, each_step_once=False)


def test_a_crash_loop_of_any_service_loses_no_step(lab, finish):
    """The jobs run together, because each waits through the same restart delays."""
    programs = {"buffers": "buffers", "host-0": "reducer", "membership": "membership"}
    jobs = []
    with contextlib.ExitStack() as stack:
        for name, program in programs.items():
            faults = StorageFaults(lab.folder / f"faults-{name}")
            jobs.append(lab.running_probe(NO_CHECKPOINTS, environment=faults.environment))
            stack.enter_context(faults.inject("fail", "start", f"reknit-{program}"))
            jobs[-1].signal(SIGKILL, name)
        for job in jobs:
            assert "giving up after" in job.wait(3).stderr
    for job in jobs:
        step = job.last("commit")["step"]
        assert job.checkpoint_steps() == [step]
        resume_to_end(lab, finish, NO_CHECKPOINTS, job.directory, step)


def test_a_read_only_directory_at_a_restart_of_membership(lab, finish, storage):
    job = lab.running_probe(NO_CHECKPOINTS, environment=storage.environment)
    with (
        storage.inject("fail", "open", "/membership.lock"),
        storage.inject("fail", "write", job.directory / "checkpoints"),
    ):
        job.signal(SIGKILL, "membership")
        job.wait(2)
    step, directory = get_saved_checkpoint(job)
    assert step == job.last("commit")["step"]
    assert directory.parent == lab.folder
    resume_to_end(lab, finish, NO_CHECKPOINTS, directory, step)


def test_a_stop_with_a_read_only_directory(lab, finish, storage):
    job = lab.running_probe(NO_CHECKPOINTS, environment=storage.environment)
    with storage.inject("fail", "write", job.directory / "checkpoints"):
        job.process.terminate()
        job.wait(1)
    assert "Read-only file system" in job.stderr
    assert "were lost" not in job.stderr
    step, directory = get_saved_checkpoint(job)
    assert step == job.last("commit")["step"]
    resume_to_end(lab, finish, NO_CHECKPOINTS, directory, step)


def test_a_stop_with_blocked_storage_saves_the_state_in_tmpdir(lab, finish):
    """The jobs run together, because each waits for the same timeout."""
    faults = [StorageFaults(lab.folder / f"faults-{index}") for index in range(2)]
    killed_job, unblocked_job = jobs = [
        lab.running_probe(
            NO_CHECKPOINTS, environment=fault.environment | {"TMPDIR": str(lab.folder)}
        )
        for fault in faults
    ]
    with (
        faults[0].inject("block", "write", killed_job.directory / "history.jsonl"),
        faults[0].inject("block", "sync", killed_job.directory / "checkpoints"),
        faults[1].inject("block", "sync", unblocked_job.directory / "checkpoints"),
    ):
        for job in jobs:
            job.process.terminate()
        killed_match, unblocked_match = (
            wait_until(lambda job=job: FALLBACK_NOTICE.search(job.stdout), "the fallback")
            for job in jobs
        )
        killed_job.process.kill()
        killed_job.wait(-SIGKILL)

    assert unblocked_job.wait().checkpoint_steps() == [unblocked_job.last("commit")["step"]]
    assert not Path(unblocked_match[2]).exists()
    step = int(killed_match[1])
    assert step == killed_job.last("commit")["step"]
    resume_to_end(lab, finish, NO_CHECKPOINTS, Path(killed_match[2]), step)


@pytest.mark.parametrize("is_terminated", [False, True])
def test_a_joined_host_outlives_the_first_machine(lab, finish, is_terminated):
    timeouts = SHORT_LEASE if is_terminated else {"membership.stall": "1s"}
    head = lab.running_probe(NO_CHECKPOINTS | timeouts | {"workers.count": 1})
    joined = lab.join(head, {} if is_terminated else {"workers.start_timeout": "2s"})
    head.wait_for_workers(2)
    head.process.kill()
    head.wait(-SIGKILL)
    if is_terminated:
        joined.process.terminate()
    assert "membership has not answered" in joined.wait(1).stderr
    step, directory = get_saved_checkpoint(joined)
    assert directory == joined.directory
    # The last commit may have reached the history and not the host.
    assert head.last("commit")["step"] - step in (0, 1)
    resume_to_end(lab, finish, NO_CHECKPOINTS, directory, step)
