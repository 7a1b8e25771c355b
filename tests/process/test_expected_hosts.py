"""The hosts that a job waits for at its start."""

import pytest

from harness import BUILD, wait_until
from lab import COMMON

TWO_HOSTS = {
    "steps": 20,
    "workers.count": 1,
    "workers.start_timeout": "0s",
    "membership.expected_hosts": 2,
}


def test_the_first_step_waits_for_a_late_host_with_all_its_workers(lab, finish):
    head = lab.probe(TWO_HOSTS)
    wait_until(lambda: "only 1 of 2 hosts" in head.stdout, "the report of a missing host")
    assert not head.events("plan")
    late = lab.join(head, {"workers.count": 3, "workers.start_timeout": "10m"})
    finish(head)
    head.assert_undisturbed(workers=4)
    late.wait()


@pytest.mark.parametrize("minimum", [{}, {"workers.min": 2, "hosts": 2}])
def test_the_job_fails_if_an_expected_host_never_joins(lab, minimum):
    settings = {"membership.expected_hosts": 3, "membership.stall": "300ms"} | minimum
    wrapper = ["sh", "-c", 'test "$REKNIT_RUN_ORDINAL" = 0 || exec sleep 600; exec "$0"']
    job = lab.probe(TWO_HOSTS | settings, launcher=wrapper).wait(1)
    assert "of 3 hosts (membership.expected_hosts)" in job.stderr
    assert not job.events("commit")


def test_an_explicit_workers_min_allows_a_start_with_fewer_hosts(lab, finish):
    job = lab.probe(TWO_HOSTS | {"workers.min": 1})
    finish(job)
    assert "only 1 of 2 hosts" in job.stdout
    assert "starting, as workers.min allows" in job.stdout


def test_the_first_allgather_waits_for_a_late_host(lab):
    """The trainer exits 2 unless its first all-gather has three workers."""
    settings = COMMON | TWO_HOSTS | {"custom.die_in": "none"}
    head = lab.start(settings, [BUILD / "tests" / "meeting-trainer"])
    wait_until(lambda: "only 1 of 2 hosts" in head.stdout, "the report of a missing host")
    late = lab.join(head, {"workers.count": 2, "workers.start_timeout": "10m"})
    head.wait().assert_undisturbed(workers=3)
    late.wait()
