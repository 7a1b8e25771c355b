"""Meetings, extras and per_worker batches through the C API; and checkpoints from before them."""

import shutil
import struct
from pathlib import Path

import pytest
from safetensors import safe_open

from harness import BUILD, read_tensors
from lab import COMMON

TRAINER = [BUILD / "tests" / "meeting-trainer"]
RELEASED = Path(__file__).parent / "fixtures" / "format-1.safetensors"


def run(lab, settings):
    own = {"workers.count": 3, "checkpoint.every": 2, "custom.folder": lab.folder}
    job = lab.start(COMMON | own | settings, TRAINER).wait()
    job.assert_no_crash()
    job.assert_each_step_once(job.summary["steps"])
    assert len(job.events("lost", reason="has died")) == 1

    # Each step adds the mean of twice the share's number, over that generation's members.
    members = {plan["generation"]: len(plan["workers"]) for plan in job.events("plan")}
    assert job.summary["weight"] == sum(members[c["generation"]] - 1 for c in job.events("commit"))
    return job


def test_a_worker_dies_before_a_meeting_and_its_replacement_takes_over(lab):
    job = run(lab, {"custom.die_in": "step"})
    assert job.events("plan", joiners=bool)

    last = job.checkpoint(job.summary["steps"])
    with safe_open(last, framework="numpy") as checkpoint:
        assert checkpoint.metadata()["reknit.format"] == "2"
        assert checkpoint.metadata()["reknit.digest"] == job.summary["digest"]
        assert checkpoint.get_tensor("heard").all()
        origin = struct.pack("<Q", checkpoint.get_tensor("origin").item())
    tensors = read_tensors(last)
    for dtype in ("I8", "I16", "U16", "U32", "U64", "F8_E4M3", "F8_E5M2"):
        assert tensors[dtype]["dtype"] == dtype
        assert origin.startswith(tensors[dtype]["data"])


def test_a_death_in_the_epilogue_costs_nothing(lab):
    job = run(lab, {"custom.die_in": "epilogue", "steps": 4})
    assert (job.summary["steps"], job.summary["voices"]) == (4, 2)


@pytest.mark.parametrize(
    ("steps", "digest"),
    [(10, "efe0702bf25378f142e40637e105230a"), (20, "eba8c2d2425be28a44e421d3d33636b8")],
)
def test_a_checkpoint_of_the_first_release_resumes(lab, steps, digest):
    """The file is of step 10, and the digests are those that its release reached."""
    checkpoints = lab.folder / "released" / "run" / "checkpoints"
    checkpoints.mkdir(parents=True)
    shutil.copy(RELEASED, checkpoints / "step-10.safetensors")
    job = lab.probe({"steps": steps}, folder=lab.folder / "released").wait()
    job.assert_each_step_once(steps, first=11)
    assert job.summary["digest"] == digest
