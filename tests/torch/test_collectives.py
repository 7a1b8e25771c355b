"""The backend, join() and the refusals. The assertions are in ddp_scripts/collectives.py."""

import pytest
from ddp_lab import SHRINK, Run

TOGETHER = [
    "reductions",
    "autograd_does_not_see_the_write",
    "parts",
    "objects",
    "calls_that_differ",
    "groups",
    "libraries_on_top",
    "what_is_not_honoured",
    "thawing",
]
NEED_A_JOB = [
    "uneven_inputs",
    "a_collective_against_a_step",
    "a_buffer_policy",
    "results_are_not_copied",
    "a_job_file_for_fixed_batches",
    "compression_of_one_model_in_two",
    "a_sharded_optimizer",
    "misuses_of_a_loop",
    "an_optimizer_that_the_loop_lacks",
    "batches_are_the_samplers",
]
DEATHS = {
    "dies_in_all_gather_object": (0, "before"),
    "dies_in_broadcast": (0, "before"),
    "dies_in_all_to_all": (0, "before"),
    "the_last_dies_under_join": (1, "step 0 4"),
    "the_last_dies_handing_over": (1, "handing over"),
}
SETTINGS = {
    "a_buffer_policy": {"buffers": [{"match": "*running_mean", "policy": "mean"}]},
    "a_job_file_for_fixed_batches": {"batch.mode": "fixed"},
    "uneven_inputs": {"batch.mode": "per_worker"},
    # It dies before the first step, when the job waits for it until a lease after its start.
    "dies_in_broadcast": {"membership.lease": "2s"},
}


def start(lab, python, cases, holds=()):
    settings = SHRINK | {"workers.restart": False} | SETTINGS.get(cases[0], {})
    options = {"cases": cases, "has_trained": cases != ["dies_in_broadcast"]}
    return Run(lab, python, 3, "collectives.py", holds, settings, **options)


def assert_passed(run, cases, workers):
    run.job.wait()
    assert sorted(case for *_, case in run.events("passed")) == sorted(cases * workers)


@pytest.mark.parametrize("cases", [TOGETHER, *([case] for case in NEED_A_JOB)], ids=lambda c: c[0])
def test_with_no_fault(lab, python, cases):
    assert_passed(start(lab, python, cases), cases, workers=3)


@pytest.mark.parametrize("case", DEATHS)
def test_with_a_death(lab, python, case):
    run = start(lab, python, [case], [DEATHS[case]])
    run.kill_at(*DEATHS[case])
    assert_passed(run, [case], workers=2)


def test_a_rank_that_runs_out_of_inputs_is_named(lab, python):
    job = start(lab, python, ["uneven_inputs_without_join"]).job.wait()
    assert "the end of its program" in job.log("worker-0-0")
    assert job.summary["steps"] == 2


@pytest.mark.cuda
def test_on_a_gpu(lab, python):
    assert_passed(start(lab, python, ["on_a_gpu"]), ["on_a_gpu"], workers=3)
