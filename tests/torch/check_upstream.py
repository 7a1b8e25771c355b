"""The cases of torch.testing._internal.distributed.distributed_test, by `make test-upstream`.

They run under `reknit launch`, once with the backend "gloo" and once with "reknit".
"""

import collections
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from ddp_lab import SCRIPTS
from launchers import start_launch

from harness import ROOT

RUN_CASE_COUNT = 125
# By backend, and then by what one of the ranks must report.
WRAPPER_FAILURES = {
    "'20000000' != '4000000, 16000000'": "ddp_logging_data_cpu",
    "RuntimeError not raised": "static_graph_api_cpu",
}
FAILURES = {
    "gloo": WRAPPER_FAILURES
    | {
        "ProcessGroupGloo::alltoall: invalid tensor size": """
            all_to_all all_to_all_complex all_to_all_full_group all_to_all_group
        """,
    },
    "reknit": WRAPPER_FAILURES
    | {
        '(?i)(timed out|monitoredBarrier).*" does not match': """
            barrier_timeout_full_group barrier_timeout_global monitored_barrier_failure_order
            monitored_barrier_gloo monitored_barrier_gloo_rank_0_timeout
            monitored_barrier_gloo_subgroup monitored_barrier_wait_all_ranks
        """,
    },
}
SKIP_COUNTS = {
    "(?i)cuda|nccl": 146,
    "github.com/pytorch": 11,
    "no call to torch.distributed": 2,
    "no torchvision": 1,
}
# Cases that train a model through the job's reducer, and those that fall back to PyTorch's.
USE_JOB_REDUCER = """
DistributedDataParallelCPU DistributedDataParallelCPU_grad_is_view accumulate_gradients_no_sync
accumulate_gradients_no_sync_grad_is_view ddp_create_graph grads_same_across_ranks_with_no_sync
static_graph_api_cpu
"""
USE_PYTORCH_REDUCER = """
accumulate_gradients_no_sync_allreduce_hook accumulate_gradients_no_sync_allreduce_with_then_hook
ddp_logging_data_cpu
"""
RANK_COUNT, NEEDS_FOUR_RANKS = 3, "new_subgroups_with_group_param"


class Result(NamedTuple):
    outcome: str
    reasons: list[str]
    step_count: int
    has_fallen_back: bool


@pytest.fixture(scope="module", params=FAILURES)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def results(references, python_exec, backend):
    """By case. A case has failed if any rank has, and passed if the others have passed or idled."""

    def run_cases(rank_count, **options):
        directory = Path(tempfile.mkdtemp(dir=references.folder))
        arguments = SCRIPTS / "upstream.py", directory, json.dumps(options | {"backend": backend})
        job = start_launch(references, python_exec, rank_count, *arguments).wait()
        reports = collections.defaultdict(list)
        for line in (directory / "events").read_text().splitlines():
            *_, name, outcome, reason = json.loads(line)
            reports[name.removeprefix("test_")].append((outcome, reason))
        assert {len(ranks) for ranks in reports.values()} == {rank_count}
        order = ["needs a job", "failed", "skipped", "passed", "idle"]
        return {
            name: Result(
                min((outcome for outcome, _ in ranks), key=order.index),
                [reason for _, reason in ranks],
                len(job.events("commit")),
                "uses PyTorch's reducer" in job.stderr + job.stdout,
            )
            for name, ranks in reports.items()
        }

    found = run_cases(RANK_COUNT)
    for name in select_cases(found, "needs a job"):
        found |= run_cases(RANK_COUNT, cases=[f"test_{name}"])
    found |= run_cases(4, cases=[f"test_{NEEDS_FOUR_RANKS}"])
    return found


def select_cases(results, *outcomes):
    return {name for name, result in results.items() if result.outcome in outcomes}


def test_only_the_listed_cases_fail(results, backend):
    failures = select_cases(results, "failed")
    assert failures == set(" ".join(FAILURES[backend].values()).split())
    assert len(failures | select_cases(results, "passed")) == RUN_CASE_COUNT
    for cause, names in FAILURES[backend].items():
        for name in names.split():
            assert any(re.search(cause, reason) for reason in results[name].reasons), name


def test_skipped_cases_have_the_listed_reasons(results):
    reasons = [results[name].reasons[0] for name in select_cases(results, "skipped", "idle")]
    causes = [next((c for c in SKIP_COUNTS if re.search(c, r)), r) for r in reasons]
    assert collections.Counter(causes) == SKIP_COUNTS


def test_plain_models_train_through_the_job_reducer(results):
    assert {name for name, r in results.items() if r.step_count} == set(USE_JOB_REDUCER.split())
    fallbacks = {name for name, result in results.items() if result.has_fallen_back}
    assert fallbacks == set(USE_PYTORCH_REDUCER.split())


def test_manual_has_these_counts(backend):
    manual = (ROOT / "docs" / "pytorch-compatibility.md").read_text()
    failure_count = len(" ".join(FAILURES[backend].values()).split())
    counts = RUN_CASE_COUNT - failure_count, failure_count, sum(SKIP_COUNTS.values())
    assert '| `"{}"` | {} | {} | {} |'.format(backend, *counts) in manual
