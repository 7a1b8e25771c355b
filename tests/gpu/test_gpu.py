"""Real jobs on one GPU, by each of the three paths. Without a GPU these are skipped."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness import BUILD, ENDLESS, Job, reknit
from lab import NCCL_ON_ONE_GPU
from random_models import check_gpu_path
from test_drill import DRILLS, LIBRARY, TRACES, Drill

pytestmark = pytest.mark.gpu

DIRECTORY = Path(__file__).parent
SKIPPED = 77
PATHS = ["shared", "staged", "nccl"]
# Every drill runs on the staged path, which any topology can take. These run on all three.
DRILLS_FOR_EVERY_PATH = ["kill-worker", "kill-reducer", "freeze", "error-in-backward"]
DRILL_CASES = [
    (name, path)
    for name in LIBRARY
    for path in (PATHS if name in DRILLS_FOR_EVERY_PATH else ["staged"])
]

# 17 MB of gradients in several buckets, and little to compute: a step is mostly its reduction.
JOB = {
    "seed": 7,
    "steps": 12,
    "device": "cuda",
    "batch.size": 62,
    "trainer.hidden": [1024, 2048, 1024],
    "reducer.bucket_size": "4MiB",
    "buffers": [{"match": "*.running_*", "policy": "mean"}],
    "workers.start_timeout": "2m",
    "membership.lease": "5s",
    "gpu.timeout": "15s",
}


def run_program(name, *arguments, wrapper=()):
    command = [*wrapper, BUILD / "tests" / "gpu" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


@functools.cache
def reason_to_skip():
    status, output = run_program("fold", "--quick")
    return output.strip() if status == SKIPPED else None


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if reason_to_skip():
        pytest.skip(reason_to_skip())


@pytest.fixture
def start(lab):
    def start_job(settings, **options):
        return lab.start(JOB | settings, environment=NCCL_ON_ONE_GPU, **options)

    return start_job


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The job as one undisturbed worker finishes it."""

    @functools.cache
    def reference(steps):
        settings = JOB | {"steps": steps, "workers.count": 1}
        with Job(tmp_path_factory.mktemp("reference"), settings) as job:
            return job.wait()

    return reference


def stop_and_judge(job, alone):
    step = job.stop()
    job.assert_no_crash()
    job.assert_each_step_once(step)
    job.assert_same_state(alone(step))


