"""With fixed ranks, what reknit's reducer and backend lack runs on PyTorch's own."""

import pytest
from ddp_lab import SCRIPTS, Run, reports, run_under_gloo, start
from launchers import start_launch

FIXED_RANKS = {"workers.on_failure": "replace", "workers.restart": False}
# By mode, the scenarios of ddp_scripts/fallbacks.py that do not end on PyTorch's reducer.
COMMON_SCENARIOS = {"plain", "whole_group", "subclass", "zero", "manual_reduction", "fsdp"}
WITHOUT_FALLBACK = {"launch": COMMON_SCENARIOS, "reknit": COMMON_SCENARIOS | {"join"}}
# By mode, the backward passes that go through the job's reducer.
STEP_COUNTS = {"launch": 23, "reknit": 25}
NATIVE_BACKEND_CASES = [
    "small_collectives_start_no_gloo",
    "send_without_rank_0",
    "exchange_in_a_ring",
    "receive_from_any_rank",
    "use_subgroup",
    "run_large_collectives",
    "initialize_again",
    "train_with_pytorch_wrapper",
    "refuse_loop_after_fallback",
]


@pytest.mark.parametrize("mode", WITHOUT_FALLBACK)
def test_every_scenario_has_the_bits_of_pytorch(lab, python, python_exec, tmp_path, mode):
    script = SCRIPTS / "fallbacks.py"
    actual_directory, expected_directory = tmp_path / "actual", tmp_path / "expected"
    actual_directory.mkdir()
    expected_directory.mkdir()
    if mode == "launch":
        job = start_launch(lab, python_exec, 2, script, "gloo", "env://", actual_directory).wait()
    else:
        arguments = script, "reknit", "env://", actual_directory
        job = start(lab, python, 2, *arguments, settings=FIXED_RANKS).wait()
        for file in tmp_path.glob("*.pickle"):
            file.unlink()  # which names reknit's class
    store = f"file://{tmp_path}/store"
    for status, error in run_under_gloo([*python, script, "gloo", store, expected_directory]):
        assert status == 0, error

    rank_reports = list(zip(reports(actual_directory), reports(expected_directory), strict=True))
    assert len(rank_reports) == 2
    for actual, expected in rank_reports:
        assert [n for n in expected if actual[n]["parameters"] != expected[n]["parameters"]] == []
        without_fallback = {name for name in actual if not actual[name]["has_pytorch_reducer"]}
        assert without_fallback == WITHOUT_FALLBACK[mode]
    assert job.summary["steps"] == STEP_COUNTS[mode]
    line = "uses PyTorch's reducer, since reknit's does not support the hook average_and_halve\n"
    assert (job.stdout + job.stderr).count(line) == 1


def test_backend_passes_subgroups_and_large_collectives_to_gloo(lab, python):
    run = Run(lab, python, 3, "native_backend.py", (), FIXED_RANKS, cases=NATIVE_BACKEND_CASES)
    run.job.wait()
    assert sorted(case for *_, case in run.events("passed")) == sorted(NATIVE_BACKEND_CASES * 3)


@pytest.mark.parametrize(
    ("receiver", "expected_starts"), [(2, [0, 0, 1, 2]), (0, [0, 0, 0, 1, 1, 2, 2])]
)
def test_first_send_after_rank_0_is_replaced(lab, python, receiver, expected_starts):
    """Survivors connect through the replacement's store. If it takes part, all ranks restart."""
    run = Run(lab, python, 3, "native_after_replacement.py", receiver=receiver)
    run.job.wait()
    assert [value for *_, value in run.events("received")] == [7]
    assert sorted(rank for *_, rank in run.events("started")) == expected_starts


@pytest.mark.parametrize(
    ("case", "rank_count"),
    [("initialize_repeatedly", 2), ("reverse_ranks", 2), ("fork_own_ranks", 1)],
)
def test_launch_keeps_the_process_group_of_pytorch(lab, python_exec, tmp_path, case, rank_count):
    start_launch(lab, python_exec, rank_count, SCRIPTS / "launch_groups.py", case, tmp_path).wait()
    assert len(list(tmp_path.glob("passed-*"))) == rank_count
