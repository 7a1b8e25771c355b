"""The `reknit` command as a user meets it, bad input included."""

import gzip
import json
import os
import re
import struct
import subprocess
import time
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGUSR1

import numpy
import pytest

from harness import BUILD, REKNIT, ROOT, reknit, wait_until
from lab import SHORT_LEASE, STEPS


def complaint(job, status):
    """The one line with which the run fails."""
    (line,) = job.wait(status).stderr.splitlines()
    return line


def test_a_file_with_only_steps_is_a_job(lab):
    (lab.folder / "job.yaml").write_text("steps: 20\n")
    result = reknit("run", "job.yaml", cwd=lab.folder)
    assert result.returncode == 0, result.stderr
    (file,) = lab.folder.glob("runs/*/summary.json")
    summary = json.loads(file.read_text())
    assert summary["steps"] == 20 and summary["generations"] >= 1 and "accuracy" in summary
    assert summary["digest"] in result.stdout


def test_command_runs_and_reloads_without_job_file(lab):
    environment = os.environ | {"REKNIT_STEPS": str(10**9)}
    command = [REKNIT, "run", "--dir", lab.folder, "--", BUILD / "bin" / "reknit-trainer"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as run:
        try:
            wait_until(lambda: (lab.folder / "processes.json").exists(), "the run to start")
            result = reknit("reload", lab.folder, "--set", "trainer.learning_rate=0.5")
        finally:
            run.terminate()
    assert (result.returncode, run.returncode) == (0, 0), result.stderr
    assert "learning_rate: 0.5" in (lab.folder / "history.jsonl").read_text()


def test_status(lab, finish):
    job = lab.running_probe({"hosts": 2})
    status = job.status()
    assert status["step"] >= 1 and job.events("swap", generation=status["generation"])
    roles = sorted(process["role"] for process in status["processes"])
    assert roles == ["buffers", "membership", *["reducer"] * 2, *["worker"] * 4]
    assert {job.process.pid, *job.processes().values()} == set(job.living())
    assert "worker-1-1" in reknit("status", job.directory).stdout
    finish(job)
    assert (job.status()["step"], job.status()["processes"]) == (STEPS, [])
    assert all(isinstance(event["time"], float) for event in job.history())


def test_status_reports_silence_only_if_status_file_stops_changing(lab):
    job = lab.running_probe()
    status = wait_until(lambda: job.status()["job"], "the status file")
    job.signal(SIGSTOP, "membership")

    def write_status_of_yesterday():
        (lab.folder / "status.json").write_text(json.dumps(status | {"time": time.time() - 86400}))
        (lab.folder / "status.json").replace(job.directory / "status.json")

    write_status_of_yesterday()
    with subprocess.Popen([REKNIT, "status", job.directory], stdout=subprocess.PIPE) as command:
        wait_until(lambda: write_status_of_yesterday() or command.poll() == 0, "the table")
        assert b"silent" not in command.stdout.read()
    assert "membership has been silent" in reknit("status", job.directory).stdout


@pytest.mark.parametrize("has_summary", [True, False])
def test_rerun_of_finished_job_keeps_metrics_in_summary(lab, has_summary):
    job = lab.trainer().wait()
    expected = {key: job.summary[key] for key in ("loss", "accuracy", "test_loss")}
    if not has_summary:  # as when the run is killed after its last checkpoint
        (job.directory / "summary.json").unlink()
    assert expected.items() <= lab.resume(job).wait().summary.items()


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "frobnicate",
        "run",
        "run missing.yaml",
        "run job.yaml --frobnicate",
        "run job.yaml --set steps",
        "run job.yaml --join 127.0.0.1",
        "run job.yaml --dir job.yaml",
        "run job.yaml --only everything",
        "run job.yaml --only host",
        "run job.yaml --only buffers --set network.port=7400",
        "run job.yaml --only membership --join 127.0.0.1:7400",
        "run job.yaml --only host --watch",
        "run /dev/null --watch",
        "run --watch -- true",
        "run --",
        "run python train.py",
        "stop .",
        "status .",
        "reload .",
        "check .",
        "bench allreduce",
        "bench allreduce --workers 0 --bytes 4",
    ],
)
def test_bad_usage_exits_2(tmp_path, arguments):
    (tmp_path / "job.yaml").write_text("steps: 5\n")
    result = reknit(*arguments.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr and not result.stdout
    assert os.listdir(tmp_path) == ["job.yaml"]


# ---- Job files

LAUGHS = "".join(f"  k{i}: &k{i} [{f'*k{i - 1}, ' * 9 if i else ''}x]\n" for i in range(12))
BAD_FILES = {
    "unknown": ("steps: 5\nworkers:\n  cuont: 2\n", ["job.yaml:3", "cuont", "count"]),
    "duplicate": ("steps: 5\nseed: 1\nsteps: 6\n", ["job.yaml:3", "steps"]),
    "type": ("steps: 5\nseed: seven\n", ["job.yaml:2", "seed"]),
    "range": ("steps: 5\nbatch: {shares: 0}\n", ["job.yaml:2", "batch.shares"]),
    "unit": ("membership: {lease: 2MiB}\n", ["job.yaml:1", "membership.lease"]),
    "combination": ("batch:\n  size: 4\n  shares: 8\n", ["job.yaml:", "batch.shares"]),
    "syntax": ("steps: 5\n seed: [\n", ["job.yaml:2"]),
    "huge": ("steps: 5\n" + "# padding\n" * 2_000_000, ["job.yaml"]),
    "deep": ("steps: " + "[" * 10_000, ["job.yaml:1"]),
    "aliases": ("custom:\n" + LAUGHS, ["job.yaml:"]),
}


@pytest.mark.parametrize("flaw", BAD_FILES)
def test_a_bad_file_is_refused_before_anything_starts(tmp_path, flaw):
    text, parts = BAD_FILES[flaw]
    (tmp_path / "job.yaml").write_text(text)
    for command in ("check", "run"):
        result = reknit(command, "job.yaml", cwd=tmp_path)
        assert result.returncode == 2
        (line,) = result.stderr.splitlines()
        assert all(part in line for part in parts), line
    assert os.listdir(tmp_path) == ["job.yaml"]


def check(tmp_path, data, *arguments, **options):
    (tmp_path / "job.yaml").write_bytes(data)
    result = reknit("check", tmp_path / "job.yaml", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


PLAIN = "steps: 1000\nbatch:\n  shuffle: false\nreducer:\n  bucket_size: 1048576\n"
SPELLINGS = {
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "quoted": PLAIN.replace("1000", '"1000"').encode(),
    "1e3": PLAIN.replace("1000", "1e3").encode(),
    "1_000": PLAIN.replace("1000", "1_000").encode(),
    "False": PLAIN.replace("false", "False").encode(),
    "no": PLAIN.replace("false", "no").encode(),
    "unit": PLAIN.replace("1048576", "1MiB").encode(),
    "anchor": (PLAIN.replace("1000", "&n 1000") + "checkpoint: {every: *n}\n").encode(),
    "merge": PLAIN.replace("shuffle: false", "<<: {shuffle: false}").encode(),
}


@pytest.mark.plain_only
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_is_read_as_people_mean_it(tmp_path, spelling):
    assert check(tmp_path, SPELLINGS[spelling]) == check(tmp_path, PLAIN.encode())


def test_set_outranks_the_environment_which_outranks_the_file(tmp_path):
    environment = os.environ | {"REKNIT_STEPS": "2", "REKNIT_SEED": "2"}
    shown = check(tmp_path, b"epochs: 1\nsteps: 1\nseed: 1\n", "--set", "seed=3", env=environment)
    assert {"epochs: 1", "steps: 2", "seed: 3"} <= set(shown.splitlines())


def test_check_prints_a_job_file_and_warns_of_a_costly_loss(tmp_path):
    shown = check(tmp_path, b"workers: {count: 8}\n")
    assert "losing one doubles" in shown
    assert check(tmp_path, shown.encode()) == shown


def test_the_example_jobs_are_valid():
    files = list(ROOT.glob("config/*.yaml"))
    assert files
    assert [file for file in files if reknit("check", file).returncode != 0] == []


def test_help_lists_the_settings():
    result = reknit("run", "--help")
    assert result.returncode == 0 and "membership.lease" in result.stdout


# ---- Data


def write_data(folder, pack=bytes, suffix=""):
    folder.mkdir()
    random = numpy.random.default_rng(1)
    for part in ("train", "t10k"):
        for name, shape in [("images-idx3", (300, 4, 4)), ("labels-idx1", (300,))]:
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            items = random.integers(10, size=shape, dtype=numpy.uint8).tobytes()
            (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + items))
    return {"trainer.data": folder}


def test_idx_files_may_be_gzipped(lab):
    plain = lab.trainer(write_data(lab.folder / "plain")).wait()
    packed = lab.trainer(write_data(lab.folder / "packed", gzip.compress, ".gz")).wait()
    packed.assert_same_state(plain)


def test_missing_data(lab):
    line = complaint(lab.trainer({"trainer.data": lab.folder / "nowhere"}), 2)
    assert "nowhere/train-images" in line


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz")])
def test_truncated_data(lab, pack, suffix):
    data = write_data(lab.folder / "data", lambda whole: pack(whole)[:-20], suffix)
    assert f"train-images-idx3-ubyte{suffix} is truncated" in complaint(lab.trainer(data), 2)


def test_more_shares_than_samples(lab):
    line = complaint(lab.probe({"custom.samples": 5}), 2)
    assert "batch.shares" in line


# ---- Commands and the machine


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        (["/no/such/program"], 2, "cannot run /no/such/program"),
        (["no-such-program"], 2, "no such command"),
        (["/"], 2, "Is a directory"),
        (["true"], 1, "never attached"),
        (["sh", "-c", "echo my last words >&2; exit 7"], 1, "status 7: my last words"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_that_cannot_train(lab, command, status, cause):
    assert cause in complaint(lab.start({"steps": 5}, command), status)


def test_a_command_that_never_attaches(lab):
    job = lab.start({"workers.start_timeout": "100ms"}, ["sleep", "600"])
    assert "no worker attached" in complaint(job, 1)


def test_a_directory_in_use(lab, finish):
    job = lab.running_probe()
    result = reknit("run", job.file, "--dir", job.directory)
    assert result.returncode == 2
    assert result.stderr == f"reknit: {job.directory} is in use by another reknit run\n"
    assert len(job.processes()) == 5
    finish(job)


def test_a_port_in_use(lab):
    port = lab.running_probe().address().rpartition(":")[2]
    assert port in complaint(lab.probe({"network.port": port}), 2)


def test_too_little_memory(lab):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "not enough memory" in complaint(lab.probe({"custom.ballast_bytes": 2 * memory}), 1)


def test_cuda_with_no_gpu(lab):
    job = lab.trainer({"device": "cuda"}, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search("no (CUDA|GPU|NVIDIA)", complaint(job, 1))


def test_plan_gives_its_worker_the_environment_of_a_run():
    script = "echo $LOCAL_WORLD_SIZE $OMP_NUM_THREADS $NCCL_P2P_NET_CHUNKSIZE"
    shown = reknit("plan", os.devnull, "--", "sh", "-c", script)
    assert shown.stderr.splitlines()[0] == "1 1 524288"


def test_ctrl_c_checkpoints_and_leaves_nothing(lab, finish):
    job = lab.running_probe({"hosts": 2})
    os.killpg(job.process.pid, SIGINT)
    job.wait(-SIGINT)
    assert job.checkpoint_steps() == [job.last("commit")["step"]]
    finish(lab.resume(job))


def test_ctrl_c_waits_for_a_long_share(lab):
    job = lab.probe({"workers.count": 1, "custom.faults": "hang:10:begin"})
    worker = lab.victim("hang:10:begin")
    os.killpg(job.process.pid, SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(5.5)  # longer than the workers get once their state is safe
    job.signal(SIGCONT, worker)
    assert job.wait(-SIGINT).checkpoint_steps() == [9]


def test_sigkill_of_the_run_leaves_nothing(lab):
    """Not even a worker's own children, or processes that are frozen."""
    job = lab.running_probe({"hosts": 2}, launcher=["sh", "-c", 'sleep 600 & exec "$0"'])
    job.signal(SIGSTOP, "worker-0-0", "host-1")
    assert len(job.living()) == 1 + 4 + 2 * 4
    job.process.kill()
    job.wait(-SIGKILL)
    assert not job.status()["running"]


def test_a_worker_that_keeps_failing_is_restarted_with_pauses(lab, finish):
    """The pauses double from 10 ms, so that many tries cannot have taken less than their sum."""
    tries = lab.folder / "broken"
    script = f'test -e {tries} || exec "$0"; cut -d" " -f1 /proc/uptime >>{tries}; exit 1'
    job = lab.running_probe(launcher=["sh", "-c", script])
    tries.touch()
    job.signal(SIGKILL, "worker-0-1")
    wait_until(lambda: tries.read_text().count("\n") >= 6, "six tries")
    times = list(map(float, tries.read_text().split()))
    assert times[5] - times[0] >= 0.15
    tries.unlink()
    job.wait_for_workers(2)
    lab.release()
    job.wait().assert_each_step_once(STEPS)


def test_a_worker_that_fails_after_the_last_step_fails_the_run(lab):
    script = '"$0"; test "$REKNIT_RUN_ORDINAL" = 0 || { echo cannot save the model; exit 5; }'
    job = lab.probe({"steps": 5}, launcher=["sh", "-c", script])
    line = complaint(job, 1)
    assert "the job finished" in line
    assert "worker-0-1 exited with status 5: cannot save the model" in line
    assert job.summary["steps"] == 5


@pytest.mark.plain_only
def test_an_exit_is_not_judged_while_the_reducer_may_have_news_of_the_end(lab, finish):
    """A starved reducer may have told its workers of the end, and not yet the run."""
    script = 'trap "exit 0" USR1; "$0" & wait $!'
    job = lab.running_probe(launcher=["sh", "-c", script], flags=["--watch"])
    job.signal(SIGSTOP, "host-0")
    job.signal(SIGUSR1, "worker-0-1")
    job.file.write_text("workers: [\n")
    wait_until(lambda: "The reload failed" in job.stdout, "the run to take many more turns")
    assert "restarting" not in job.stdout
    job.signal(SIGCONT, "host-0")
    wait_until(lambda: "worker-0-1 exited with status 0 (restarting it)" in job.stdout, "its fate")
    finish(job)


@pytest.mark.plain_only
def test_a_long_epilogue_does_not_fill_the_logs(lab):
    job = lab.probe(SHORT_LEASE | {"steps": 5}, launcher=["sh", "-c", '"$0"; sleep 0.5']).wait()
    assert job.log("buffers").count("every step is committed") <= 1


def test_a_replacement_that_is_turned_away_is_not_tried_again(lab):
    tries = lab.folder / "tries"
    script = f'test -e {tries} || exec "$0"; echo try >>{tries}; echo no fit; exit 2'
    job = lab.running_probe(SHORT_LEASE, launcher=["sh", "-c", script])
    tries.touch()
    job.signal(SIGKILL, "worker-0-1")
    wait_until(lambda: "status 2: no fit (not restarting it)" in job.stdout, "the reason")
    job.wait_for_workers(1)
    job.signal(SIGKILL, "worker-0-0")
    assert "no worker is left: worker-0-0 exited with status 2: no fit" in complaint(job, 2)
    assert tries.read_text() == "try\n" * 2


def test_a_stuck_worker_does_not_keep_the_run_from_ending(lab, finish):
    job = lab.probe({"steps": 20, "membership.stall": "500ms", "custom.faults": "hang:10:begin"})
    finish(job)
    assert job.events("lost", name=lab.victim("hang:10:begin"), reason="membership.stall")


def test_a_run_stops_while_its_workers_are_still_loading(lab):
    job = lab.start({"workers.start_timeout": "10m"}, ["sleep", "600"])
    wait_until(lambda: job.processes("worker"), "the workers to start")
    assert job.stop() == 0
    assert "worker" not in job.stdout + job.stderr
