"""Jobs of the trainer that tests/trainers/random/random.h describes."""

import json
import os
import random

from harness import BUILD
from lab import COMMON

RANDOM = BUILD / "tests" / "random-trainer"
# JSON that overrides their settings, as for a GPU.
OVERRIDES = json.loads(os.environ.get("TEST_SETTINGS", "{}"))


def random_job(seed):
    draw = random.Random(seed)
    shares = draw.choice([1, 2, 3, 4, 5, 7, 8, 13])
    settings = COMMON | {
        "seed": seed,
        "steps": 22,
        "hosts": draw.choice([1, 1, 2, 3]),
        "workers.count": draw.choice([1, 2, 3]),
        "workers.crash_limit": 100,
        "batch.shares": shares,
        "batch.size": shares + draw.randrange(40),
        "reducer.bucket_size": draw.choice([0, 100, 1000, 5000, "25MiB", [0, 3000, 500]]),
        "reducer.chunk_size": draw.choice([128, 1024, "256KiB"]),
        "reducer.budget": draw.choice([4096, "8MiB"]),
        "reducer.compression": draw.choice(["none", "none", "bf16"]),
    }
    settings |= OVERRIDES
    has_survivor = settings["hosts"] * settings["workers.count"] > 1
    return settings | {"custom.kill_step": has_survivor * draw.randrange(2, 30)}


def check_gpu_path(lab, path, seed, trainer=RANDOM, **options):
    """All types, strides and absent tensors. One worker kills itself in the middle of backward."""
    placement = {"device": "cuda", "gpu.path": path, "hosts": 1, "workers.count": 3}
    settings = (
        random_job(seed) | placement | {"custom.kill_step": 5, "batch.shares": 7, "batch.size": 30}
    )
    job = lab.start(settings, [trainer], **options).wait()
    job.assert_no_crash()
    job.assert_each_step_once(settings["steps"])
    assert job.events("lost")
    assert {plan["path"] for plan in job.events("plan")} == {path}
