"""With fixed ranks, a script gets the right result, or a non-zero status and the cause."""

import pytest
from ddp_lab import SHRINK, Run


def start_case(lab, python, case, settings=None, **options):
    return Run(lab, python, 2, "replica_cases.py", settings=settings, case=case, **options)


def read_results(run):
    run.job.wait()
    return [result for *_, result in sorted(run.events("result"))]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("bypass_wrapper_always", "gradients that were not averaged"),
        ("bypass_wrapper_later", "gradients that were not averaged"),
        ("wrap_no_model", "No model was wrapped"),
        ("replace_parameter", "weight was added or replaced after the model was wrapped"),
        ("change_last_learning_rate", "weight on rank 1 differs from rank 0's"),
        ("diverge_during_training", "the replicas have diverged: after step"),
        ("omit_average_from_loop", "its module was not given to reknit.Loop"),
        ("iterate_own_loader", "its position is not saved"),
        ("zip_second_loader", "its position is not saved"),
        ("average_in_dict", "the tensor average.weight changes in the loop"),
        ("use_unrepeatable_sampler", "has other samples than before the restart"),
    ],
)
def test_wrong_result_fails_with_its_cause(lab, python, case, cause):
    is_exception = case in ("replace_parameter", "omit_average_from_loop")
    settings = {"checkpoint.every": 4, "workers.restart": not is_exception}
    settings["membership.lease"] = "2s"  # for which a failing job waits for its state to return
    job = start_case(lab, python, case, settings, kills=True).job
    job.wait(status=1 if is_exception or case == "diverge_during_training" else 2)
    assert cause in job.stderr


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("perturb_locally", -30),
        ("load_best_model_on_rank_0", -1.5),
        ("exit_without_handlers", -1.5),
    ],
)
def test_right_result_is_not_taken_for_divergence(lab, python, case, expected):
    run = start_case(lab, python, case)
    assert read_results(run) == [expected] * 2
    assert len(run.events("started")) == 2
    assert not run.job.checkpoint_steps()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("take_two_steps_an_iteration", -12),
        ("write_before_backward", -20),
        ("copy_teacher_after_wrapping", -11),
    ],
)
def test_inexact_replacement_restarts_all_ranks(lab, python, case, expected):
    run = start_case(lab, python, case, {"checkpoint.every": 3}, kills=True)
    assert read_results(run) == [expected] * 2
    assert [rank for *_, rank in run.events("started")].count(0) == 2
    assert run.job.events("resume", step=lambda step: step > 0)


@pytest.mark.parametrize(
    ("case", "rank_0_starts"), [("shard_momentum", 1), ("shard_large_momentum", 2)]
)
def test_per_rank_optimizer_state_survives_a_kill(lab, python, case, rank_0_starts):
    expected = read_results(start_case(lab, python, case))
    run = start_case(lab, python, case, {"checkpoint.every": 3}, kills=True)
    assert read_results(run) == expected
    assert [rank for *_, rank in run.events("started")].count(0) == rank_0_starts


def test_state_outside_state_dicts_survives_a_kill(lab, python):
    expected = read_results(start_case(lab, python, "keep_side_state"))
    run = start_case(lab, python, "keep_side_state", kills=True)
    assert read_results(run) == expected
    assert [rank for *_, rank in run.events("started")].count(0) == 1


def test_late_change_to_an_omitted_module_is_repeated(lab, python):
    assert read_results(start_case(lab, python, "average_late_on_rank_1", kills=True)) == [0, 1]


@pytest.mark.parametrize("settings", [{}, SHRINK], ids=["replace", "shrink"])
def test_loader_processes_draw_differently_by_rank_and_epoch(lab, python, settings):
    first, second = read_results(start_case(lab, python, "draw_in_loader_processes", settings))
    assert len({*first, *second}) == 16
