"""Layers that are unfrozen in training get gradient slots then, which changes no bit."""

import signal

import pytest
from job_lab import DEVICES, Scripts, notes

from harness import read_tensors
from lab import NCCL_ON_ONE_GPU

SETTINGS = {"reducer.bucket_size": "8KiB", "workers.crash_limit": 2}
LAYER_BYTES = 65 * 64 * 4


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def reference(references, python, device):
    return Scripts(references, python).finish("unfreezing.py", 1, SETTINGS, device=device)


def test_the_result_equals_that_with_slots_from_the_start(scripts, reference, device):
    declared = scripts.finish("unfreezing.py", 1, SETTINGS, device=device, declares_all=True)
    tensors = read_tensors(reference.checkpoint(12))
    assert tensors == read_tensors(declared.checkpoint(12))
    assert "optimizer/0.weight/exp_avg" in tensors


def test_only_unfrozen_layers_have_slots(reference):
    slot_bytes = dict(notes(reference, "slot_bytes"))
    assert slot_bytes[1] == slot_bytes[2] < slot_bytes[3] < slot_bytes[6] < slot_bytes[11]
    assert slot_bytes[12] < 64 * LAYER_BYTES, "the frozen base layer has a slot"
    assert not reference.events("lost")


def test_a_kill_and_a_join_change_no_bit(scripts, reference, device):
    scripts.disturbed("unfreezing.py", 3, SETTINGS, device=device).assert_same_state(reference)


def test_a_resume_onto_a_group_with_a_spare_changes_no_bit(scripts, reference, device):
    scripts.resumed("unfreezing.py", 2, 5, SETTINGS, device=device).assert_same_state(reference)


def test_restarted_services_change_no_bit_on_two_hosts(scripts, reference, device):
    job = scripts.start("unfreezing.py", 1, SETTINGS | {"hosts": 2}, device=device, hold=7)
    job.wait_for("commit", step=7)
    job.signal(signal.SIGKILL, "membership", "host-1")
    (job.folder / "go").touch()
    job.wait().assert_same_state(reference)


def test_workers_without_memory_for_the_slots_checkpoint_and_fail(scripts):
    settings = SETTINGS | {"workers.restart": False}
    job = scripts.start("unfreezing.py", 2, settings, shared_memory_limit=128 * LAYER_BYTES).wait(1)
    assert job.checkpoint_steps() == [3]
    assert "cannot allocate gradient slots for unfrozen parameters" in job.stdout + job.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("path", ["staged", "nccl"])
def test_another_gpu_path_changes_no_bit(scripts, reference, device, path, monkeypatch):
    for name, value in NCCL_ON_ONE_GPU.items():
        monkeypatch.setenv(name, value)
    job = scripts.disturbed("unfreezing.py", 3, SETTINGS | {"gpu.path": path}, device=device)
    assert job.last("plan")["path"] == path
    job.assert_same_state(reference)
