"""Restarts and replacements of the ranks of a DDP script, on one node and on two."""

import json
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from launchers import AS_LAUNCH, run_torchrun

from harness import wait_until
from lab import COMMON

SCRIPT = Path(__file__).with_name("launch_scripts") / "resumable.py"


@pytest.fixture(scope="module")
def expected_result(python, tmp_path_factory):
    """That of two ranks under torchrun, with no fault."""
    directory = tmp_path_factory.mktemp("torchrun")
    run_torchrun(python, 2, SCRIPT, directory, "torch")
    return (directory / "result").read_text()


@pytest.fixture
def launch(lab, python_exec, tmp_path):
    def start(flags, *faults, api="torch", settings=None, environment=None, **options):
        variables = {"PYTHON_EXEC": python_exec, "XDG_CONFIG_HOME": str(tmp_path / "config")}
        return lab.start(
            {"membership.lease": "10m"} | (settings or {}),
            [SCRIPT, tmp_path, api, *faults],
            wrapper=AS_LAUNCH,
            flags=flags,
            environment=variables | (environment or {}),
            **options,
        )

    return start


def read_starts(directory, *names):
    """These fields of each start of a rank, sorted."""
    starts = map(json.loads, (directory / "starts").read_text().splitlines())
    return sorted(tuple(start[name] for name in names) for start in starts)


def read_restart_counts(directory):
    return read_starts(directory, "RANK", "TORCHELASTIC_RESTART_COUNT")


