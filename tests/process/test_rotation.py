"""A job whose history is rotated every few dozen steps."""

import json
import re
from signal import SIGKILL

import pytest

from harness import ENDLESS, reknit, wait_until

SMALL = {"history.max_size": "4KiB"}


def lines_of(job):
    files = [*sorted(job.directory.glob("history/part-*")), job.directory / "history.jsonl"]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def train(job, steps):
    target = job.status().get("step", 0) + steps
    wait_until(lambda: job.status().get("step", 0) >= target, "more steps")


def stop(job):
    job.process.terminate()
    return job.wait().status()["step"]


@pytest.mark.plain_only
def test_no_step_is_lost_or_repeated_when_membership_dies_between_rotations(lab):
    job = lab.trainer(ENDLESS | SMALL | {"history.keep": 256})
    job.mark = lambda: None  # it would follow a file that is being replaced
    for _ in range(5):
        train(job, 40)
        job.signal(SIGKILL, "membership")
    train(job, 40)
    last, lines = stop(job), lines_of(job)
    assert [line["step"] for line in lines if line["event"] == "commit"] == [*range(1, last + 1)]
    assert len({line["tag"] for line in lines if line["event"] == "commit"}) == 6
    assert sum(line["event"] == "history" for line in lines) > 5
    assert not [line for line in lines if line["event"] == "resume"]


def test_a_thinned_history_stays_small_and_reports_the_whole_run(lab):
    job = lab.trainer(ENDLESS | {"history.max_size": "16KiB", "history.keep": 1})
    job.mark = lambda: None
    train(job, 20)
    job.signal(SIGKILL, "worker-0-1")
    wait_until(lambda: "ms later" in job.stdout, "the recovery")
    train(job, 20)
    early = job.status()["step"]
    train(job, 500)
    last = stop(job)
    files = [*job.directory.glob("history/*.jsonl"), job.directory / "history.jsonl"]
    assert sum(file.stat().st_size for file in files) < 5 * 17000

    assert reknit("report", job.directory).returncode == 0
    page = (job.directory / "report.html").read_text()
    data = json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page)[1])
    assert data["run"]["step"] == last and data["progress"][0][1] == 1
    assert data["pace"]["thinned_commits"] > 0 and not data["run"]["damaged_lines"]
    (death,) = [fault for fault in data["faults"]["shown"] if "has died" in fault["reason"]]
    assert death["step"] < early and death["recovery"]
