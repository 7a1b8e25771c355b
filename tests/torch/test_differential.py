"""The scenarios of ddp_scripts/behaviours.py, under PyTorch's DDP with Gloo and under reknit's.

A list is what both ranks end with, a pair of them is by rank, and a text is part of an error.
"""

import functools
import re
import tempfile
from typing import NamedTuple

import pytest
from ddp_lab import SCRIPTS, SHRINK, reports, run_under_gloo, start
from job_lab import DEVICES
from launchers import start_launch

from harness import DEADLINE_S

# In a parallel run, one process runs the jobs that all of these tests share.
pytestmark = pytest.mark.xdist_group("differential")

INF = float("inf")
BITS = object()  # whatever PyTorch gets
ABORTS = object()


class Differs(NamedTuple):
    pytorch: object
    reknit: object


SAME = {
    "mean": [4, 2],
    "infinity": [INF],
    "forward_without_backward": [4],
    "two_forwards_one_backward": [6],
    "kept_gradients": [[4, 2], [8, 4], [12, 6], [4, 2]],
    "kept_views": [[4, 2], [8, 4], [12, 6], [4, 2]],
    "old_gradients": [4, 2, 8, 4, 12, 6],
    "buckets": [2, 3],
    "buckets_of_1_mib": [2, 2, 1],
    "buckets_from_a_list": [1, 3, 1],
    "ready_orders_differ": [4, 5, 6, 7],
    "static_with_unused": [4, None, 2, 4],
    "static_with_two_notices": [4, 2, 2, None],
    "nothing_to_train": "is not needed",
    "sparse_parameter": "(?i)sparse",
    "unused": [4, 2, None],
    "unused_but_present_in_views": [19, 17, 15],
    "skipped": [4, None, 2],
    "accumulation": ([3, 33], [30, 33]),
    "accumulation_by_the_flag": ([2, 8], [6, 8]),
    "used_only_under_no_sync": [2, 4, None],
    "backward_under_no_sync": [4],
    "ignored": ([1, 1, 4, 2], [1, 2, 4, 6]),
    "mark_without_name": [1, 1, 4, 4],
    "ignored_buffer": ([0, 1], [0, 2]),
    "first_sync": [1, 1, 1, 1],
    "first_sync_without_buffers": ([1, 1, 1, 1], [1, 1, 2, 2]),
    "first_sync_only": [1, 1, 1, 1],
    "tied": [5],
    "counts_differ": "expects same model|the models differ",
    "buffers": ([0, 1, 2, 3], [0, 1, 2, 4]),
    "buffers_reassigned": ([0, 1, 2, 3], [0, 1, 2, 4]),
    "buffers_under_no_sync": ([0, 1, 2, 3, 4], [0, 2, 4, 3, 5]),
    "buffers_left_alone": ([0, 1, 2, 3], [0, 2, 4, 6]),
    "buffers_in_evaluation": ([0, 1, 2, 3], [0, 1, 3, 5]),
    "buffers_averaged_by_the_script": [0, 3],
    "buffers_under_join": ([0, 4], [0, 2, 4]),
    "buffers_left_alone_by_join": ([0, 1], [0, 2, 4]),
    "hook_before_forward": ([0, 3, 4], [0, 3, 5]),
    "hook_after_forward": [0, 3, 9],
    "hook_not_callable": "callable",
    "hook_is_awaited_in_backward": [True],
    "update_after_a_failure": [4, 2],
    "update_forgets_what_was_used": [4, None],
    "one_by_one_mean": [4, 2],
    "second_hook": "only be called once",
    "sparse_gradients": [True, 1, 0.5, 0.5],
    "copied": [4, None],
    "wrapped_again": [True, 4],
    "join": ([4, -7], [4, 3, -7]),
    "join_by_the_active": ([4, -10], [4, 6, -10]),
    "join_evenly": [4, 4, -8],
    "join_with_no_input": ([-6], [3, 3, -6]),
    "join_that_throws": "exhausted",
    "logging_data": BITS,
    "layers": BITS,
    "doubles": BITS,
    "complex_numbers": BITS,
    "channels_last": BITS,
    "grad_scaler": BITS,
    "checkpointed": BITS,
    "checkpointed_reentrantly": BITS,
    "wrapper_checkpointed": BITS,
    "compiled_wrapper": BITS,
    "compiled_module": BITS,
    "compiled_once": [1],
    "compiled_backward": "(?i)compiled autograd",
    "allreduce_hook": BITS,
    "bf16_hook": BITS,
}
# PyTorch gets these wrong in silence, or fails without saying why.
DEFECTS = {
    "notice_after_the_last": Differs(([3, 2, 2], [5, 2, 2]), [4, 2, 2]),
    "unused_but_present": Differs(([19, 17, 10], [19, 17, 20]), [19, 17, 15]),
    "unused_without_the_flag": Differs(([2, 1, None], [6, 1, None]), [4, 1, None]),
    "skipped_differently": Differs(([4, 55, None], [4, None, 55]), [4, 5, 50]),
    "skipped_after_no_sync": Differs(([2, 2, None], [2, 6, None]), [2, 4, None]),
    "dropped_after_no_sync": Differs("undefined", [2, None, None]),
    "static_begins_under_no_sync": Differs("INTERNAL ASSERT", [8]),
    "unknown_name": Differs([0, 0, 4, 4], "p.7.w is to be ignored, but is no parameter"),
    "ignored_in_the_root": Differs(([1, 1, 4, 4], [2, 1, 4, 4]), ([1, 1, 2, 4], [2, 1, 6, 4])),
    "ignored_under_one_name": Differs(([1, 1, 4, 4], [1, 2, 4, 4]), ([1, 1, 4, 2], [1, 2, 4, 6])),
    "ignored_then_parametrised": Differs([0, 0, 4, 4], "p.1.w is to be ignored, but is no"),
    "replaced_after_wrapping": Differs(([2, 1], [6, 3]), "p.1.w was added or replaced after"),
    "shapes_differ": Differs(("(?i)timed out|closed|reset", "not to match sizes"), "differ.*3, 2"),
    "strides_differ": Differs(("(?i)timed out|closed|reset", "match strides"), "differ.*strides"),
    "types_differ": Differs(([1], [0.0078125]), "differ.*bfloat16"),
    "hook_under_join": Differs(ABORTS, "a buffer hook cannot be used under join"),
    "update_after_a_static_failure": Differs("graph has changed", [4, 2]),
    "one_by_one_leftover": Differs(([2, 2, None], [2, 6, None]), [2, 4, None]),
    "one_by_one_in_opposite_orders": Differs(([51, 8], [8, 51]), [4, 55]),
    "one_by_one_buffers": Differs(([0, 1, 2, 3], [0, 2, 4, 6]), SAME["buffers"]),
    "join_with_momentum": Differs(([4, -15], [4, 3, -15.5]), ([4, -15.5], [4, 3, -15.5])),
}
# What PyTorch takes only with a flag, or not at all.
NO_FLAG_NEEDED = {
    "unused_without_the_flag_twice": Differs("Expected to have finished reduction", [4, 1, None]),
    "ready_twice": Differs("ready only once", [4, 2, 2]),
    "static_graph_changes": Differs("graph has changed", [4, 2]),
}
REFUSED = {
    "fp16_hook": Differs(BITS, "does not honour the hook fp16_compress_hook"),
    "no_first_sync": Differs(([1, 1, 1, 1], [2, 2, 2, 2]), "init_sync is False"),
    "update_to_fewer_ranks": Differs(([2], [6]), "needs the group of init_process_group"),
}
EXPECTED = SAME | DEFECTS | NO_FLAG_NEEDED | REFUSED

