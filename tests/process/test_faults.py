"""Any process may die or freeze, and the result stays that of an undisturbed run."""

import os
import random
import re
import shutil
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness import ENDLESS
from lab import SHORT_LEASE, STEPS

TWO_HOSTS = {"hosts": 2}


def strike(job, number, *names):
    """Signals the processes, and waits until the history shows that the job has got past it."""
    tag = job.last("commit")["tag"]
    before = len(job.history())
    pids = job.signal(number, *names)
    if "membership" in names:
        job.wait_for("commit", tag=lambda new: new != tag)
        return pids
    job.wait_for("recovered")
    story = str(job.history()[before:])
    assert any(name in story for name in names)
    return pids


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("phase", ["begin", "gradient", "end", "update", "updated"])
def test_a_worker_dies_in_each_phase(lab, finish, phase, hosts):
    faults = [f"kill:{step}:{phase}" for step in (1, 20, 39)]
    size = {"steps": 40, "hosts": hosts, "workers.count": 4 // hosts}
    job = lab.probe(size | {"custom.faults": " ".join(faults)})
    finish(job)
    assert [event["name"] for event in job.events("lost")] == list(map(lab.victim, faults))


@pytest.mark.parametrize("phase", ["end", "update", "evaluate"])
def test_a_worker_dies_at_the_very_end(lab, finish, phase):
    fault = f"kill:40:{phase}"
    job = lab.probe({"steps": 40, "custom.faults": fault})
    finish(job)
    assert job.events("lost", name=lab.victim(fault))
    assert job.summary["evaluated_step"] == 40


def test_the_trainer_is_killed_at_random_moments(lab):
    job = lab.trainer(ENDLESS | {"workers.count": 3})
    choose = random.Random(1).choice
    for _ in range(8):
        victim = choose(job.wait_for_workers(3)["workers"])
        job.signal(SIGKILL, victim)
        job.wait_for("swap", reason=f"{victim} has died")
        job.wait_for("recovered")
    step = job.stop()
    job.assert_no_crash()
    job.assert_each_step_once(step)
    job.assert_same_state(lab.reference(job.settings | {"steps": step}))


@pytest.mark.parametrize(
    "names",
    [
        "worker-1-0",
        "host-0",
        "host-1",
        "buffers",
        "membership",
        "host-1 worker-1-0 worker-1-1",
        "host-0 host-1",
        "worker-0-0 worker-0-1 worker-1-1",
        "membership buffers host-0 worker-0-0 worker-0-1",
        "membership buffers host-0 host-1 worker-1-0",
    ],
)
def test_killed(lab, finish, names):
    job = lab.running_probe(TWO_HOSTS)
    for _ in range(2):
        pids = strike(job, SIGKILL, *names.split())
        job.wait_for_workers(4)
        assert not set(pids) & set(job.processes().values())
    finish(job)


def test_the_only_reducer_is_killed(lab, finish):
    job = lab.running_probe()
    workers = job.processes("worker")
    strike(job, SIGKILL, "host-0")
    job.wait_for_workers(2)
    assert job.processes("worker") == workers
    finish(job)


@pytest.mark.parametrize("second", ["worker-0-0", "host-0", "buffers", "membership"])
def test_killed_during_a_swap(lab, finish, second):
    """A swap waits for every worker's report, so a frozen one holds it open."""
    job = lab.running_probe(TWO_HOSTS)
    job.wait_for("commit", step=lambda step: step > 2)  # past the swap that rebuilds the buckets
    job.signal(SIGSTOP, "worker-1-1")
    job.signal(SIGKILL, "worker-1-0")
    swap = job.wait_for("swap", reason="worker-1-0 has died")
    job.signal(SIGKILL, second)
    assert not job.events("plan", generation=swap["generation"])
    job.signal(SIGCONT, "worker-1-1")
    job.wait_for_workers(4)
    finish(job)


def test_membership_dies_and_its_directory_is_lost(lab, finish):
    job = lab.running_probe(TWO_HOSTS)
    (pid,) = job.signal(SIGSTOP, "membership")
    job.directory.rename(job.folder / "lost")
    shutil.rmtree(job.folder / "lost")
    last = job.last("commit")
    job.forget_history()
    os.kill(pid, SIGKILL)
    resumed = job.wait_for("resume", steps_lost=0)
    assert resumed["step"] >= last["step"] - 1
    assert job.wait_for_workers(4)["generation"] > last["generation"]
    finish(job, each_step_once=False)
    job.assert_each_step_once(STEPS, first=resumed["step"] + 1)


def test_every_worker_dies_and_the_job_says_what_that_cost(lab, finish):
    job = lab.running_probe(SHORT_LEASE | {"checkpoint.every": 25})
    job.wait_for("checkpoint")
    job.wait_for("commit")
    workers = list(job.processes("worker"))
    job.signal(SIGSTOP, *workers)
    job.signal(SIGKILL, *workers)
    job.wait_for("plan", joiners=lambda names: len(names) > 0)
    finish(job, each_step_once=False)
    lost = sum(resume["steps_lost"] for resume in job.events("resume"))
    assert len(job.events("commit")) == STEPS + lost
    assert all(job.events("checkpoint", step=resume["step"]) for resume in job.events("resume"))


def test_a_frozen_worker_is_evicted_and_rejoins_when_it_wakes(lab, finish):
    job = lab.running_probe(TWO_HOSTS | SHORT_LEASE)
    pids = job.signal(SIGSTOP, "worker-1-0")
    job.wait_for("swap", reason="worker-1-0 was silent")
    assert "worker-1-0" not in job.wait_for_workers(3)["workers"]
    assert job.signal(SIGCONT, "worker-1-0") == pids
    job.wait_for("plan", joiners=lambda names: "worker-1-0" in names)
    finish(job)


@pytest.mark.parametrize("phase", ["gradient", "update"])
def test_a_worker_that_never_wakes_does_not_hold_up_the_end(lab, finish, phase):
    fault = f"stop:10:{phase}"
    job = lab.probe(SHORT_LEASE | {"steps": 40, "custom.faults": fault})
    finish(job)
    assert job.events("swap", reason=f"{lab.victim(fault)} was silent")


@pytest.mark.parametrize("names", ["host-1", "buffers", "membership", "host-0 buffers worker-1-0"])
def test_frozen_services_are_replaced(lab, finish, names):
    job = lab.running_probe(TWO_HOSTS | SHORT_LEASE)
    pid, *_ = strike(job, SIGSTOP, *names.split())
    job.wait_for_workers(4 - names.count("worker"))
    assert pid not in job.processes().values()
    finish(job)


def test_a_whole_host_freezes_and_wakes(lab, finish):
    """Its supervisor too, so nothing is replaced and the old processes must find their way back."""
    head = lab.running_probe(SHORT_LEASE)
    guest = lab.join(head)
    head.wait_for_workers(4)
    (reducer,) = guest.processes("reducer")
    guest.process.send_signal(SIGSTOP)
    names = list(guest.processes())
    guest.signal(SIGSTOP, *names)
    head.wait_for("lost", name=reducer, reason="silent")
    head.wait_for_workers(2)
    guest.signal(SIGCONT, *names)
    guest.process.send_signal(SIGCONT)
    head.wait_for_workers(4)
    finish(head)
    guest.wait().assert_no_crash()


def test_a_stuck_worker_is_evicted_though_its_heart_beats(lab, finish):
    lab.brake()
    job = lab.probe({"membership.stall": "1s", "custom.faults": "hang:10:gradient"})
    victim = lab.victim("hang:10:gradient")
    job.wait_for("swap", reason=f"{victim} has made no progress")
    job.wait_for_workers(1)
    job.signal(SIGCONT, victim)
    job.wait_for_workers(2)
    finish(job)


@pytest.mark.parametrize("cause", ["audit", "checkpoint"])
def test_divergence_stops_the_job_and_is_never_saved(lab, cause):
    schedule = ENDLESS | {"checkpoint.every": 0} if cause == "audit" else {"checkpoint.every": 5}
    job = lab.probe(schedule | {"workers.count": 3, "custom.faults": "flip:10:updated"}).wait(1)
    victim = lab.victim("flip:10:updated")
    (event,) = job.events("diverged", worker=victim, tensor="spare")
    assert re.search(f"diverged: after step {event['step']}, spare on {victim} ", job.stderr)
    assert job.checkpoint_steps() == ([] if cause == "audit" else [5])
    assert not (job.directory / "summary.json").exists()


@pytest.mark.parametrize(("hosts", "workers"), [(1, 2), (1, 4), (2, 2)])
def test_a_poison_share_stops_the_job_with_nothing_lost(lab, finish, hosts, workers):
    poison = {"custom.poison_step": 13, "custom.poison_share": 5, "batch.shuffle": False}
    size = {"steps": 40, "hosts": hosts, "workers.count": workers}
    slow_to_save = {"custom.ballast_bytes": 4 << 20, "reducer.chunk_size": "256KiB"}
    job = lab.probe(SHORT_LEASE | poison | size | slow_to_save).wait(1)
    assert "share 5 of step 13" in job.stderr
    assert "samples are 159, 160, 161, 162, 163, 164, 165:" in job.stderr
    assert job.checkpoint_steps() == [12]
    assert not job.events("resume", steps_lost=bool), "it took down every replica"
    finish(lab.resume(job, {"custom.poison_step": 0}))
