"""A Loop with workers.on_failure: replace ends with its fault-free bits, on every rank."""

import collections
import functools
import json
import os
import signal

import pytest
from ddp_lab import Run

from harness import process_stat

WORLD_SIZE = 3
# With 4 iterations an epoch. The survivors still hold the state of the iteration's start.
REPLACEABLE = [[0, "forward 2"], [1, "all_reduce 3"], [2, "backward 5"], [0, "backward 8"]]
REPLACEABLE += [[1, "forward 9"], [2, "all_reduce 12"], [0, "save"]]
# They have applied the step.
AFTER_COMMIT = [[0, "commit 2"], [1, "update 5"], [2, "evaluation 1"], [0, "epoch 2"]]


def start_run(lab, python, worker_count=WORLD_SIZE, holds=(), settings=None, **options):
    settings = {"workers.on_failure": "replace", "reducer.bucket_size": 0} | (settings or {})
    return Run(lab, python, worker_count, "fixed_ranks.py", holds, settings, **options)


def read_result(run):
    run.job.wait()
    digests = [file.read_text() for file in sorted(run.folder.glob("digest *"))]
    return digests, run.job.summary["steps"], run.job.summary["digest"]


def count_starts(run):
    return collections.Counter(rank for _, _, rank, _ in run.events("started"))


@pytest.fixture(scope="module")
def get_expected_result(references, python):
    @functools.cache
    def run_without_faults(options):
        result = read_result(start_run(references, python, **json.loads(options)))
        assert len(set(result[0])) == WORLD_SIZE  # each rank has state of its own
        return result

    return lambda **options: run_without_faults(json.dumps(options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"source": "dataset", "zeroes_first": True, "broadcast_buffers": False},
        {"source": "sampler", "loader_processes": 1},
        pytest.param({"cuda": True}, marks=pytest.mark.cuda),
    ],
    ids=lambda options: "-".join(options) or "data_loader",
)
def test_only_the_dead_rank_is_replaced(lab, python, get_expected_result, options):
    run = start_run(lab, python, faults=REPLACEABLE, **options)
    assert read_result(run) == get_expected_result(**options)
    assert count_starts(run) == {0: 4, 1: 3, 2: 3}
    run.job.assert_each_step_once(12)


@pytest.mark.parametrize("options", [{}, {"always_synchronises": True}], ids=["no_sync", "sync"])
def test_replacement_repeats_accumulated_iterations(lab, python, get_expected_result, options):
    options = options | {"accumulation": 3}
    faults = [[1, "forward 6"], [0, "backward 8"], [2, "all_reduce 12"]]
    run = start_run(lab, python, faults=faults, **options)
    assert read_result(run) == get_expected_result(**options)
    assert len(list(run.folder.glob("fired *"))) == len(faults)


@pytest.mark.parametrize("options", [{}, pytest.param({"cuda": True}, marks=pytest.mark.cuda)])
def test_death_after_a_commit_restarts_all_ranks_from_a_checkpoint(
    lab, python, get_expected_result, options
):
    settings = {"checkpoint.every": 3}
    run = start_run(lab, python, settings=settings, faults=AFTER_COMMIT, **options)
    assert read_result(run) == get_expected_result(**options)
    assert len(run.job.events("restart")) == len(AFTER_COMMIT)
    assert max(event["steps_lost"] for event in run.job.events("resume")) <= 3


def test_death_before_the_first_step_changes_no_bit(lab, python, get_expected_result):
    run = start_run(lab, python, faults=[[0, "wrapped"], [1, "epoch 0"], [2, "backward 1"]])
    assert read_result(run) == get_expected_result()


def test_stop_and_resume_changes_no_bit_and_loads_no_skipped_batch(
    lab, python, get_expected_result
):
    run = start_run(lab, python, holds=[(0, "backward 6")])
    run.wait_at(0, "backward 6")
    run.job.mark()
    run.job.process.terminate()
    run.job.wait_for("swap", reason="asked to stop")
    run.release(0, "backward 6")
    assert run.job.wait().last("stopped")["step"] == 6
    run.job = lab.resume(run.job)
    assert read_result(run) == get_expected_result()
    assert len(run.events("loaded")) == 3 * 48


def test_finished_run_resumes_with_more_epochs(lab, python, get_expected_result):
    run = start_run(lab, python, epochs=1)
    read_result(run)
    run.job = lab.start(run.job.settings, [*run.job.command[:-1], "{}"], folder=run.job.folder)
    assert read_result(run) == get_expected_result()


@pytest.mark.parametrize("service", ["membership", "host-0", "buffers"])
def test_death_of_a_service_restarts_no_rank(lab, python, get_expected_result, service):
    points = ["wrapped", "backward 2", "update 4", "save"]
    run = start_run(lab, python, holds=[(1, point) for point in points])
    for point in points:
        run.kill_at(1, point, service)
    assert read_result(run) == get_expected_result()
    assert count_starts(run) == {0: 1, 1: 1, 2: 1}


def test_frozen_rank_that_wakes_continues(lab, python, get_expected_result):
    settings = {"membership.lease": "1s"}
    run = start_run(lab, python, settings=settings, faults=[[1, "update 5"]], signal="SIGSTOP")
    run.job.wait_for("pause", reason="rank 1 of 3 is missing")
    [pid] = [pid for name, _, pid in run.events("pid") if name == "worker-0-1"]
    assert process_stat(pid)[0] == "T"
    os.kill(pid, signal.SIGCONT)
    assert read_result(run) == get_expected_result()
    assert count_starts(run) == {0: 1, 1: 1, 2: 1}


def test_frozen_rank_that_stays_frozen_is_replaced(lab, python, get_expected_result):
    settings = {"membership.lease": "1s", "workers.start_timeout": "0s"}
    run = start_run(lab, python, settings=settings, faults=[[1, "forward 6"]], signal="SIGSTOP")
    assert read_result(run) == get_expected_result()
    assert count_starts(run) == {0: 1, 1: 2, 2: 1}


@pytest.mark.parametrize("new_count", [2, 4])
def test_new_worker_count_checkpoints_and_restarts_all_ranks(lab, python, new_count):
    settings = {"workers.restart": False}  # which would end the run at a failure
    run = start_run(lab, python, settings=settings, epochs=10**6, schedule_steps=10**9)
    run.job.wait_for_workers(WORLD_SIZE)
    assert run.job.reload({"workers.count": new_count}).returncode == 0
    run.job.wait_for_workers(new_count)
    assert {(rank, new_count) for rank in range(new_count)} <= {
        (rank, size) for _, _, rank, size in run.events("started")
    }
    run.job.assert_each_step_once(run.job.stop())
