"""What takes too long for `make test`. `make test-torch-long` runs it."""

import json
import os
import sys

import pytest
from job_lab import PATIENCE_FOR_LOST_STEPS

from harness import ROOT, reknit

EXAMPLES = ROOT / "examples" / "pytorch"


@pytest.mark.parametrize("name", ["cnn", "gpt"])
def test_an_examples_drill_passes(tmp_path, name):
    drill = reknit(
        *("drill", EXAMPLES / f"{name}-drill.yaml", "--dir", tmp_path / "drill"),
        *("--", sys.executable, EXAMPLES / f"{name}.py"),
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    assert drill.returncode == 0, drill.stdout + drill.stderr
    report = json.loads((tmp_path / "drill" / "report.json").read_text())
    assert report["digest"] == report["reference_digest"]
    print((tmp_path / "drill" / "run" / "summary.json").read_text())


def test_inductor_has_one_digest(scripts):
    reference = scripts.finish("zoo.py Compiled", 1, backend="inductor")
    scripts.disturbed("zoo.py Compiled", 3, backend="inductor").assert_same_state(reference)


def test_left_to_itself_inductor_would_have_two(scripts):
    cues = {"backend": "inductor", "sabotage": "automatic_shapes"}
    jobs = [scripts.finish("zoo.py Compiled", workers, **cues) for workers in (1, 2)]
    assert jobs[0].summary["digest"] != jobs[1].summary["digest"]


def test_a_hugging_face_model_is_fine_tuned_through_a_kill(scripts):
    reference = scripts.finish("fine_tune.py", 1)
    job = scripts.disturbed("fine_tune.py", 2)
    assert job.summary["digest"] == reference.summary["digest"]
    losses = [commit["metrics"]["loss"] for commit in job.events("commit")]
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])


@pytest.mark.parametrize("at", [3, None])
def test_a_duty_that_always_fails_ends_the_job(scripts, at):
    job = scripts.start("stories.py failing_duty", 2, PATIENCE_FOR_LOST_STEPS, at=at).wait(1)
    assert (job.stdout + job.stderr).count("Traceback") == 1
