"""Parameters that are not finite stop the job, and replace no checkpoint."""

import pytest

from lab import STEPS

ONE_WORKER = {"workers.count": 1, "checkpoint.keep": 1}


@pytest.mark.parametrize(("action", "value"), [("nan", "NaN"), ("inf", "infinity")])
@pytest.mark.parametrize("step", [20, 30])
def test_a_non_finite_state_is_not_saved(lab, action, value, step):
    settings = {"steps": 30, "checkpoint.every": 10, "custom.faults": f"{action}:{step}:updated"}
    job = lab.probe(ONE_WORKER | settings).wait(1)
    assert f"after step {step}, f32 on worker-0-0 holds {value}" in job.stderr
    assert job.events("non_finite", step=step, tensor="f32")
    assert job.checkpoint_steps()[-1] == step - 10
    assert not (job.directory / "summary.json").exists()


def test_a_nan_stops_the_job_between_checkpoints(lab):
    job = lab.probe(ONE_WORKER | {"checkpoint.every": 0, "custom.faults": "nan:25:updated"}).wait(1)
    # Each step checks at least one of the four parameters.
    assert 25 <= job.last("non_finite")["step"] < 29
    assert not job.checkpoint_steps()


def test_the_newest_checkpoint_without_nan_outlasts_the_retention_limit(lab):
    settings = {"checkpoint.every": 10, "custom.faults": "state_nan:25:updated"}
    first = lab.probe(ONE_WORKER | settings | {"steps": 50}).wait()
    assert {20, 50} <= set(first.checkpoint_steps())
    job = lab.resume(first, {"steps": STEPS}).wait()
    assert [step for step in job.checkpoint_steps() if step < 100] == [20]
