"""Live settings change at one agreed step, and all else is refused."""

import re
from signal import SIGHUP, SIGKILL, SIGSTOP

import pytest

from harness import ENDLESS, as_job_file, reknit, wait_until


def reload(job, changes):
    """Returns the first step under the new settings."""
    job.mark()
    result = job.reload(changes)
    assert result.returncode == 0, result.stderr
    step = job.wait_for("reload")["step"]
    assert f"from step {step}." in result.stdout
    return step


def assert_as_if_changed_at(lab, job, step, changes):
    """Stops the job, and compares it with one worker that is restarted with the changes."""
    job.wait_for("commit", step=lambda committed: committed > step + 5)
    last = job.stop()
    lab.release()
    job.assert_each_step_once(last)
    before = lab.reference(job.settings | {"steps": step - 1}, job.command)
    job.assert_same_state(lab.resume(before, changes | {"steps": last}).wait())
    unchanged = lab.reference(job.settings | {"steps": last}, job.command)
    assert unchanged.summary["digest"] != job.last("checkpoint")["digest"]


def test_the_learning_rate_changes_at_the_recorded_step(lab):
    job = lab.trainer(ENDLESS | {"hosts": 2})
    job.wait_for("commit")
    changes = {"trainer.learning_rate": 0.02}
    assert_as_if_changed_at(lab, job, reload(job, changes), changes)


@pytest.mark.parametrize(
    "changes", [{"reducer.compression": "bf16"}, {"buffers": []}, {"custom.boost": 2}], ids=str
)
def test_sighup_applies_the_edited_file_at_the_recorded_step(lab, changes):
    job = lab.running_probe({"hosts": 2})
    job.file.write_text(as_job_file(job.settings | changes))
    job.process.send_signal(SIGHUP)
    assert_as_if_changed_at(lab, job, job.wait_for("reload")["step"], changes)


def test_watch_follows_edits_in_place_and_swapped_links(lab, finish):
    """Kubernetes swaps the link `..data`, which the file's own link goes through."""
    job = lab.running_probe(flags=["--watch"])
    job.file.write_text("workers: [\n")
    wait_until(lambda: "The reload failed" in job.stdout, "the refusal to be shown")

    for count in (1, 3):
        (job.folder / f"v{count}").mkdir()
        settings = job.settings | {"workers.count": count}
        (job.folder / f"v{count}" / "job.yaml").write_text(as_job_file(settings))
    job.file.unlink()
    job.file.symlink_to("..data/job.yaml")
    for count in (1, 3):
        (job.folder / "..next").symlink_to(f"v{count}")
        (job.folder / "..next").rename(job.folder / "..data")
        job.wait_for_workers(count)
    finish(job)
    assert len(job.events("reload")) == 2


def test_a_reload_outlives_the_processes_that_agreed_on_it(lab):
    job = lab.running_probe()
    changes = {"custom.boost": 2}
    step = reload(job, changes)
    tag = job.wait_for("commit")["tag"]
    job.signal(SIGKILL, "membership", "host-0", "worker-0-0")
    job.wait_for("commit", tag=lambda new: new != tag)
    job.wait_for_workers(2)
    assert_as_if_changed_at(lab, job, step, changes)


def test_the_worker_count_grows_and_shrinks(lab, finish):
    job = lab.running_probe({"hosts": 2})
    for count in (4, 1, 2):
        reload(job, {"workers.count": count})
        job.wait_for_workers(2 * count)
        wait_until(lambda n=count: len(job.processes("worker")) == 2 * n, "the surplus to exit")
    finish(job)


def test_tuning_leaves_the_bits_alone(lab, finish):
    job = lab.running_probe({"hosts": 2})
    for key, value in [
        ("reducer.bucket_size", 0),
        ("reducer.bucket_size", "1MiB"),
        ("reducer.chunk_size", "128B"),
        ("reducer.budget", "128B"),
        ("reducer.order", "any"),
        ("workers.crash_limit", 9),
        ("membership.stall", "1h"),
    ]:
        reload(job, {key: value})
        assert f" {key.split('.')[1]}: {value}\n" in job.last("reload")["settings"]
        job.wait_for("commit")
    finish(job)
    assert not job.events("recovered"), "no step was interrupted"


def test_a_shorter_lease_takes_effect(lab, finish):
    job = lab.running_probe()
    reload(job, {"membership.lease": "500ms"})
    job.signal(SIGSTOP, "worker-0-1")
    job.wait_for("swap", reason="worker-0-1 was silent")
    finish(job)


def test_the_checkpoint_interval_takes_effect(lab, finish):
    job = lab.running_probe({"checkpoint.every": 0})
    reload(job, {"checkpoint.every": 5, "checkpoint.keep": 1})
    job.wait_for("checkpoint")
    job.wait_for("checkpoint", step=lambda step: step % 5 == 0)
    reload(job, {"checkpoint.every": 0})
    finish(job)
    assert len(job.checkpoint_steps()) == 1


def test_checkpoint_interval_is_live_and_independent_of_the_step_count(lab, finish):
    job = lab.running_probe({"checkpoint.every": 0})
    assert not job.checkpoint_steps()
    reload(job, {"checkpoint.interval": "50ms"})
    first_step = job.wait_for("checkpoint")["step"]
    job.wait_for("checkpoint", step=lambda step: step > first_step)
    finish(job)


def test_what_cannot_be_reloaded_is_refused_and_the_job_runs_on(lab, finish):
    job = lab.running_probe()
    for key, value in [("seed", 8), ("batch.shares", 4), ("hosts", 2), ("workers.count", "many")]:
        result = job.reload({key: value})
        assert result.returncode == 2
        assert key in result.stderr

    job.file.write_text("steps: 5\nworkers: [\n")
    result = job.reload()
    assert result.returncode == 2
    assert re.search(r"job\.yaml:\d", result.stderr)
    job.process.send_signal(SIGHUP)
    wait_until(lambda: "The reload failed" in job.stdout, "the refusal to be shown")
    job.file.unlink()
    assert job.reload().returncode == 2

    finish(job)
    assert not job.events("reload")
    job.assert_undisturbed(workers=2)
    assert "no job is running" in reknit("reload", job.directory).stderr
