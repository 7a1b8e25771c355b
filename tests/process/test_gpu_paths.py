"""The protocol of each GPU path, through real processes, with host memory standing in for a GPU.

These say nothing of CUDA or NCCL themselves: tests/gpu does.
"""

from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness import BUILD, read_tensors
from lab import SHORT_LEASE
from random_models import RANDOM, check_gpu_path

MOCK = BUILD / "tests" / "mock-gpu"
ON_GPUS = {"device": "cuda", "steps": 80}


def mocked(lab, gpus):
    return {
        "wrapper": ["sh", "-c", f'shift; exec "{MOCK}/bin/reknit" "$@"', "sh"],
        "environment": {
            "LD_LIBRARY_PATH": str(MOCK / "lib"),
            "MOCK_GPU_FOLDER": str(lab.folder),
            "MOCK_GPU_COUNT": str(gpus),
        },
    }


@pytest.mark.parametrize(
    ("gpus", "settings", "path", "reason"),
    [
        (1, {}, "shared", "on one GPU"),
        (4, {}, "nccl", "a GPU of its own"),
        (4, {"reducer.compression": "bf16"}, "nccl", "a GPU of its own"),
        (2, {"workers.count": 3}, "staged", "a GPU for each worker"),
        (1, {"gpu.path": "staged"}, "staged", "gpu.path is staged"),
        (4, {"hosts": 2}, "staged", "cannot encrypt"),
        (4, {"hosts": 2, "network.encrypt_tensors": False}, "nccl", "a GPU of its own"),
    ],
)
def test_each_path_is_chosen_for_a_reason(lab, finish, gpus, settings, path, reason):
    job = lab.probe(ON_GPUS | settings, **mocked(lab, gpus))
    finish(job)
    assert job.events("plan", path=path, path_reason=reason) == job.events("plan")
    assert reason in job.log("membership")


@pytest.mark.parametrize("path", ["shared", "staged", "nccl"])
def test_faults_in_the_middle_of_a_reduction(lab, finish, path):
    settings = {"gpu.path": path, "workers.count": 3, "custom.faults": "kill:3:gradient"}
    job = lab.running_probe(ON_GPUS | SHORT_LEASE | settings, **mocked(lab, 1))
    lab.victim("kill:3:gradient")
    job.wait_for_workers(3, path=path)
    job.signal(SIGSTOP, "worker-0-1")
    job.wait_for_workers(2, path=path)
    job.signal(SIGCONT, "worker-0-1")
    job.wait_for_workers(3, path=path)
    job.signal(SIGKILL, "host-0")
    job.wait_for("recovered")
    finish(job)


@pytest.mark.parametrize("path", ["shared", "staged", "nccl"])
def test_device_memory_grows_for_an_unfrozen_tensor(lab, references, path):
    settings = {"gpu.path": path, "custom.frozen": 1, "custom.faults": "kill:3:gradient"}
    job = lab.running_probe(ON_GPUS | settings, **mocked(lab, 1))
    lab.victim("kill:3:gradient")
    job.wait_for_workers(2, path=path)
    lab.release()
    job.wait().assert_no_crash()
    reference, step = references.reference(job.settings, job.command), ON_GPUS["steps"]
    assert read_tensors(job.checkpoint(step)) == read_tensors(reference.checkpoint(step))
    assert len(job.events("lost")) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("path", ["shared", "staged", "nccl"])
def test_random_models_equal_the_reference(lab, path, seed):
    check_gpu_path(lab, path, seed, MOCK / "bin" / RANDOM.name, **mocked(lab, 1))


def test_the_communicator_outlives_a_reload(lab, finish):
    job = lab.running_probe(ON_GPUS, **mocked(lab, 2))
    before = job.last("plan")
    assert job.reload({"reducer.bucket_size": 0}).returncode == 0
    after = job.wait_for_workers(2, generation=lambda number: number > before["generation"])
    assert after["communicator"] == before["communicator"]
    finish(job)


def test_a_hung_abort_does_not_cost_the_only_copy_of_the_state(lab, finish):
    job = lab.running_probe(ON_GPUS | {"gpu.timeout": "300ms"}, **mocked(lab, 2))
    hang = lab.folder / "hang-abort-worker-0-0"
    hang.touch()
    job.signal(SIGKILL, "worker-0-1")
    job.wait_for("left", name="worker-0-0")
    hang.unlink()
    finish(job)
    assert not job.events("resume")


def test_a_group_that_cannot_form_gives_way_to_staging(lab, finish):
    (lab.folder / "refuse-worker-0-1").touch()
    job = lab.probe(ON_GPUS, **mocked(lab, 2))
    finish(job)
    assert job.last("plan")["path_reason"] == "NCCL keeps failing for these workers"


def test_workers_that_cannot_stage_hand_over_their_state(lab, finish):
    job = lab.running_probe(ON_GPUS, **mocked(lab, 1))
    for name in job.processes("worker"):
        (lab.folder / f"no-pin-{name}").touch()
    lab.join(job, {"device": "cpu"})
    job.wait_for("left", name="worker-0-")
    for marker in lab.folder.glob("no-pin-*"):
        marker.unlink()
    finish(job)
    assert not job.events("resume")


def test_a_fault_in_the_reducers_gpu_work_ends_with_a_checkpoint(lab):
    job = lab.running_probe(ON_GPUS, **mocked(lab, 1))
    (lab.folder / "fault-reducer").touch()
    job.wait(status=1)
    assert "host-0: the mock GPU has faulted" in job.stderr
    assert job.checkpoint_steps() == [job.last("commit")["step"]]


@pytest.mark.parametrize("path", ["shared", "staged"])
def test_a_worker_whose_gpu_has_faulted_offers_nothing(lab, path):
    settings = {"gpu.path": path, "workers.restart": False}
    job = lab.running_probe(ON_GPUS | settings, **mocked(lab, 1))
    job.mark()
    (lab.folder / "fault-worker-0-1").touch()
    job.wait_for("lost", reason="has died")  # the swap may have begun for another reason
    lab.release()
    job.wait().assert_each_step_once(ON_GPUS["steps"])
    assert "GPU" in job.log("worker-0-1")
