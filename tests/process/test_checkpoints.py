"""Checkpoints: their files, resuming from them, damage, and a full disk."""

import contextlib
import os
import subprocess
from signal import SIGKILL

import numpy
import pytest
from safetensors import safe_open

from harness import wait_until
from lab import STEPS

FIRST_PART = {"steps": 30, "checkpoint.every": 10}
THE_REST = {"steps": 40}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_safetensors_package_opens_a_checkpoint(lab):
    job = lab.trainer().wait()
    with safe_open(job.checkpoint(40), framework="numpy") as checkpoint:
        label = checkpoint.metadata()
        tensors = {name: checkpoint.get_tensor(name) for name in checkpoint.keys()}  # noqa: SIM118
    assert label["reknit.format"] == "1"
    assert (label["reknit.step"], label["reknit.digest"]) == ("40", job.summary["digest"])
    assert all(numpy.isfinite(tensor).all() for tensor in tensors.values())
    for ending in (".running_mean", ".running_var"):
        assert [t.shape for name, t in sorted(tensors.items()) if name.endswith(ending)] == [
            (24,),
            (16,),
        ]
    assert [t.item() for t in tensors.values() if t.dtype == numpy.int64] == [40, 40]
    assert job.summary["accuracy"] > 0.2, "twice as good as guessing"


def test_the_last_few_are_kept(lab, finish):
    job = lab.probe({"steps": 40, "checkpoint.every": 7, "checkpoint.keep": 2})
    finish(job)
    assert [event["step"] for event in job.events("checkpoint")] == [7, 14, 21, 28, 35, 40]
    assert sorted(contents(job.directory / "checkpoints")) == [
        "step-35.safetensors",
        "step-40.safetensors",
    ]


@pytest.mark.plain_only
@pytest.mark.parametrize(("hosts", "workers"), [(1, 1), (1, 5), (3, 1)])
def test_resuming_with_other_workers(lab, finish, hosts, workers):
    first = lab.trainer(FIRST_PART).wait()
    finish(lab.resume(first, THE_REST | {"hosts": hosts, "workers.count": workers}))


def test_running_a_finished_job_again_changes_nothing(lab, finish):
    first = lab.probe(THE_REST).wait()
    before = contents(first.directory / "checkpoints")
    finish(lab.resume(first))
    assert contents(first.directory / "checkpoints") == before


def test_resuming_after_everything_was_killed(lab, finish):
    first = lab.running_probe({"checkpoint.every": 10, "membership.lease": "500ms"})
    first.wait_for("checkpoint")
    first.process.kill()
    first.wait(-SIGKILL)
    saved, reached = first.checkpoint_steps()[-1], first.last("commit")["step"]
    second = lab.resume(first)
    assert second.wait_for("commit")["step"] == saved + 1
    finish(second, each_step_once=False)
    assert sum(event["steps_lost"] for event in second.events("resume")) == reached - saved


def flip(data, offset):
    data[offset] ^= 1
    return data


DAMAGE = {
    "header": lambda data: flip(data, 8),
    "label": lambda data: flip(data, data.index(b'"reknit.seed":"') + 15),
    "tensor": lambda data: flip(data, -5),
    "truncated": lambda data: data[:-100],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(lab, finish, kind):
    first = lab.probe(FIRST_PART).wait()
    file = first.checkpoint(30)
    damaged = DAMAGE[kind](bytearray(file.read_bytes()))
    file.write_bytes(damaged)
    second = lab.resume(first, THE_REST | {"membership.lease": "200ms"})
    second.wait_for("checkpoint_damaged", file=file.name)
    second.wait_for("resume", step=20, steps_lost=10)
    finish(second, each_step_once=False)
    assert f"{file.name} is damaged" in second.stdout
    assert file.with_name(f"{file.name}.damaged").read_bytes() == damaged


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 8}, "seed"),
        ({"trainer.hidden": [24]}, "model"),
        ({"batch.shares": 4}, "shares"),
        ({"steps": 20}, "ends at step 20"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_of_another_job_is_refused_and_left_alone(lab, changes, cause):
    first = lab.trainer(FIRST_PART).wait()
    before, summary = contents(first.directory / "checkpoints"), first.summary
    second = lab.resume(first, changes).wait(2)
    (line,) = second.stderr.splitlines()
    assert cause in line
    assert contents(first.directory / "checkpoints") == before
    assert second.summary == summary


@pytest.fixture
def small_disk(lab):
    """Mounts a small file system, and returns a function that fills it with one file."""

    def mount(folder):
        folder.mkdir(parents=True)
        command = ["mount", "-t", "tmpfs", "-o", "size=1m", "reknit-test", folder]
        if os.geteuid() != 0 or subprocess.run(command).returncode != 0:
            pytest.skip("filling a disk takes the right to mount a tmpfs")
        lab.callback(subprocess.run, ["umount", "--lazy", folder], check=True)

        def fill():
            with contextlib.suppress(OSError):
                (folder / "filler").write_bytes(bytes(1 << 20))
            return folder / "filler"

        return fill

    return mount


def test_a_full_disk_harms_neither_the_job_nor_older_checkpoints(lab, finish, small_disk):
    folder = lab.folder / "job"
    fill = small_disk(folder / "run" / "checkpoints")
    first = lab.probe({"steps": 10}, folder=folder).wait()
    filler = fill()
    before = contents(filler.parent)
    job = lab.resume(first, {"steps": STEPS, "checkpoint.every": 100, "checkpoint.keep": 1})
    for step in (100, STEPS):
        job.wait_for("checkpoint_failed", step=step, reason="No space left")
    assert job.checkpoint_steps() == [10]
    assert job.checkpoint(10).read_bytes() == before[job.checkpoint(10).name]
    filler.unlink()
    finish(job)
    assert "No space left" in job.stdout
    assert list(contents(filler.parent)) == [job.checkpoint(STEPS).name]


def test_the_history_outlasts_a_full_disk(lab, finish, small_disk):
    fill = small_disk(lab.folder / "job" / "run")
    job = lab.running_probe({"custom.ledger": 1}, folder=lab.folder / "job")
    filler = fill()
    job.signal(SIGKILL, "worker-0-0")
    lab.release()
    ledger = lab.folder / "ledger"
    wait_until(lambda: f"\n{STEPS} " in ledger.read_text(), "the last step")
    assert job.status()["step"] < STEPS - 1
    filler.unlink()
    finish(job)
    assert job.events("swap", reason="worker-0-0 has died")
