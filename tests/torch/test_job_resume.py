"""What a resumed job and a joiner receive, and what they report."""

import contextlib
import os
import signal

import pytest
from job_lab import Scripts, notes

from harness import read_tensors

OVERRIDE_MESSAGE = "override the script's"


@pytest.fixture(scope="module")
def wrapped_reference(references, python):
    return Scripts(references, python).finish("wrapped_optimizers.py job", 1)


def test_wrapped_optimizer_state_reaches_a_joiner(scripts, wrapped_reference):
    scripts.disturbed("wrapped_optimizers.py job", 2).assert_same_state(wrapped_reference)


def test_wrapped_optimizer_state_survives_a_resume(scripts, wrapped_reference):
    job = scripts.resumed("wrapped_optimizers.py job", 1, 2)
    job.assert_same_state(wrapped_reference)
    assert "reknit:" not in job.stdout + job.stderr


def test_wrapped_optimizer_state_survives_a_resume_of_a_loop(scripts):
    reference = scripts.finish("wrapped_optimizers.py loop", 1)
    scripts.resumed("wrapped_optimizers.py loop", 1, 1).assert_same_state(reference)


def test_state_that_a_wrapper_delegates_is_saved_once(wrapped_reference):
    names = read_tensors(wrapped_reference.checkpoint(12))
    assert len([name for name in names if name.endswith("/exp_avg")]) == 5


def run_until_step_4(scripts, **cues):
    return scripts.finish("hyperparameters.py", 1, {"steps": 4}, **cues).folder


def test_a_resume_reports_overridden_hyperparameters_and_a_joiner_does_not(scripts):
    directory = run_until_step_4(scripts)
    options = {"folder": directory, "lr": 0.5, "gamma": 0.1}
    job = scripts.start("hyperparameters.py", 2, kill=6, lives={6: 4}, **options).wait()
    assert job.events("transferred", after_step=lambda step: step >= 6)
    logs = job.log("worker-0-0") + job.log("worker-0-1")
    assert logs.count(OVERRIDE_MESSAGE) == 2
    assert "resumed from the checkpoint of step 4" in logs
    assert "param_groups[0].lr is 0.0025 (initially 0.01), not the script's 0.5" in logs
    assert "scheduler.gamma is 0.5, not the script's 0.1" in logs
    assert ".eps" not in logs and "last_epoch" not in logs
    job.assert_same_state(scripts.finish("hyperparameters.py", 1))


def test_a_resume_of_an_unchanged_script_reports_nothing(scripts):
    job = scripts.finish("hyperparameters.py", 1, folder=run_until_step_4(scripts))
    assert job.events("transferred", after_step=4)
    assert OVERRIDE_MESSAGE not in job.log("worker-0-0")


def test_a_checkpoint_without_initial_hyperparameters_loads_and_is_compared(scripts):
    directory = run_until_step_4(scripts, is_legacy=True)
    job = scripts.finish("hyperparameters.py", 1, folder=directory, weight_decay=0.3)
    expected = f"{OVERRIDE_MESSAGE}: optimizer.param_groups[0].weight_decay is 0.01, not the "
    assert expected + "script's 0.3. " in job.log("worker-0-0")


def test_sigterm_to_every_process_checkpoints_with_loader_processes(scripts):
    job = scripts.start("stories.py loading", 2, num_workers=1, hold=3)
    job.wait_for("commit", step=3)
    # The zygote's descendants are in another session. Those of the data check have exited.
    loader_pids = {pid for pid in notes(job, "loaders") if os.path.exists(f"/proc/{pid}")}
    assert len(loader_pids) == 2
    for pid in [*loader_pids, *job.living()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    (job.folder / "go").touch()
    job.wait().assert_no_crash()
    assert job.checkpoint_steps() == [job.last("commit")["step"]]
