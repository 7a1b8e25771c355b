"""The settings of a resumed job, and of steps that are repeated after a fall back."""

from signal import SIGKILL

import pytest

from harness import ENDLESS, wait_until
from lab import SHORT_LEASE, STEPS


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("workers.threads", 2),
        ("trainer.dropout", 0.5),
        ("trainer.decay", True),
        ("batch.mode", "per_worker"),
    ],
)
def test_a_resume_refuses_a_changed_setting_that_affects_results(lab, key, value):
    first = lab.trainer({"steps": 3}).wait()
    second = lab.resume(first, {"steps": 6, key: value}).wait(2)
    assert f"its {key} is" in second.stderr
    assert second.checkpoint_steps() == [3]


def test_a_resume_reports_the_changes_that_it_accepts(lab):
    first = lab.trainer({"steps": 3}).wait()
    changes = {"steps": 6, "workers.min": 2, "trainer.learning_rate": 0.5}
    second = lab.resume(first, changes).wait()
    assert "resuming from the checkpoint of step 3" in second.stdout
    assert "from step 4, steps is 6 instead of 3" in second.stdout
    assert "from step 4, workers.min is 2 instead of 1" in second.stdout
    assert "from step 4, trainer.learning_rate is 0.5 instead of 0.001" in second.stdout


@pytest.mark.parametrize(
    ("changes", "flags", "worker_count"),
    [({}, [], 3), ({"workers.count": 1}, [], 1), ({}, ["--set=workers.count=2"], 2)],
)
def test_a_resume_keeps_a_reloaded_override_unless_it_sets_the_key(
    lab, changes, flags, worker_count
):
    first = lab.running_probe(ENDLESS)
    assert first.reload({"workers.count": 3}).returncode == 0
    first.stop()
    second = lab.start(first.settings | changes, first.command, folder=first.folder, flags=flags)
    assert len(second.wait_for("plan")["workers"]) == worker_count
    verb = "Keeping" if worker_count == 3 else "Dropping"
    assert f"{verb} workers.count=3 from an earlier reload" in second.stdout


@pytest.mark.parametrize("victim", ["workers", "run"])
def test_repeated_steps_use_the_settings_that_they_had_first(lab, victim):
    job = lab.running_probe(SHORT_LEASE | {"checkpoint.every": 0})
    assert job.reload({"custom.boost": 3}).returncode == 0
    first_step = job.last("reload")["step"]
    job.wait_for("commit", step=lambda step: step > first_step)
    wait_until(lambda: "boost" in (job.directory / "settings.json").read_text(), "settings.json")
    if victim == "workers":
        job.signal(SIGKILL, "worker-0-0", "worker-0-1")
    else:
        job.process.kill()
        job = lab.resume(job.wait(-SIGKILL))
    assert job.wait_for("resume")["step"] == 0
    lab.release()
    job.wait()

    reference = lab.probe({"steps": first_step - 1}).wait()
    job.assert_same_state(lab.resume(reference, {"steps": STEPS, "custom.boost": 3}).wait())