def wait_for_fault(directory, fault):
    wait_until((directory / fault).exists, f"the fault {fault}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# ---- One node


@pytest.mark.parametrize("point, last_step", [(4, 4), ("save", 8)])
def test_death_of_rank_0_restarts_all_ranks(launch, tmp_path, expected_result, point, last_step):
    job = launch(["--nproc-per-node=2"], f"0:{point}:SIGKILL").wait()
    assert (tmp_path / "result").read_text() == expected_result
    assert read_restart_counts(tmp_path) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    [line] = [
        line for line in job.stderr.splitlines() if re.search("worker-0|estart(ed|ing)", line)
    ]
    cost = rf"\(restart 1 of 3\) after step {last_step}, [\d.]+ s to the next step"
    assert re.fullmatch(rf"Restarted all ranks {cost}: rank 0 \(worker-0-0\) .* SIGKILL", line)
    assert job.checkpoint_steps() == []


def test_run_directory_can_be_used_again(launch, tmp_path, expected_result):
    job = launch(["--nproc-per-node=2", "--max-restarts=0"], "1:4:SIGKILL").wait(1)
    assert "no restart is left (--max-restarts 0): rank 1 (worker-0-1) was killed" in job.stderr
    for _ in range(2):
        launch(["--nproc-per-node=2"], folder=job.folder).wait()
        assert (tmp_path / "result").read_text() == expected_result
        (tmp_path / "result").unlink()


def test_death_after_the_job_has_finished_is_a_failure(launch):
    job = launch(["--nproc-per-node=2"], "1:exit:SIGKILL").wait(1)
    assert re.search(r"reknit: the job finished.*rank 1 \(worker-0-1\) was killed", job.stderr)


def test_rank_that_stays_frozen_is_killed(launch, tmp_path, expected_result):
    settings = {"membership.lease": "1s", "workers.start_timeout": "1ms"}
    job = launch(["--nproc-per-node=2"], "1:4:SIGSTOP", settings=settings).wait()
    assert "rank 1 (worker-0-1) was unresponsive and has been killed" in job.stderr
    assert (tmp_path / "result").read_text() == expected_result


def test_sigterm_without_a_handler_is_not_a_success(launch, tmp_path):
    job = launch(["--nproc-per-node=2"], "1:4:wait")
    wait_for_fault(tmp_path, "1:4:wait")
    job.process.terminate()
    assert "reknit: stopped by SIGTERM: rank" in job.wait(1).stderr
    assert read_restart_counts(tmp_path) == [(0, 0), (1, 0)]


def test_replacements_count_as_restarts(launch, tmp_path):
    faults = ["0:2:SIGKILL", "1:5:SIGKILL"]
    job = launch(["--nproc-per-node=2", "--max-restarts=1"], *faults, api="loop").wait(1)
    assert read_restart_counts(tmp_path) == [(0, 0), (0, 1), (1, 0)]
    assert "Replaced worker-0-0 (restart 1 of 1) after step 2" in job.stderr
    assert "no restart is left (--max-restarts 1): rank 1 (worker-0-1) was killed" in job.stderr
    assert job.checkpoint_steps() == [5]


def test_replacement_that_becomes_a_restart_counts_once(launch, tmp_path, expected_result):
    job = launch(["--nproc-per-node=2", "--max-restarts=1"], "0:save:SIGKILL", api="loop").wait()
    assert (tmp_path / "result").read_text() == expected_result
    assert len(re.findall(r"\(restart 1 of 1\).*rank 0 \(worker-0-0\) was killed", job.stderr)) == 1


def test_handler_saves_with_the_services_running(launch, tmp_path):
    job = launch(["--nproc-per-node=2"], "0:4:wait_for_sigterm", "1:4:wait_for_sigterm")
    for rank in (0, 1):
        wait_for_fault(tmp_path, f"{rank}:4:wait_for_sigterm")
    job.process.terminate()
    assert job.wait().last("commit")["step"] == 8
    assert (tmp_path / "result").exists()


# ---- `reknit run`


def test_run_restarts_all_ranks_of_a_wrapper_script(lab, python, tmp_path, expected_result):
    job = lab.start(COMMON, [*python, SCRIPT, tmp_path, "wrapper", "0:4:SIGKILL"]).wait()
    assert (tmp_path / "result").read_text() == expected_result
    assert read_restart_counts(tmp_path) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert "Restarted all ranks (restart 1) after step 4" in job.stdout


def test_run_gives_up_on_an_error_that_repeats(lab, python, tmp_path):
    job = lab.start(COMMON, [*python, SCRIPT, tmp_path, "wrapper", "1:4:raise_always"]).wait(1)
    assert re.search("giving up after 11 tries.*worker-0-1.*ValueError: bad sample", job.stderr)
    assert job.stdout.count("Traceback") == 1


def test_run_forks_the_replacement_of_a_rank(lab, tmp_path, expected_result):
    lab.start(COMMON, [sys.executable, SCRIPT, tmp_path, "loop", "0:4:SIGKILL"]).wait()
    assert (tmp_path / "result").read_text() == expected_result
    assert read_starts(tmp_path, "RANK", "is_warm") == [(0, False), (0, True), (1, False)]


# ---- Two nodes


def get_node_flags(backend, port, node_rank):
    if backend == "c10d":
        return ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    return ["--nnodes=2", f"--node-rank={node_rank}", f"--master-port={port}"]


@pytest.mark.parametrize("backend, failed_rank", [("static", 0), ("c10d", 1)])
def test_failure_restarts_both_nodes(launch, tmp_path, expected_result, backend, failed_rank):
    port = find_free_port()
    fault = f"{failed_rank}:4:SIGKILL"
    nodes = [launch(get_node_flags(backend, port, rank), fault) for rank in (1, 0)]
    for node in nodes:
        assert node.wait().stderr.count("Restarted all ranks (restart 1 of 3)") == 1
    assert (tmp_path / "result").read_text() == expected_result
    assert read_restart_counts(tmp_path) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert set(read_starts(tmp_path, "RANK", "GROUP_RANK", "WORLD_SIZE")) == {(0, 0, 2), (1, 1, 2)}
    assert (tmp_path / "config/reknit/secret").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("failed_rank", [0, 1])
def test_failure_past_the_limit_ends_both_nodes(launch, failed_rank):
    port = find_free_port()
    flags = [[*get_node_flags("static", port, rank), "--max-restarts=1"] for rank in (0, 1)]
    nodes = [launch(node_flags, f"{failed_rank}:4:raise_always") for node_flags in flags]
    for node in nodes:
        node.wait(1)
    assert "ValueError: bad sample" in nodes[failed_rank].stderr.splitlines()[-1]


@pytest.mark.parametrize("lost_rank", [0, 1])
def test_relaunched_node_takes_its_ranks_back(launch, tmp_path, expected_result, lost_rank):
    port, fault = find_free_port(), f"{lost_rank}:4:wait"
    nodes = [launch(get_node_flags("static", port, rank), fault) for rank in (0, 1)]
    wait_for_fault(tmp_path, fault)
    nodes[lost_rank].process.kill()
    nodes[lost_rank].wait(-signal.SIGKILL)
    nodes[lost_rank] = launch(get_node_flags("static", port, lost_rank))
    for node in nodes:
        node.wait()
    assert (tmp_path / "result").read_text() == expected_result


def test_range_of_nodes_grows_and_shrinks(launch, tmp_path):
    flags = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{find_free_port()}"]
    faults, settings = ["0:2:train_forever", "1:4:wait"], {"membership.lease": "2s"}
    first = launch([*flags, "--rdzv-conf=last_call_timeout=1"], *faults, settings=settings)
    wait_for_fault(tmp_path, faults[0])
    second = launch(flags, *faults, settings=settings)
    wait_for_fault(tmp_path, faults[1])
    second.process.kill()
    first.wait()
    assert read_starts(tmp_path, "RANK", "WORLD_SIZE") == [(0, 1), (0, 1), (0, 2), (1, 2)]
    assert (tmp_path / "result").exists()


def test_node_with_another_secret_is_told_the_remedy(launch, tmp_path):
    port = find_free_port()
    launch(get_node_flags("static", port, 0))
    other_home = {"XDG_CONFIG_HOME": tempfile.mkdtemp(dir=tmp_path)}
    node = launch(get_node_flags("static", port, 1), environment=other_home).wait(2)
    assert re.search("wrong secret.*copy .*/reknit/secret", node.stderr.splitlines()[-1])


def test_stop_of_one_node_is_a_failure_on_the_other(launch, tmp_path):
    port = find_free_port()
    nodes = [launch(get_node_flags("static", port, rank), "0:4:wait") for rank in (0, 1)]
    wait_for_fault(tmp_path, "0:4:wait")
    nodes[0].process.terminate()
    for node in nodes:
        node.wait(1)
    assert "stopped by SIGTERM: rank 0" in nodes[1].stderr
    assert not (tmp_path / "result").exists()
