"""The finite check and the emergency checkpoint, with PyTorch trainers."""

from signal import SIGKILL

import pytest
from job_lab import DEVICES
from test_fixed_ranks import read_result, start_run


@pytest.mark.parametrize("device", DEVICES)
def test_skipped_steps_and_masks_do_not_stop_the_job(scripts, device):
    job = scripts.finish("non_finite.py", 2, {"device": device, "checkpoint.every": 1})
    assert job.summary["steps"] == 12


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_parameter_stops_the_job(scripts, device):
    settings = {"device": device, "checkpoint.every": 2}
    job = scripts.start("non_finite.py", 2, settings, nan_step=8).wait(1)
    assert "after step 8, linear.weight on worker-0-" in job.stderr
    assert job.checkpoint_steps()[-1] == 6


def test_fixed_ranks_resume_exactly_from_an_emergency_checkpoint(lab, python):
    expected_result = read_result(start_run(lab, python))
    run = start_run(lab, python, holds=[(0, "backward 6")])
    run.wait_at(0, "backward 6")
    # A restarted membership refuses a checkpoint that reknit did not write, and the run fails.
    foreign_file = run.job.checkpoint(1000)
    foreign_file.write_bytes((2).to_bytes(8, "little") + b"{}")
    run.job.signal(SIGKILL, "membership")
    run.release(0, "backward 6")
    assert "saved step 5" in run.job.wait(2).stderr
    foreign_file.unlink()
    run.job = lab.resume(run.job)
    assert read_result(run) == expected_result
    assert not run.job.events("resume")