# These set something for the whole job, or must be the first thing that it does.
NEED_A_JOB = (
    "buckets",
    "buckets_of_1_mib",
    "buckets_from_a_list",
    "bf16_hook",
    "join_with_no_input",
)
# After these, Gloo's ranks are out of step.
BREAK_GLOO = ("shapes_differ", "strides_differ", "hook_under_join")
TOGETHER = tuple(name for name in EXPECTED if name not in NEED_A_JOB + BREAK_GLOO)
# With fixed ranks these use PyTorch's reducer, and get its results.
FALL_BACK = {
    *REFUSED,
    *("unknown_name", "ignored_then_parametrised", "join_with_momentum"),
    *("one_by_one_leftover", "one_by_one_in_opposite_orders", "one_by_one_buffers"),
}
# Compiling is slow.
LATE = tuple(name for name in TOGETHER if not name.startswith("compiled"))


@pytest.fixture(scope="module", params=DEVICES)
def outcomes(request, references, python, python_exec):
    environment = {"TIMEOUT_S": str(DEADLINE_S), "DEVICE": request.param}

    @functools.cache
    def run(backend, when, names):
        folder = tempfile.mkdtemp(dir=references.folder)
        arguments = ["behaviours.py", backend, when, folder, *names]
        if backend == "reknit":
            options = {"settings": SHRINK, "environment": environment}
            start(references, python, 2, *arguments, **options).wait().assert_no_crash()
        elif backend == "launch":
            command = [SCRIPTS / arguments[0], "gloo", *arguments[2:]]
            start_launch(references, python_exec, 2, *command, environment=environment).wait()
        else:
            command = [*python, SCRIPTS / arguments[0], *arguments[1:]]
            ends = run_under_gloo(command, environment=environment)
            if any(status < 0 for status, _ in ends):
                return [dict.fromkeys(names, ABORTS)] * 2
            assert not any(status for status, _ in ends), ends
        return reports(folder)

    def by_rank(backend, when, name):
        is_uncompiled = when == "late" or backend == "launch"
        names = (name,) if name not in TOGETHER else LATE if is_uncompiled else TOGETHER
        return tuple(report[name] for report in run(backend, when, names))

    return by_rank


def check(found, expected):
    by_rank = expected if type(expected) is tuple else (expected, expected)
    for outcome, wanted in zip(found, by_rank, strict=True):
        if isinstance(wanted, str):
            assert isinstance(outcome, str), found
            assert re.search(wanted, outcome), found
        elif wanted is BITS:
            assert isinstance(outcome, list), found
        else:
            assert outcome == wanted, found


@pytest.mark.parametrize(
    ("name", "when"), [(name, "early") for name in EXPECTED] + [(name, "late") for name in LATE]
)
def test_behaviour(outcomes, name, when):
    expected = EXPECTED[name]
    theirs, ours = outcomes("gloo", "early", name), outcomes("reknit", when, name)
    if "unexpected keyword argument 'forward_sync_buffers'" in str(theirs[0]):
        pytest.skip("this PyTorch's DDP lacks the option")
    check(theirs, expected.pytorch if isinstance(expected, Differs) else expected)
    check(ours, expected.reknit if isinstance(expected, Differs) else expected)
    if expected is BITS:
        assert ours == theirs


@pytest.mark.parametrize("name", LATE)
def test_behaviour_under_launch(outcomes, name):
    expected = EXPECTED[name]
    theirs, ours = outcomes("gloo", "early", name), outcomes("launch", "early", name)
    if "unexpected keyword argument" in str(theirs[0]):
        pytest.skip("this PyTorch's DDP lacks the option")
    if isinstance(expected, Differs):
        expected = expected.pytorch if name in FALL_BACK else expected.reknit
    check(ours, expected)
    if expected is BITS:
        assert ours == theirs
