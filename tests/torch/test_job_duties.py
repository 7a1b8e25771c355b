"""job.evaluate and job.once, before, inside and after the loop."""

import signal

import pytest
from job_lab import PATIENCE_FOR_LOST_STEPS, Scripts, notes

from harness import wait_until

PLACES = ["before", "inside", "after"]


def results(job):
    """Each different result once."""
    return sorted(set(map(repr, notes(job, "results"))))


@pytest.fixture(scope="module")
def alone(references, python):
    job = Scripts(references, python).finish("stories.py duties", 1)
    assert len(results(job)) == 6
    return job


def assert_as_alone(job, alone):
    job.assert_same_state(alone)
    assert results(job) == results(alone)
    assert job.summary["right"] == alone.summary["right"]


def test_each_duty_is_done_once_and_every_worker_hears_of_it(scripts, alone):
    job = scripts.disturbed("stories.py duties", 5)
    assert_as_alone(job, alone)
    assert notes(job, "runs") == PLACES and len(notes(job, "ends")) == 5


@pytest.mark.parametrize("duty", ["evaluate", "once"])
def test_another_takes_over_from_a_worker_that_dies(scripts, alone, duty):
    places = [f"{duty} {place}" for place in PLACES]
    job = scripts.finish("stories.py duties", 3, places=places, lives={5: 4})
    assert_as_alone(job, alone)
    assert notes(job, "runs") == PLACES
    assert all((job.folder / place).exists() for place in places)


@pytest.mark.parametrize("place", PLACES)
def test_a_lone_worker_that_dies_in_a_duty_is_replaced(scripts, alone, place):
    job = scripts.finish("stories.py duties", 1, PATIENCE_FOR_LOST_STEPS, places=[f"once {place}"])
    assert_as_alone(job, alone)


def test_a_worker_killed_after_its_last_duty_fails_the_run(scripts):
    job = scripts.start("stories.py duties", 2, dies_in_final_save=True).wait(1)
    assert "the job finished, but a worker then failed: worker-0-" in job.stderr
    assert len(notes(job, "ends")) == 1


def test_a_lone_worker_killed_after_its_last_duty_is_replaced(scripts):
    job = scripts.finish("stories.py duties", 1, dies_in_final_save=True)
    assert len(notes(job, "ends")) == 1


@pytest.mark.parametrize("place", PLACES)
def test_membership_may_die_during_a_duty(scripts, alone, place):
    job = scripts.start("stories.py duties", 2, pause=f"once {place}")
    wait_until(lambda: notes(job, "paused"), "the duty")
    job.signal(signal.SIGKILL, "membership")
    (job.folder / "go").touch()
    assert_as_alone(job.wait(), alone)
    assert notes(job, "runs") == PLACES


@pytest.mark.parametrize(("place", "stop"), [*((place, None) for place in PLACES), ("after", 12)])
def test_a_worker_may_come_during_a_duty(scripts, alone, place, stop):
    job = scripts.start("stories.py duties", 2, pause=f"evaluate {place}", stop=stop)
    (busy,) = wait_until(lambda: notes(job, "paused"), "the duty")
    job.signal(signal.SIGKILL, *{"worker-0-0", "worker-0-1"} - {busy})
    wait_until(lambda: len(notes(job, "lives")) == 3, "the newcomer")
    (job.folder / "go").touch()
    job.wait().assert_no_crash()
    assert_as_alone(job, alone)
    assert notes(job, "runs") == PLACES


def test_a_finished_job_that_is_run_again_measures_its_last_state(scripts, alone):
    job = scripts.finish("stories.py duties", 1)
    job = scripts.finish("stories.py duties", 2, folder=job.folder)
    assert_as_alone(job, alone)


def test_means_are_over_samples_not_batches(scripts):
    assert len(notes(scripts.finish("stories.py means", 2), "ends")) == 2


def test_a_joiner_that_comes_to_a_duty_alone_is_told_the_likely_cause(scripts):
    job = scripts.start_disturbed("stories.py best_in_a_variable", 2)
    wait_until(lambda: "belongs in job.state" in job.describe(), "the refusal")


def test_long_duties_evict_nobody(scripts):
    job = scripts.start("stories.py slow_duties", 2)
    job.wait_for("commit", step=2)
    assert job.reload({"membership.stall": "1s"}).returncode == 0
    job.wait().assert_no_crash()
    assert not job.events("lost")


def test_a_duty_that_outlasts_its_deadline_goes_to_another(scripts):
    job = scripts.start("stories.py hung_duty", 2).wait()
    (lost,) = job.events("lost")
    assert set(notes(job, "uploaders")) == {"worker-0-0", "worker-0-1"} - {lost["name"]}