@pytest.fixture
def run_drill(tmp_path, monkeypatch):
    """Runs the drill in `text` on a GPU, and asserts that it passes with only `path` in use."""
    for name, value in (NCCL_ON_ONE_GPU | {"XDG_CACHE_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    def run(text, path, command=()):
        file = tmp_path / "drill.yaml"
        file.write_text(text.replace("job:\n", f"job:\n  device: cuda\n  gpu: {{path: {path}}}\n"))
        drill = Drill(file, tmp_path / "drill", command)
        assert not drill.failures, drill.output
        events = map(json.loads, drill.history.splitlines())
        assert {event["path"] for event in events if event["event"] == "plan"} == {path}
        return drill

    return run


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("workload", ["gpt2", "resnet50"])
def test_three_pytorch_workers_with_a_kill_match_one_worker(run_drill, workload, path):
    command = [sys.executable, DIRECTORY / "train_workload.py", workload]
    drill = run_drill((DIRECTORY / "workload-drill.yaml").read_text(), path, command)
    assert drill.checks["digest"]["status"] == "passed"


def test_a_launched_ddp_script_ends_with_the_same_parameters_after_a_kill(tmp_path):
    environment = os.environ | NCCL_ON_ONE_GPU | {"PYTHON_EXEC": sys.executable}
    for name, kill_steps in {"fault-free": [], "killed": [2]}.items():
        options = ["--standalone", "--nproc-per-node=3", "--dir", tmp_path / name]
        script = [DIRECTORY / "train_ddp.py", "resnet50", tmp_path, *kill_steps]
        result = reknit("launch", *options, *script, env=environment)
        assert result.returncode == 0, result.stdout + result.stderr
    digests = [
        (tmp_path / f"attempt-{attempt}-rank-{rank}").read_text()
        for attempt in range(2)
        for rank in range(3)
    ]
    assert len(set(digests)) == 1


@pytest.mark.parametrize(("name", "path"), DRILL_CASES)
def test_a_shipped_drill_passes(run_drill, name, path):
    assert TRACES.get(name, "") in run_drill((DRILLS / f"{name}.yaml").read_text(), path).history


@pytest.mark.parametrize("name", ["fold", "lane", "trainer_ops"])
def test_program(name):
    status, output = run_program(name)
    assert status == 0, output


def test_the_kernels_are_clean_under_compute_sanitizer():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    wrapper = ["compute-sanitizer", "--error-exitcode", "9"]
    status, output = run_program("fold", "--quick", wrapper=wrapper)
    assert status == 0, output
    assert "ERROR SUMMARY: 0 errors" in output


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("path", PATHS)
def test_one_digest(start, alone, path, workers):
    job = start({"gpu.path": path, "workers.count": workers}).wait()
    assert job.last("plan")["path"] == path
    job.assert_undisturbed(workers)
    job.assert_same_state(alone(JOB["steps"]))


@pytest.mark.parametrize("path", PATHS)
def test_kills_a_freeze_and_rejoins(start, alone, path):
    job = start(ENDLESS | {"gpu.path": path, "workers.count": 4, "membership.lease": "2s"})
    job.wait_for_workers(4, path=path)
    job.signal(SIGKILL, "worker-0-0")
    job.wait_for("plan", joiners=["worker-0-0"])
    job.wait_for_workers(4, path=path)

    job.signal(SIGSTOP, "worker-0-1")
    job.wait_for("swap", reason="worker-0-1 was silent")
    job.wait_for_workers(3, path=path)
    job.signal(SIGCONT, "worker-0-1")
    job.wait_for("plan", joiners=["worker-0-1"])
    job.wait_for_workers(4, path=path)

    # While one is frozen the step stays half reduced, so this death is certain to land in it.
    job.signal(SIGSTOP, "worker-0-2")
    job.signal(SIGKILL, "worker-0-3", "worker-0-2")
    job.wait_for("recovered")
    job.wait_for_workers(4, path=path)

    job.signal(SIGKILL, "host-0")
    job.wait_for("recovered")
    job.wait_for_workers(4, path=path)
    stop_and_judge(job, alone)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("path", PATHS)
def test_random_models_equal_the_reference(lab, path, seed):
    check_gpu_path(lab, path, seed, environment=NCCL_ON_ONE_GPU)


def test_a_swap_that_keeps_the_members_keeps_the_communicator(start, alone):
    job = start(ENDLESS | {"gpu.path": "nccl"})
    before = job.wait_for_workers(2, path="nccl")
    assert job.reload({"reducer.bucket_size": "1MiB"}).returncode == 0
    after = job.wait_for_workers(2, generation=lambda number: number > before["generation"])
    assert after["communicator"] == before["communicator"]
    stop_and_judge(job, alone)


@pytest.mark.parametrize("settings", [{"gpu.pool": False}, {"reducer.order": "any"}], ids=str)
def test_nccl_options(start, alone, settings):
    """Two nodes can be added in only one order, so even `any` gives the same bits here."""
    job = start({"gpu.path": "nccl"} | settings).wait()
    assert job.last("plan")["path"] == "nccl"
    job.assert_same_state(alone(JOB["steps"]))


@pytest.mark.parametrize(("encrypt", "path"), [(True, "staged"), (False, "nccl")])
def test_nccl_crosses_hosts_only_in_the_clear(start, alone, encrypt, path):
    job = start({"hosts": 2, "gpu.path": "nccl", "network.encrypt_tensors": encrypt}).wait()
    assert job.last("plan")["path"] == path
    assert not encrypt or "cannot encrypt" in job.log("membership")
    job.assert_same_state(alone(JOB["steps"]))


def test_cpu_and_gpu_workers_stay_identical(lab, start):
    head = start(ENDLESS | {"trainer.hidden": [64, 32]})
    head.wait_for_workers(2, path="shared")
    lab.join(head, {"device": "cpu"})
    head.wait_for_workers(4, path="staged", path_reason="some workers have no GPU")
    for _ in range(20):
        head.wait_for("commit")
    step = head.stop()
    # A checkpoint is put in place only if the hashes of all four replicas agree.
    assert len(head.last("plan")["workers"]) == 4
    assert head.last("checkpoint")["step"] == step


def test_a_checkpoint_resumes_on_another_path(lab, start, alone):
    first = start({"steps": 5, "gpu.path": "staged"}).wait()
    second = lab.resume(first, {"steps": JOB["steps"], "gpu.path": "shared", "workers.count": 3})
    second.wait().assert_each_step_once(JOB["steps"])
    second.assert_same_state(alone(JOB["steps"]))


def test_too_little_device_memory_is_one_line():
    done = reknit("bench", "allreduce", "--workers=1", "--bytes=64GiB", "--set=device=cuda")
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "memory" in done.stderr


def test_no_visible_gpu_is_one_line(lab):
    job = lab.start(JOB, environment={"CUDA_VISIBLE_DEVICES": ""}).wait(status=1)
    assert len(job.stderr.splitlines()) == 1
    assert "GPU" in job.stderr
