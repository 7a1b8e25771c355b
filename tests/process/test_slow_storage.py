"""Slow storage only slows a job down, and the job reports it."""

import pytest

from harness import ENDLESS, reknit, wait_until
from storage_faults import StorageFaults
from test_http import ask, port_of

# Shorter than the 2 s after which a stall is reported, so the report shows that it has passed.
LEASE = {"membership.lease": "900ms"}


@pytest.fixture
def storage(lab):
    return StorageFaults(lab.folder / "storage-faults")


def assert_nothing_was_replaced(job):
    assert not job.events("lost")
    assert "restarting it" not in job.stdout


def test_blocked_history_status_and_log_writes_expire_no_lease(lab, storage, finish):
    job = lab.running_probe(LEASE | {"custom.ledger": 1}, environment=storage.environment)
    port = port_of(job)
    with storage.inject("block", "write", job.directory):
        wait_until(lambda: ask(port, "/readyz") == (503, "stalled\n"), "the readiness probe")
        assert ask(port, "/healthz")[0] == 200
        assert "writing history.jsonl" in ask(port, "/status")[1]
        wait_until(lambda: "waiting for storage" in job.stdout, "the notice")
        # A worker that had applied the unrecorded commit would have computed the step after it.
        ledger = (lab.folder / "ledger").read_text().splitlines()
        assert max(int(line.split()[0]) for line in ledger) == job.last("commit")["step"] + 1
    finish(job)
    assert_nothing_was_replaced(job)
    assert "waiting for storage" in job.log("membership")


def test_a_blocked_sync_at_the_start_expires_no_lease(lab, storage, finish):
    with storage.inject("block", "sync", "generation-ceiling"):
        job = lab.probe(LEASE, environment=storage.environment)
        wait_until(lambda: "waiting for storage" in job.stdout, "the notice")
    finish(job)
    assert_nothing_was_replaced(job)


def test_a_stalled_checkpoint_is_reported(lab, storage):
    settings = ENDLESS | {"checkpoint.every": 20}
    with storage.inject("block", "sync", "/.step-20-"):
        job = lab.probe(settings, environment=storage.environment)
        port = port_of(job)
        wait_until(lambda: ask(port, "/readyz") == (503, "stalled\n"), "the readiness probe")
        reason = "waiting for the checkpoint of step 20"
        wait_until(lambda: reason in reknit("status", job.directory).stdout, "the status")
        assert reason in job.log("membership")
        assert job.last("commit")["step"] == 39
    job.wait_for("checkpoint", step=20)
    job.stop()
    assert not job.events("checkpoint_failed")


def test_a_stalled_checkpoint_times_out_and_the_next_is_written(lab, storage):
    settings = ENDLESS | {"checkpoint.every": 20, "membership.stall": "1s"}
    with storage.inject("block", "sync", "/.step-20-"):
        job = lab.probe(settings, environment=storage.environment)
        job.wait_for("checkpoint_failed", step=20, reason="timed out")
        job.wait_for("checkpoint", step=40)
        job.stop()
