"""Seeded models against a scalar reference. TEST_MODELS says how many."""

import os
import re

import pytest

from harness import wait_until
from lab import COMMON
from random_models import OVERRIDES, RANDOM, random_job

MODELS = int(os.environ.get("TEST_MODELS", "16"))


@pytest.mark.parametrize("seed", range(MODELS))
def test_random_models_equal_the_reference_bit_for_bit(lab, seed):
    job = lab.start(random_job(seed), [RANDOM]).wait()
    job.assert_no_crash()
    job.assert_each_step_once(job.settings["steps"])
    if "gpu.path" in OVERRIDES:
        assert {plan["path"] for plan in job.events("plan")} == {OVERRIDES["gpu.path"]}


@pytest.mark.parametrize(
    ("lie", "complaint"), [(1, "other bits"), (2, "has no result"), (3, "other bits")]
)
def test_random_models_notice_a_share_that_lies(lab, lie, complaint):
    settings = {"batch.shares": 1 if lie == 2 else 2, "workers.restart": False, "custom.lie": lie}
    job = lab.start(COMMON | settings | OVERRIDES, [RANDOM])
    verdict = re.compile(rf"exited with status 1: step 1: p\d+ .*{complaint}")
    wait_until(lambda: verdict.search(job.stdout + job.stderr), "a complaint")
